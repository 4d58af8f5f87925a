"""Every way to move one thing in a design."""

from collections.abc import Callable, Iterator

import numpy as np

from fsptorch.planning.designs import Designs
from fsptorch.planning.judge import Judge
from fsptorch.planning.rules import RUN, SHARE, TIME, VIEW


def exchange(judge: Judge, current: Callable[[], Designs]) -> Iterator[Designs]:
    """For each sample and each event of the current design, the allowed designs that change it.

    Where each would take a solve, only the nearest times are tried.
    """
    bench, scorer = judge.bench, judge.scorer
    rules, near = bench.rules, np.array([-2, -1, 1, 2])
    far = np.arange(-300, 301) if scorer.quick else near
    for s in range(current().samples.shape[1]):
        if scorer.keeps_times or (scorer.quick and len(bench.slots) < 600):
            times = bench.slots
        else:
            times = current().samples[0, s, TIME] + far
        options = np.reshape(
            np.meshgrid(times, range(rules.runs), range(len(rules.cell_cost))), (3, -1)
        ).T
        batch = current().repeated(len(options))
        batch.samples[:, s, [TIME, RUN, VIEW]] = options
        batch.samples[:, s, SHARE] = batch.samples[0, s, SHARE] or 1
        yield bench.allowed(batch)
    for track, k in np.ndindex(current().events.shape[1:3]):
        if current().events[0, track, k, 0] < np.inf:
            i = track % len(rules.choices)
            levels = rules.levels[i, : rules.choices[i]]
            batch = current().repeated(2 * len(far) + len(levels) + 1)
            own = batch.events[:, track]
            own[: 2 * len(far), k, 0] += np.tile(far, 2)
            own[: len(far), k + 1, 0] += far  # A whole pulse.
            own[2 * len(far) : -1, k, 1], own[-1, k, 0] = levels, np.inf
            yield bench.allowed(batch)
