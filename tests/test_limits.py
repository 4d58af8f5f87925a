"""Past a limit the refusal is clear, within a cap on memory; and the package is a good guest."""

import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.stats import poisson

import fsptorch as ft
from fsptorch.engine.kernels import numba_recurrence
from fsptorch.fsp import block
from fsptorch.fsp.forecast import forecast
from fsptorch.fsp.states import StateSet
from tests.catalogue import telegraph
from tests.conftest import ROOT

HOPELESS = {
    "X -> 2 X; k * X": ["solve", "fisher", "stationary"],
    "X -> 2 X; k * X * (1 + sin(t) / 2)": ["solve"],
    "2 X -> 3 X; k * X * X": ["solve", "sample_paths"],
    " -> X; 1e12 * k": ["solve", "fisher", "stationary", "sample_paths"],
    " -> X; k * 9^9^9": ["solve", "fisher", "stationary", "sample_paths"],
}
CAPPED = f"""
import resource
import fsptorch as ft

resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
for reaction, calls in {HOPELESS}.items():
    model = ft.Model([reaction, "X -> ; X / 10"], dict(k=1), initial=dict(X=2))
    for call in calls:
        try:
            getattr(ft, call)(model, *[ft.Experiment([100], 1, ["X"])] * (call != "stationary"))
        except ft.Error as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_hopeless_models_are_refused_before_the_memory_runs_out():
    done = subprocess.run([sys.executable, "-c", CAPPED], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    refusals = done.stdout.splitlines()
    assert len(refusals) == sum(map(len, HOPELESS.values()))
    assert all(re.search("the limit|max_events|without bound|is inf", line) for line in refusals)
    assert "memory ran out" not in done.stdout


def test_many_scarce_species_are_foreseen_to_pass_the_limit_without_overstating():
    changes = np.vstack([np.eye(12), -np.eye(12)])
    path = forecast(np.zeros(12), changes, lambda _, x: np.hstack([2 + 0 * x, x]), 20)
    assert (
        ft.FSP().max_states
        < max(states for _, states, _ in path)
        < np.exp(12 * poisson(2).entropy())
    )


@pytest.mark.parametrize("axes", [[range(1000)] * 4, [range(10**12), [1], [1], [1]]])
def test_a_grid_of_1e12_designs_is_refused_unbuilt(axes):
    with pytest.raises(ft.LimitError, match="1,000,000,000,000 designs"):
        ft.Grid(lambda a, b, c, d: pytest.fail("built"), **dict(zip("abcd", axes, strict=True)))


ONCE = ft.Experiment([1], 1, ["RNA"])
DEAR = ft.Replicates({"k_r": 0.1}, cost=1, budget=1e30)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ft.Experiment([1], 1e308), "cells pass the limit"),
        (lambda: ft.allocate(telegraph(), ONCE, cells=10**30), r"1e\+30 cells pass the limit"),
        (lambda: ft.allocate(telegraph(), ONCE, fold={"k_r": 1 + 1e-9}, free=["k_r"]), "limit"),
        (lambda: ft.Lab(9, ["RNA"], cells=10**30), "cells: .* pass the limit"),
        (lambda: ft.Lab(9, ["RNA"], budget=100, cell_cost=1e-30), "budget: .* pass the limit"),
        (lambda: ft.search(telegraph(), ft.Plate(4, 10**30, ["RNA"], [1])), "pass the limit"),
        (lambda: ft.rank(telegraph(), ONCE, replicates=DEAR), "budget: .* pass the limit"),
        (lambda: ft.rank(telegraph(), itertools.repeat(ONCE)), "limit of 200,000"),
        (lambda: ft.Grid(lambda a: ONCE, a=itertools.count()), "limit of 200,000"),
        (lambda: ft.Grid(lambda a: ONCE, a=range(10**30)), "limit of 200,000"),
        (lambda: ft.fisher(telegraph(), range(10**30)), "expected an ft.Experiment"),
    ],
)
def test_absurd_numbers_in_a_design_are_refused(call, message):
    with pytest.raises(ft.Error, match=message):
        call()


def test_huge_requests_are_refused_unbuilt():
    model, experiment, many = telegraph(), ft.Experiment([1], 1, ["RNA"]), torch.ones(10**5)
    with pytest.raises(ft.LimitError, match=r"\(100000, 100000\)"):
        ft.solve(model, experiment, {"k_r": many[:, None], "gamma": many})
    with pytest.raises(ft.Error, match="datasets"):
        ft.simulate(model, experiment, datasets=10**8)
    found = ft.fit(model, ft.simulate(model, experiment), free=["k_r"], starts=1, iterations=1)
    with pytest.raises(ft.LimitError, match="chains pass"):
        ft.sample_posterior(found, draws=10**6, chains=10**4)


def test_a_halo_of_many_species_counts_toward_the_limit():
    names = [f"S{n}" for n in range(12)]
    steps = [f"{a} -> {b}; {a}" for a, b in zip(names, [*names[1:], ""], strict=True)]
    sizes = []
    with pytest.raises(ft.LimitError, match="use moments"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(block, "StateSet", lambda *a: sizes.append(StateSet(*a)) or sizes[-1])
        ft.solve(
            ft.Model([" -> S0; 3", *steps]), ft.Experiment([5]), method=ft.FSP(max_states=70_000)
        )
    assert 0 < max(len(each.states) for each in sizes) < 200_000


def test_a_failed_allocation_is_a_limit(monkeypatch):
    monkeypatch.setattr("fsptorch.fsp.sweep.Walk.run", lambda _: torch.empty(2**50))
    with pytest.raises(ft.LimitError, match="memory ran out"):
        ft.solve(telegraph(), ft.Experiment([1]))


def test_calls_from_several_threads_give_what_they_give_alone(threads):
    threads(2)
    model, experiment = telegraph(), ft.Experiment([5, 30], 100, ["RNA"])
    data = ft.simulate(model, experiment)

    def work(rate):
        theta = {"k_r": [rate, rate + 0.5]}
        return [
            ft.fisher(model, experiment, theta),
            ft.fisher(model, experiment, theta, method=ft.SampleMoments()),
            ft.log_likelihood(model, data, theta),
            ft.sample_paths(model, experiment, theta, paths=50)["RNA"],
        ]

    before = torch.get_num_threads()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(2, 14)))
    torch.testing.assert_close(together, [*map(work, range(2, 14))], rtol=1e-9, atol=0)
    assert torch.get_num_threads() == before


def test_ctrl_c_in_compiled_code_stays_ctrl_c(monkeypatch):
    def interrupted(*_):
        raise SystemError from KeyboardInterrupt()

    monkeypatch.setattr("fsptorch.fsp.paths._spread", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ft.solve(telegraph(), ft.Experiment([1]))


@pytest.mark.parametrize("samples", [1, 8])
def test_ctrl_c_stops_every_thread_in_the_middle_of_a_step(samples, threads, monkeypatch):
    threads(2)
    calls, advance = [], numba_recurrence._advance

    def interrupted(*arguments):
        if threading.current_thread() is not threading.main_thread():
            calls.append(None)
            if len(calls) == 3:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        advance(*arguments)

    monkeypatch.setattr(numba_recurrence, "_advance", interrupted)
    monkeypatch.setattr(numba_recurrence, "_TIME_PER_THREAD", 50)
    monkeypatch.setattr(numba_recurrence, "_WORK_PER_CALL", 1)
    method, theta = ft.FSP(integrator=ft.Uniformization()), {"k_r": [5.0] * samples}
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        ft.solve(telegraph(), ft.Experiment([1e4]), theta, method=method)
    for thread in set(threading.enumerate()) - before:  # One that was just starting.
        thread.join()
    assert len(calls) < 20_000  # The first sample alone would take ten times as many.


def test_an_installation_that_cannot_be_written_to(tmp_path):
    package = shutil.copytree(
        ROOT / "fsptorch", tmp_path / "fsptorch", ignore=shutil.ignore_patterns("__pycache__")
    )
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()  # A file in its place stops even root.
    code = """if True:
        import numpy as np
        from fsptorch import *
        from fsptorch.engine import weights
        poisson = weights.series_weights(np.ones(1), np.zeros(1), np.array([30]))
        print(weights.__file__, poisson[0, 0])
    """
    home = {"HOME": str(tmp_path / "home"), "PATH": os.environ["PATH"]}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=home, capture_output=True, text=True
    )
    assert done.stdout.startswith(f"{package / 'engine' / 'weights.py'} 0.367879"), done.stderr
    assert list((tmp_path / "home").rglob("*.nbi"))
