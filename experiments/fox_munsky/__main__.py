"""Reproduce Fox and Munsky (2019): Figs 1 to 7, Table 2, and the supplementary variants."""

from experiments.fox_munsky import bursting, checks, toggle
from experiments.run import main

PARTS = (
    *(bursting.fig1, bursting.fig2, checks.fig3, bursting.fig4, checks.fig5, checks.s3),
    *(toggle.fig6, toggle.s4, toggle.fig7, toggle.s7),
)
main(__doc__, PARTS, stored=True)
