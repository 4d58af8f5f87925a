"""Which single-cell experiment to run, from a stochastic reaction model.

Names load on first use, since importing torch takes seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_MODULES = {
    "errors": ["Error", "InputError", "LimitError", "ModelError"],
    "engine.automatic": ["Automatic"],
    "engine.rational": ["ShiftInvert"],
    "engine.runge_kutta": ["Torchdiffeq"],
    "engine.series": ["Chebyshev", "Uniformization"],
    "model.network": ["Model"],
    "model.prior": ["Prior", "lognormal"],
    "model.start": ["StateTable"],
    "protocol.experiment": ["Experiment"],
    "protocol.signals": ["Steps"],
    "fsp.export": ["generator"],
    "fsp.method": ["FSP"],
    "fsp.solution": ["Solution"],
    "fsp.solve": ["solve"],
    "information.criteria": ["A", "D", "Ds", "E"],
    "information.fisher": ["fisher"],
    "design.ranking": ["Ranking"],
    "design.rank": ["rank"],
    "design.space": ["Grid"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
