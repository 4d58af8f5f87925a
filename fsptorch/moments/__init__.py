"""Moment equations: exact where they close, and else approximated as the user says."""
