"""Hold every feature on a GPU against the CPU, then time the toggle study on it."""

import argparse
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import numpy as np
import torch

import fsptorch as ft
from fsptorch.engine.devices import as_device
from scripts.benchmarks import baselines, systems
from scripts.benchmarks.workloads import Row, speed_up, timed
from tests.catalogue import CATALOGUE, Exact, fim_error
from tests.device_checks import FEATURES

_SAMPLES = 100
_PATIENCE = 150  # Seconds for the study. If it would take longer, part of it is timed and scaled.
_INTEGRATORS = ft.Automatic(), ft.Chebyshev(), ft.Uniformization(), ft.ShiftInvert()


def _exact(name: str, system: Exact, device: torch.device) -> Iterator[Row]:
    on_cpu = ft.fisher(system.model, system.experiment, device="cpu")
    apart = fim_error(ft.fisher(system.model, system.experiment, device=device).cpu(), on_cpu)
    worst = max(max(system.errors(ft.FSP(integrator=each), device=device)) for each in _INTEGRATORS)
    detail = f"of the promised error; {apart:.0e} from the CPU"
    yield Row(name, f"{worst:.0e}", "1", worst < 1 and apart < baselines.PROMISE, detail)


def _feature(name: str, device: torch.device) -> Iterator[Row]:
    found, expected = FEATURES[name](device, "auto"), FEATURES[name]("cpu", "auto")
    apart = float((found.cpu() - expected).abs().max() / expected.abs().max())
    agrees = found.device.type == device.type and apart < baselines.PROMISE
    yield Row(name, f"{apart:.0e}", "1e-04", agrees, "from the CPU")


def _finished(call: Callable[[], torch.Tensor]) -> float:
    """The seconds until a call's result can be read."""
    return timed(lambda: call().flatten()[0].item())[0]


def _bandwidth(device: torch.device, rehearsal: bool) -> Iterator[Row]:
    source = torch.rand(2**20 if rehearsal else 2**28, dtype=torch.float64, device=device)
    target = torch.empty_like(source)
    copies = partial(_finished, lambda: [target.copy_(source) for _ in range(10)][-1])
    rate = 20 * source.nbytes / median(copies() for _ in range(5))
    yield Row("copy bandwidth", f"{rate / 1e9:,.0f} GB/s", "", True, "read and written")


def _study(device: torch.device, rehearsal: bool) -> Iterator[Row]:
    study = systems.toggle_study()
    designs = study.designs[:2] if rehearsal else list(study.designs)

    def rank(samples: int) -> torch.Tensor:
        options = {"criterion": ft.E(), "samples": samples, "device": device}
        return ft.rank(study.model, designs, study.prior, **options).scores

    rank(1)
    samples = 2 if rehearsal else 8
    seconds = _finished(partial(rank, samples)) * _SAMPLES / samples
    if seconds < _PATIENCE and not rehearsal:
        samples, seconds = _SAMPLES, _finished(partial(rank, _SAMPLES))
    yield Row(
        "gpu", f"{seconds:.1f} s", "15 s", seconds <= 15 or rehearsal, f"timed on {samples} samples"
    )

    theta = {name: float(values[0]) for name, values in study.prior.sample(_SAMPLES).items()}
    protocols = systems.by_protocol(designs)
    system, values = (
        systems.toggle(study.model),
        np.array([theta[n] for n in study.model.parameters]),
    )
    jobs = [system.job(values, [designs[i] for i in group]) for group in protocols]
    setting = baselines.Setting(_box(study.model, designs, theta), "dopri5", 1e-6)
    taken, theirs = baselines.batched_dopri5(jobs, setting, device)
    order = np.concatenate(protocols)
    ours, truth = (
        ft.fisher(study.model, designs, theta, device=d)[order].cpu().numpy()
        for d in (device, "cpu")
    )
    detail = (
        f"{taken:.1f} s for one sample's protocols in one batch, scaled ({setting}, "
        f"error {baselines.error(theirs * designs[0].cells[0], truth):.0e})"
    )
    ratio, error = taken * _SAMPLES / seconds, baselines.error(ours, truth)
    yield speed_up("gpu against dopri5", ratio, 0 if rehearsal else 10, error, detail)


def _box(model: ft.Model, designs: list[ft.Experiment], theta: dict[str, float]) -> tuple[int, ...]:
    """The baseline is given, free, the box outside which counts are less likely than 1e-8."""
    solutions = [
        ft.solve(model, design, theta, device="cpu") for design in (designs[0], designs[-1])
    ]
    return tuple(
        1 + max(int((s.marginal(name) > 1e-8).nonzero()[:, 1].max()) for s in solutions)
        for name in model.species
    )


def main() -> bool:
    """Run every check, even after one fails, and say whether any did."""
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "--device", default="cuda", help='"cpu" is a short rehearsal of this script'
    )
    try:
        device = as_device(parser.parse_args().device)
    except ft.Error as error:
        parser.error(str(error))
    rehearsal = device.type == "cpu"
    print("A rehearsal on the CPU" if rehearsal else torch.cuda.get_device_name(device))
    checks = [_exact(name, system, device) for name, system in CATALOGUE.items()]
    checks += [_feature(name, device) for name in FEATURES]
    failed = False
    for check in [*checks, _bandwidth(device, rehearsal), _study(device, rehearsal)]:
        try:
            for row in check:
                print(row)
                failed |= not row.reached
        except Exception:
            traceback.print_exc()
            failed = True
    return failed


if __name__ == "__main__":
    raise SystemExit(main())
