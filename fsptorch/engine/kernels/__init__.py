"""Interchangeable bodies of the engine's inner loops."""

import os
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Literal, get_args

import torch

from fsptorch.engine.kernels.recurrence import Kernel
from fsptorch.engine.kernels.resolvent import Resolvent
from fsptorch.errors import InputError, unknown

KernelName = Literal["auto", "torch", "numba", "triton"]


@dataclass(frozen=True)
class UsesKernel:
    """The setting of an integrator that has inner loops.

    Attributes:
        kernel: Their body; "auto" is the fastest for the device.
    """

    kernel: KernelName = "auto"

    def __post_init__(self) -> None:
        if self.kernel not in get_args(KernelName):
            raise InputError(unknown("kernel", self.kernel, get_args(KernelName)))


def recurrence(name: KernelName, device: torch.device) -> Kernel:
    """The named body of the explicit recurrence."""
    kernel: Kernel = _module(f"{body(name, device)}_recurrence").run
    return kernel


def resolvent(name: KernelName, device: torch.device) -> type[Resolvent]:
    """The named body of the implicit solve."""
    name = "numba" if body(name, device) == "numba" else "torch"  # On CUDA it is all library calls.
    kind: type[Resolvent] = _module(f"{name}_resolvent").Body
    return kind


def body(name: KernelName, device: torch.device) -> KernelName:
    """The one that the name stands for on that device."""
    if name == "auto":
        return "numba" if device.type == "cpu" else "triton" if _has_triton() else "torch"
    if name == "triton" and not _has_triton():
        raise InputError('kernel "triton" needs the package triton. Install it, or use "auto".')
    home = {"numba": "cpu", "triton": "cuda"}.get(name, device.type)
    if device.type != home and not (name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        raise InputError(f'kernel "{name}" runs on {home}, not on {device}. Use kernel="auto".')
    return name


@cache
def _module(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
