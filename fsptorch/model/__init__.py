"""Reactions, expressions, starts and priors. Knows no solver."""
