"""The device and the processes of a run of the command."""

import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from fsptorch.engine.devices import as_device
from fsptorch.errors import InputError


@dataclass(frozen=True)
class Launch:
    """Where this process works.

    Attributes:
        device: Its device.
        group: The processes that torchrun started, or None.
    """

    device: torch.device
    group: Any = None

    @property
    def leads(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.group is None or self.group.rank() == 0

    def __str__(self) -> str:
        if self.device.type == "cuda":
            place = f"the GPU {self.device} ({torch.cuda.get_device_name(self.device)})"
        else:
            place = f"the CPU, {torch.get_num_threads()} thread(s)"
        return place + (f", as one of {self.group.size()} processes" if self.group else "")


def alone(name: str) -> Launch:
    """On the named device, or for "auto" on a GPU if there is one."""
    return Launch(as_device(_named(name)))


def _named(name: str) -> str:
    if name != "auto":
        return name
    return "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def launch(name: str) -> Iterator[Launch]:
    """Likewise, and join torchrun's processes."""
    name = _named(name)
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield alone(name)
        return
    if name.startswith("cuda:") and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise InputError(f'every process would take "{name}". Use --device cuda for one card each.')
    device = as_device(f"cuda:{os.environ['LOCAL_RANK']}" if name == "cuda" else name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Gloo carries the messages even between GPUs: it notices a lost process at once.
    # So a process that is only slow may be waited for.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    # Optimisers import this, and its default arguments would then hold the group for good.
    import_module("torch.distributed.nn")
    dist.init_process_group(backend, timeout=timedelta(days=1))
    try:
        yield Launch(device, dist.group.WORLD)
    finally:
        dist.destroy_process_group()
        # Gloo's threads end only when the group is freed, and one that outlives the interpreter
        # can abort it. An error's traceback holds the group in a cycle.
        atexit.register(gc.collect)
