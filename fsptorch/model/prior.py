"""What is believed about the parameters before the experiment."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist

from fsptorch.engine.devices import as_device
from fsptorch.errors import InputError, located
from fsptorch.model.learned import Learned
from fsptorch.model.values import as_mapping, as_numbers, as_seed, as_tensor, as_texts, as_whole

Z95 = 1.959963984540054  # A 95% range is this many standard deviations each way.
DEFAULT_SAMPLES = 64
MAX_SAMPLES = 10**6
_MOMENT_SAMPLES = 2**14
_GENERATOR = threading.Lock()  # Torch's global one is shared by all threads.


def lognormal(median: Any, fold: Any = None, *, log_covariance: Any = None) -> dist.Distribution:
    """A belief about one or several positive parameters.

    Args:
        median: The best guess for each.
        fold: The truth is within median / fold to median × fold, with 95% probability.
        log_covariance: In place of `fold`, the covariance of the natural logarithms.
    """
    centre = as_tensor(as_numbers(median, "median"), "median")
    if (centre <= 0).any() or not len(centre):
        raise InputError(f"median must be positive, not {centre.tolist()}.")
    if (fold is None) == (log_covariance is None):
        raise InputError("give the median with either fold or log_covariance.")
    if fold is not None:
        folds = as_tensor(as_numbers(fold, "fold"), "fold")
        if (folds <= 1).any() or len(folds) not in (1, len(centre)):
            raise InputError(
                f"fold must be above 1, once or for each median, not {folds.tolist()}."
            )
        return dist.LogNormal(centre.log(), folds.log() / Z95)
    try:
        normal = dist.MultivariateNormal(centre.log(), as_tensor(log_covariance, "log_covariance"))
    except (ValueError, RuntimeError):
        raise InputError(
            f"log_covariance must be a symmetric, positive definite matrix of {len(centre)} rows."
        ) from None
    return dist.TransformedDistribution(normal, dist.ExpTransform())


class Prior:
    """Independent beliefs about some parameters. The rest keep the model's values.

    Args:
        beliefs: For a name, or a tuple of names, a `torch.distributions` object or samples.
            Samples form one table: their rows belong together.

    Attributes:
        names: The parameters that vary.
        parts: Each belief with its names.
        learned: Those of the beliefs that come from fits.
        rows: The length of the table, or 0 without one.
        tensors: Those that it was given, which decide the default device.
    """

    def __init__(self, beliefs: Mapping[Any, Any]) -> None:
        if not isinstance(beliefs, Mapping):
            raise InputError(f"prior must be a dictionary by parameter, not {beliefs!r:.80}.")
        self._parts: list[dist.Distribution | Tensor] = []
        self.parts: list[tuple[tuple[str, ...], dist.Distribution | Tensor | Learned]] = []
        self.learned = [belief for belief in beliefs.values() if isinstance(belief, Learned)]
        self.names: tuple[str, ...] = ()
        self.tensors = [tensor for belief in beliefs.values() for tensor in _tensors(belief)]
        for key, belief in beliefs.items():
            names = as_texts(key, "prior")
            as_mapping(dict.fromkeys(names), "prior")
            with located(f"prior of {', '.join(names)}"):
                fitted = isinstance(belief, Learned)
                self._parts.append(_checked(belief.draws if fitted else belief, len(names)))
            self.parts.append((names, belief if fitted else self._parts[-1]))
            self.names += names
        for name in {name for name in self.names if self.names.count(name) > 1}:
            raise InputError(f'prior names "{name}" twice.')
        lengths = sorted({len(part) for part in self._parts if isinstance(part, Tensor)})
        if len(lengths) > 1:
            raise InputError(f"prior: the columns of samples differ in length: {lengths}.")
        self.rows = lengths[0] if lengths else 0

    @property
    def device(self) -> torch.device:
        """That of the tensors that it was given."""
        return as_device(None, self.tensors) if self.tensors else torch.device("cpu")

    def __or__(self, other: "Prior | Mapping[Any, Any]") -> "Prior":
        """Both sets of beliefs, which must be about different parameters."""
        more = as_prior(other)
        for name in set(self.names) & set(more.names):
            raise InputError(f'prior names "{name}" twice.')
        return Prior(dict([*self.parts, *more.parts]))

    def sample(self, samples: int | None = None, seed: int = 0) -> dict[str, Tensor]:
        """Values by name, each (sample,), ready to pass as `theta`.

        Distributions are sampled on a scrambled Sobol sequence, best with a power of 2; by
        default 64. A table gives all its rows by default, or else a random choice of them. A fit
        gives 64 of its draws.
        """
        default = self.rows or (DEFAULT_SAMPLES if self.names else 1)
        default = min(default, DEFAULT_SAMPLES) if self.learned else default
        count = as_whole(default if samples is None else samples, "samples", 1, MAX_SAMPLES)
        if count > self.rows > 0:
            raise InputError(f"samples is {count}, but the prior's table has {self.rows} rows.")
        values = self._draw(count, as_seed(seed)).to(self.device)
        return dict(zip(self.names, values.T, strict=True))

    def information(self, free: Sequence[str], log: bool = True) -> Tensor:
        """The inverse covariance of ln θ, or of θ; 0 for a parameter that does not vary."""
        values = self._draw(self.rows or _MOMENT_SAMPLES, 0)
        columns = dict(zip(self.names, values.T, strict=True))
        known = [name for name in free if name in columns and columns[name].unique().numel() > 1]
        result = values.new_zeros(len(free), len(free))
        if not known:
            return result
        for name in known:
            if log and columns[name].min() <= 0:
                raise InputError(
                    f'the prior lets "{name}" be zero or negative, where it has no logarithm. '
                    "Give it a positive prior, such as a lognormal, or design with `log` false."
                )
        values = torch.stack([columns[name].log() if log else columns[name] for name in known])
        correlation, identity = values.corrcoef(), torch.eye(len(known), device="cpu").double()
        # A short table shows correlations by chance, which would pass for knowledge.
        shrink = 1.0 if values.shape[1] <= 3 * len(known) else 1e-9
        precision = torch.linalg.inv((1 - shrink) * correlation + shrink * identity)
        place = np.array([free.index(name) for name in known])
        result[place[:, None], place] = precision / torch.outer(values.std(1), values.std(1))
        for names, part in self.parts:
            if isinstance(part, Learned):  # Its draws may be too few, or drawn in.
                own = np.array([i for i, name in enumerate(names) if name in free], np.int64)
                place = np.array([free.index(names[i]) for i in own], np.int64)
                units = part.centre[own].exp() ** (not log)
                result[place], result[:, place] = 0, 0
                spread = part.covariance[own[:, None], own] * torch.outer(units, units)
                result[place[:, None], place] = torch.linalg.inv(spread)
        return result

    def _draw(self, count: int, seed: int) -> Tensor:
        """(sample, name), on the CPU. Coordinates go by name, so their order does not matter."""
        # Torch's samplers take no generator, so the global one is borrowed and put back.
        with _GENERATOR, torch.device("cpu"), torch.random.fork_rng(devices=[]):
            if not self.names:
                return torch.empty(count, 0, dtype=torch.float64)
            torch.default_generator.manual_seed(seed)
            sobol = torch.quasirandom.SobolEngine(len(self.names), scramble=True, seed=seed)
            # Its points have 30 bits, and may be 0.
            points = sobol.draw(count, dtype=torch.float64) + 2.0**-31
            points = points[:, np.argsort(np.argsort(self.names))]
            rows = torch.randperm(self.rows)[:count].sort().values
            sizes = [_size(part) for part in self._parts]
            draws = [
                part[rows] if isinstance(part, Tensor) else _quantile(part, u)
                for part, u in zip(self._parts, points.split(sizes, 1), strict=True)
            ]
            return torch.cat([draw.reshape(count, -1).double().cpu() for draw in draws], 1).detach()

    def __repr__(self) -> str:
        return f"Prior over {', '.join(self.names) or 'nothing'}"


def as_prior(prior: Prior | Mapping[Any, Any] | None) -> Prior:
    """The prior, from one or from its beliefs; None is certainty in the model's values."""
    return prior if isinstance(prior, Prior) else Prior({} if prior is None else prior)


