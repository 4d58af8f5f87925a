"""Rates that differ between cells. Each setting is a number, or an expression in the parameters."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar, Literal, get_args

from fsptorch.errors import InputError, located, unknown
from fsptorch.model.expression import Expression
from fsptorch.model.values import as_expression

Law = Literal["gamma", "lognormal"]


@dataclass(frozen=True)
class Extrinsic:
    """A positive rate with this mean and variance over the cells."""

    mean: str | float
    variance: str | float
    KEYS: ClassVar[tuple[str, ...]] = "mean", "variance"

    def __post_init__(self) -> None:
        self.formulas  # noqa: B018  A mistake shows where it is made.

    @cached_property
    def formulas(self) -> tuple[Expression, ...]:
        """The settings, in the order of `KEYS`."""
        formulas = []
        for key in self.KEYS:
            with located(key):
                formulas.append(as_expression(getattr(self, key)))
        return tuple(formulas)

    @cached_property
    def spread(self) -> Expression:
        """The squared coefficient of variation."""
        return Expression(f"({self.formulas[1].text}) / ({self.formulas[0].text})^2")

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class CIR(Extrinsic):
    """A rate that fluctuates in each cell: da = r (μ − a) dt + s √a dW, with s² = 2 r V / μ.

    It starts in its stationary law, which is a gamma law.

    Attributes:
        reversion: r, one over its correlation time.
    """

    reversion: str | float
    KEYS: ClassVar[tuple[str, ...]] = "mean", "variance", "reversion"
    law: ClassVar[Law] = "gamma"


@dataclass(frozen=True)
class Static(Extrinsic):
    """A rate that is fixed in each cell.

    Attributes:
        law: Its distribution over the cells, "gamma" or "lognormal".
    """

    law: Law = "gamma"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.law not in get_args(Law):
            raise InputError(unknown("law", self.law, get_args(Law)))
