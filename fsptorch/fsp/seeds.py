"""The starting distribution that a model states, with the laws of its hidden species."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.drive import Drive
from fsptorch.dynamics.jets import Formula, OnRead, Scope, jets
from fsptorch.fsp import limits
from fsptorch.fsp.hidden import Hidden
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.snapshots import Snapshots


def seeds(problem: Problem, drive: Drive, graph: bool = False) -> Snapshots:
    """For each of the drive's samples; differentiable with `graph`."""
    model, samples = problem.model, drive.samples
    states, probability = problem.moves.start()
    p = problem.batch.values.new_tensor(probability).expand(len(samples), -1)
    scores = p.new_zeros(*p.shape, len(problem.free))
    for hidden in problem.moves.hidden:
        counts = p.new_tensor(hidden.counts)
        formula = Formula(
            model.closure(hidden.spread.names),
            len(counts),
            partial(_log_weight, problem, hidden, counts),
        )
        (jet,) = jets(drive.at(np.arange(len(samples)), drive.spans[:, 0]), [formula], graph)
        weight = jet[..., 0].softmax(1)
        score = jet[..., 1:] - (weight[..., None] * jet[..., 1:]).sum(1, keepdim=True)
        likely = (p.amax(0)[:, None] * weight.amax(0) > 1e-2 * problem.faintest).cpu().numpy()
        old, new = likely.nonzero()
        states = states[old]
        states[:, model.species.index(hidden.species)] = hidden.counts[new]
        limits.check_block(problem, states, samples, samples)
        p, scores = p[:, old] * weight[:, new], scores[:, old] + score[:, new]
    padding = p.new_zeros(*p.shape, problem.width - 1 - len(problem.free))
    z = torch.cat([p[..., None], p[..., None] * scores, padding], 2)
    loss = z.new_zeros(len(z), z.shape[2], z.shape[2])
    return Snapshots(states, z, loss, samples, np.zeros(len(z), np.int64))


def _log_weight(
    problem: Problem, hidden: Hidden, counts: Tensor, scope: Scope, on_read: OnRead
) -> Tensor:
    return hidden.log_weight(problem.model.evaluate([hidden.spread], scope, on_read)[0], counts)
