"""Ways to search. Each leaves its best design so far in the climb that it is given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import torch

from fsptorch.engine.operator import Floats
from fsptorch.model.values import as_whole
from fsptorch.planning.designs import Bench, Designs
from fsptorch.planning.exchange import exchange
from fsptorch.planning.judge import Judge
from fsptorch.planning.rules import RUN, SHARE, TIME, VIEW, allows
from fsptorch.progress import Progress

MAX_CHAINS = 10_000
_OPENING = 0.05  # The share of the time after which no more chains are begun.
_WALK = 0.85  # The share of the time for the chains. The rest is for what follows them.
_HOT, _WARM, _COLD = 0.03, 0.003, 0.0001  # In logarithms of the information.
_ROUNDS = 3
_THINNING = 4
_SPREAD = 3.0
_RETIMINGS = 12  # For each new pattern, where those take no solve.


@dataclass
class Climb:
    """A search under way.

    Attributes:
        seed: With the number of a step, it decides that step.
        share: Into how many parts the chains are divided, of which this is one.
        steps: For each chain, or None for as many as suit.
        best: The best design so far.
        curves: If times were placed one by one, (sample, slot): the score with it there.
    """

    judge: Judge
    progress: Progress
    seed: tuple[int, ...]
    share: int
    steps: int | None
    best: Designs
    height: float = -np.inf
    curves: list[Floats] = field(default_factory=list)

    def offer(self, designs: Designs, heights: Floats) -> bool:
        """Keep the highest of them, if it is the best so far."""
        better = len(heights) > 0 and heights.max() > self.height + 1e-12
        if better:
            self.best, self.height = designs[[int(heights.argmax())]], float(heights.max())
        return better


def _temperature(done: float) -> float:
    """It cools fully in each round, since only cold chains show which of them are best."""
    turn, part = divmod(done * _ROUNDS, 1)
    start = _HOT * (_WARM / _HOT) ** (turn / (_ROUNDS - 1))
    return start * (_COLD / start) ** part**2


def scattered(
    bench: Bench, count: int, seed: tuple[int, ...], patterns: float = 0.6, linked: bool = True
) -> Designs:
    """Random designs."""
    designs = bench.plain().repeated(count)
    for each in np.random.default_rng(seed).integers(2**32, size=60):
        designs = bench.propose(designs, each, patterns, linked)
    return designs


def _opening(climb: Climb, designs: Designs, least: int) -> tuple[Floats, Floats]:
    """Judge as many of the first as there is time for. Each step will cost about as much again."""
    end, every = climb.progress.spent + _OPENING, np.arange(len(designs))
    heights, merits = climb.judge(designs[every[:least]])
    while len(heights) < len(designs) and climb.progress.spent < end:
        more = climb.judge(designs[every[len(heights) : 2 * len(heights)]])
        heights, merits = np.append(heights, more[0]), np.append(merits, more[1], 1)
    return heights, merits


@dataclass(frozen=True)
class Strategy(ABC):
    """Runs chains of random changes.

    Attributes:
        chains: How many; by default 256 if designs are quick to score, and else 6. More than
            those are begun only as the time allows.
    """

    chains: int | None = None

    def __post_init__(self) -> None:
        if self.chains is not None:
            object.__setattr__(self, "chains", as_whole(self.chains, "chains", 1, MAX_CHAINS))

    @abstractmethod
    def run(self, climb: Climb) -> None:
        """Search."""

    def _walk(self, climb: Climb, samples_too: bool) -> None:
        """Metropolis steps, as it cools. With the samples too, the lowest chains make way."""
        judge, progress, saved = climb.judge, climb.progress, climb.progress.saved
        bench, scorer = judge.bench, judge.scorer
        usual = 256 if scorer.quick else 6
        count = -(-(self.chains or usual) // climb.share)
        steps = climb.steps or (20_000 if scorer.quick else 300)
        # The proposals of one step, each as the `patterns` and `linked` of `moves.propose`.
        if not samples_too:
            kinds = [(1.0, False)]
        elif scorer.keeps_times:
            kinds = [(1.0, True), *[(0.0, False)] * _RETIMINGS]
        else:
            kinds = [(0.65, True)]
        if saved:
            designs = Designs(saved["events"], saved["samples"])
            count = int(saved["count"])
            step = int(saved["step"])
            done = float(saved["done"])
            best = Designs(saved["best_events"], saved["best_samples"])
            climb.offer(best, judge(best)[0])
            heights, merits = judge(designs)
        else:
            designs = scattered(bench, count, climb.seed, 0.6 if samples_too else 1, samples_too)
            heights, merits = _opening(climb, designs, usual)
            count = len(heights)
            designs = designs[np.arange(count)]
            step = 0
            done = 0.0
        climb.offer(designs, heights)

        def state() -> dict[str, object]:
            best = {"best_events": climb.best.events, "best_samples": climb.best.samples}
            return {
                "events": designs.events,
                "samples": designs.samples,
                "count": count,
                "step": step,
                "done": done,
            } | best

        kept = state()
        try:
            while done < 1:
                random = np.random.default_rng([*climb.seed, step])
                # In later rounds fewer chains go on, each with several tries at once.
                tries = count // len(designs)
                # What temperature suits depends on the problem, so the chains differ in it.
                ladder = _SPREAD ** np.resize([0, -1, 1, -0.5, 0.5], len(designs)).repeat(tries)
                temperature = ladder * (_temperature(done) if samples_too else _WARM)
                designs = designs[np.arange(len(designs))]  # The state that is kept stays whole.
                for patterns, linked in kinds:
                    own = np.arange(len(designs)).repeat(tries)
                    new = bench.propose(designs[own], int(random.integers(2**32)), patterns, linked)
                    slack = temperature * random.exponential(size=len(own))
                    reached, found = judge(new, merits[:, own], slack)
                    passed = np.flatnonzero(reached > heights[own] - slack)
                    # A try that changes nothing must not crowd out one that does.
                    idle = np.abs(reached - heights[own])[passed] < 1e-12
                    passed = passed[np.argsort(idle, kind="stable")]
                    moved, first = np.unique(own[passed], return_index=True)
                    taken = passed[first]
                    designs[moved] = new[taken]
                    heights[moved] = reached[taken]
                    merits[:, moved] = found[:, taken]
                    climb.offer(new, reached)
                before, step = done, step + 1
                done = max(step / steps, progress.spent / _WALK)
                if samples_too and int(before * _ROUNDS) < int(done * _ROUNDS) < _ROUNDS:
                    best_ones = np.argsort(-heights, kind="stable")[: -(-len(designs) // _THINNING)]
                    designs = designs[best_ones]
                    heights = heights[best_ones]
                    merits = merits[:, best_ones]
                kept = state()
                progress.show(_WALK * done)
                progress.save(kept)
        finally:
            progress.save(kept, now=True)


@dataclass(frozen=True)
class Annealing(Strategy):
    """Many chains change patterns, times and cells together. Exchange steps follow."""

    def run(self, climb: Climb) -> None:
        """Search."""
        self._walk(climb, True)
        while climb.progress.spent < 0.95:
            climbed = False
            for batch in exchange(climb.judge, lambda: climb.best):
                if climb.progress.spent < 0.95:
                    rival = climb.judge(climb.best)[1].repeat(len(batch), 1)
                    climbed |= climb.offer(batch, climb.judge(batch, rival)[0])
            if not climbed:
                break


@dataclass(frozen=True)
class Sequential(Strategy):
    """Ruess et al.'s: a random walk over patterns at even times, then times one by one.

    As they did, it puts the first two at the end and in the middle.
    """

    def run(self, climb: Climb) -> None:
        """Search."""
        self._walk(climb, False)
        judge, bench, design = climb.judge, climb.judge.bench, climb.best.repeated(1)
        objective, count = judge.objective, int((design.samples[0, :, SHARE] > 0).sum())
        # The first few alone are singular. A trace of the equally spaced ones lets them be ranked.
        known = objective.base[:, None] + 1e-3 * judge.information(design)
        cells, design.samples[0, :, SHARE] = bench.cells(design.samples[0]).max(), 0
        for s in range(count):
            ways = range(bench.rules.runs), range(len(bench.rules.cell_cost))
            options = np.array(list(product(bench.slots, *ways)))
            trials = design.repeated(len(options))
            trials.samples[:, s, [TIME, RUN, VIEW]], trials.samples[:, s, SHARE] = options, 1
            pairs = zip(trials.events, trials.samples, strict=True)
            fits = np.array([allows(bench.rules, events, samples) for events, samples in pairs])
            if not fits.any():
                break
            trials = trials[fits]
            gained = cells * torch.cat(
                [judge.scorer.per_cell(trials, stage)[:, :, s] for stage in judge.stages]
            )
            scores = objective.criterion.score(objective.merit_of(known + gained)).cpu().numpy()
            times = options[fits, 0]
            if s > 1 or count < 3:
                climb.curves.append(np.full(len(bench.slots), np.nan))
                np.fmax.at(climb.curves[-1], bench.slots.searchsorted(times), scores)
            else:
                nearest = times[np.abs(times - bench.rules.horizon / (s + 1)).argmin()]
                scores[times != nearest] = -np.inf
            best = int(scores.argmax())
            design, known = trials[[best]], known + gained[:, best, None]
        climb.height = -np.inf  # The curves describe this design, even if the even times beat it.
        climb.offer(bench.allowed(design), judge(design)[0])
