"""A design's continuous parts as the weights of a module."""

from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsptorch.design.objective import Objective
from fsptorch.design.question import Question
from fsptorch.dynamics.crew import Listeners
from fsptorch.dynamics.setup import Setup
from fsptorch.errors import InputError
from fsptorch.information.fisher import check_positive, unit_free_information
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.network import Model
from fsptorch.planning.designs import Bench, Designs
from fsptorch.planning.lab import Lab
from fsptorch.planning.rules import SHARE, TIME, allows
from fsptorch.planning.schedule import Schedule
from fsptorch.protocol.experiment import Experiment


class DesignObjective(nn.Module):
    """The score of a schedule, as a function of what the lab can set freely.

    Those are the levels of continuous inputs and, if the lab has no `step`, all times. `weights`
    holds them, each as a share of its range. Call `constrain` after each step of an optimiser.

    Args:
        model: The reaction network.
        lab: The limits.
        start: A schedule that `search` found in this lab. By default, evenly spaced samples, and
            evenly spaced switches between two middling levels.
        **options: `criterion`, `free`, `log`, `method` and `device`, as for `rank`.
    """

    def __init__(
        self, model: Model, lab: Lab, start: Schedule | Designs | None = None, **options: Any
    ) -> None:
        super().__init__()
        for name in sorted(options.keys() - {"criterion", "free", "log", "method", "device"}):
            raise InputError(f"DesignObjective takes no `{name}`.")
        self.question, self.bench = Question.of(model, **options), Bench(lab, model)
        rules, given = self.bench.rules, start.design if isinstance(start, Schedule) else start
        self.design = design = _middling(self.bench) if given is None else given.repeated(1)
        if design.events.shape != self.bench.plain().events.shape or not self._allowed():
            raise InputError("the start is not a schedule that this lab can run.")
        inputs = np.arange(design.events.shape[1]) % max(len(rules.resting), 1)
        ranges = np.zeros((2, *design.events.shape[1:]))
        ranges[1, ..., 0] = rules.horizon * (lab.step is None)
        ranges[0, ..., 1] = rules.levels[inputs, :1]
        ranges[1, ..., 1] = np.where(
            self.bench.continuous[inputs, None], rules.levels[inputs, -1:], ranges[0, ..., 1]
        )
        span = np.zeros_like(design.samples[0])
        span[:, TIME] = rules.horizon * (lab.step is None) * (design.samples[0, :, SHARE] > 0)
        widths = np.append((ranges[1] - ranges[0]) * np.isfinite(design.events[0, ..., :1]), span)
        self._places = np.flatnonzero(widths)
        self._low, self._width = np.append(ranges[0], 0 * span)[self._places], widths[self._places]
        self.weights = nn.Parameter(self._shares())

    def _shares(self) -> Tensor:
        return torch.from_numpy((self._flat()[self._places] - self._low) / self._width)

    def _flat(self) -> np.ndarray:
        return np.append(self.design.events, self.design.samples)

    def _put(self, flat: np.ndarray) -> None:
        size = self.design.events.size
        self.design.events.flat[:], self.design.samples.flat[:] = flat[:size], flat[size:]

    def _allowed(self) -> bool:
        return allows(self.bench.rules, self.design.events[0], self.design.samples[0])

    @torch.no_grad()
    def constrain(self) -> None:
        """Take back as much of the last step as the lab's limits need."""
        flat = self._flat()
        wanted = self._low + self._width * self.weights.cpu().numpy().clip(0, 1)
        trial = flat.copy()
        trial[self._places] = wanted
        self._put(trial)
        if not self._allowed():
            for share in 1, 1, 0.5, 0.25:  # One at a time, since one may make room for another.
                for place, value in zip(self._places, wanted, strict=True):
                    trial = flat.copy()
                    trial[place] += share * (value - flat[place])
                    self._put(trial)
                    flat = trial if self._allowed() else flat
            self._put(flat)
        self.weights.copy_(self._shares())

    def experiments(self) -> list[Experiment]:
        """What to run, as of the last `constrain`."""
        return self.bench.experiments(
            self.design, np.floor(self.bench.cells(self.design.samples[0]) + 1e-9)
        )

    def information(self, problem: Setup) -> Tensor:
        """(sample, free, free), free of units."""
        bench, flat = self.bench, self._flat().tolist()
        values = torch.from_numpy(self._low) + torch.from_numpy(self._width) * self.weights.cpu()
        for place, value in zip(self._places, values, strict=True):
            flat[place] = value
        most, size, inputs = (
            self.design.events.shape[2],
            self.design.events.size,
            len(bench.controls),
        )
        cells, experiments = bench.cells(self.design.samples[0]), []
        for run, view, own in bench.groups(self.design.samples[0]):
            firsts = [
                range(2 * most * track, 2 * most * (track + 1), 2)
                for track in range(run * inputs, (run + 1) * inputs)
            ]
            tracks = [
                [(flat[i] * bench.step, flat[i + 1]) for i in each if flat[i] < np.inf]
                for each in firsts
            ]
            times = [flat[size + 4 * s + TIME] * bench.step for s in own]
            experiments.append(Experiment(times, cells[own], view, bench.signals(tracks)))
        return unit_free_information(problem, experiments, Listeners()).sum(1)

    def forward(self, theta: Theta | None = None) -> Tensor:
        """The criterion, averaged over those parameter samples."""
        question = self.question
        if not self.weights.numel():
            raise InputError(
                "there is nothing to train. Make an input continuous, or give no step."
            )
        batch = Batch.of(question.model, theta, question.device)
        if question.log:
            check_positive(batch, question.free)
        setup = Setup(question.model, batch, question.free, question.method)
        found = self.information(setup)[:, None]
        units = None if question.log else batch.units(question.free)
        objective = Objective(
            question.criterion, question.free, found.detach(), 0 * found[:, 0].detach(), units
        )
        objective.sighted(objective.singles).check_sight("no part of this schedule")
        return question.criterion.score(objective.merit_of(found))[0]


def _middling(bench: Bench) -> Designs:
    """With as many switches as the limits allow."""
    rules, design = bench.rules, bench.plain()
    for track in range(design.events.shape[1]):
        i = track % len(rules.resting)
        low, high = rules.levels[i, [0, -1]]
        pairs = [
            (low + 0.6 * (high - low) * s, low + 0.3 * (high - low) * s) for s in (1, 0.3, 0.1)
        ]
        for count, levels in product(
            range(rules.switches[i], 0, -1), pairs if bench.continuous[i] else [(high, low)]
        ):
            trial = design.repeated(1)
            trial.events[0, track, :count, 0] = np.floor(np.arange(count) * rules.horizon / count)
            trial.events[0, track, :count, 1] = np.resize(levels, count)
            if len(allowed := bench.allowed(trial)):
                design = allowed
                break
    return design
