"""A model's ODEs under one experiment, with their sensitivities."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import Conditions, Scope
from fsptorch.dynamics.landmarks import PRECISION, scan
from fsptorch.dynamics.odes import Odes
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.turns import adds_negatives, has_kinks, show_turns
from fsptorch.dynamics.watch import JUMP, Watch
from fsptorch.engine.integrator import Stalled
from fsptorch.engine.nonlinear.control import Control
from fsptorch.engine.nonlinear.curves import evaluate
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import InputError, LimitError
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.signals import Curve

_FINEST = 1e-13
_DEFECT = 1e3  # Times the tolerance. A step whose slope is off by this has passed over something.


class Upstream:
    """The upstream quantities at any time, by the polynomial of the solver's step.

    Args:
        problem: The model and its parameters.
        experiment: The inputs.
        samples: Ascending.

    Attributes:
        knots: When each step begins and ends, (step,); and its polynomial,
            (step, 8, sample, ode, 1 + free).
        kinks: For each sample, the times at which the ODEs' own rates bend.
    """

    @torch.no_grad()
    def __init__(self, problem: Setup, experiment: Experiment, samples: Ints) -> None:
        self.problem, self.experiment, self.samples = problem, experiment, samples
        self.model, self.like = problem.model, problem.batch.values.detach()
        self._odes, self._rows = Odes(problem), np.zeros(samples[-1] + 1, np.int64)
        self._rows[samples] = np.arange(len(samples))
        self._size = self.like.new_ones(len(self.model.odes), len(samples))
        self._tolerance = max(1e-3 * problem.method.tolerance, _FINEST)
        # `pull` must take the same steps, so whether a gradient may come has to be known now.
        functions = self.model.functions or any(
            isinstance(s, Curve) for s in experiment.inputs.values()
        )
        self._guarded = bool(problem.batch.values.requires_grad or experiment.tracked or functions)
        self._kinked, self._cuts = has_kinks(self.model, [*self.model.odes.values()]), np.zeros(0)
        if self._kinked and self._guarded and not self.model.functions:
            # A gradient's slope jumps at a kink, so its error there is the root of the value's.
            self._tolerance = _FINEST
        self.kinks = [np.zeros(0)] * len(samples)
        self._integrate()
        self._signed = adds_negatives(self.model, scope := self._at_knots())
        show_turns(self.model, scope, watch := Watch(len(scope["t"])), self._signed)
        # Twice is enough. Where a quantity rests on a kink, new crossings would never cease.
        for _ in range(2 * bool(watch.parts)):
            if not len(missed := self._missed()):
                break
            self._cuts = np.union1d(self._cuts, missed)
            self._integrate()

    def _integrate(self) -> None:
        self._spanned = self._spans()
        while True:  # Until the tolerance suits each quantity's own units.
            y, self._parts = self._start(), []
            for span in self._spanned:
                self._parts.append(self._solve(*span, y))
                y = _last(self._parts[-1][2])
            self.knots = [torch.cat(each) for each in zip(*self._parts, strict=True)]
            peak = self.knots[2][:, :2].abs().amax((0, 1, 4)).T
            if not (small := (peak > 1e-200) & (peak < 1e-2 * self._size)).any():
                break
            self._size = peak.where(small, self._size)
        # A quantity that only the solver's error takes below zero must not make a rate negative.
        noise = self._tolerance * peak.maximum(self._size).T
        lowest = self.knots[2][:, 0, ..., 0].amin(0).minimum(y[..., 0])
        self._noise = noise.where(lowest > -noise, 0)

    def _missed(self) -> Floats:
        """Note the kinks, and give a time in each excursion or bell that a step passed over."""
        begins, count = self.knots[0].numpy(force=True), len(self.samples)
        self.kinks, missed = [np.zeros(0)] * count, [np.zeros(0)]
        for pieces, begin, end in self._spans(cut=False):
            if end <= begin:
                continue
            span = np.array([float(begin), float(end)])
            found = scan(
                partial(self._watched, pieces), np.tile(span, (count, 1)), [begins] * count
            )
            for member, own in enumerate(found):
                self.kinks[member] = np.append(self.kinks[member], own.times)
                for column in np.unique(own.columns):
                    times = own.times[own.columns == column]
                    passed = np.diff(np.searchsorted(begins, times)) == 0
                    missed.append((times[1:] + times[:-1])[passed] / 2)
            zeros = [np.setdiff1d(own.fences, np.append(own.times, begins)) for own in found]
            members, times = np.arange(count).repeat([*map(len, zeros)]), np.concatenate(zeros)
            if len(times):
                missed.append(times[self._defects(pieces, members, times) > _DEFECT])
        return np.concatenate(missed)

    def _defects(self, pieces: Mapping[str, int], members: Ints, times: Floats) -> Floats:
        """How far the steps' slopes are from the ODEs' rates there, in tolerances for a step."""
        scope, t = self._scope(pieces, members, times), self.like.new_tensor(times)
        step = torch.bucketize(t, self.knots[0][1:], right=True)
        length, sample = (self.knots[1] - self.knots[0])[step], self.samples[members]
        early = (t - 1e-5 * length).maximum(self.knots[0][step])
        late = (t + 1e-5 * length).minimum(self.knots[1][step])
        slopes = (self.at(sample, late) - self.at(sample, early))[..., 0] / (late - early)[:, None]
        rates = torch.broadcast_tensors(
            scope["t"], *self.model.evaluate([*self.model.odes.values()], scope)
        )
        size = self.knots[2][step, :2, members, :, 0].abs().sum(1) + 1e-4 * self._size.T[members]
        defects = (torch.cat(rates[1:], 1) - slopes).abs() * length[:, None] / size
        return defects.amax(1).numpy(force=True) / max(self._tolerance, 1e-9)

    def _scope(self, pieces: Mapping[str, int], members: Ints, times: Floats) -> Scope:
        """Along the solution."""
        t, sample = self.like.new_tensor(times)[:, None], self.samples[members]
        inputs = self.experiment.input_values(self.model, pieces, t)
        given = torch.cat([inputs, self.at(sample, t[:, 0])[..., 0], t], 1)
        return Conditions(self.model, self.problem.batch, (), sample, given).scope

    def _at_knots(self) -> Scope:
        """Where each step begins, and where the last ends."""
        scopes, members = [], np.arange(len(self.samples))
        for (pieces, *_), (begins, ends, _) in zip(self._spanned, self._parts, strict=True):
            times = np.append(begins.numpy(force=True), float(ends[-1]))
            scopes.append(
                self._scope(pieces, members.repeat(len(times)), np.tile(times, len(members)))
            )
        return {name: torch.cat([scope[name] for scope in scopes]) for name in scopes[0]}

    def _watched(
        self, pieces: Mapping[str, int], members: Ints, times: Floats, watch: Watch
    ) -> Tensor:
        scope = self._scope(pieces, members, times)
        show_turns(self.model, scope, watch, self._signed)
        return 0 * scope["t"]

    def _start(self) -> Tensor:
        y = self.like.new_zeros(len(self.samples), len(self.model.odes), 1 + len(self.problem.free))
        y[..., 0] = y.new_tensor(self.model.ode_start)
        return self._settle(y) if self.model.stationary else y

    @torch.enable_grad()
    def pull(self, slopes: Sequence[Tensor], collect: Callable[..., Tensor]) -> None:
        """Pass gradients in the knots on to the variables, with the graph of one span at a time."""
        sizes = [len(part[0]) for part in self._parts]
        adjoint = torch.zeros_like(_last(self.knots[2]))
        shares = zip(*(slope.split(sizes) for slope in slopes), strict=True)
        for span, part, own in list(zip(self._spans(), self._parts, shares, strict=True))[::-1]:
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

    def _spans(self, cut: bool = True) -> list[tuple[dict[str, int], Tensor, Tensor]]:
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
                self._fences(pieces, begin.item(), finish.item()), self._cuts if cut else []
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
        bands = self._tolerance * self._size.T

        def conditions(u: Floats) -> Conditions:
            t = (begin + length * y.new_tensor(u.clip(margin, 1 - margin)))[:, None]
            levels = self.experiment.input_values(model, pieces, t)
            return self._odes.conditions(self.samples, levels, bands)

        slopes, floor = self._odes.slopes, 1e-4 * self._size.numpy(force=True)
        solver = Control(
            slopes.varying(conditions, length)
            if self.experiment.varies(model, pieces)
            else slopes.steady(conditions(np.zeros(1)))(length),
            lambda _: floor,
            lambda: self._tolerance,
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
                "turn hundreds of times between two switches."
            ) from None
        times = begin + length * y.new_tensor([(step.begin, step.end) for step in steps]).T
        return times[0], times[1], torch.stack([step.curve.permute(0, 3, 1, 2) for step in steps])

    def _settle(self, y: Tensor) -> Tensor:
        """The limit with the inputs at rest."""
        pieces, zero = dict.fromkeys(self.experiment.inputs, 0), self.like.new_zeros(())
        wait, largest = max(self.experiment.times) - self.experiment.start or 1.0, y.detach().abs()
        still = max(10 * self._tolerance, 1e-9)
        for _ in range(40):
            before, y = y, _last(self._solve(pieces, zero, zero + wait, y)[2])
            largest, wait = largest.maximum(y.detach().abs()), 2 * wait
            if ((y - before).abs() <= still * largest.amax(-1, keepdim=True)).all():
                return y
        raise LimitError("the odes do not come to rest, so there is no stationary start.")


def _last(curves: Tensor) -> Tensor:
    """Where the last of them ends."""
    return curves[-1, 0] + curves[-1, 1]
