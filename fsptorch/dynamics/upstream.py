"""A model's ODEs under one experiment, with their sensitivities."""

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import Conditions, Scope
from fsptorch.dynamics.landmarks import PRECISION, scan
from fsptorch.dynamics.odes import Odes
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.turns import has_kinks
from fsptorch.dynamics.watch import JUMP, Watch
from fsptorch.engine.integrator import Stalled
from fsptorch.engine.nonlinear.control import Control
from fsptorch.engine.nonlinear.curves import evaluate
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import InputError, LimitError
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.signals import Curve

_FINEST = 1e-13
_NONE = np.zeros(0)


class Upstream:
    """The upstream quantities at any time, by the polynomial of the solver's step.

    Args:
        problem: The model and its parameters.
        experiment: The inputs.
        samples: Ascending.
        floor: (ode, sample), the share of each quantity's size below which errors are absolute.
        cuts: Times at which a step must end.

    Attributes:
        knots: When each step begins and ends, (step,); and its polynomial,
            (step, 8, sample, ode, 1 + free).
        parts: For each span, the pieces that hold in it, and its part of the knots.
        size: (ode, sample), 1 or, for a quantity that stays far below that, its peak.
        kinks: For each sample, the times at which the ODEs' own rates are known to bend.
    """

    @torch.no_grad()
    def __init__(
        self,
        problem: Setup,
        experiment: Experiment,
        samples: Ints,
        floor: Floats,
        cuts: Floats = _NONE,
    ) -> None:
        self.problem, self.experiment, self.samples = problem, experiment, samples
        self.model, self.like = problem.model, problem.batch.values.detach()
        self.floor, self.cuts, self.kinks = floor, cuts, [_NONE] * len(samples)
        self._odes, self._rows = Odes(problem), np.zeros(samples[-1] + 1, np.int64)
        self._rows[samples] = np.arange(len(samples))
        self.size = self.like.new_ones(floor.shape)
        self.tolerance = max(1e-3 * problem.method.tolerance, _FINEST)
        # `pull` must take the same steps, so whether a gradient may come has to be known now.
        functions = self.model.functions or any(
            isinstance(s, Curve) for s in experiment.inputs.values()
        )
        self._guarded = bool(problem.batch.values.requires_grad or experiment.tracked or functions)
        self._kinked = has_kinks(self.model, [*self.model.odes.values()])
        if self._kinked and self._guarded and not self.model.functions:
            # A gradient's slope jumps at a kink, so its error there is the root of the value's.
            self.tolerance = _FINEST
        self._integrate()

    def again(self, floor: Floats, cuts: Floats) -> "Upstream":
        """With other settings."""
        other = copy.copy(self)
        other.floor, other.cuts = floor, cuts
        other._integrate()
        return other

    def _integrate(self) -> None:
        spans = self.spans()
        while True:  # Until the tolerance suits each quantity's own units.
            y, self.parts = self._start(), []
            for pieces, begin, end in spans:
                self.parts.append((pieces, knots := self._solve(pieces, begin, end, y)))
                y = _last(knots[2])
            self.knots = [torch.cat([part[i] for _, part in self.parts]) for i in range(3)]
            peak = self.knots[2][:, :2].abs().amax((0, 1, 4)).T
            if not (small := (peak > 1e-200) & (peak < 1e-2 * self.size)).any():
                break
            self.size = peak.where(small, self.size)
        # A quantity that only the solver's error takes below zero must not make a rate negative.
        noise = self.tolerance * peak.maximum(self.size).T
        lowest = self.knots[2][:, 0, ..., 0].amin(0).minimum(y[..., 0])
        self._noise = noise.where(lowest > -noise, 0)

    def scope(self, pieces: Mapping[str, int], members: Ints, times: Floats) -> Scope:
        """Along the solution."""
        t, sample = self.like.new_tensor(times)[:, None], self.samples[members]
        inputs = self.experiment.input_values(self.model, pieces, t)
        given = torch.cat([inputs, self.at(sample, t[:, 0])[..., 0], t], 1)
        return Conditions(self.model, self.problem.batch, (), sample, given).scope

    def _start(self) -> Tensor:
        y = self.like.new_zeros(len(self.samples), len(self.model.odes), 1 + len(self.problem.free))
        y[..., 0] = y.new_tensor(self.model.ode_start)
        return self._settle(y) if self.model.stationary else y

    @torch.enable_grad()
    def pull(self, slopes: Sequence[Tensor], collect: Callable[..., Tensor]) -> None:
        """Pass gradients in the knots on to the variables, with the graph of one span at a time."""
        sizes = [len(part[0]) for _, part in self.parts]
        adjoint = torch.zeros_like(_last(self.knots[2]))
        shares = zip(*(slope.split(sizes) for slope in slopes), strict=True)
        for span, (_, part), own in list(zip(self.spans(), self.parts, shares, strict=True))[::-1]:
            y = part[2][0, 0].clone().requires_grad_()
            knots = self._solve(*span, y)
            gain = sum((knot * slope).sum() for knot, slope in zip(knots, own, strict=True))
            adjoint = collect(gain + (_last(knots[2]) * adjoint).sum(), y)
            del knots, gain
        collect((self._start() * adjoint).sum())

    def at(self, sample: Ints, t: Tensor) -> Tensor:
        """(n, ode, 1 + free), for samples and times (n,)."""
        (begins, ends, curves), own = self.knots, self._rows[sample]
        value = evaluate(begins, ends, curves, own, t)
        level = value.detach().select(2, 0)
        if float(level.min()) >= 0:
            return value
        value[..., 0] -= (2 * level).where((level < 0) & (level > -self._noise[own]), 0)
        return value

    def spans(self, cut: bool = True) -> list[tuple[dict[str, int], Tensor, Tensor]]:
        """The times over which the inputs are smooth, with the pieces that hold in each."""
        experiment, end = self.experiment, max(self.experiment.times)
        breaks = [
            (time, name, tensor)
            for name, signal in experiment.inputs.items()
            for time, tensor in zip(signal.breaks, signal.break_times(self.like), strict=True)
            if time < end
        ]
        breaks.sort(key=lambda each: each[0])
        first = (
            breaks[0][2]
            if experiment.start < 0 and breaks
            else self.like.new_tensor(experiment.start)
        )
        edges = [first, *(tensor for _, _, tensor in breaks), self.like.new_tensor(end)]
        spans, pieces = [], dict.fromkeys(experiment.inputs, 0)
        for (begin, finish), name in zip(
            pairwise(edges), [None, *(b[1] for b in breaks)], strict=True
        ):
            pieces = pieces | {name: pieces[name] + 1} if name else pieces
            inside = np.union1d(
                self._fences(pieces, begin.item(), finish.item()), self.cuts if cut else []
            )
            inside = inside[(inside > begin.item()) & (inside < finish.item())]
            cuts = [begin, *self.like.new_tensor(inside), finish]
            spans += [(pieces, a, b) for a, b in pairwise(cuts)]
        return spans

    def _fences(self, pieces: Mapping[str, int], begin: float, end: float) -> Floats:
        def levels(_: Ints, times: np.ndarray, watch: Watch) -> Tensor:
            t = self.like.new_tensor(times)[:, None]
            return self.experiment.input_values(self.model, pieces, t, watch)

        if begin == end or not self.experiment.varies(self.model, pieces):
            return np.zeros(0)
        with torch.no_grad():
            found = scan(levels, np.array([[begin, end]]), [self.experiment.kinks])[0]
        watch = Watch(2)
        if found.jumps.any() and torch.is_grad_enabled():
            levels(np.arange(2), np.array([begin, end]), watch)
        if any(kind == JUMP and part.requires_grad for part, kind, _ in watch.parts):
            raise InputError(
                "with odes, there is no gradient in the time at which a function jumps. "
                "Make the jump with ft.Steps."
            )
        return found.fences

    def _solve(
        self, pieces: Mapping[str, int], begin: Tensor, end: Tensor, y: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The knots of one span. It is solved on [0, 1], which makes its ends differentiable."""
        model, problem, length = self.model, self.problem, end - begin
        margin = min(
            PRECISION * max(abs(begin.item()), abs(end.item())) / max(length.item(), 1e-300), 0.5
        )
        bands = self.tolerance * self.size.T

        def conditions(u: Floats) -> Conditions:
            t = (begin + length * y.new_tensor(u.clip(margin, 1 - margin)))[:, None]
            levels = self.experiment.input_values(model, pieces, t)
            return self._odes.conditions(self.samples, levels, bands)

        slopes, floor = self._odes.slopes, self.floor * self.size.numpy(force=True)
        solver = Control(
            slopes.varying(conditions, length)
            if self.experiment.varies(model, pieces)
            else slopes.steady(conditions(np.zeros(1)))(length),
            lambda _: floor,
            lambda: self.tolerance,
            self._kinked,
            curves=True,
            guarded=self._guarded,
        )
        try:
            steps = list(solver.steps(y.permute(1, 2, 0), 0.05 if length else 1.0))
        except Stalled as stalled:
            reached = begin + length * stalled.reached
            raise LimitError(
                f"the odes cannot be solved past t = {reached.item():.6g} "
                f"{problem.batch.describe(self.samples[stalled.member])}. They blow up there, or "
                "turn thousands of times between two switches."
            ) from None
        times = begin + length * y.new_tensor([(step.begin, step.end) for step in steps]).T
        return times[0], times[1], torch.stack([step.curve.permute(0, 3, 1, 2) for step in steps])

    def _settle(self, y: Tensor) -> Tensor:
        """The limit with the inputs at rest."""
        pieces, zero = dict.fromkeys(self.experiment.inputs, 0), self.like.new_zeros(())
        wait, largest = max(self.experiment.times) - self.experiment.start or 1.0, y.detach().abs()
        still = max(10 * self.tolerance, 1e-9)
        for _ in range(40):
            before, y = y, _last(self._solve(pieces, zero, zero + wait, y)[2])
            largest, wait = largest.maximum(y.detach().abs()), 2 * wait
            if ((y - before).abs() <= still * largest.amax(-1, keepdim=True)).all():
                return y
        raise LimitError("the odes do not come to rest, so there is no stationary start.")


def _last(curves: Tensor) -> Tensor:
    """Where the last of them ends."""
    return curves[-1, 0] + curves[-1, 1]
