"""Reproduce Ruess et al. (2013): Table 1, Fig 1, and the light switch on a stand-in model."""

from experiments.ruess import gene, light
from experiments.run import main

main(__doc__, [gene.table1, gene.fig1, light.compared, light.fig2])
