"""Where the work is done, and how much of it is held at once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fsptorch.errors import InputError, LimitError

Device = torch.device | str | None

_CPU_MEMORY = 4 * 2**30
_CPU_BLOCK = 250_000  # Enough to amortise Python, and small enough to stay near the cache.
_GPU_BLOCK = 16_000_000  # Enough to fill a large card. More would only widen the shared state set.
_GPU_WORKERS = 4  # While one waits for the card, the others do the host's part of their steps.
_COPIES = 100  # Of a block's z that a step holds at its peak, with all its outputs.


def as_device(device: Device, values: Iterable[Any] = ()) -> torch.device:
    """The named device; else that of the tensors among the values; else torch's default."""
    if device is None:
        found = {value.device for value in values if isinstance(value, torch.Tensor)}
        cards = found - {torch.device("cpu")}
        if len(cards) > 1:
            names = " and ".join(sorted(map(str, cards)))
            raise InputError(f"the tensors are on {names}. Say where to work with `device`.")
        device = (cards or found or {torch.get_default_device()}).pop()
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise InputError(f'device must be "cpu", "cuda" or "cuda:N", not "{device}".')
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        reason = f"torch finds {torch.cuda.device_count()} GPU(s)"
        if not torch.backends.cuda.is_built():
            reason = f"torch {torch.__version__} is built without CUDA"
        raise InputError(f'device "{chosen}" is not available: {reason}. Use the device "cpu".')
    return chosen


def rows_of(tensor: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """`tensor[rows]` for rows that ascend, in a fraction of the time. All of them are no copy."""
    if len(rows) == tensor.shape[0]:
        return tensor
    return tensor.index_select(0, torch.from_numpy(rows).to(tensor.device))


@contextmanager
def within_memory() -> Iterator[None]:
    """A failed allocation inside is a `LimitError`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_cpu = type(error) is RuntimeError and "allocate memory" in str(error)  # Torch's words.
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        raise LimitError(
            "the memory ran out. Ask for less at once, lower the method's `memory`, or, for a "
            "model with many species, use moments."
        ) from None


@dataclass(frozen=True)
class Budget:
    """The share of the working memory that each piece of work may use.

    Attributes:
        workers: How many pieces run at once.
        room: The bytes of each.
        block: The numbers in the z of each.
    """

    workers: int
    room: float
    block: int

    @classmethod
    def of(cls, device: torch.device, memory: float | None) -> "Budget":
        """Divide that many bytes: by default 4 GiB, or half of what a GPU has free."""
        if device.type == "cpu":
            workers, block = torch.get_num_threads(), _CPU_BLOCK
            memory = memory or _CPU_MEMORY
        else:
            workers, block = min(_GPU_WORKERS, torch.get_num_threads()), _GPU_BLOCK
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            memory = memory or (torch.cuda.mem_get_info(device)[0] + idle) / 2
        room = memory / workers
        return cls(workers, room, min(block, int(room / (8 * _COPIES))))
