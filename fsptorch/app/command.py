"""What `fsptorch design` does."""

import sys
from functools import partial
from pathlib import Path

from fsptorch.app import bench, output, plots
from fsptorch.app.launch import launch
from fsptorch.app.report import Pictures, render
from fsptorch.app.result import Result
from fsptorch.app.study import Study
from fsptorch.app.summary import summarise
from fsptorch.design.space import Space
from fsptorch.errors import InputError, located
from fsptorch.planning.lab import Lab
from fsptorch.planning.schedule import Schedule

_CHECKPOINT = "search.checkpoint"
_LANDSCAPE = (
    "The criterion over the design space",
    "For single experiments, with the other variables at their best. Higher is better. The star "
    "marks the best design, and the band the Monte Carlo error.",
)


def run_design(path: Path, out: Path, samples: int | None, seed: int | None, device: str) -> None:
    """Read the study, answer it, print the answer and save it."""
    with launch(device) as place:
        with located(str(path)):
            study = Study.read(path, seed, samples)
        if place.leads:
            output.check(out)
            print(f"Solving on {place}.", file=sys.stderr)
        resumed = (out / _CHECKPOINT).exists()
        options = {"device": place.device, "group": place.group, "progress": True}
        if isinstance(study.designs, Lab):
            options["checkpoint"] = out / _CHECKPOINT
            if place.leads and resumed:
                print(f"Found {out / _CHECKPOINT}, to resume from.", file=sys.stderr)
        try:
            with located(str(path)):
                found = (study.rank if isinstance(study.designs, Space) else study.search)(
                    **options
                )
        except InputError:
            if not resumed:  # The study has to change, and then the checkpoint would be in the way.
                _discard(out)
            raise
        if not place.leads:
            return
    if isinstance(found, Schedule):
        passages = bench.summarise(study, found)
        page = partial(render, study, passages, bench.pictures(study, found), found)
        files = {"result.json": bench.to_json(study, found), "schedule.csv": found.to_csv()}
    else:
        result = Result.of(study, found)
        pictures = [Pictures(*_LANDSCAPE, partial(plots.landscape, found))] * bool(result.top)
        passages, files = summarise(result), {"result.json": result.to_json()}
        page = partial(render, study, passages, pictures, result.answer)
    try:
        output.save(out, files | {"report.html": page()})
    finally:  # The answer is worth having even if it cannot be saved.
        print(*passages, sep="\n\n")
    if isinstance(found, Schedule) and not found.interrupted:
        _discard(out)
    print(f"\nWrote {', '.join(str(out / name) for name in files)} and {out / 'report.html'}")


def _discard(out: Path) -> None:
    for checkpoint in out.glob(f"{_CHECKPOINT}*"):
        checkpoint.unlink(missing_ok=True)
