"""Simulated cells: snapshots from a solution, and exact sample paths."""
