"""What `fsptorch validate` does."""

from functools import partial
from pathlib import Path

from fsptorch.app import output, plots
from fsptorch.app.launch import alone
from fsptorch.app.report import Passage, Pictures
from fsptorch.app.result import written_experiment
from fsptorch.app.trials import drawn_in_words, prepared, simulator
from fsptorch.errors import located
from fsptorch.inference.validation import validate


def run_validate(
    path: Path, out: Path, design: Path | None, fit: Path | None, seed: int | None, device: str
) -> None:
    """Draw many data sets, and fit each."""
    output.check(out, "validate", design=design)
    place = alone(device)
    with located(str(path)):
        study, experiments = prepared(path, design, fit, seed, place.device)
        experiments += study.earlier
        unused = "starts", "seconds", "outliers"
        options = {k: v for k, v in study.fit_arguments().items() if k not in unused}
        options["free"] = study.free
        options |= {"datasets": study.file.simulate.datasets, "simulator": simulator(study)}
        found = validate(study.model, experiments, **options, device=place.device, progress=True)
    frame, free = found.to_frame(), list(found.truth)
    table = [
        ["parameter", "expected error", "error found", "bias", "95% ranges that hold the truth"]
    ]
    table += [
        [n, f"{a:.3g}", f"{b:.3g}", f"{bias:+.2g}", f"{share:.1%}"]
        if a < 100
        else [n, "cannot be learned", "–", "–", "–"]
        for n, a, b, bias, share in frame.values
    ]
    notes = [
        "Errors and biases are of ln θ: 0.05 is about 5%, or a 95% range of ×1.1.",
        "Each fit began at the truth, and had no prior.",
    ]
    notes += [
        f"{len(found.failed)} more data set(s) could not be fitted: {why}"
        for why in found.failed[:1]
    ]
    passages = [
        Passage(f"{study.title}. {found.verdict}", notes=drawn_in_words(study, experiments)),
        Passage("The estimates", table, notes),
    ]
    content = {
        "experiments": [*map(written_experiment, experiments)],
        **{key: getattr(found, key) for key in ("truth", "doubtful", "coverage", "failed")},
        "parameters": frame.to_dict("records"),
        "information": found.information.tolist(),
        "offsets": found.offsets.tolist(),
    }
    known = {"Fisher's 95% region": found.information[None]}
    caption = "Each dot is the fit of one simulated data set, as fold changes from the truth."
    draw = partial(plots.pairs, known, free, found.offsets.numpy())
    pictures = [Pictures("Estimates and ellipses", caption, draw)]
    answer = output.Answer("validate", place.device, content, passages, pictures)
    output.publish(study, answer, out)
