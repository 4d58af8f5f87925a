"""Where each path begins, and the extrinsic rates that it meets."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from fsptorch.dynamics.drive import Drive, Exposure
from fsptorch.dynamics.scrutiny import upstream_of
from fsptorch.dynamics.setup import Setup
from fsptorch.engine.operator import Floats, Ints
from fsptorch.errors import LimitError
from fsptorch.fsp.method import FSP
from fsptorch.fsp.mixture import projected
from fsptorch.fsp.solve import SHARES
from fsptorch.fsp.stationary import initial
from fsptorch.model.extrinsic import CIR
from fsptorch.moments.method import LNA
from fsptorch.moments.solution import solve_moments
from fsptorch.protocol.experiment import Experiment

_MODEST = FSP(max_states=30_000, max_work=1e9)
_RELAXATIONS = 14  # Of the slowest kind, after which a wait has forgotten its start.
_STEADY = 0.01  # The share of its correlation time for which a fluctuating rate is held.


@torch.no_grad()
def first_states(setup: Setup, experiment: Experiment, samples: Ints) -> tuple[Ints, Floats, float]:
    """The states, (state, species); each sample's chances of them; and a wait at rest to follow.

    A stationary start is drawn from the FSP, or if that is too large, reached by the wait.
    """
    model, start = setup.model, experiment.start
    states, chances = model.initial.states(model.species)
    if not model.stationary:
        return states.astype(np.int64), np.tile(chances, (len(samples), 1)), 0.0
    upstream = upstream_of(setup, experiment, samples) if model.odes else None
    exposure = Exposure(experiment, experiment.pieces(start), start, start, upstream)
    with suppress(LimitError):
        if not model.extrinsic:
            problem = projected(replace(setup, method=_MODEST), SHARES)
            found = initial(problem, Drive(problem, [exposure], samples))
            return found.states.astype(np.int64), found.z[..., 0].cpu().numpy(), 0.0
    wait = _RELAXATIONS / _slowest(Drive(setup, [exposure], samples).resting(), experiment)
    return states.astype(np.int64), np.tile(chances, (len(samples), 1)), wait


def _slowest(drive: Drive, experiment: Experiment) -> float:
    """The least rate at which the means return to their rest."""
    setup, count = drive.problem, len(drive.samples)
    batch = replace(setup.batch, values=setup.batch.values[drive.samples], shape=(count,))
    model, now = setup.model, Experiment([experiment.start], inputs=experiment.inputs)
    rest = solve_moments(Setup(model.replace(events=None), batch, (), LNA()), now)
    scope = dict(drive.at(np.arange(count), drive.spans[:, 0]).scope)
    scope |= {
        name: model.evaluate(law.formulas[:1], scope)[0] for name, law in model.extrinsic.items()
    }

    def drift(x: torch.Tensor) -> torch.Tensor:
        values = scope | dict(zip(model.species, x.T[..., None], strict=True))
        total = 0 * x
        for reaction, change in zip(model.reactions, model.stoichiometry, strict=True):
            step = x.new_tensor(change)
            if reaction.burst:
                unit = x.new_tensor([name == reaction.burst[0] for name in model.species])
                step = step + unit * model.evaluate([reaction.burst[1]], values)[0]
            total = total + model.evaluate([reaction.propensity], values)[0] * step
        return total.sum(0)

    means = torch.cat([rest.mean(name) for name in model.species], 1)
    jacobian = torch.autograd.functional.jacobian(drift, means).transpose(0, 1).nan_to_num().cpu()
    rates = -torch.linalg.eigvals(jacobian).real
    return float(rates.where(rates > 1e-10 * rates.amax(1, keepdim=True), torch.inf).min())


def longest_span(setup: Setup, samples: Ints) -> float:
    """For which the extrinsic rates may be held."""
    laws = [law.formulas[2] for law in setup.model.extrinsic.values() if isinstance(law, CIR)]
    return _STEADY / setup.batch.evaluate(setup.model, laws)[:, samples].max() if laws else np.inf


def extrinsic_rates(
    setup: Setup, sample: Ints, edges: Floats, random: np.random.Generator
) -> Floats:
    """(path, span or 1, rate), each from its exact law in the middle of the span."""
    laws, middles = list(setup.model.extrinsic.values()), (edges[1:] + edges[:-1]) / 2
    moving = any(isinstance(law, CIR) for law in laws)
    rates = np.empty((len(sample), len(middles) if moving else 1, len(laws)))
    for own, law in zip(np.moveaxis(rates, 2, 0), laws, strict=True):
        mean, variance, *reversion = setup.batch.evaluate(setup.model, law.formulas)[:, sample]
        shape = mean**2 / variance
        if law.law == "gamma":
            own[:] = random.gamma(shape, mean / shape)[:, None]
        else:
            sigma = np.sqrt(np.log1p(1 / shape))
            own[:] = random.lognormal(np.log(mean) - sigma**2 / 2, sigma)[:, None]
        for span, gap in enumerate(np.diff(middles) if reversion else (), 1):
            lost = -np.expm1(-reversion[0] * gap).clip(max=-1e-12)
            scale = lost * mean / shape
            own[:, span] = random.gamma(
                shape + random.poisson(own[:, span - 1] * (1 - lost) / scale), scale
            )
    return rates
