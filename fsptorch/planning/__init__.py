"""Search over switching patterns, measurement times and cells, within what a lab can do."""
