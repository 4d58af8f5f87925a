"""The answer to a study, and its form as result.json."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from fsptorch.app.signals import written
from fsptorch.app.study import Study
from fsptorch.app.views import written_view
from fsptorch.design.choice import Choice, Prospect
from fsptorch.design.ranking import Ranking
from fsptorch.planning.schedule import Schedule
from fsptorch.protocol.experiment import Experiment


@dataclass(frozen=True)
class Result:
    """A study's ranking, and the choices made from it.

    Attributes:
        top: The best single experiments, if one alone tells anything.
        sets: If several experiments were asked for, the "greedy" and the "simultaneous" choice.
    """

    study: Study
    ranking: Ranking
    top: list[Choice]
    sets: dict[str, Choice]

    @classmethod
    def of(cls, study: Study, ranking: Ranking) -> "Result":
        """Make the choices that the study asks for."""
        count = study.file.design.choose
        ways = ["greedy", "simultaneous"] if count > 1 else []
        sets = {way: ranking.choose(count, greedy=way == "greedy") for way in ways}
        return cls(study, ranking, [] if sets and ranking.needs_several else ranking.top(), sets)

    @property
    def answer(self) -> Choice:
        """What to run."""
        return self.sets.get("simultaneous") or self.top[0]

    def content(self) -> dict[str, Any]:
        """Its part of result.json."""
        ranking = self.ranking
        scored = zip(
            ranking.space.settings, ranking.scores.tolist(), ranking.errors.tolist(), strict=True
        )
        content = {
            "score": ranking.criterion.label,
            "best": _choice(self.answer),
            "top": [_choice(choice) for choice in self.top],
            "sets": {way: _choice(choice) for way, choice in self.sets.items()},
            "designs": [{"settings": s, "score": score, "error": e} for s, score, e in scored],
        }
        return framed(self.answer, ranking.theta, ranking.failed, content)


def framed(
    answer: Prospect, theta: Mapping[str, Tensor], failed: Mapping[int, str], own: Mapping[str, Any]
) -> dict[str, Any]:
    """With what every design's result.json has."""
    samples = {name: values.tolist() for name, values in theta.items()}
    return {"free": answer.knowledge.free, **own, "samples": samples, "failed": failed}


def _choice(choice: Choice) -> dict[str, Any]:
    return described(choice, ["indices", "settings", "proven"])


def described(choice: Choice | Schedule, own: list[str]) -> dict[str, Any]:
    """With those of its own fields, and the ones that both kinds have."""
    plain = *own, "score", "error", "gain", "blind", "unlearnable"
    return {
        **{name: getattr(choice, name) for name in plain},
        "experiments": [written_experiment(experiment) for experiment in choice.experiments],
        "before": {name: asdict(fold) for name, fold in choice.before.items()},
        "after": {name: asdict(fold) for name, fold in choice.after.items()},
    }


def written_experiment(experiment: Experiment) -> dict[str, Any]:
    """With the keys of a study's [[earlier]], where it can go once it has been run."""
    inputs = {name: written(signal) for name, signal in experiment.inputs.items()}
    observe = written_view(experiment.observe)
    return {
        "times": experiment.times,
        "cells": experiment.cells,
        "observe": observe,
        "inputs": inputs,
    }
