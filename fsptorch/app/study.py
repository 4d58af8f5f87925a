"""A study file, turned into the objects that the Python interface takes."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fsptorch.app.beliefs import read_prior, read_start
from fsptorch.app.designs import Template, design_space
from fsptorch.app.schema import (
    DesignSection,
    MethodSection,
    ModelSection,
    SearchSection,
    StudyFile,
    explain,
    read_toml,
)
from fsptorch.design.rank import rank
from fsptorch.design.ranking import MAX_EXPERIMENTS, Ranking
from fsptorch.design.space import Space
from fsptorch.dynamics.setup import Method
from fsptorch.engine.automatic import Automatic
from fsptorch.engine.rational import ShiftInvert
from fsptorch.engine.runge_kutta import Torchdiffeq
from fsptorch.engine.series import Chebyshev, Uniformization
from fsptorch.errors import InputError, located, unknown
from fsptorch.fsp.method import FSP
from fsptorch.information.criteria import A, Criterion, D, Ds, E
from fsptorch.model.extrinsic import CIR, Static
from fsptorch.model.network import Model
from fsptorch.model.prior import Prior
from fsptorch.model.reporter import dual_reporter
from fsptorch.model.start import Stationary
from fsptorch.model.values import as_whole
from fsptorch.moments.method import LNA, Gaussian, SampleMoments
from fsptorch.planning.find import search
from fsptorch.planning.lab import Flashes, Lab, Plate, Switch
from fsptorch.planning.schedule import Schedule
from fsptorch.planning.strategies import Annealing, Sequential
from fsptorch.protocol.experiment import Experiment


@dataclass(frozen=True)
class Study:
    """What a study file says.

    Attributes:
        file: Its tables, with defaults filled in.
    """

    title: str
    file: StudyFile
    model: Model
    prior: Prior
    designs: Space | Lab | Plate
    earlier: list[Experiment]
    criterion: Criterion
    method: Method

    @classmethod
    def read(cls, path: Path, seed: int | None = None, samples: int | None = None) -> "Study":
        """Read and check the file. Paths in it start from its folder. The arguments override it."""
        try:
            file = StudyFile.model_validate(read_toml(path))
        except ValidationError as error:
            raise explain(error) from None
        file.seed = file.seed if seed is None else seed
        file.design.samples = file.design.samples if samples is None else samples
        with located("model"):
            model = _model(file.model, path.parent)
        with located("design"):
            criterion = _criterion(file.design)
            as_whole(file.design.choose, "choose", 1, MAX_EXPERIMENTS)
        with located("method"):
            method = _method(file.method)
        with located("earlier"):
            earlier = [Template(section, [], path.parent)() for section in file.earlier]
        prior = read_prior(file.prior, list(model.parameters), path.parent)
        designs = _designs(file, path.parent)
        return cls(file.title or path.stem, file, model, prior, designs, earlier, criterion, method)

    def _arguments(self) -> dict[str, Any]:
        shared = self.file.design.model_dump(include={"free", "log", "add_prior", "samples"})
        own = {name: getattr(self, name) for name in ("prior", "criterion", "earlier", "method")}
        return shared | own | {"seed": self.file.seed}

    def rank(self, **options: Any) -> Ranking:
        """Score the listed designs. The options are further arguments of `rank`."""
        return rank(self.model, self.designs, **self._arguments(), **options)

    def search(self, **options: Any) -> Schedule:
        """Search the lab or the plate. The options are further arguments of `search`."""
        assert isinstance(self.designs, Lab | Plate)
        settings = (self.file.search or SearchSection()).model_dump(exclude_none=True)
        if {"strategy", "chains"} & settings.keys():
            kind = Sequential if settings.get("strategy") == "Sequential" else Annealing
            settings["strategy"] = kind(settings.pop("chains", None))
        return search(self.model, self.designs, **self._arguments(), **settings, **options)


def _designs(file: StudyFile, folder: Path) -> Space | Lab | Plate:
    if sum(map(bool, [file.experiment, file.lab, file.plate])) != 1:
        raise InputError("say what can be run with just one of [experiment], [lab] and [plate].")
    if file.experiment:
        if file.search:
            raise InputError("[search] needs a [lab] or a [plate], in place of [experiment].")
        return design_space(file.experiment, file.design.grid, folder)
    if file.design.grid or file.design.choose != 1:
        raise InputError("design: `grid` and `choose` go with [experiment]. Remove them.")
    if file.plate:
        with located("plate"):
            return Plate(**file.plate.model_dump())
    assert file.lab
    settings = file.lab.model_dump(exclude_none=True)
    for name, given in file.lab.inputs.items():
        with located(f"lab.inputs.{name}"):
            settings["inputs"][name] = _built(Flashes if "half_life" in given else Switch, given)
    with located("lab"):
        return Lab(**settings)


def _model(section: ModelSection, folder: Path) -> Model:
    arguments = section.model_dump(exclude={"initial", "dual_reporter"})
    for name, law in section.extrinsic.items():
        with located(f"extrinsic.{name}"):
            kind = Static if law.reversion is None else CIR
            arguments["extrinsic"][name] = _built(kind, law.model_dump(exclude_none=True))
    start = section.initial
    resting = start == "stationary" or (isinstance(start, dict) and "stationary" in start)
    if resting and not (len(start) == 1 and isinstance(start["stationary"], dict | str)):
        raise InputError(
            "initial: write { stationary = {} }, with any counts inside, "
            "as in { stationary = { G_off = 1 } }."
        )
    start = start["stationary"] if resting else start
    if isinstance(start, str):
        species = Model(**arguments).species
        with located(f"initial, {start}"):
            start = read_start(folder / start, species)
    model = Model(**arguments, initial=Stationary(start) if resting else start)
    return dual_reporter(model, section.dual_reporter.shared) if section.dual_reporter else model


def _built(kind: Any, settings: dict[str, Any]) -> Any:
    """Refuse a setting that would be ignored."""
    known = [field.name for field in fields(kind)]
    for key in sorted(settings.keys() - {*known}):
        raise InputError(f"{kind.__name__} takes no `{key}`: {unknown('key', key, known)}")
    return kind(**settings)


def _criterion(section: DesignSection) -> Criterion:
    if (section.criterion == "Ds") != (section.interest is not None):
        raise InputError(
            'criterion = "Ds" and `interest`, the parameters that matter, go together.'
        )
    if section.interest is not None:
        return Ds(section.interest, average=section.average)
    criteria: dict[str, type[D | A | E]] = {"D": D, "A": A, "E": E}
    return criteria[section.criterion](average=section.average)


def _method(section: MethodSection) -> Method:
    methods = FSP, SampleMoments, Gaussian, LNA
    integrators = Automatic, Chebyshev, ShiftInvert, Uniformization, Torchdiffeq
    named = {kind.__name__: kind for kind in (*methods, *integrators)}
    settings = section.model_dump(exclude_none=True)
    if section.integrator:
        settings["integrator"] = named[section.integrator]()
    return _built(named[settings.pop("name")], settings)
