"""A study's prior and start, some of which may be in tables beside it."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from inspect import signature
from pathlib import Path
from typing import Any

from torch import Tensor
from torch import distributions as dist

from fsptorch.app.saved import read_fit
from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError, located, unknown
from fsptorch.model.prior import Prior, lognormal
from fsptorch.model.start import StateTable
from fsptorch.model.values import as_tensor
from fsptorch.protocol.tables import Table


def _log_uniform(low: Tensor, high: Tensor) -> dist.Distribution:
    return dist.TransformedDistribution(dist.Uniform(low.log(), high.log()), dist.ExpTransform())


_LAWS: dict[str, Any] = {
    "lognormal": lognormal,
    "LogUniform": _log_uniform,
    **{name: getattr(dist, name) for name in ["Uniform", "Normal", "LogNormal", "Gamma", "Beta"]},
}


def read_prior(section: Mapping[str, Any], parameters: Sequence[str], folder: Path) -> Prior:
    """[prior]: for a name, or "several, names", a distribution or samples; or `table` or `fit`."""
    beliefs: dict[Any, Any] = {}
    for key, given in section.items():
        if key == "fit" and isinstance(given, str):
            with located("prior.fit"):
                beliefs |= dict(read_fit(folder / given)[0].parts)
        elif key == "table" and isinstance(given, str):
            with located(f"prior.table, {given}"):
                others = {name.strip() for other in section for name in other.split(",")}
                beliefs |= _samples(folder / given, parameters, others - {key})
        else:
            with located(f"prior.{key}"):
                names = tuple(name.strip() for name in key.split(","))
                if not isinstance(given, dict | list):
                    raise InputError(
                        f"give a belief, such as {{ median = 2, fold = 3 }}, not {given!r:.80}. "
                        "A known value belongs in model.parameters."
                    )
                if isinstance(given, list) and len(given) == 2:
                    raise InputError(
                        'for a range, write { distribution = "LogUniform", low = …, high = … }. '
                        "For just two samples, use a table."
                    )
                beliefs[names] = _law(given) if isinstance(given, dict) else given
    return Prior(beliefs)


def read_start(path: Path, species: Sequence[str]) -> StateTable:
    """A table with a column for each species that is not 0, and one of probabilities."""
    weights = [name for name in ("probability", "p") if name not in species]
    table = Table.read(path, [*species, *weights])
    for name in table.header:
        if name and name not in (*species, *weights):
            raise InputError(unknown("column", name, [*species, "probability"]))
    found = [name for name in weights if name in table.header]
    if len(found) != 1:
        raise InputError('there must be one column called "probability".')
    columns = table.numbers([*species, *found])
    probability = columns.pop(found[0])
    return StateTable(columns, probability)


def _law(given: Mapping[str, Any]) -> dist.Distribution:
    name = given.get("distribution", "lognormal")
    if not isinstance(name, str) or name not in _LAWS:
        raise InputError(unknown("distribution", name, _LAWS))
    wanted = dict(signature(_LAWS[name]).parameters)
    wanted.pop("validate_args", None)
    values = {key: as_tensor(value, key) for key, value in given.items() if key != "distribution"}
    for key in values:
        if key not in wanted:
            hint = f" For another law than {name}, add `distribution`."
            raise InputError(
                unknown("key", key, wanted) + ("" if "distribution" in given else hint)
            )
        if not values[key].isfinite().all():
            raise InputError(f"{key} must be finite.")
    for key, parameter in wanted.items():
        if key not in values and parameter.default is parameter.empty:
            raise InputError(f"{name} needs `{key}`.")
    try:
        law: dist.Distribution = _LAWS[name](**values)
    except (ValueError, RuntimeError):
        raise InputError(
            f"these are not valid settings of {name}. Widths and shapes must be positive, "
            "low below high, and lists equally long."
        ) from None
    return law


def _samples(path: Path, parameters: Sequence[str], elsewhere: set[str]) -> dict[str, Floats]:
    """The parameters' columns. Others, such as a sample number, are passed over."""
    table = Table.read(path, parameters)
    missing = {name.lower(): name for name in parameters if name not in {*table.header, *elsewhere}}
    for name in set(table.header) - set(parameters):
        stem = name.lower().split(" ")[0]
        if near := get_close_matches(stem, missing, n=1, cutoff=0.75):
            raise InputError(f'unknown column "{name}". Did you mean "{missing[near[0]]}"?')
    return table.numbers(parameters)
