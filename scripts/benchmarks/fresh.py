"""Measurements that need a process of their own. Each prints its figures as JSON."""

import json
import re
import time
from pathlib import Path

import torch


def first_fim() -> None:
    """From before the import to the first Fisher matrix."""
    began = time.perf_counter()
    import fsptorch as ft

    model = ft.Model([" -> RNA; k", "RNA -> ; g * RNA"], {"k": 20, "g": 1})
    ft.fisher(model, ft.Experiment([1, 5], 100, ["RNA"]))
    _report(began)


def rank_toggle(samples: int, threads: int) -> None:
    """The toggle study, with the kernels loaded."""
    import fsptorch as ft
    from scripts.benchmarks.systems import toggle_study

    torch.set_num_threads(threads)
    study = toggle_study()
    ft.fisher(study.model, study.designs[0])
    began = time.perf_counter()
    ft.rank(study.model, study.designs, study.prior, criterion=ft.E(), samples=samples)
    _report(began)


def sweep_bursting(samples: int) -> None:
    """The bursting gene's four parameters under a few designs."""
    import fsptorch as ft
    from tests.catalogue import telegraph

    model = telegraph()
    theta = ft.Prior({name: ft.lognormal(value, 2) for name, value in model.parameters.items()})
    designs = [ft.Experiment([dt, 2 * dt, 3 * dt], 1000, ["RNA"]) for dt in (2, 6, 18)]
    ft.fisher(model, designs, theta.sample(64))
    began = time.perf_counter()
    ft.fisher(model, designs, theta.sample(samples))
    _report(began)


def _report(began: float) -> None:
    seconds = time.perf_counter() - began
    # Linux's own count, since `ru_maxrss` starts from that of the parent process.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    print(json.dumps({"seconds": seconds, "peak": peak / 2**20}))
