"""The keys of a study file. Their values are checked by the objects that they go to."""

import tomllib
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from fsptorch.errors import InputError, unknown
from fsptorch.files import read_text

_Tables = BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)
_Named = BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)
_Texts = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Section(BaseModel):
    """A TOML table that takes no other keys than its fields."""

    # By default, an infinity in a field of any type would be dumped as None.
    model_config = ConfigDict(
        extra="forbid", strict=True, defer_build=True, ser_json_inf_nan="constants"
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
        return table

    @classmethod
    def checked(cls, table: Any) -> Self:
        """From a user's table. The first thing that is wrong is raised, with its place."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            raise _explained(error) from None


class ExtrinsicSection(Section):
    """The arguments of `CIR` if it has a reversion, and else of `Static`."""

    mean: Any
    variance: Any
    reversion: Any = None
    law: str | None = None


class DualSection(Section):
    """The arguments of `dual_reporter`."""

    shared: _Texts = []


class ModelSection(Section):
    """[model]: the arguments of `Model`. `initial` may name a file."""

    reactions: list[str] | None = None
    sbml: str | None = None
    antimony: str | None = None
    molecules: float | None = None
    events: list[dict[str, Any]] = []
    parameters: dict[str, float] = {}
    inputs: dict[str, float] = {}
    definitions: dict[str, Any] = {}
    odes: dict[str, Any] = {}
    extrinsic: dict[str, ExtrinsicSection] = {}
    dual_reporter: DualSection | None = None
    initial: Any = None
    time_unit: str | None = None


class ExperimentSection(Section):
    """[experiment] or [[earlier]]: the arguments of `Experiment`. Numbers may be expressions."""

    name: str | None = None
    times: Any
    cells: Any = None
    observe: Any = []
    inputs: dict[str, Any] = {}


class DesignSection(Section):
    """[design]: the arguments of `rank`, the grid, and how many experiments to choose."""

    criterion: Literal["D", "A", "E", "Ds"] = "D"
    interest: _Texts | None = None
    average: Any = "default"
    free: _Texts | None = None
    log: bool = True
    add_prior: bool | None = None
    samples: int | None = None
    choose: int = 1
    grid: dict[str, Any] = {}


class MethodSection(Section):
    """[method]: which one, and its arguments."""

    name: Literal["FSP", "SampleMoments", "Gaussian", "LNA"] = "FSP"
    tolerance: float | None = None
    closure: str | None = None
    order: int | None = None
    means_only: bool | None = None
    integrator: (
        Literal["Automatic", "Chebyshev", "ShiftInvert", "Uniformization", "Torchdiffeq"] | None
    ) = None
    max_states: float | None = None
    max_work: float | None = None
    memory: float | None = None


class RangeSection(Section):
    """A grid variable's values, from `start` to `stop` inclusive."""

    start: float
    stop: float
    step: float | None = None
    count: int | None = None
    log: bool = False


class LabSection(Section):
    """[lab]: the arguments of `Lab`. An input with a half-life is `Flashes`, else a `Switch`."""

    horizon: float
    observe: Any
    inputs: dict[str, dict[str, Any]] = {}
    step: float | None = None
    samples: int | None = None
    spacing: float | None = None
    hours: Any = None
    cells: float | None = None
    budget: float | None = None
    sample_cost: float | None = None
    cell_cost: Any = None
    experiments: int | None = None


class PlateSection(Section):
    """[plate]: the arguments of `Plate`."""

    wells: int
    cells: float
    observe: Any
    times: Any
    doses: dict[str, Any] = {}
    controls: list[dict[str, float]] = []


class SearchSection(Section):
    """[search]: the arguments of `search` and of its strategy."""

    strategy: Literal["Annealing", "Sequential"] | None = None
    chains: int | None = None
    seconds: float | None = None
    steps: int | None = None
    jitter: float = 0.0


class ConditionSection(Section):
    """What was done to the cells of one condition."""

    inputs: dict[str, Any] = {}
    observe: Any = []


class DataSection(Section):
    """[data]: the arguments of `read_cells`."""

    file: str
    time: str | float | None = None
    counts: Any = None
    intensities: Any = None
    wide: str | None = None
    where: dict[str, Any] = {}
    inputs: dict[str, Any] = {}
    condition: str | None = None
    experiments: dict[str, ConditionSection] | None = None
    replicate: str | None = None
    detectors: dict[str, Any] = {}
    sheet: str | None = None


class FitSection(Section):
    """[fit]: the arguments of `fit`, and which parameters get a `profile`."""

    free: _Texts | None = None
    bounds: dict[str, Any] | None = None
    starts: Any = None
    outliers: float | None = None
    iterations: int | None = None
    seconds: float | None = None
    profile: Any = False


class PosteriorSection(Section):
    """[posterior]: the arguments of `sample_posterior`."""

    draws: int | None = None
    chains: int | None = None
    warmup: int | None = None
    seconds: float | None = None


class ReplicatesSection(Section):
    """[replicates]: the arguments of `Replicates`."""

    spread: dict[str, float]
    cost: float | None = None
    budget: float | None = None


class SimulateSection(Section):
    """[simulate]: how `simulate` and `validate` draw cells, and how many data sets the latter."""

    method: Literal["FSP", "Gillespie", "Gaussian", "LNA"] | None = None
    datasets: int = 200


class StudyFile(Section):
    """The whole file."""

    title: str | None = None
    seed: int = 0
    model: ModelSection
    prior: dict[str, Any] = {}
    experiment: Annotated[list[ExperimentSection], _Tables] = []
    lab: LabSection | None = None
    plate: PlateSection | None = None
    search: SearchSection | None = None
    earlier: Annotated[list[ExperimentSection], _Tables] = []
    data: Annotated[list[DataSection], _Tables] = []
    fit: FitSection = FitSection()
    posterior: PosteriorSection | None = None
    replicates: ReplicatesSection | None = None
    simulate: SimulateSection = SimulateSection()
    design: DesignSection = DesignSection()
    method: Annotated[MethodSection, _Named] = MethodSection()


def read_toml(path: Path) -> dict[str, Any]:
    """The file's tables."""
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not valid TOML: {error}.") from None


def built(kind: Any, settings: dict[str, Any]) -> Any:
    """A dataclass from a table. A setting that would be ignored is refused."""
    known = {field.name: field for field in fields(kind) if field.init}
    for key in sorted(settings.keys() - known.keys()):
        raise InputError(f"{kind.__name__} takes no `{key}`: {unknown('key', key, known)}")
    for key, field in known.items():
        if key not in settings and field.default is field.default_factory is MISSING:
            raise InputError(f"{kind.__name__} needs `{key}`.")
    return kind(**settings)


def _explained(error: ValidationError) -> InputError:
    first = error.errors()[0]
    place = "".join(f" {key + 1}" if isinstance(key, int) else f".{key}" for key in first["loc"])
    if first["type"] == "value_error":
        problem = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        problem = "this is missing. Add it."
    else:
        wanted = "be a table" if first["type"] == "model_type" else first["msg"]
        problem = f"this should {wanted.removeprefix('Input should ')}, not {first['input']!r:.80}."
    return InputError(f"{place[1:]}: {problem}" if place else problem)
