"""A model's ODEs under one experiment, solved by torchdiffeq with their sensitivities."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import Conditions, formula_of, jets
from fsptorch.dynamics.landmarks import JUMP, PRECISION, Watch, scan
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import checkpoint
from fsptorch.errors import InputError, LimitError
from fsptorch.protocol.experiment import Experiment

_MOST_STEPS = 5000  # Between two switches.


class Upstream:
    """The upstream quantities at any time, by Hermite's cubic between the solver's steps.

    Args:
        problem: The model and its parameters.
        experiment: The inputs.
        samples: Ascending.

    Attributes:
        knots: The times, (knot,); the values and their rates, (knot, sample, ode, 1 + free).
    """

    @torch.no_grad()
    def __init__(self, problem: Setup, experiment: Experiment, samples: Ints) -> None:
        self.problem, self.experiment, self.samples = problem, experiment, samples
        self.model, self.like = problem.model, problem.batch.values.detach()
        self._formulas = [formula_of(self.model, rate) for rate in self.model.odes.values()]
        self._size = self.like.new_ones(len(samples), len(self.model.odes), 1)
        while True:  # Until the tolerance suits each quantity's own units.
            y, self._parts = self._start(), []
            for span in self._spans():
                self._parts.append(self._solve(*span, y))
                y = self._parts[-1][1][-1]
            self.knots = [torch.cat(each) for each in zip(*self._parts, strict=True)]
            peak = self.knots[1].abs().amax((0, 3))[..., None]
            if not (small := (peak > 1e-200) & (peak < 1e-2 * self._size)).any():
                break
            self._size = peak.where(small, self._size)

    def _start(self) -> Tensor:
        y = self.like.new_zeros(len(self.samples), len(self.model.odes), 1 + len(self.problem.free))
        y[..., 0] = y.new_tensor(self.model.ode_start)
        return self._settle(y) if self.model.stationary else y

    @torch.enable_grad()
    def pull(self, slopes: Sequence[Tensor], collect: Callable[..., Tensor]) -> None:
        """Pass gradients in the knots on to the variables, with the graph of one span at a time."""
        sizes, adjoint = [len(part[0]) for part in self._parts], torch.zeros_like(self.knots[1][0])
        shares = zip(*(slope.split(sizes) for slope in slopes), strict=True)
        for span, part, own in list(zip(self._spans(), self._parts, shares, strict=True))[::-1]:
            y = part[1][0].clone().requires_grad_()
            knots = self._solve(*span, y)
            gain = sum((knot * slope).sum() for knot, slope in zip(knots, own, strict=True))
            adjoint = collect(gain + (knots[1][-1] * adjoint).sum(), y)
            del knots, gain
        collect((self._start() * adjoint).sum())

    def at(self, sample: Ints, t: Tensor) -> Tensor:
        """(n, ode, 1 + free), for samples and times (n,)."""
        times, values, rates = self.knots
        i = torch.bucketize(t.detach().contiguous(), times[1:-1].detach(), right=True)
        own, width = (
            np.searchsorted(self.samples, sample),
            (times[i + 1] - times[i]).clamp_min(1e-300),
        )
        u, width = ((t - times[i]) / width).clamp(-1, 2)[:, None, None], width[:, None, None]
        rise = values[i + 1, own] - values[i, own]
        bend = (1 - u) * (width * rates[i, own] - rise) + u * (rise - width * rates[i + 1, own])
        return values[i, own] + u * (rise + (1 - u) * bend)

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

    def _rates(self, pieces: Mapping[str, int], t: Tensor, y: Tensor) -> Tensor:
        """dy/dt for y (time, sample, ode, 1 + free) at the times t."""
        problem, flat = self.problem, y.flatten(0, 1)
        t = t.repeat_interleave(len(self.samples))[:, None]
        given = torch.cat([self.experiment.input_values(self.model, pieces, t), flat[..., 0], t], 1)
        sample = np.tile(self.samples, len(y))
        conditions = Conditions(
            self.model, problem.batch, problem.free, sample, given, flat[..., 1:]
        )
        return torch.cat(jets(conditions, self._formulas, torch.is_grad_enabled()), 1).view_as(y)

    def _solve(
        self, pieces: Mapping[str, int], begin: Tensor, end: Tensor, y: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The knots of one span. It is solved on [0, 1], which makes its ends differentiable."""
        from torchdiffeq import odeint  # Slow to import, and seldom needed.

        length, steps = end - begin, []
        margin = min(
            PRECISION * max(abs(begin.item()), abs(end.item())) / max(length.item(), 1e-300), 0.5
        )

        def slope(u: Tensor, y: Tensor) -> Tensor:
            checkpoint()
            t = begin + length * u.detach().clamp(margin, 1 - margin)
            return length * self._rates(pieces, t[None], y[None])[0]

        slope.callback_accept_step = lambda u, y, _: steps.append((u.detach(), y))  # type: ignore[attr-defined]
        interval, rtol = y.new_tensor([0.0, 1.0]), max(1e-4 * self.problem.method.tolerance, 1e-13)
        options = {
            "norm": lambda error: error.detach().abs().max(),
            "step_t": interval[1:],
            "first_step": 1e-3,
            "max_num_steps": _MOST_STEPS,
        }
        try:
            last = odeint(
                slope, y, interval, rtol=rtol, atol=rtol * 1e-3 * self._size, options=options
            )[-1]
        except AssertionError:
            reached = begin + length * (steps[-1][0] if steps else 0)
            raise LimitError(
                f"the odes cannot be solved past t = {reached.item():.6g} "
                f"{self.problem.batch.describe(self.samples[0])}. They blow up there, or are "
                "stiff: replace a fast one by its equilibrium, as a definition."
            ) from None
        u, values = (torch.stack(each) for each in zip(*steps, (interval[1], last), strict=True))
        inside = begin + length * u.clamp(margin, 1 - margin)
        return begin + length * u, values, self._rates(pieces, inside, values)

    def _settle(self, y: Tensor) -> Tensor:
        """The limit with the inputs at rest."""
        pieces, zero = dict.fromkeys(self.experiment.inputs, 0), self.like.new_zeros(())
        wait, largest = max(self.experiment.times) - self.experiment.start or 1.0, y.detach().abs()
        for _ in range(40):
            before, y = y, self._solve(pieces, zero, zero + wait, y)[1][-1]
            largest, wait = largest.maximum(y.detach().abs()), 2 * wait
            if ((y - before).abs() <= 1e-9 * largest.amax(-1, keepdim=True)).all():
                return y
        raise LimitError("the odes do not come to rest, so there is no stationary start.")
