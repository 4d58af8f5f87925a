"""A model's ODEs under one experiment, with their sensitivities; and the steps that solve them."""

import cmath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import Conditions, _without_nan_gradient
from fsptorch.dynamics.landmarks import JUMP, PRECISION, Watch, scan
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.duals import apply, as_rows, chain_rule, from_rows, magnitude
from fsptorch.engine.operator import Floats, Ints
from fsptorch.engine.threads import checkpoint
from fsptorch.errors import InputError, LimitError
from fsptorch.model.expression import Apply, Expression
from fsptorch.model.functions import Function
from fsptorch.model.network import Model
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.signals import Curve

Field = Callable[[Tensor], Tensor]  # dy/dt from y, both as (row, direction, member).
_MOST_STEPS = 3000  # Between two stops.
_STAGES = 12  # Of a step. Its polynomial takes four more.
_NEAR = 1e-2  # How far off the neighbouring solution is.


class Step(NamedTuple):
    """One that was accepted.

    Attributes:
        begin: In the unit interval.
        end: Likewise.
        y: At its end.
        pace: The length to try next.
        curve: If asked for, (8, ...): at a share x of it, y = c0 + x (c1 + (1 − x) (c2 + x (…))).
    """

    begin: float
    end: float
    y: Tensor
    pace: float
    curve: Tensor | None


class Stalled(Exception):  # noqa: N818
    """That member's steps are too short to go on."""

    def __init__(self, member: int, reached: float) -> None:
        self.member, self.reached = member, reached


@cache
def _tableau() -> tuple[Floats, list[Floats]]:
    """The nodes; and the slopes' weights in each of 16 stages, in two errors, and in c1 to c7."""
    from scipy.integrate import DOP853  # Slow to import, and seldom needed.

    stages = [row[:i] for i, row in enumerate([*DOP853.A, DOP853.B, *DOP853.A_EXTRA])]
    errors = np.array([DOP853.E5, DOP853.E3 / 10])[:, :_STAGES]
    rise, unit = np.pad(DOP853.B, (0, 4)), np.eye(16)
    curve = np.vstack([rise, unit[0] - rise, 2 * rise - unit[0] - unit[_STAGES], DOP853.D])
    return np.concatenate([DOP853.C, [1], DOP853.C_EXTRA]), [*stages, errors, curve]


