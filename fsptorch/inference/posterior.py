"""Draws from a posterior, and whether they can be trusted."""

import os
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError
from fsptorch.files import drafted
from fsptorch.inference.estimate import Fit
from fsptorch.model.prior import Prior

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

MOST_R_HAT, LEAST_ESS = 1.05, 100


class Posterior:
    """What `sample_posterior` gives.

    Attributes:
        fit: Where the chains began.
        draws: Each free parameter's, (chain, draw).
        log_likelihood: (chain, draw).
        acceptance: The share of the proposals that were taken.
    """

    def __init__(self, fit: Fit, path: Floats, warmed: bool) -> None:
        self.fit, self._x, self._warmed = fit, path[..., :-2], warmed
        self.log_likelihood, self._chance = torch.from_numpy(path[..., -2]), path[..., -1]
        self.acceptance = float(self._chance.mean())
        self.draws = dict(zip(fit.free, torch.from_numpy(np.exp(self._x)).unbind(2), strict=False))

    def _diagnostic(self, name: str) -> dict[str, float]:
        from arviz_stats.base import array_stats  # Slow to import, and only needed here.

        with np.errstate(all="ignore"):  # A chain that never moved has no variance.
            values = getattr(array_stats, name)(np.moveaxis(self._x, 2, 0))
        return dict(zip(self.fit.free, values.tolist(), strict=False))

    @cached_property
    def r_hat(self) -> dict[str, float]:
        """ArviZ's rank-normalised R-hat. It is near 1 if the chains agree."""
        return self._diagnostic("rhat")

    @cached_property
    def ess(self) -> dict[str, float]:
        """ArviZ's bulk effective sample size."""
        return self._diagnostic("ess")

    @property
    def unmixed(self) -> list[str]:
        """The parameters with an R-hat above 1.05, or fewer than 100 effective draws."""
        return [
            name
            for name in self.draws
            if not (self._warmed and self.r_hat[name] <= MOST_R_HAT and self.ess[name] >= LEAST_ESS)
        ]

    @property
    def warning(self) -> str:
        """A sentence if the chains have not mixed."""
        if not self.unmixed:
            return ""
        return (
            f"The chains have not mixed for {', '.join(self.unmixed)}, so the true ranges may be "
            "wider. Take more draws, or give a prior to what the data cannot tell."
        )

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The central 95% of each parameter."""
        ends = {name: np.quantile(own.numpy(), [0.025, 0.975]) for name, own in self.draws.items()}
        return {name: (float(low), float(high)) for name, (low, high) in ends.items()}

    @property
    def prior(self) -> Prior:
        """The draws, for the next design or the next fit."""
        logs = self._x[..., : len(self.draws)].reshape(-1, len(self.draws))
        rows = np.random.default_rng(0).permutation(len(logs))[:1024]
        # Unmixed chains would pass for more knowledge than there is.
        if self.unmixed:
            return self.fit.as_prior(logs[rows], *self.fit.normal)
        return self.fit.as_prior(logs[rows], logs.mean(0), np.atleast_2d(np.cov(logs.T)))

    def to_frame(self) -> "pd.DataFrame":
        """A row for each draw, indexed by its chain and its number."""
        import pandas as pd  # Slow to import, and only tables need it.

        rows = pd.MultiIndex.from_product([*map(range, self._x.shape[:2])], names=["chain", "draw"])
        return pd.DataFrame({name: own.ravel() for name, own in self.draws.items()}, rows)

    def to_arviz(self) -> "xr.DataTree":
        """In ArviZ's groups. A parameter that varies is also given for each replicate."""
        import xarray as xr

        target, axes = self.fit.target, ("chain", "draw")
        places = {axis: np.arange(size) for axis, size in zip(axes, self._x.shape, strict=False)}
        # A parameter may be called as an axis is.
        named = {
            name + "_" * (name in (*axes, "replicate")): own for name, own in self.draws.items()
        }
        posterior = xr.Dataset({name: (axes, own.numpy()) for name, own in named.items()}, places)
        for i in target.varying:
            own = np.exp(self._x @ target.spreading[:, i].T)
            posterior[f"{target.free[i]} by replicate"] = (*axes, "replicate"), own
            posterior.coords["replicate"] = list(self.fit.replicates)
        stats = {
            "log_likelihood_total": self.log_likelihood.numpy(),
            "acceptance_rate": self._chance,
        }
        sample_stats = xr.Dataset({name: (axes, own) for name, own in stats.items()}, places)
        return xr.DataTree.from_dict({"posterior": posterior, "sample_stats": sample_stats})

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a netCDF file for `arviz.from_netcdf`."""
        try:
            with drafted(path) as draft:
                self.to_arviz().to_netcdf(draft, engine="h5netcdf")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}.") from None

    def __repr__(self) -> str:
        width, (chains, draws, _) = max(map(len, self.draws)), self._x.shape
        rows = [
            f"{name:{width}}  {self.draws[name].median():<10.4g}  95%: {low:.3g} to {high:.3g}  "
            f"R-hat {self.r_hat[name]:.2f}, {self.ess[name]:.0f} effective draws"
            for name, (low, high) in self.ranges.items()
        ]
        head = f"Posterior: {chains} chains of {draws:,} draws"
        return "\n".join([*filter(None, [self.warning]), "\n  ".join([head, *rows])])
