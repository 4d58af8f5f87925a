"""Try a design on simulated data: do the fits scatter as its Fisher matrix says?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.setup import Method
from fsptorch.engine.devices import Device
from fsptorch.errors import LimitError
from fsptorch.inference.estimate import Fit
from fsptorch.inference.fitting import fit_each
from fsptorch.information.fisher import as_free, fisher
from fsptorch.information.replicates import Replicates, as_replicates
from fsptorch.information.uncertainty import covariance
from fsptorch.model.network import Model
from fsptorch.model.values import as_whole
from fsptorch.protocol.experiment import Experiment, as_experiments
from fsptorch.simulation.paths import Gillespie
from fsptorch.simulation.snapshots import MAX_DATASETS, simulate

if TYPE_CHECKING:
    import pandas as pd

_SURE = 3.3  # Standard errors, beyond which a difference is not put down to the few data sets.


@dataclass(frozen=True, eq=False)
class Validation:
    """What `validate` gives.

    Attributes:
        truth: The free parameters' values, from which the data were drawn.
        information: (free, free), the design's Fisher matrix in ln θ.
        fits: Those that did not fail.
        failed: The reason for each of the others.
    """

    truth: dict[str, float]
    information: Tensor
    fits: list[Fit]
    failed: list[str]

    @property
    def offsets(self) -> Tensor:
        """(data set, free), ln of each estimate over the truth."""
        logs = np.stack([fit.normal[0] for fit in self.fits])
        return torch.from_numpy(logs - np.log([*self.truth.values()]))

    @property
    def coverage(self) -> dict[str, float]:
        """The share of the fits whose 95% range holds the truth."""
        ranges = [fit.ranges for fit in self.fits]
        return {
            n: float(np.mean([r[n][0] <= v <= r[n][1] for r in ranges]))
            for n, v in self.truth.items()
        }

    def to_frame(self) -> "pd.DataFrame":
        """A row for each parameter. The errors and the bias are of ln θ."""
        import pandas as pd  # Slow to import, and only tables need it.

        return pd.DataFrame({"parameter": list(self.truth), **self._columns()})

    def _columns(self) -> dict[str, Any]:
        offsets = self.offsets.numpy()
        return {
            "expected": covariance(self.information).diagonal().sqrt().numpy(force=True),
            "found": offsets.std(0, ddof=1),
            "bias": offsets.mean(0),
            "coverage": np.array([*self.coverage.values()]),
        }

    @property
    def doubtful(self) -> list[str]:
        """The parameters whose scatter is off by over a fifth, or that are covered too seldom."""
        own, count = self._columns(), len(self.fits)
        slack, found = max(1.2, 1 + _SURE / (2 * count) ** 0.5), np.hypot(own["found"], own["bias"])
        wide = (found > own["expected"] * slack) | (found < own["expected"] / slack)
        missed = own["coverage"] < min(0.92, 0.95 - _SURE * (0.95 * 0.05 / count) ** 0.5)
        bad = wide | missed | (own["expected"] > 1)
        return [name for name, each in zip(self.truth, bad, strict=True) if each]

    @property
    def verdict(self) -> str:
        """In a sentence."""
        trials = f"{len(self.fits):,} simulated data sets"
        vague = [
            n for n, error in zip(self.truth, self._columns()["expected"], strict=True) if error > 1
        ]
        if vague:
            return f"The design tells too little of {', '.join(vague)} for its errors to hold."
        if self.doubtful:
            return f"{trials} do not bear out the Fisher matrix for {', '.join(self.doubtful)}."
        return f"{trials} bear out the Fisher matrix."

    def __repr__(self) -> str:
        table = self.to_frame().to_string(index=False, float_format="{:.3g}".format).splitlines()
        failed = [f"{len(self.failed)} more could not be fitted: {why}" for why in self.failed[:1]]
        return "\n  ".join([self.verdict, *table, *failed])


def validate(
    model: Model,
    experiment: Experiment | Sequence[Experiment],
    *,
    datasets: int = 200,
    free: Sequence[str] | None = None,
    replicates: Replicates | None = None,
    seed: int = 0,
    method: Method | None = None,
    simulator: Method | Gillespie | None = None,
    device: Device = None,
    **options: Any,
) -> Validation:
    """Simulate data sets at the model's values, and fit them all in one batch, from those values.

    Args:
        model: The reaction network.
        experiment: One, or a list that is run and fitted together.
        datasets: How many.
        free: The parameters to be estimated, by default all.
        replicates: Makes each experiment of the list a replicate.
        seed: Of the data.
        method: Of the Fisher matrix and the fits.
        simulator: The method of `simulate`; by default the same.
        device: Where to work.
        options: For `fit_each`.
    """
    experiments = as_experiments(experiment, model)
    names = as_free(free, model)
    days = as_replicates(replicates)
    shared: dict[str, Any] = {"free": names, "method": method, "device": device}
    each = fisher(model, experiments, **shared).detach()
    count, drawn = (
        as_whole(datasets, "datasets", 10, MAX_DATASETS),
        method if simulator is None else simulator,
    )
    data = simulate(
        model, experiments, datasets=count, replicates=days, seed=seed, method=drawn, device=device
    )
    fits = fit_each(model, data, replicates=days, **shared, **options)
    sound = [fit for fit in fits if not fit.failed]
    failed = [fit.failed for fit in fits if fit.failed]
    if len(sound) < count / 2:
        raise LimitError(f"most of the data sets cannot be fitted. For one, {failed[0]}")
    information = (days.shared(each, names) if days else each).sum(0)
    return Validation({name: model.parameters[name] for name in names}, information, sound, failed)