def _tensors(belief: Any) -> list[Tensor]:
    if isinstance(belief, dist.Distribution):
        return [tensor for part in vars(belief).values() for tensor in _tensors(part)]
    return [belief] if isinstance(belief, Tensor) else []


def _size(part: dist.Distribution | Tensor) -> int:
    if isinstance(part, Tensor):
        return part.shape[1]
    return part.batch_shape.numel() * part.event_shape.numel()


def _checked(belief: Any, names: int) -> dist.Distribution | Tensor:
    part: dist.Distribution | Tensor = belief
    if not isinstance(belief, dist.Distribution):
        table = as_tensor(belief, "a belief that is no torch distribution").cpu()
        if table.ndim not in (1, 2) or not len(table) or not table.isfinite().all():
            raise InputError(
                "give a distribution, or finite samples as (sample,) or (sample, name)."
            )
        part = table.reshape(len(table), -1)
    if _size(part) != names:
        raise InputError(f"the belief is about {_size(part)} value(s), for {names} name(s).")
    return part


def _quantile(law: dist.Distribution, u: Tensor) -> Tensor:
    """Map uniform points, (sample, value), to the law; or sample it if it has no such map."""
    if isinstance(law, dist.Independent):
        return _quantile(law.base_dist, u)
    if isinstance(law, dist.TransformedDistribution):
        value = _quantile(law.base_dist, u)
        for transform in law.transforms:
            value = transform(value)
        return value
    u = u.reshape(len(u), *law.batch_shape, *law.event_shape)
    device = as_device(None, _tensors(law))
    if isinstance(law, dist.MultivariateNormal):
        normal = torch.special.ndtri(u).to(device)
        return law.loc + (law.scale_tril.double() @ normal[..., None])[..., 0]
    if isinstance(law, dist.Gamma | dist.Beta):
        from scipy.special import betaincinv, gammaincinv  # Slow to import, and seldom needed.

        if isinstance(law, dist.Gamma):
            unit = gammaincinv(law.concentration.numpy(force=True), u.numpy())
            return torch.from_numpy(unit).to(device) / law.rate
        a, b = (c.numpy(force=True) for c in (law.concentration1, law.concentration0))
        return torch.from_numpy(betaincinv(a, b, u.numpy())).to(device)
    try:
        return law.icdf(u.to(device))
    except NotImplementedError:
        if device.type != "cpu":  # Only the CPU's generator has been seeded.
            raise InputError(f"prior: give {type(law).__name__} its tensors on the CPU.") from None
        return law.sample((len(u),))
