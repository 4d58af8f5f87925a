"""A measured figure, and how one is timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    """One measured figure, and whether it reaches its target."""

    name: str
    figure: str
    target: str
    reached: bool
    detail: str

    def __str__(self) -> str:
        verdict = "reached" if self.reached else "MISSED"
        return f"{self.name:22} {self.figure:>10}  {verdict:7} {self.target:8} {self.detail}"


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = call()
    return time.perf_counter() - began, result
