"""Ruess, Milias-Argeitis and Lygeros (2013): Table 1, and Figs 1 and 2."""
