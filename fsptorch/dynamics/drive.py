"""What a batch of matrices is exposed to over time, and the varying operator that results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.jets import Conditions, Scope
from fsptorch.dynamics.landmarks import PRECISION, Landmarks, scan
from fsptorch.dynamics.scrutiny import upstream_of
from fsptorch.dynamics.setup import Setup
from fsptorch.dynamics.upstream import Upstream
from fsptorch.dynamics.watch import JUMP, Watch
from fsptorch.engine.operator import Floats, Ints, Operator
from fsptorch.engine.varying import Varying
from fsptorch.errors import InputError, ModelError
from fsptorch.protocol.experiment import Experiment
from fsptorch.protocol.tree import Stretch

_PROBES = 1.0, 7.0  # Rates are scanned with all counts at each of these.


@dataclass(frozen=True)
class Exposure:
    """A time during which each of an experiment's signals stays in one piece."""

    experiment: Experiment
    pieces: Mapping[str, int]
    begin: float
    end: float
    upstream: Upstream | None

    def at(
        self,
        problem: Setup,
        sample: Ints,
        t: Tensor,
        watch: Watch | None,
        rows: Ints | slice | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The inputs, (row, input), and the upstream, (row, ode, 1 + free), at some times."""
        inputs = self.experiment.input_values(problem.model, self.pieces, t[:, None], watch)
        if rows is not None:
            inputs, sample, t = inputs[rows], sample[rows], t[rows]
        if self.upstream:
            return inputs, self.upstream.at(sample, t)
        return inputs, t.new_zeros(len(t), 0, 1 + len(problem.free))

    def kinks(self, samples: Ints) -> list[Floats]:
        """For each sample, those that its signals declare and those in its ODEs."""
        declared = self.experiment.kinks
        if not (self.upstream and any(map(len, self.upstream.kinks))):
            return [declared] * len(samples)
        rows = np.searchsorted(self.upstream.samples, samples)
        return [np.append(declared, self.upstream.kinks[row]) for row in rows]


@dataclass(frozen=True)
class Drive:
    """Each pair of an exposure and a sample, in that order, is one matrix.

    If `held`, the rates stay as they are at the beginning.
    """

    problem: Setup
    exposures: Sequence[Exposure]
    samples: Ints
    held: bool = False

    @classmethod
    def of(
        cls,
        problem: Setup,
        stretches: Sequence[Stretch],
        samples: Ints,
        upstreams: dict[Experiment, Upstream],
    ) -> "Drive":
        """For some stretches of a tree. `upstreams` keeps the samples' solved ODEs."""
        exposures = []
        for stretch in stretches:
            experiment = stretch.experiment
            if problem.model.odes and experiment not in upstreams:
                upstreams[experiment] = upstream_of(problem, experiment, samples)
            pieces, upstream = experiment.pieces(stretch.start), upstreams.get(experiment)
            exposures.append(Exposure(experiment, pieces, stretch.start, stretch.end, upstream))
        return cls(problem, exposures, samples)

    @cached_property
    def spans(self) -> Floats:
        """(matrix, 2), when each begins and ends."""
        return np.repeat([(e.begin, e.end) for e in self.exposures], len(self.samples), 0)

    @cached_property
    def varies(self) -> bool:
        """Whether any rate changes with time."""
        model = self.problem.model
        inputs = (e.experiment.varies(model, e.pieces) for e in self.exposures)
        return not self.held and (model.varies or any(inputs))

    @cached_property
    def nudge(self) -> float:
        """The precision of a landmark's time."""
        return PRECISION * float(np.abs(self.spans).max())

    def at(self, matrix: Ints, times: Floats | Tensor, watch: Watch | None = None) -> Conditions:
        """The conditions of those matrices at those times."""
        model, batch = self.problem.model, self.problem.batch
        t = times if isinstance(times, Tensor) else batch.values.new_tensor(times)
        kind, sample = matrix // len(self.samples), self.samples[matrix % len(self.samples)]
        numbers = np.flatnonzero(np.bincount(kind)).tolist()
        if len(numbers) == 1:
            inputs, upstream = self.exposures[numbers[0]].at(self.problem, sample, t, watch)
        else:
            inputs = t.new_zeros(len(t), len(model.inputs))
            upstream = t.new_zeros(len(t), len(model.odes), 1 + len(self.problem.free))
            for number in numbers:
                rows = np.flatnonzero(kind == number)
                # A watch has to see every time, so that its parts line up.
                seen, own = (slice(None), rows) if watch else (rows, slice(None))
                found = self.exposures[number].at(self.problem, sample[seen], t[seen], watch, own)
                inputs[rows], upstream[rows] = found
        given = torch.cat([inputs.T, upstream.select(2, 0).T, t[None]]).T
        return Conditions(model, batch, self.problem.free, sample, given, upstream[..., 1:])

    @cached_property
    @torch.no_grad()
    def landmarks(self) -> list[Landmarks]:
        """Of each matrix."""

        def rates(matrix: Ints, times: Floats, watch: Watch) -> Tensor:
            values = self._probe(self.at(matrix, times, watch).scope, watch)
            self._check_jumps(watch, matrix)
            return values

        kinks = [own for exposure in self.exposures for own in exposure.kinks(self.samples)]
        found = scan(rates, self.spans, kinks)
        for matrix, landmarks in enumerate(found):
            if not np.isnan(landmarks.pole):
                member = self.problem.batch.describe(self.samples[matrix % len(self.samples)])
                raise ModelError(
                    f"a propensity blows up at t = {round(landmarks.pole, 9) + 0:.6g} {member}. "
                    "Look for a division by zero."
                )
        return found

    def _probe(self, scope: Scope, watch: Watch) -> Tensor:
        """The propensities that can vary, at the probe counts; (time, reaction · probe)."""
        model, t = self.problem.model, scope["t"]
        varying = [
            r.propensity for r, timed in zip(model.reactions, model.timed, strict=True) if timed
        ]
        counts = dict.fromkeys(model.variables, t.new_tensor(_PROBES))
        with watch:
            values = model.evaluate(varying, scope | counts)
        return torch.cat([t * 0, *(value.expand(len(t), len(_PROBES)) for value in values)], 1)

    @staticmethod
    def _check_jumps(watch: Watch, matrix: Ints) -> None:
        for part, kind, _ in watch.parts:
            if kind == JUMP and part.shape[1] == len(_PROBES):
                values = np.nan_to_num(part.numpy(force=True))
                if (
                    np.ptp(values, axis=1).any()
                    and np.diff(values, axis=0)[np.diff(matrix) == 0].any()
                ):
                    raise InputError(
                        "a comparison, floor or ceil depends on both a count and time. "
                        "Split it, as in (t > 5) * (X > 2), or use a smooth threshold."
                    )

    def shifts(self, matrix: Ints, times: Floats, columns: Ints) -> tuple[Tensor, Tensor]:
        """How landmarks move, since a part g(t) stays zero at each: by −δg / g′.

        Returns:
            For each, a zero with the gradient of its time; and its sensitivities, (landmark, free).
        """
        both = np.tile(np.arange(len(times)), 2)
        with torch.enable_grad():
            sides = np.concatenate([times - self.nudge, times + self.nudge])
            t, watch = (
                self.problem.batch.values.new_tensor(sides).requires_grad_(),
                Watch(len(sides)),
            )
            conditions = self.at(matrix[both], t, watch)
            scope, deltas = conditions.perturbed(conditions.scope, 1)
            self._probe(scope, watch)
            g = watch.columns(t)[0][np.arange(len(t)), columns[both]]
            leaves = [t, *deltas.values()]
            slopes = torch.autograd.grad(g.sum(), leaves, retain_graph=True, materialize_grads=True)
            # On one side of a kink, g may be flat.
            slope, *moved = (each.nan_to_num().view(2, -1) for each in slopes)
            weight = -slope / (slope**2).sum(0).clamp_min(1e-300)
            zero = (weight * (g - g.detach()).view(2, -1)).sum(0)
        sensitivities = [(weight * each).sum(0) for each in moved]
        return zero, torch.stack([zero.detach(), *sensitivities], 1)[:, 1:]

    def sharp(self, jumps_only: bool) -> tuple[Ints, Floats, Ints]:
        """The matrix, time and column of each jump, and of each kink too."""
        found = [(each, each.jumps | (not jumps_only)) for each in self.landmarks]
        matrix = np.repeat(np.arange(len(found)), [mask.sum() for _, mask in found])
        times = np.concatenate([each.times[mask] for each, mask in found])
        return matrix, times, np.concatenate([each.columns[mask] for each, mask in found])

    def varying(
        self,
        build: Callable[[Ints, Conditions], Operator],
        origin: Floats,
        rate: Floats,
        direction: int = 1,
        rates: Callable[[Ints, Conditions], tuple[Ints, Tensor]] | None = None,
    ) -> Varying:
        """For a march in which each matrix has a member, whose clock runs from its origin."""

        def on_clocks(times: list[Floats]) -> Floats:
            sizes = np.array([*map(len, times)])
            rows = np.full((len(origin), sizes.max()), np.inf)
            clocks = direction * (np.concatenate(times) - origin.repeat(sizes))
            rows[np.arange(sizes.max()) < sizes[:, None]] = clocks
            return np.sort(rows)

        def timed(function: Callable[[Ints, Conditions], Any]) -> Callable[[Ints, Floats], Any]:
            return torch.no_grad()(lambda m, t: function(m, self.at(m, origin[m] + direction * t)))

        fences = on_clocks([each.fences for each in self.landmarks])
        halts = on_clocks([each.times[each.jumps] for each in self.landmarks])
        return Varying(
            timed(build), fences, self.nudge, rate.copy(), halts, timed(rates) if rates else None
        )

    @classmethod
    def readings(cls, problem: Setup, experiment: Experiment) -> Scope:
        """All that is no count at each of an experiment's times, as (sample, time, 1)."""
        samples, times = np.arange(len(problem.batch)), np.array(experiment.times)
        upstream = upstream_of(problem, experiment, samples) if problem.model.odes else None
        exposures = [Exposure(experiment, experiment.pieces(t), t, t, upstream) for t in times]
        found = cls(problem, exposures, samples).at(
            np.arange(len(samples) * len(times)), times.repeat(len(samples))
        )
        return {n: v.view(len(times), -1, 1).transpose(0, 1) for n, v in found.scope.items()}

    def resting(self) -> "Drive":
        """The same with the inputs at rest, and t held."""
        exposures = [replace(e, pieces=dict.fromkeys(e.pieces, 0)) for e in self.exposures]
        return replace(self, exposures=exposures, held=True)
