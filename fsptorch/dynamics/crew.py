"""Who solves the groups of samples: this process alone, or several through torch.distributed."""

import itertools
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fsptorch.engine.operator import Ints
from fsptorch.errors import Error, InputError, LimitError, LostProcessError

_ALL_TAKEN = 10**12


class Crew:
    """One process. Groups are handed out in turn, so whoever is free takes the next."""

    size, rank = 1, 0

    @property
    def leads(self) -> bool:
        """Whether this is the first process."""
        return self.rank == 0

    def begin(self, job: str, groups: list[Ints]) -> list[Ints]:
        """Start a job that the text identifies, and agree on its groups."""
        self._counter = itertools.count()
        return groups

    def claim(self) -> int:
        """The number of a group that nobody has taken."""
        return next(self._counter)

    def gather(self, value: Any) -> list[Any]:
        """Each process's value."""
        return [value]

    def add_up(self, result: Tensor) -> None:
        """Replace each process's tensor by the sum of them all."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """Inside, an error in one process is raised in all. Gather before leaving."""
        yield


class Ranks(Crew):
    """The processes of a torch.distributed group, all of which make the same call."""

    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise InputError(
                f"group must be a process group, such as torch.distributed.group.WORLD, "
                f"not {group!r:.80}."
            )
        self._group, self._key, self._told = group, "", False
        # The public `get_group_store` is newer than the oldest torch that is supported.
        self._store = dist.distributed_c10d._get_process_group_store(group)
        self.size, self.rank = dist.get_world_size(group), dist.get_rank(group)

    def begin(self, job: str, groups: list[Ints]) -> list[Ints]:
        """Start a job that the text identifies, and agree on its groups."""
        jobs, cuts, keys = zip(*self.gather((job, groups, uuid.uuid4().hex)), strict=True)
        if len(set(jobs)) > 1:
            self._told = True
            raise InputError("the processes were given different models, designs or priors.")
        self._key = f"fsptorch/{keys[0]}"
        return max(cuts, key=len)

    def claim(self) -> int:
        """The number of a group that nobody has taken."""
        with _contact():
            return self._store.add(self._key, 1) - 1

    def gather(self, value: Any) -> list[Any]:
        """Each process's value. If one of them is an error, that is raised."""
        values: list[Any] = [None] * self.size
        with _contact():
            dist.all_gather_object(values, value, self._group)
        for each in values:
            if isinstance(each, Error):
                self._told = True
                raise each
        return values

    def add_up(self, result: Tensor) -> None:
        """Replace each process's tensor by the sum of them all."""
        self.gather(None)  # Hears of an error in another process.
        with _contact():
            dist.all_reduce(result, group=self._group)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Inside, an error in one process is raised in all. Gather before leaving."""
        try:
            yield
        except Error as error:
            if self._told or isinstance(error, LostProcessError):
                raise
            if self._key:
                with _contact():
                    self._store.add(self._key, _ALL_TAKEN)
            self.gather(error)


def _raise(sample: int, error: LimitError) -> None:
    raise error


@dataclass(frozen=True)
class Listeners:
    """Who hears of a sweep over the samples.

    Attributes:
        progress: Told about how many samples have finished.
        failed: Told of a sample that passes a limit. By default that ends the sweep.
        crew: The processes that share the samples.
    """

    progress: Callable[[int], object] = field(default=lambda count: None)
    failed: Callable[[int, LimitError], None] = field(default=_raise)
    crew: Crew = field(default_factory=Crew)


@contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostProcessError(
            f"another process stopped or cannot be reached, so there is no result. ({error})"
        ) from None
