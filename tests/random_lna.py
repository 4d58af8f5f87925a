"""The LNA of a random network by SciPy's LSODA, with derivatives by complex step."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.integrate import odeint

from tests.random_networks import Network

STEP = 1e-20


def drawn(seed):
    """Without caps, growth that has no bound, or a rate that is negative below one molecule."""
    network = Network.drawn(seed)
    reactions = [
        (before, after, re.sub(r" \* \(\w+ <= \d+\)", "", text).replace(" - 1)", ")"))
        for before, after, text in network.reactions
        if len(after) <= len(before) or not before
    ]
    return replace(network, reactions=reactions, stationary=False, detectors=[])


def solved(network):
    """The observed mean and variance, each (time, parameter), as complex numbers."""
    names, count = list(network.caps), len(network.parameters)
    moved = 1 + STEP * 1j * np.eye(count)
    theta = {k: v * row for (k, v), row in zip(network.parameters.items(), moved, strict=True)}
    changes = np.array([[b.count(n) - a.count(n) for a, b, _ in network.reactions] for n in names])
    code = compile(f"[{', '.join(text for *_, text in network.reactions)}]", "rates", "eval")
    size, stencil = len(names), np.array([1, -8, 8, -1]) / 12e-3
    nudges = 1e-3 * np.kron(np.eye(size), [-2, -1, 1, 2])

    def slope(y, _, level):
        z = y.view(complex).reshape(count, 1 + size, size)
        points = z[:, 0].T[:, None] + np.pad(nudges, [(0, 0), (1, 0)])[..., None]
        scope = theta | dict(zip(names, points, strict=True)) | {"u": level}
        rates = np.array(np.broadcast_arrays(points[0], *eval(code, scope))[1:]).T
        slopes = stencil @ rates[:, 1:].reshape(count, size, 4, -1)
        spread = changes @ slopes.swapaxes(1, 2) @ z[:, 1:]
        spread = spread + spread.swapaxes(1, 2) + changes * rates[:, :1] @ changes.T
        return np.concatenate([rates[:, :1] @ changes.T, spread], 1).ravel().view(float)

    z = np.zeros((count, 1 + size, size), complex)
    z[:, 0], found = [network.start[name] for name in names], {}
    levels, floor = {0.0: 1} | network.switches, 1e-13 * np.tile([1, STEP], z.size)
    for span in pairwise(sorted({*levels, *network.times})):
        level = levels[max(time for time in levels if time <= span[0])]
        path = odeint(
            slope, z.ravel().view(float), span, (level,), rtol=1e-10, atol=floor, mxstep=10**5
        )
        found[span[1]] = z = path[1].view(complex).reshape(z.shape)
    seen = np.array([name in network.observed.split(" + ") for name in names]) * 1.0
    z = np.array([found[time] for time in network.times]) @ seen
    return z[..., 0], z[..., 1:] @ seen


def information(mean, variance):
    shift, spread, variance = mean.imag / STEP, variance.imag / STEP, variance.real
    return (shift / variance).T @ shift + (spread / variance**2).T @ spread / 2