@dataclass(frozen=True)
class RungeKutta:
    """Dormand and Prince's steps of order 8 for dy/du = length × f, from u = 0 to 1.

    They are differentiable, and the worst row of the worst member sets their length.

    Attributes:
        fields: f at each of some u, so that what does not depend on y is found once for a step.
        length: A scalar, or (member,).
        scale: The size by which errors near some y are judged, (row, member).
        tolerance: The share of that which one step may be off.
        kinked: Whether f may have kinks. Steps are then held to their error of order 5, since
            longer ones could pass over a threshold that is crossed only briefly.
        curves: Whether to give each step's polynomial.
        guarded: Whether the steps must suit a neighbouring solution too. A gradient needs that,
            since steps of any length would do for a y at rest.
    """

    fields: Callable[[Floats], Sequence[Field]]
    length: Tensor
    scale: Callable[[Tensor], Tensor]
    tolerance: float
    kinked: bool
    curves: bool = False
    guarded: bool = False

    def steps(self, y: Tensor, pace: float) -> Iterator[Step]:
        """From y, trying that length first."""
        u, growth, size = 0.0, 10.0, self.scale(y.detach())
        weights = [y.real.new_tensor(each) for each in _tableau()[1]]
        shares = y.new_tensor(np.linspace(0.5, 1, len(y)))[:, None, None]  # Unlike any symmetry.
        offset = _NEAR * shares * size[:, None]
        for _ in range(_MOST_STEPS):
            checkpoint()
            h = 1 - u if u + 1.05 * pace > 1 else pace
            f = self.fields(u + h * _tableau()[0][: None if self.curves else _STAGES])
            after, curve, errors = self._attempt(weights, f, y, h)
            ahead = self.scale(after.detach())
            errors = errors.nan_to_num(1e100, 1e100)  # A step that overflows is only too long.
            if self.guarded:
                with torch.no_grad():
                    other, _, more = self._attempt(weights, f[:_STAGES], y + offset, h)
                errors = errors.maximum(more.nan_to_num(0))
            errors = (errors / size.maximum(ahead).nan_to_num(1, 1)).amax(0)
            error = float(errors.max()) / self.tolerance
            best = h * min(max(0.9 * (error + 1e-30) ** -0.125, 0.2), growth)
            if error > 1:
                pace, growth = best, 1.0
            else:  # A step that was cut to meet the end says little about the next.
                pace, growth = max(best, pace) if h < pace else best, 10.0
                end = 1.0 if h == 1 - u else u + h
                yield Step(u, end, after, pace, curve)
                if end == 1:
                    return
                u, y, size = end, after, ahead
                if self.guarded:
                    offset = other - after.detach()
                    offset = offset / (magnitude(offset) / (_NEAR * size)).amax(0).clamp_min(1)
            if u + pace == u or pace < 1e-100:
                break
        raise Stalled(int(errors.argmax()), u)

    def _attempt(
        self, weights: list[Tensor], f: Sequence[Field], y: Tensor, h: float
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Where a step ends; its polynomial, given the stages for that; and its errors."""
        (*stages, estimates, polynomial), step = weights, (h * self.length).to(y.dtype)
        k = y.new_empty(len(f), *y.shape)
        # On many members, a real product is over twice as fast.
        flat = (torch.view_as_real(k) if k.is_complex() else k).flatten(1)

        def combined(shares: Tensor) -> Tensor:
            found = (shares @ flat[: shares.shape[-1]]).view(*shares.shape[:-1], *y.shape, -1)
            return torch.view_as_complex(found) if k.is_complex() else found[..., 0]

        for i, field in enumerate(f):
            k[i] = field(y.addcmul(step, combined(stages[i])) if i else y)
        with torch.no_grad():
            fifth, third = magnitude(step * combined(estimates))
            share = 1.0 if self.kinked else fifth / fifth.hypot(third).clamp_min(1e-300)
            errors = fifth * share
        curve = None
        if len(f) > _STAGES:
            curve = torch.cat([y[None], step * combined(polynomial)])
            errors = errors + 0 * magnitude(curve[-1].detach())  # The last stages may fail too.
        return y.addcmul(step, combined(stages[_STAGES])), curve, errors


def has_kinks(model: Model, expressions: Sequence[Expression]) -> bool:
    """Whether they use `min`, `max`, `abs` or a function of the user's."""
    used: list[Any] = []
    values: Any = dict.fromkeys(model.closure(n for e in expressions for n in e.names))
    model.evaluate(expressions, values, apply=lambda function, *_: used.append(function))
    return any(
        f in (torch.minimum, torch.maximum, torch.abs) or isinstance(f, Function) for f in used
    )


class Upstream:
    """The upstream quantities at any time, by the polynomial of the solver's step.

    Args:
        problem: The model and its parameters.
        experiment: The inputs.
        samples: Ascending.

    Attributes:
        knots: When each step begins and ends, (step,); and its polynomial,
            (step, 8, sample, ode, 1 + free).
    """

    @torch.no_grad()
    def __init__(self, problem: Setup, experiment: Experiment, samples: Ints) -> None:
        self.problem, self.experiment, self.samples = problem, experiment, samples
        self.model, self.like = problem.model, problem.batch.values.detach()
        self._size = self.like.new_ones(len(self.model.odes), len(samples))
        self._tolerance = max(1e-3 * problem.method.tolerance, 1e-13)
        # `pull` must take the same steps, so whether a gradient may come has to be known now.
        functions = self.model.functions or any(
            isinstance(s, Curve) for s in experiment.inputs.values()
        )
        self._guarded = bool(problem.batch.values.requires_grad or experiment.tracked or functions)
        while True:  # Until the tolerance suits each quantity's own units.
            y, self._parts = self._start(), []
            for span in self._spans():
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
        begins, ends, curves = self.knots
        i = torch.bucketize(t.detach().contiguous(), begins[1:].detach(), right=True)
        x = ((t - begins[i]) / (ends - begins).clamp_min(1e-300)[i]).clamp(-1, 2)[:, None, None]
        count, flat, shares = len(self.samples), curves.flatten(0, 2), (x, 1 - x)
        own = i.new_tensor(np.searchsorted(self.samples, sample))
        place = 8 * count * i + own
        value = flat[7 * count :].index_select(0, place)
        for n in reversed(range(7)):
            value = flat[n * count :].index_select(0, place).addcmul_(shares[n % 2], value)
        level = value.detach()[..., 0]
        value[..., 0] -= (2 * level).where((level < 0) & (level > -self._noise[own]), 0)
        return value

    def _spans(self) -> list[tuple[dict[str, int], Tensor, Tensor]]:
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
            cuts = [begin, *self._fences(pieces, begin.item(), finish.item()), finish]
            spans += [(pieces, a, b) for a, b in pairwise(cuts)]
        return spans

    def _fences(self, pieces: Mapping[str, int], begin: float, end: float) -> Tensor:
        def levels(_: Ints, times: np.ndarray, watch: Watch) -> Tensor:
            t = self.like.new_tensor(times)[:, None]
            return self.experiment.input_values(self.model, pieces, t, watch)

        if begin == end or not self.experiment.varies(self.model, pieces):
            return self.like.new_zeros(0)
        with torch.no_grad():
            found = scan(levels, np.array([[begin, end]]), [self.experiment.kinks])[0]
        fences, watch = found.fences, Watch(2)
        if found.jumps.any() and torch.is_grad_enabled():
            levels(np.arange(2), np.array([begin, end]), watch)
        if any(kind == JUMP and part.requires_grad for part, kind, _ in watch.parts):
            raise InputError(
                "with odes, there is no gradient in the time at which a function jumps. "
                "Make the jump with ft.Steps."
            )
        return self.like.new_tensor(fences[(fences > begin) & (fences < end)])

    def _rates(self, scope: Mapping[str, Tensor], y: Tensor) -> Tensor:
        """dy/dt. It is taken again with care after a pole, or a root of what is barely negative."""
        found = self._evaluate(scope, y, apply)
        if cmath.isfinite(found.detach().sum().item()):
            return found
        dipped = (y.real < 0) & (y.real > -self._tolerance * self._size[:, None])
        return self._evaluate(scope, y.masked_fill(dipped, 0), chain_rule)

    def _evaluate(self, scope: Mapping[str, Tensor], y: Tensor, way: Apply) -> Tensor:
        odes = self.model.odes
        scope = {**scope, **dict(zip(odes, y.unbind(), strict=True))}
        on_read = _without_nan_gradient if torch.is_grad_enabled() else lambda value: value
        rates = self.model.evaluate(list(odes.values()), scope, on_read, way)
        return torch.stack(
            [r if r.shape == y.shape[1:] else r + torch.zeros_like(y[0]) for r in rates]
        )

    def _solve(
        self, pieces: Mapping[str, int], begin: Tensor, end: Tensor, y: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The knots of one span. It is solved on [0, 1], which makes its ends differentiable."""
        model, problem, length = self.model, self.problem, end - begin
        margin = min(
            PRECISION * max(abs(begin.item()), abs(end.item())) / max(length.item(), 1e-300), 0.5
        )
        others = y.new_zeros(len(y), len(model.inputs) + len(model.odes) + 1)
        duals = Conditions(model, problem.batch, problem.free, self.samples, others).duals()
        scope = {name: duals[name][..., 0] for name in model.parameters}

        def fields(u: Floats) -> list[Field]:
            t = begin + length * y.new_tensor(u.clip(margin, 1 - margin))
            inputs = self.experiment.input_values(model, pieces, t[:, None])
            return [
                partial(self._rates, scope | dict(zip(model.inputs, levels, strict=True)))
                for levels in inputs[..., None]
            ]

        steady = [] if self.experiment.varies(model, pieces) else fields(np.zeros(1))
        solver = RungeKutta(
            (lambda u: steady * len(u)) if steady else fields,
            length,
            lambda rows: magnitude(rows) + 1e-4 * self._size,
            self._tolerance,
            has_kinks(model, list(model.odes.values())),
            curves=True,
            guarded=self._guarded,
        )
        try:
            steps = solver.steps(as_rows(y, len(problem.free)), 0.05 if length else 1.0)
            begins, ends, _, _, curves = zip(*steps, strict=True)
        except Stalled as stalled:
            reached = begin + length * stalled.reached
            raise LimitError(
                f"the odes cannot be solved past t = {reached.item():.6g} "
                f"{problem.batch.describe(self.samples[stalled.member])}. They blow up there, or "
                "are stiff: replace a fast one by its equilibrium, as a definition."
            ) from None
        times = begin + length * y.new_tensor([begins, ends])
        return times[0], times[1], from_rows(torch.stack(curves), y.shape[2])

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
