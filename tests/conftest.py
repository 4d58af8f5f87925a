import os
import signal
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # For child processes.
    torch.set_num_threads(1)
    # Numba's cache takes no lock.
    os.environ["NUMBA_CACHE_DIR"] = str(ROOT / ".pytest_cache" / f"numba-{worker}")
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
