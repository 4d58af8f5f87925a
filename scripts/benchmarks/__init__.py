"""Benchmarks of the product beside independent baselines."""
