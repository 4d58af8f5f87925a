"""How often each outcome was seen, and its probability in a snapshot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.operator import Ints
from fsptorch.fsp.lattice import distinct
from fsptorch.fsp.snapshots import added
from fsptorch.protocol.cells import Sample, distinct_rows
from fsptorch.protocol.detection import Detection
from fsptorch.protocol.view import View


@dataclass(frozen=True)
class Found:
    """The outcomes that were seen, for some snapshots.

    Attributes:
        owner: (entry,), the snapshot.
        entry: (entry,), its number in the tally.
        z: (entry, column), the probability or density, with its derivatives.
        peak: For intensities, the most that any state gives to that.
    """

    owner: Ints
    entry: Ints
    z: Tensor
    peak: float | None


class Tally:
    """Of one view. A line is one spot of one part, and has an entry for each outcome seen there.

    Args:
        view: What was measured.
        placed: Its samples, each with its spot and its part.
        parts: How many there are.
        spots: Likewise.
        outliers: The share of the cells that are spread evenly over the range of their part.

    Attributes:
        outcomes: (outcome, observable).
        outcome: (entry,).
        weight: (entry,), its cells.
        stray: (entry,), the probability or density that it has as an outlier.
        begin: (line + 1,), the first entry of each.
        cells: (line,).
    """

    def __init__(
        self,
        view: View,
        placed: Sequence[tuple[Sample, int, int]],
        parts: int,
        spots: int,
        outliers: float,
    ) -> None:
        self.view, self.parts, self.outliers = view, parts, outliers
        tallies = [sample.tally for sample, _, _ in placed]
        self.outcomes, outcome = distinct_rows(np.concatenate([seen for seen, _, _ in tallies]))
        line = np.repeat([s * parts + part for _, s, part in placed], [len(t[0]) for t in tallies])
        keys, entry = np.unique(line * len(self.outcomes) + outcome, return_inverse=True)
        self.weight = np.bincount(entry, np.concatenate([cells for _, _, cells in tallies]))
        self.line, self.outcome = np.divmod(keys, len(self.outcomes))
        self.begin = np.searchsorted(self.line, np.arange(spots * parts + 1))
        self.cells = np.bincount(self.line, self.weight, spots * parts)
        own = np.split(entry, np.cumsum([len(t[0]) for t in tallies])[:-1])
        self.entries = {sample: each for (sample, _, _), each in zip(placed, own, strict=True)}
        self.stray = np.zeros(len(keys))
        for part in range(parts if outliers else 0):
            if (mine := self.line % parts == part).any():
                self.stray[mine] = outliers / self._volume(self.outcomes[self.outcome[mine]])

    def _volume(self, seen: np.ndarray) -> float:
        """The number of outcomes up to the highest that was seen; for intensities, the range."""
        volume = 1.0
        for column, chain, continuous in zip(
            seen.T, self.view.chains, self.view.continuous, strict=True
        ):
            if continuous:
                volume *= np.ptp(column) or 1.0
            else:
                counts = np.arange(column.max() + 1)
                volume *= len(np.unique(chain[-1].recorded(counts)) if chain else counts)
        return volume

    def find(
        self, detection: Detection, z: Tensor, counts: Ints, sample: Ints, line: Ints
    ) -> Iterator[Found]:
        """For snapshots, (n, state, column), each with its sample and line. Outliers count too."""
        groups, continuous = detection.groups(sample), any(self.view.continuous)
        if continuous:  # Then no two lines have an outcome in common.
            groups = [
                group[line[group] == each] for group in groups for each in np.unique(line[group])
            ]
        for group in groups:
            sizes = np.diff(self.begin)[line[group]]
            owner = np.arange(len(group)).repeat(sizes)
            entry = (
                np.arange(len(owner)) + (self.begin[line[group]] - sizes.cumsum() + sizes)[owner]
            )
            if not len(entry):
                continue
            if any(self.view.chains):
                wanted, row = np.unique(self.outcome[entry], return_inverse=True)
                runs = detection.at(z[group], counts, sample[group[0]], self.outcomes[wanted])
                seen, peak = torch.cat(list(runs), 1), detection.peak(sample[group[0]])
            else:
                rows = distinct(np.concatenate([counts, self.outcomes]).astype(np.int32))[1]
                seen = added(z, rows[: len(counts)], rows.max() + 1)
                row = rows[len(counts) :][self.outcome[entry]]
                peak = None
            own = seen[owner, row]
            if self.outliers:
                stray = torch.nn.functional.pad(
                    z.new_tensor(self.stray[entry, None]), (0, z.shape[2] - 1)
                )
                own = (1 - self.outliers) * own + stray
            yield Found(group[owner], entry, own, peak)
