"""What `fsptorch design` does."""

import sys
from functools import partial
from pathlib import Path

from fsptorch.app import FIT_FOLDER, bench, output, plots
from fsptorch.app.launch import launch
from fsptorch.app.report import Pictures
from fsptorch.app.result import Result
from fsptorch.app.study import Study
from fsptorch.app.summary import summarise
from fsptorch.design.choice import Prospect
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
_ELLIPSES = (
    "Uncertainty before and after",
    "The 95% region of each pair of parameters, as fold changes from the true values, with one "
    "outline for each of up to 16 prior samples. This is cell sampling error, if the model is "
    "right. Of more than eight parameters, the least well known are shown.",
)


def run_design(
    path: Path, out: Path, fit: Path | None, samples: int | None, seed: int | None, device: str
) -> None:
    """Read the study, answer it, print the answer and save it."""
    with launch(device) as place:
        with located(str(path)):
            study = Study.read(path, seed, samples)
            designs = study.designs
            if fit or study.file.data:
                study = study.after(fit or FIT_FOLDER)
        if place.leads:
            output.check(out, "design", *["schedule.csv"] * (not isinstance(designs, Space)))
            print(f"Solving on {place}.", file=sys.stderr)
        resumed = (out / _CHECKPOINT).exists()
        options = {"device": place.device, "group": place.group, "progress": True}
        if isinstance(designs, Lab):
            options["checkpoint"] = out / _CHECKPOINT
            if place.leads and resumed:
                print(f"Found {out / _CHECKPOINT}, to resume from.", file=sys.stderr)
        try:
            with located(str(path)):
                found = (study.rank if isinstance(designs, Space) else study.search)(**options)
        except InputError:
            if not resumed:  # The study has to change, and then the checkpoint would be in the way.
                output.discard(out, f"{_CHECKPOINT}*")
            raise
        if not place.leads:
            return
    if isinstance(found, Schedule):
        content, passages = bench.content(found), bench.summarise(study, found)
        pictures, files = bench.pictures(study, found), {"schedule.csv": found.to_csv()}
        best: Prospect = found
    else:
        result = Result.of(study, found)
        content, passages, best, files = result.content(), summarise(result), result.answer, {}
        pictures = [Pictures(*_LANDSCAPE, partial(plots.landscape, found))] * bool(result.top)
    passages[0].notes[:0] = [each.caveat for each in study.prior.learned if each.caveat]
    pictures.append(Pictures(*_ELLIPSES, partial(plots.ellipses, best)))
    answer = output.Answer("design", place.device, content, passages, pictures, files)
    output.publish(study, answer, out)
    if isinstance(found, Schedule) and not found.interrupted:
        output.discard(out, f"{_CHECKPOINT}*")
