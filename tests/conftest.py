import os
import signal
from pathlib import Path
from tempfile import gettempdir

import pytest
import torch
from filelock import FileLock
from numba.core.caching import IndexDataCacheFile

ROOT = Path(__file__).parents[1]
# For the workers and other child processes, whose threads would wait for each other's cores.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    # The workers share numba's cache, which takes no lock.
    lock = FileLock(Path(gettempdir(), f"fsptorch-{os.environ['PYTEST_XDIST_TESTRUNUID']}.lock"))
    IndexDataCacheFile.save = lock(IndexDataCacheFile.save)
    IndexDataCacheFile.load = lock(IndexDataCacheFile.load)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore it.
CARD = "cuda" if torch.cuda.is_available() else "cpu"
if CARD == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported.


@pytest.fixture
def reference():
    """The folder of published values, which is not part of the project."""
    folder = Path(os.environ.get("FSPTORCH_REFERENCE", ROOT.parent / "shared" / "reference"))
    if not folder.is_dir():
        pytest.skip("set FSPTORCH_REFERENCE to the folder with Fox and Munsky's stored values")
    return folder


@pytest.fixture
def outside():
    """Gives a folder of other people's data, which is not part of the project."""

    def folder(name):
        path = Path(os.environ.get("FSPTORCH_DATA", ROOT.parent / "shared" / "data")) / name
        if not path.is_dir():
            pytest.skip(f"set FSPTORCH_DATA to a folder that holds {name}/")
        return path

    return folder


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=["sensitivities", "adjoint"])
def route(request, monkeypatch):
    """Each of the ways to a solution's gradient in a few parameters."""
    if request.param == "adjoint":
        monkeypatch.setattr("fsptorch.dynamics.gradient._MOST_FREE", 0)
