"""How far a search or a sampler has come, by steps or by the clock, and its checkpoint."""

import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numba.core import event
from tqdm import tqdm

from fsptorch.errors import InputError
from fsptorch.files import drafted

FORMAT = 1
_EVERY = 5.0  # Seconds between checkpoints.
_COMPILING = event.TimingListener()
event.register("numba:compile", _COMPILING)


def clock() -> float:
    """Seconds that stand still while kernels compile, or a first run would hardly begin."""
    return time.monotonic() - (_COMPILING.duration if _COMPILING.done else 0)


class Progress:
    """A run's budget.

    Args:
        seconds: For the whole run, or None.
        path: Of the checkpoint, or None.
        identity: Tells this run from others.
        bar: Shows the share that is done.

    Attributes:
        saved: The arrays of an earlier part of this run, if there was one.
    """

    def __init__(
        self, seconds: float | None, path: Path | None, identity: str, bar: "tqdm[Any]"
    ) -> None:
        self.seconds, self.path, self.identity, self.bar = seconds or np.inf, path, identity, bar
        self.saved = self._load(path) if path and path.exists() else {}
        self._began = clock() - float(self.saved.get("elapsed", 0))
        self._due = clock() + _EVERY

    @property
    def spent(self) -> float:
        """The share of the time."""
        return (clock() - self._began) / self.seconds

    def show(self, share: float) -> None:
        """Move the bar."""
        self.bar.update(max(int(100 * min(share, 1)) - self.bar.n, 0))

    def save(self, arrays: Mapping[str, Any], now: bool = False) -> None:
        """Write the checkpoint if it is due. A kill leaves the one before."""
        if self.path is None or not (now or clock() > self._due):
            return
        known: dict[str, Any] = {
            "format": FORMAT,
            "identity": self.identity,
            "elapsed": clock() - self._began,
        }
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with drafted(self.path) as draft, draft.open("wb") as file:
                np.savez(file, **(known | dict(arrays)))
        except OSError as error:
            raise InputError(
                f"cannot write the checkpoint {self.path}: {error.strerror}."
            ) from None
        self._due = clock() + _EVERY

    def _load(self, path: Path) -> dict[str, Any]:
        try:
            with np.load(path, allow_pickle=False) as file:
                saved = dict(file)
            same = saved["format"] == FORMAT and saved["identity"] == self.identity
        except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
            raise InputError(f"{path} is not a checkpoint. Name another file.") from None
        if not same:
            raise InputError(
                f"{path} is the checkpoint of another run. Delete it, or put this one elsewhere."
            )
        return saved
