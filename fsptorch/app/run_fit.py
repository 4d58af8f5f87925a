"""What `fsptorch fit` does."""

import hashlib
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from fsptorch.app import output
from fsptorch.app.fitted import Fitted
from fsptorch.app.launch import alone
from fsptorch.app.measured import section_for
from fsptorch.app.study import Study
from fsptorch.errors import InputError, located
from fsptorch.inference.adequacy import check_fit
from fsptorch.inference.chains import sample_posterior
from fsptorch.inference.estimate import Fit
from fsptorch.inference.fitting import fit
from fsptorch.inference.posterior import Posterior
from fsptorch.inference.profiles import profile


def run_fit(path: Path, out: Path, table: Path | None, seed: int | None, device: str) -> None:
    """Read the study and its data, fit, print the answer and save it."""
    with located(str(path)):
        study = Study.read(path, seed)
        if table:
            study.file.data = [section_for(table, study.file.data)]
        if not (data := study.data):
            raise InputError("there is nothing to fit. Name a table of cells in [data].")
    earlier = study.file.prior.get("fit")
    if isinstance(earlier, str) and (study.folder / earlier).resolve() == out.resolve():
        raise InputError(f"{out} holds the fit that this one starts from. Give another --out.")
    output.check(out, "fit", "posterior.csv", *["posterior.nc"] * bool(study.file.posterior))
    place, wanted = alone(device), study.file.fit.profile
    print(f"Fitting {sum(map(len, data)):,} cells on {place}.", file=sys.stderr)
    with located(str(path)):
        found = fit(
            study.model,
            data,
            study.prior,
            **study.fit_arguments(),
            device=place.device,
            progress=True,
        )
        profiles = profile(found, None if wanted is True else wanted) if wanted else {}
        fitted = Fitted(study, found, check_fit(found), profiles, _sampled(study, found, out))
        content = fitted.content()
        content["table"] = bool(table)
    draws = pd.DataFrame(content["prior"]["draws"], columns=[*found.free])
    files: dict[str, str | bytes] = {"posterior.csv": draws.to_csv(index=False)}
    if fitted.posterior:
        with TemporaryDirectory() as folder:
            fitted.posterior.save(Path(folder, "draws"))
            files["posterior.nc"] = Path(folder, "draws").read_bytes()
    answer = output.Answer(
        "fit", place.device, content, fitted.passages(), fitted.pictures(), files
    )
    output.publish(study, answer, out)
    if not (fitted.posterior and fitted.posterior.unmixed):
        output.discard(out, "posterior-*.checkpoint*")


def _sampled(study: Study, found: Fit, out: Path) -> Posterior | None:
    if study.file.posterior is None:
        return None
    settings = study.file.posterior.model_dump(exclude_none=True) | {"seed": study.file.seed}
    # A changed study gets a checkpoint of its own, and more draws or time go on from the last.
    kept = {key: value for key, value in settings.items() if key not in ("draws", "seconds")}
    name = hashlib.sha256(f"{found.target.identity} {kept}".encode()).hexdigest()[:8]
    checkpoint = out / f"posterior-{name}.checkpoint"
    if checkpoint.exists():
        print(f"Found {checkpoint}, to resume from.", file=sys.stderr)
    with located("posterior"):
        return sample_posterior(found, **settings, checkpoint=checkpoint, progress=True)
