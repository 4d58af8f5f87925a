"""Fisher matrices, and what they say about an experiment."""
