"""Share the CPU's threads among nested pieces of work.

The outermost map with several items takes the threads and divides them among its workers.
Pools live for one call, so nothing is left running across a fork.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

Item = TypeVar("Item")
Result = TypeVar("Result")

_WORK_PER_THREAD = 500_000  # Rows × products that repay starting a thread.
_NAP = 1e-4  # Seconds for which a thread gives its core to one that it waits for.
_withheld: ContextVar[int] = ContextVar("withheld", default=0)
_stop_signals: ContextVar[tuple[threading.Event, ...]] = ContextVar("stop_signals", default=())


def checkpoint() -> None:
    """Give up in a worker whose caller has failed or been interrupted."""
    if any(signal.is_set() for signal in _stop_signals.get()):
        raise CancelledError


@contextmanager
def stopped_by(signal: threading.Event) -> Iterator[None]:
    """Leave the block at the first checkpoint after the signal is set."""
    token = _stop_signals.set((*_stop_signals.get(), signal))
    try:
        yield
    except CancelledError:
        if not signal.is_set():
            raise
    finally:
        _stop_signals.reset(token)


def available() -> int:
    """The threads that the caller may use."""
    return _withheld.get() or torch.get_num_threads()


@contextmanager
def withheld_from_torch() -> Iterator[None]:
    """Keep torch on one thread in the block, and its others for the work that is shared here.

    Its threads spin for milliseconds after each operation, on the cores that this work needs.
    """
    own, token = torch.get_num_threads(), _withheld.set(available())
    try:
        torch.set_num_threads(1)
        yield
    finally:
        torch.set_num_threads(own)
        _withheld.reset(token)


def parallel_map(
    work: Callable[[Item], Result], items: Sequence[Item], most: int = 1024
) -> list[Result]:
    """Apply `work` to each item on up to `available()` threads, keeping the order."""
    own, threads = torch.get_num_threads(), available()
    workers = min(threads, len(items), most)
    if workers <= 1:
        return [work(item) for item in items]
    signals = (*_stop_signals.get(), threading.Event())

    def start_worker() -> None:
        _stop_signals.set(signals)
        _withheld.set(0)
        torch.get_num_threads()  # Torch's lazy set-up of a new thread would undo the next line.
        torch.set_num_threads(threads // workers)

    pool = ThreadPoolExecutor(workers, initializer=start_worker)
    try:
        futures = [pool.submit(work, item) for item in items]
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        return [future.result() for future in futures if future in done]
    finally:
        signals[-1].set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(own)  # The workers also changed the default for new threads.


def share(work: Callable[[NDArray[np.int64]], object], loads: NDArray[np.float64]) -> None:
    """Call `work` on the numbers of the items that have a load, in equal shares among threads."""
    items = loads.nonzero()[0]
    if (parts := shares(len(items), loads.sum() / max(len(items), 1))) == 1:
        work(items)
    else:
        place = (loads.cumsum() - loads / 2)[items] * parts // loads.sum()
        parallel_map(work, [items[place == each] for each in np.unique(place)])


def shares(size: int, load: float) -> int:
    """How many threads it pays to use on so many items, each of which has that load."""
    return max(1, min(available(), size, int(size * load // _WORK_PER_THREAD)))


def in_ranges(work: Callable[[int, int], Result], size: int, load: float) -> list[Result]:
    """Call `work(start, stop)` on a range of the items for each of those threads."""
    if (parts := shares(size, load)) == 1:
        return [work(0, size)]
    return parallel_map(lambda n: work(size * n // parts, size * (n + 1) // parts), range(parts))


def in_step(work: Callable[[int, int], object], parts: int, turns: int) -> None:
    """Call `work(part, turn)` on a thread for each part. A turn waits for the one before.

    Work that cannot go on until other parts do returns true, and is called again.
    """
    barrier = threading.Barrier(parts)

    def own(part: int) -> None:
        try:
            for turn in range(turns):
                checkpoint()
                while work(part, turn) and not barrier.broken:
                    time.sleep(_NAP)
                barrier.wait()
        except threading.BrokenBarrierError:  # Another part has the reason.
            pass
        finally:
            barrier.abort()

    with ThreadPoolExecutor(parts - 1) as pool:
        try:
            others = [pool.submit(own, part) for part in range(1, parts)]
            own(0)
        finally:  # Ctrl-C may come before this thread has begun its part.
            barrier.abort()
    for other in others:
        other.result()
