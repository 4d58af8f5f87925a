"""Models from SBML and Antimony. What cannot be carried over is refused by name."""
