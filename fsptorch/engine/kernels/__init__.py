"""Interchangeable bodies of the engine's inner loops."""

from dataclasses import dataclass
from importlib import import_module
from typing import Literal, get_args

import torch

from fsptorch.engine.kernels.recurrence import Kernel
from fsptorch.engine.kernels.resolvent import Resolvent
from fsptorch.errors import InputError, unknown

KernelName = Literal["auto", "torch", "numba"]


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
    kernel: Kernel = import_module(f"{__name__}.{_on(name, device)}_recurrence").run
    return kernel


def resolvent(name: KernelName, device: torch.device) -> type[Resolvent]:
    """The named body of the implicit solve."""
    body: type[Resolvent] = import_module(f"{__name__}.{_on(name, device)}_resolvent").Body
    return body


def _on(name: KernelName, device: torch.device) -> KernelName:
    if name == "auto":
        return "numba" if device.type == "cpu" else "torch"
    if name == "numba" and device.type != "cpu":
        raise InputError(f'kernel "numba" runs on the CPU, not on {device}. Use kernel="auto".')
    return name
