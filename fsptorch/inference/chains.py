"""Sample the posterior with chains that run as one batch.

At each point the gradient and the Fisher matrix give a local normal law. A proposal moves part of
the way toward a fresh draw from it, as in Langevin's method, and Metropolis's rule corrects it.
A posterior that is nearly normal gets independent draws. Along a curved ridge only damped steps
succeed, so there are three dampings. The warm-up tunes the stride of each, and favours the one
that moves furthest.
"""

import hashlib
import os
from dataclasses import fields
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fsptorch.engine.operator import Floats
from fsptorch.errors import LimitError
from fsptorch.inference.estimate import Fit, as_fit
from fsptorch.inference.posterior import Posterior
from fsptorch.inference.target import Points, Target
from fsptorch.model.values import as_seconds, as_seed, as_whole
from fsptorch.progress import Progress

_MOST_DRAWS = 10**7
_DAMPING = 0.0, 1.0, 30.0
_ACCEPTANCE = 0.55
_RIVAL = 6.0  # A maximum that is within this of the best gets chains too.
_ARRAYS = [field.name for field in fields(Points) if field.name not in ("reason", "limited")]


def sample_posterior(
    fit: Fit,
    draws: int = 250,
    *,
    chains: int = 8,
    warmup: int = 100,
    seconds: float | None = None,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Posterior:
    """Draw from the posterior of a fit, with its prior, bounds, replicates and method.

    Args:
        fit: Where the chains begin.
        draws: For each chain.
        chains: How many.
        warmup: Steps before the first draw.
        seconds: After this long, the draws so far are taken.
        seed: Of the chains.
        checkpoint: A file that is written every few seconds. The same call goes on from it, and so
            does one that asks for more draws.
        progress: Whether to show a progress bar, if on a terminal.
    """
    fit, target = as_fit(fit), fit.target
    draws, chains = as_whole(draws, "draws", 4, 10**6), as_whole(chains, "chains", 2, 10**4)
    if draws * chains > _MOST_DRAWS:
        raise LimitError(f"{draws:,} draws × {chains:,} chains pass the limit of {_MOST_DRAWS:,}.")
    warmup, seed = as_whole(warmup, "warmup", 0, 10**6), as_seed(seed)
    seconds = as_seconds(seconds)
    identity = hashlib.sha256(f"{target.identity} {chains} {warmup} {seed}".encode()).hexdigest()
    with tqdm(total=100, unit="%", disable=None if progress else True, leave=False) as bar:
        run = Progress(seconds, None if checkpoint is None else Path(checkpoint), identity, bar)
        if saved := run.saved:
            reason, limited = np.full(chains, "", object), np.zeros(chains, bool)
            points = Points(**{key: saved[key] for key in _ARRAYS}, reason=reason, limited=limited)
            tuning, path = saved["tuning"], list(saved["path"])
        else:
            points, tuning, path = _first(fit, chains, seed), np.ones((2, len(_DAMPING))), []
        state = {key: getattr(points, key) for key in _ARRAYS} | {"tuning": tuning, "path": path}
        strides, jumps = tuning
        try:
            while (turn := len(path)) < warmup + draws and (run.spent < 1 or turn < 4):
                random, kind = np.random.default_rng([seed, turn]), turn % len(_DAMPING)
                if turn >= warmup:
                    kind = random.choice(len(jumps), p=0.1 + 0.7 * jumps**2 / (jumps @ jumps))
                there, chance = _propose(target, points, strides[kind], _DAMPING[kind], random)
                if turn < warmup:
                    gain = 2 * (chance.mean() - _ACCEPTANCE) / (1 + turn / 10) ** 0.5
                    strides[kind] = min(strides[kind] * np.exp(gain), 1)
                    jump = chance @ ((there.x - points.x) ** 2).sum(1) + 1e-30
                    jumps[kind] += (jump - jumps[kind]) * (1 if turn < len(jumps) else 0.2)
                taken = np.flatnonzero(random.random(chains) < chance)
                points[taken] = there[taken]
                path.append(np.column_stack([points.x, points.parts.sum(1), chance]))
                run.show(max(turn / (warmup + draws), run.spent))
                run.save(state)
        finally:
            if path:
                run.save(state, now=True)
    skipped = min(warmup, max(len(path) - 4, 0) if len(path) > warmup else len(path) // 2)
    return Posterior(
        fit,
        np.stack(path[skipped : warmup + draws] if len(path) > 4 else path, 1),
        len(path) >= warmup + 4,
    )


def _first(fit: Fit, chains: int, seed: int) -> Points:
    """Scattered about the best maximum, and at its rivals, so that R-hat can see them."""
    x, ends = fit.plausible(chains, seed)[0], fit.ends
    apart = ends.x - fit.x
    far = np.einsum("mi,ij,mj->m", apart, fit.best.information[0] + fit.target.believed, apart) > 25
    rivals = ends.x[far & (ends.value > fit.best.value - _RIVAL)][: chains // 2]
    x[: len(rivals)] = rivals
    points = fit.target(x, fit.best.dataset.repeat(chains))
    lost = np.flatnonzero(np.isinf(points.value))
    points[lost] = fit.best[0 * lost]
    return points


def _propose(
    target: Target, here: Points, stride: float, damping: float, random: np.random.Generator
) -> tuple[Points, Floats]:
    """The proposals, and the chance of accepting each."""
    share = (stride * np.exp(random.uniform(-1.2, 0.8, (len(here.x), 1)))).clip(max=1)
    scale = np.sqrt(share * (2 - share))
    floor = target.believed + target.vague + damping * np.eye(len(target.low))

    def law(points: Points) -> tuple[Floats, Floats]:
        """The mean, and a matrix that whitens."""
        values, vectors = np.linalg.eigh(points.information + floor)
        values = np.maximum(values, 1e-14 * values[:, -1:])
        along = np.einsum("mij,mi->mj", vectors, points.gradient)
        step = np.einsum("mij,mj->mi", vectors, along / values)
        white = vectors * (np.sqrt(values) / scale)[:, None]
        return points.x + share * step, white.transpose(0, 2, 1)

    def density(x: Floats, mean: Floats, white: Floats) -> Floats:
        apart = np.einsum("mij,mj->mi", white, x - mean)
        return np.linalg.slogdet(white)[1] - (apart**2).sum(1) / 2

    mean, white = law(here)
    x = mean + np.linalg.solve(white, random.standard_normal((*mean.shape, 1)))[..., 0]
    inside = np.flatnonzero(((x >= target.low) & (x <= target.high)).all(1))
    there = here[np.arange(len(x))]
    there.value[:] = -np.inf
    if len(inside):
        there[inside] = target(x[inside], here.dataset[inside], here[inside])
    odds = there.value - here.value + density(here.x, *law(there)) - density(x, mean, white)
    return there, np.exp(np.nan_to_num(odds, nan=-np.inf).clip(max=0))
