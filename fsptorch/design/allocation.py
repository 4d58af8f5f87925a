"""Share a budget among designs, in whole units.

Under the default averages the score is concave in the amounts, so its tangent at any allocation
bounds every other from above.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fsptorch.design.objective import CHUNK, Objective
from fsptorch.engine.operator import Floats
from fsptorch.errors import InputError
from fsptorch.information.uncertainty import covariance
from fsptorch.protocol.experiment import MAX_CELLS

Worth = Callable[[Tensor], Tensor]  # From (sample, n, free, free) to (n,), on a logarithmic scale.
_ENTERING = 12  # Designs that may join the support at once.


@dataclass(frozen=True)
class Purse:
    """A budget.

    Attributes:
        costs: (design,), of a unit of each.
        most: Units of any one design.
    """

    budget: float
    costs: Floats
    most: float = np.inf

    def best_for(self, values: Floats) -> Floats:
        """The amounts, not whole, that maximise their sum with those values."""
        order = np.argsort(-values / self.costs, kind="stable")
        full = np.minimum(self.most * self.costs[order], self.budget)
        spent = np.clip(self.budget - (full.cumsum() - full), 0, full)
        return (spent / self.costs[order])[np.argsort(order)]


def allocate(objective: Objective, purse: Purse) -> tuple[Floats, float | None]:
    """The whole amounts; and if known, the most times their information that any others give."""
    even = np.minimum(purse.budget / len(purse.costs) / purse.costs, purse.most)
    objective = replace(objective, blind=objective.hopeless)
    objective.check_sight("no allocation")
    smooth = replace(objective, criterion=replace(objective.criterion, average="default"))
    relaxed = _relaxed(objective, _worth(smooth, even), purse)
    worth = _worth(objective, even)
    amounts = _whole(objective, worth, purse, relaxed)
    criterion = objective.criterion
    if not _concave(objective):
        return amounts, None
    top, slope = _tangent(
        objective,
        lambda total: criterion.score(objective.merit_of(total + objective.ridge)),
        relaxed,
    )
    ceiling = objective.base.new_tensor(top + slope @ (purse.best_for(slope) - relaxed))
    score = criterion.score(objective.merit_of(_total(objective, amounts)))[0]
    bound = float(criterion.gain(ceiling, score, objective.directions))
    return amounts, max(bound, 1.0) if 0 < bound < np.inf else None


def _concave(objective: Objective) -> bool:
    average = objective.criterion.average
    linear = average == "mean" and not objective.criterion.logarithmic
    return not objective.blind and (average == "default" or linear)


def fewest(objective: Objective, known: Tensor, variances: dict[int, float]) -> Floats:
    """The fewest whole units found that bring the median variance of each row to its bound."""
    rows, bounds = list(variances), known.new_tensor(list(variances.values()))
    objective, count = replace(objective, base=known), len(objective.singles)

    def enough(amounts: Floats) -> bool:
        found = covariance(_total(objective, amounts)[:, 0]).diagonal(dim1=1, dim2=2)
        return bool((found[:, rows].sort(0).values[len(found) // 2] <= bounds).all())

    def worth(total: Tensor) -> Tensor:
        trace = total.diagonal(dim1=2, dim2=3).sum(2, keepdim=True)
        ridge = (1e-12 * trace).expand(-1, -1, total.shape[2]).diag_embed()
        found = (total + ridge).inverse().diagonal(dim1=2, dim2=3)[..., rows]
        # A smooth maximum, over the rows, of how far each is from its bound.
        return -(50 * (found / bounds).log().mean(0)).logsumexp(1) / 50

    def scaled(shares: Floats) -> float:
        low, high = 0.0, 1.0
        while not enough(high * shares):
            if (high := 4 * high) > MAX_CELLS:
                raise InputError(
                    f"no number of cells within the limit of {MAX_CELLS:.0e} gives that precision. "
                    "Ask for less, or add times, inputs or species that tell the parameters apart."
                )
        while high - low > 0.01:
            middle = (low + high) / 2
            low, high = (low, middle) if enough(middle * shares) else (middle, high)
        return high

    if enough(np.zeros(count)):
        return np.zeros(count)
    shares = np.full(count, 1 / count)
    for _ in range(3):  # The best shares depend on the total, if something is known already.
        total = scaled(shares)
        better = _relaxed(objective, worth, Purse(total, np.ones(count))) / total
        shares = better if enough(1.01 * total * better) else shares
    amounts = np.ceil(scaled(shares) * shares - 1e-6)
    for i in np.argsort(amounts):
        while amounts[i] and enough(amounts - (np.arange(count) == i)):
            amounts[i] -= 1
    return amounts


def _total(objective: Objective, amounts: Floats | Tensor) -> Tensor:
    """(sample, 1, free, free), from the amount of each design."""
    base = objective.base
    weights = torch.as_tensor(amounts, dtype=base.dtype, device=base.device)[None]
    return torch.einsum("nd,sdij->snij", weights, objective.information) + base[:, None]


def _worth(objective: Objective, usual: Floats) -> Worth:
    criterion = objective.criterion
    unit = criterion.score(objective.merit_of(_total(objective, usual)))

    def worth(total: Tensor) -> Tensor:
        score = criterion.score(objective.merit_of(total))
        return criterion.gain(score, unit, objective.directions).log()

    return worth


@torch.enable_grad()
def _tangent(objective: Objective, worth: Worth, amounts: Floats) -> tuple[float, Floats]:
    """The worth of those amounts, and its slope in each."""
    at = objective.base.new_tensor(amounts).requires_grad_()
    value = worth(_total(objective, at))[0]
    return value.item(), torch.autograd.grad(value, at)[0].cpu().numpy()


def _relaxed(objective: Objective, worth: Worth, purse: Purse) -> Floats:
    """The best amounts if they need not be whole, on a support that grows where it should."""
    from scipy.optimize import minimize  # Slow to import.

    units, count = purse.budget / purse.costs, len(purse.costs)
    caps = np.minimum(purse.most / units, 1)
    if caps.sum() <= 1:
        return caps * units

    def evaluate(shares: Floats) -> tuple[float, Floats]:
        value, slope = _tangent(objective, worth, shares * units)
        return value, slope * units

    def mixed(x: Floats) -> Floats:
        """A trace of every design keeps the matrices regular."""
        shares = 1e-7 * even
        shares[support] += x
        return shares

    def loss(x: Floats) -> tuple[float, Floats]:
        value, slope = evaluate(mixed(x))
        return -value, -slope[support].clip(max=1e4)

    shares = even = caps / caps.sum()
    for _ in range(100 if count > 5 * _ENTERING else 0):  # Multiplicative steps thin a large field.
        shares = np.minimum(shares * evaluate(shares)[1].clip(min=1e-12) ** 0.5, 1)
        shares = np.minimum(shares / shares.sum(), caps)
    support = np.argsort(-shares, kind="stable")[: max(5 * _ENTERING, int(2 / caps.max()))]
    for _ in range(30):
        spent = {"type": "ineq", "fun": lambda x: 1 - x.sum(), "jac": lambda x: -np.ones(len(x))}
        with warnings.catch_warnings(action="ignore"):  # That a trial point was clipped.
            limits, options = [(0, cap) for cap in caps[support]], {"maxiter": 200, "ftol": 1e-12}
            x = minimize(
                loss,
                shares[support],
                jac=True,
                method="SLSQP",
                bounds=limits,
                constraints=spent,
                options=options,
            ).x  # type: ignore[call-overload]
        if evaluate(mixed(x) / max(x.sum(), 1))[0] < evaluate(shares)[0] - 1e-6:
            break
        shares = mixed(x) / max(x.sum(), 1)
        slope, support = evaluate(shares)[1], support[x > 1e-6]
        entering = np.setdiff1d(np.argsort(-slope)[: _ENTERING + len(support)], support)
        entering = entering[slope[entering] > slope[support].min() * (1 + 1e-4)]
        if not len(entering):
            break
        support = np.append(support, entering)
    return np.minimum(shares / max(shares.sum(), 1), caps) * units


def _whole(objective: Objective, worth: Worth, purse: Purse, relaxed: Floats) -> Floats:
    """Round down, spend what is left one unit at a time, and move units while that helps."""
    costs, information = purse.costs, objective.information
    amounts = np.floor(relaxed + 1e-3).clip(max=purse.most)
    amounts = amounts if amounts @ costs <= purse.budget else np.floor(relaxed)
    size = max(1, CHUNK // objective.base.numel())
    lifted = replace(objective, base=objective.base + objective.ridge[:, 0])

    def best_addition(rest: Floats, units: Floats, least: float = -np.inf) -> tuple[int, float]:
        own, best = np.flatnonzero(units > 0), (0, -np.inf)
        total, bounds = _total(objective, rest), np.full(len(own), np.inf)
        if len(own) > 2 * _ENTERING and _concave(objective):  # Then the tangent rules most out.
            value, slope = _tangent(lifted, worth, rest)
            bounds = np.nan_to_num(value + (slope * units)[own], nan=np.inf, neginf=np.inf)
        order, first, count = np.argsort(-bounds, kind="stable"), 0, _ENTERING
        while first < len(own) and bounds[order[first]] > max(best[1], least):
            part, first, count = (
                own[order[first : first + count]],
                first + count,
                min(2 * count, size),
            )
            more = information[:, part] * total.new_tensor(units[part])[:, None, None]
            reached, place = worth(total + more).nan_to_num(-1e300).max(0)
            best = max(best, (int(part[int(place)]), float(reached)), key=lambda each: each[1])
        return best

    def room(rest: Floats) -> Floats:
        return np.minimum(np.floor((purse.budget - rest @ costs) / costs + 1e-9), purse.most - rest)

    while room(amounts).max() >= 1:
        units = np.minimum(room(amounts), np.ceil(room(amounts) / 20))
        added = best_addition(amounts, units)[0]
        amounts[added] += units[added]
    value = float(worth(_total(objective, amounts)))
    stride = 2 ** int(np.log2(max(amounts.max() / 2, 1)))
    while stride:
        moved = False
        for i in np.flatnonzero(amounts):
            rest = amounts - min(stride, amounts[i]) * (np.arange(len(amounts)) == i)
            added, reached = best_addition(rest, room(rest), value)
            if reached > value + 1e-10:
                rest[added] += room(rest)[added]
                amounts, value, moved = rest, reached, True
        stride = stride if moved else stride // 2
    return amounts
