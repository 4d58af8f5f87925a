"""The recurrence in plain torch: the definition, for any device."""

import numpy as np

from fsptorch.engine.kernels.recurrence import ROUND, Recurrence
from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import checkpoint


def run(job: Recurrence, first: Ints, last: Ints) -> None:
    """Compute terms `first + 1` to `last` of each member."""
    owner = np.repeat(np.arange(len(first)), np.diff(job.begin))
    for start in range(first.min(), last.max(), ROUND):
        checkpoint()
        members = np.flatnonzero((first <= start) & (start < last))
        outputs = np.flatnonzero(np.isin(owner, members))
        place = np.searchsorted(members, owner[outputs])
        operator = job.operator.take(job.matrix[members])
        a, b, c = job.abc[members].T[..., None, None]
        current, previous = job.terms[members].unbind(1)
        sums = job.sums[outputs]
        for k in range(start + 1, start + ROUND + 1):
            current, previous = a * (operator @ current) + b * current + c * previous, current
            sums += job.weights[outputs, k, None, None] * current[place]
            job.sizes[members, k] = current.abs().sum((1, 2))
        job.terms[members, 0], job.terms[members, 1], job.sums[outputs] = current, previous, sums
