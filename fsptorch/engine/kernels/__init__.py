"""Interchangeable bodies of the engine's inner recurrence."""

from importlib import import_module
from typing import Literal

import torch

from fsptorch.engine.kernels.recurrence import Kernel
from fsptorch.errors import InputError

KernelName = Literal["auto", "torch", "numba"]


def select(name: KernelName, device: torch.device) -> Kernel:
    """The named body, or for "auto" the fastest one that runs on the device."""
    if name == "auto":
        name = "numba" if device.type == "cpu" else "torch"
    if name == "numba" and device.type != "cpu":
        raise InputError(f'kernel "numba" runs on the CPU, not on {device}. Use kernel="auto".')
    kernel: Kernel = import_module(f"{__name__}.{name}_body").run
    return kernel
