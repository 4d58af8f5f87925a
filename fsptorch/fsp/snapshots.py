"""Distributions with their sensitivities, and an account of what they have lost."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fsptorch.engine.kernels.gram import gram
from fsptorch.engine.operator import Floats, Ints
from fsptorch.fsp.lattice import Counts, distinct


@dataclass(frozen=True)
class Snapshots:
    """Distributions on one list of states.

    Attributes:
        states: (state, species).
        z: (snapshot, state, column): p, then its derivatives, then padding.
        loss: (snapshot, column, column), the sum of `loss_of` over all that left the set.
        sample: (snapshot,), the parameter sample.
        mark: (snapshot,), which reading or branch point it is.
    """

    states: Counts
    z: Tensor
    loss: Tensor
    sample: Ints
    mark: Ints

    def __len__(self) -> int:
        return len(self.mark)

    @property
    def missed(self) -> Floats:
        """(snapshot,), the most information on any parameter in what was lost."""
        return self.loss.numpy(force=True).diagonal(0, 1, 2)[:, 1:].max(1, initial=0)

    def marked(self, mark: Ints) -> "Snapshots":
        """The snapshots under new marks, leaving out those whose mark is -1."""
        return Snapshots(self.states, self.z, self.loss, self.sample, mark)[
            (mark >= 0).nonzero()[0]
        ]

    def __getitem__(self, rows: Ints) -> "Snapshots":
        if len(rows) == len(self.mark) and (len(rows) == 1 or (rows == np.arange(len(rows))).all()):
            return self
        index = torch.from_numpy(rows).to(self.z.device)
        z, loss = self.z.index_select(0, index), self.loss.index_select(0, index)
        return Snapshots(self.states, z, loss, self.sample[rows], self.mark[rows])

    @staticmethod
    def merge(parts: Sequence["Snapshots"]) -> "Snapshots":
        """All the snapshots, on the union of their states."""
        if len(parts) == 1:
            return parts[0]
        lists = {id(part.states): part.states for part in parts}
        states, rows = distinct(np.concatenate(list(lists.values())))
        sizes = [len(each) for each in lists.values()]
        places = dict(
            zip(lists, torch.from_numpy(rows).to(parts[0].z.device).split(sizes), strict=True)
        )
        counts = [len(part.z) for part in parts]
        z = parts[0].z.new_zeros(sum(counts), len(states), parts[0].z.shape[2])
        for part, share in zip(parts, z.split(counts), strict=True):
            share.index_copy_(1, places[id(part.states)], part.z)
        return Snapshots(
            states,
            z,
            torch.cat([part.loss for part in parts]),
            np.concatenate([part.sample for part in parts]),
            np.concatenate([part.mark for part in parts]),
        )


def loss_of(z: Tensor, noise: float) -> Tensor:
    """What is lost with some states, (n, state, column), as (n, column, column).

    Entry [0, 0] is their probability. The block [1:, 1:] is Σ s sᵀ / p, the Fisher information
    in the fact of being in each of them. Probabilities under `noise` are not divided by.
    """
    return gram(z, np.arange(z.shape[1]), noise).sum(1)


def added(z: Tensor, outcome: Ints, size: int = 0) -> Tensor:
    """The rows of z, added up by outcome: (n, outcome, column), with at least that many."""
    sums = z.new_zeros(len(z), max(outcome.max(initial=-1) + 1, size), z.shape[2])
    # `index_add_` spends 40 ns on each row, however narrow.
    return sums.scatter_add_(1, torch.from_numpy(outcome).to(z.device)[:, None].expand_as(z), z)
