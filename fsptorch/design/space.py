"""The experiments that could be run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from inspect import signature
from itertools import islice, product
from math import prod
from typing import Any

from fsptorch.errors import InputError, LimitError, located
from fsptorch.protocol.experiment import Experiment

MAX_DESIGNS = 200_000
Settings = Mapping[str, Any]


class Space(Sequence[Experiment]):
    """A list of experiments, each with the settings that name it.

    Attributes:
        settings: For each experiment, the value of each design variable.
    """

    def __init__(self, designs: Iterable[tuple[Settings, Experiment]]) -> None:
        pairs = list(islice(designs, MAX_DESIGNS + 1))
        check_size(len(pairs))
        self.settings = [settings for settings, _ in pairs]
        self._experiments = [experiment for _, experiment in pairs]

    def __len__(self) -> int:
        return len(self._experiments)

    def __getitem__(self, index: Any) -> Any:
        return self._experiments[index]

    def __repr__(self) -> str:
        variables = dict.fromkeys(name for settings in self.settings for name in settings)
        return f"{len(self):,} designs over {', '.join(variables)}"


class Grid(Space):
    """Every combination of some design variables.

    Args:
        build: Makes the experiment from the variables, given by name; None leaves it out.
        **axes: The values of each variable.
    """

    def __init__(self, build: Callable[..., Experiment | None], /, **axes: Iterable[Any]) -> None:
        if not callable(build):
            raise InputError(f"Grid takes a function that makes an experiment, not {build!r:.80}.")
        try:
            signature(build).bind(**axes)
        except TypeError as error:
            raise InputError(f"the grid's variables do not suit its function: {error}.") from None
        values = {name: _axis(name, axis) for name, axis in axes.items()}
        check_size(prod(map(len, values.values())))
        super().__init__(_combinations(build, values))


def as_space(designs: Any) -> Space:
    """From a grid, a list of experiments, a dictionary of named ones, or just one."""
    if isinstance(designs, Space):
        return designs
    if isinstance(designs, Mapping):
        return Space(({"name": name}, experiment) for name, experiment in designs.items())
    listed = designs if isinstance(designs, Iterable) else [designs]
    return Space(({"design": index}, experiment) for index, experiment in enumerate(listed))


def check_size(designs: int) -> None:
    """Refuse an empty space, or one past the limit."""
    if not designs:
        raise InputError("there is no design to choose from.")
    if designs > MAX_DESIGNS:
        raise LimitError(
            f"{designs:,} designs or more pass the limit of {MAX_DESIGNS:,}. "
            "Start with a coarser grid, then refine it around the best."
        )


def describe(settings: Settings) -> str:
    """The settings as "beta = 2, dt = 3"."""
    return ", ".join(
        f"{name} = {value:.5g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in settings.items()
    )


def _axis(name: str, axis: Any) -> list[Any]:
    if isinstance(axis, range) and axis:
        check_size(axis.index(axis[-1]) + 1)  # It can be too long for `len`.
    values = axis.tolist() if hasattr(axis, "tolist") else axis
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f'grid variable "{name}" must be a list of values, not {axis!r:.80}.')
    return list(islice(values, MAX_DESIGNS + 1))


def _combinations(
    build: Callable[..., Experiment | None], axes: Mapping[str, list[Any]]
) -> Iterator[tuple[Settings, Experiment]]:
    for values in product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        with located(f"design {describe(settings)}".rstrip()):
            experiment = build(**settings)
        if experiment is not None:
            yield settings, experiment
