"""Between a lab's words, the arrays that are searched, and experiments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from typing import Any

import numpy as np

from fsptorch.engine.operator import Floats, Ints, Mask
from fsptorch.errors import InputError
from fsptorch.model.network import Model
from fsptorch.planning import moves
from fsptorch.planning.lab import MAX_STEPS, Flashes, Lab, Switch
from fsptorch.planning.rules import RUN, SHARE, TIME, VIEW, Rules, allows, sift
from fsptorch.protocol.experiment import Experiment, as_experiments
from fsptorch.protocol.signals import Decaying, Signal, Steps

_STEPS = 60  # At least, of the grid that is searched when any time will do.
_LEVELS = 9  # Likewise for any level.


@dataclass(frozen=True)
class Designs:
    """A batch, as `rules` describes them."""

    events: Floats
    samples: Floats

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, chosen: Ints | Mask | list[int]) -> "Designs":
        return Designs(self.events[chosen], self.samples[chosen])

    def __setitem__(self, chosen: Ints | Mask | list[int], other: "Designs") -> None:
        self.events[chosen], self.samples[chosen] = other.events, other.samples

    def repeated(self, count: int) -> "Designs":
        """That many copies of the first."""
        return self[np.zeros(count, np.int64)]


def _fine_step(lab: Lab) -> float:
    """If any time will do: a grid that resolves the hours, and a pulse within each dose."""
    hours = np.clip(lab.hours or [], 0, lab.horizon)
    lengths, switches = np.diff(hours), [c for c in lab.inputs.values() if isinstance(c, Switch)]
    pulses = [c.dose / c.levels[-1] / 2 for c in switches if c.dose and c.levels[-1] > 0]
    step = min([(lengths.sum() or lab.horizon) / _STEPS, *lengths[lengths > 0] / 2, *pulses])
    # The grid passes through the horizon, and through hours that are single times.
    exact = np.append(hours[lengths[:, 0] == 0, 0], lab.horizon) / lab.horizon
    parts = math.lcm(*(Fraction(x).limit_denominator(MAX_STEPS).denominator for x in exact))
    return lab.horizon / min(parts * math.ceil(lab.horizon / step / parts - 1e-9), MAX_STEPS)


class Bench:
    """A lab with a model.

    Attributes:
        step: The unit of time in the arrays.
    """

    def __init__(self, lab: Lab, model: Model) -> None:
        if not isinstance(lab, Lab):
            raise InputError(f"expected an ft.Lab, not {lab!r:.80}.")
        as_experiments(
            [Experiment([0], 1, view, dict.fromkeys(lab.inputs, 0)) for view in lab.observe], model
        )
        self.lab, self.controls = lab, list(lab.inputs.values())
        self.step = step = lab.step or _fine_step(lab)

        def each(name: str, default: Any, kind: type = float) -> Any:
            return np.array([getattr(control, name, default) for control in self.controls], kind)

        self.continuous = each("continuous", False, bool)
        levels = [
            np.union1d(
                c.levels, np.linspace(c.levels[0], c.levels[-1], _LEVELS if any_level else 1)
            )
            for c, any_level in zip(self.controls, self.continuous, strict=True)
        ]
        most = max(map(len, levels), default=1)
        self.rules = Rules(
            horizon=float(np.floor(lab.horizon / step + 1e-9)),
            spacing=lab.spacing / step,
            runs=lab.experiments,
            hours=np.array(lab.hours) / step,
            budget=np.inf if lab.budget is None else lab.budget,
            sample_cost=lab.sample_cost,
            cell_cost=np.array(lab.cell_cost),
            levels=np.reshape(
                [np.pad(own, (0, most - len(own)), "edge") for own in levels], (-1, most)
            ),
            choices=np.array([len(own) for own in levels], np.int64),
            resting=np.array([model.inputs[name] for name in lab.inputs], float),
            flashes=np.array([isinstance(control, Flashes) for control in self.controls], bool),
            switches=each("switches", 0, np.int64),
            pulse=each("shortest_pulse", 0) / step,
            gap=each("shortest_gap", 0) / step,
            dose=each("dose", np.inf) / step,
            washout=each("washout", True, bool),
            unattended=each("unattended", False, bool),
        )
        times = np.arange(self.rules.horizon + 1)
        hours = self.rules.hours[..., None]
        self.slots = times[((hours[:, 0] - 1e-9 <= times) & (times <= hours[:, 1] + 1e-9)).any(0)]

    def plain(self) -> Designs:
        """One design that the lab can run, with its samples as evenly spread as it allows."""
        lab, rules, slots = self.lab, self.rules, self.slots[self.slots > 0]
        if not len(slots):
            raise InputError(
                "the limits contradict each other: after 0, no multiple of the step lies within "
                "both the hours and the horizon."
            )
        events = np.zeros(
            (lab.experiments * len(self.controls), rules.switches.max(initial=0) + 2, 2)
        )
        events[..., 0], samples = np.inf, np.zeros((lab.samples, 4))
        # An input that would pass its dose at rest is turned down as soon as it can be.
        overdosed = rules.resting * rules.horizon > rules.dose
        for i in np.flatnonzero(overdosed & rules.washout & (rules.switches > 0)):
            first = 0 if rules.unattended[i] else self.slots[0]
            events[i :: len(self.controls), 0] = first, rules.levels[i, 0]
        count = lab.samples
        if lab.budget is not None and lab.sample_cost:  # Half of the money at least goes to cells.
            count = min(count, max(1, int(lab.budget / 2 / lab.sample_cost)))
        samples[:, RUN] = np.arange(lab.samples) % lab.experiments
        for s, wanted in enumerate(len(slots) * np.linspace(1, 0, count, endpoint=False)):
            views = s // lab.experiments % len(lab.observe), rules.cell_cost.argmin()
            nearest = np.argsort(np.abs(np.arange(1, len(slots) + 1) - wanted), kind="stable")
            for time, view in product(slots[nearest], views):
                samples[s, [TIME, VIEW, SHARE]] = time, view, 1
                if allows(rules, events, samples):
                    break
            else:
                samples[s, SHARE] = 0
                break
        if not samples[:, SHARE].any():
            raise InputError(
                "the limits contradict each other: an input passes its dose before any sample can "
                "be taken. Raise the dose, or allow a lower level and a switch to it."
            )
        return Designs(events[None], samples[None])

    def propose(self, designs: Designs, seed: int, patterns: float, linked: bool = True) -> Designs:
        """A random neighbour of each; see `moves.propose`."""
        return Designs(
            *moves.propose(self.rules, designs.events, designs.samples, seed, patterns, linked)
        )

    def allowed(self, designs: Designs) -> Designs:
        """Those that the lab can run, tidied."""
        return designs[sift(self.rules, designs.events, designs.samples)]

    def cells(self, samples: Floats) -> Floats:
        """(..., sample), not yet whole."""
        lab, share = self.lab, samples[..., SHARE]
        if lab.budget is None:
            return np.where(share > 0, float(lab.cells or 0), 0.0)
        left = lab.budget - lab.sample_cost * (share > 0).sum(-1, keepdims=True)
        cost = self.rules.cell_cost[samples[..., VIEW].astype(np.int64)]
        return np.minimum(left * share / share.sum(-1, keepdims=True) / cost, lab.cells or np.inf)

    def signals(self, tracks: Sequence[Sequence[tuple[Any, Any]]]) -> dict[str, Signal]:
        """One experiment's inputs, from each one's times and levels."""
        return {
            name: Steps(points)
            if isinstance(control, Switch)
            else Decaying(points, control.half_life)
            for (name, control), points in zip(self.lab.inputs.items(), tracks, strict=True)
        }

    def clock(self, time: float) -> float:
        """From steps to the model's unit, such that 3 × 0.1 is 0.3."""
        return float(f"{time * self.step:.14g}")

    def inputs(self, events: Floats, run: int) -> dict[str, Signal]:
        """Those of one experiment of one design."""
        own = events[run * len(self.controls) : (run + 1) * len(self.controls)]
        return self.signals(
            [[(self.clock(t), level) for t, level in track.tolist() if t < np.inf] for track in own]
        )

    def groups(self, samples: Floats) -> list[tuple[int, tuple[str, ...], Ints]]:
        """Each experiment and way of observing that has samples, with those in order of time."""
        order = np.argsort(samples[:, TIME], kind="stable")
        order = order[samples[order, SHARE] > 0]
        keys = samples[order][:, [RUN, VIEW]].astype(np.int64)
        return [
            (run, self.lab.observe[view], order[(keys == (run, view)).all(1)])
            for run, view in np.unique(keys, axis=0).tolist()
        ]

    def experiments(self, design: Designs, cells: Floats) -> list[Experiment]:
        """Of the first design, one for each of its groups."""
        events, samples = design.events[0], design.samples[0]
        return [
            Experiment(
                [*map(self.clock, samples[own, TIME])], cells[own], view, self.inputs(events, run)
            )
            for run, view, own in self.groups(samples)
        ]

    def usual(self) -> list[Experiment]:
        """For each way of observing: evenly spaced samples, with all inputs at their highest."""
        lab, found = self.lab, []
        count = int(self.plain().samples[0, :, SHARE].sum())
        times = lab.horizon * np.arange(1, count + 1) / count
        inputs = {name: Steps([(0.0, control.levels[-1])]) for name, control in lab.inputs.items()}
        for view, observe in enumerate(lab.observe):
            cells = self.cells(np.tile([0, 0, view, 1.0], (count, 1)))
            found.append(Experiment(times, cells, observe, inputs))
        return found
