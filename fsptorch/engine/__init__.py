"""Batched linear ODEs, dz/dt = A z, with forward sensitivities. Knows no biology."""
