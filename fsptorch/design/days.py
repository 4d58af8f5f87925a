"""Designs that are run on several days, each with its share of one budget."""

from dataclasses import dataclass

import numpy as np

from fsptorch.design.space import Space, check_size
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import InputError, located
from fsptorch.information.replicates import Replicates
from fsptorch.protocol.experiment import Experiment, check_cells


@dataclass(frozen=True)
class Repeats:
    """Each design on each number of replicates that the budget allows.

    Attributes:
        space: Those, each with the cells of one replicate, and a setting "replicates".
        source: (design,), the one that it repeats.
        scale: (design,), its cells over that one's.
        count: (design,), its replicates.
    """

    space: Space
    source: Ints
    scale: Floats
    count: Ints

    @classmethod
    def of(cls, space: Space, replicates: Replicates | None) -> "Repeats | None":
        """None if there is no budget."""
        if any("replicates" in settings for settings in space.settings):
            raise InputError('only a budget sets "replicates". Call the design variable otherwise.')
        if replicates is None or replicates.budget is None or replicates.cost is None:
            return None
        with located("budget"):
            check_cells(replicates.budget)
        most = max(replicates.budget // max(replicates.cost, 1), 1)  # Each needs a cell.
        counts = np.union1d(
            np.arange(1, min(most, 12) + 1), np.geomspace(1, most, 20).round()
        ).astype(int)
        check_size(len(space) * len(counts))
        designs, rows = [], []
        for source, (settings, each) in enumerate(zip(space.settings, space, strict=True)):
            shares = np.array(each.cells) / (sum(each.cells) or 1)
            for count in counts.tolist():
                cells = np.floor(shares * (replicates.budget / count - replicates.cost) + 1e-9)
                if cells.any() and (cells[shares > 0] >= 1).all():
                    repeated = Experiment(each.times, cells, each.observe, each.inputs)
                    designs.append(({**settings, "replicates": count}, repeated))
                    rows.append((source, cells.sum() / sum(each.cells), count))
        if not rows:
            raise InputError("the budget does not pay for one replicate with a cell at each time.")
        sources, scales, counts = map(np.array, zip(*rows, strict=True))
        return cls(Space(designs), sources, scales, counts)
