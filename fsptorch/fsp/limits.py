"""Refuse, early, a solve that cannot be finished."""

import numpy as np

from fsptorch.engine.march import March
from fsptorch.engine.operator import Ints, Operator
from fsptorch.errors import LimitError
from fsptorch.fsp.lattice import Counts
from fsptorch.fsp.problem import Problem

_MOST_EVENTS = 1e9  # Rate × time. Beyond this, rounding alone nears the tolerance.


def check_states(problem: Problem, states: Counts, sample: int) -> None:
    """Refuse a state set past the limit."""
    if len(states) > problem.method.max_states:
        species = problem.moves.model.species
        ranges = zip(species, states.min(0), states.max(0), strict=True)
        raise LimitError(
            f"the state set passes the limit of {problem.method.max_states:,} states "
            f"({', '.join(f'{name} from {low} to {high}' for name, low, high in ranges)}) "
            f"{problem.batch.describe(sample)}. Check the rates and their units, shorten the "
            "experiment, leave out an abundant species, or raise the method's max_states."
        )


def check_work(
    problem: Problem, march: March, operator: Operator, matrix: Ints, sample: Ints
) -> None:
    """Refuse if even the cheapest way through the remaining time passes the limit."""
    rate, left = -operator.spectrum[0][matrix] / 2, march.end - march.clock
    products = march.products + march.integrator.least_products(rate * left, march.tolerance)
    worst = products.argmax()
    too_fast = rate[worst] * left[worst] > _MOST_EVENTS
    if too_fast or products[worst] * operator.size > problem.method.max_work:
        limit = f"{_MOST_EVENTS:.0e} for rate × time" if too_fast else "max_work"
        raise LimitError(
            f"reactions fire at up to {rate[worst]:.3g} per unit time, for a time of "
            f"{left[worst]:.3g} on {operator.size:,} states, {problem.batch.describe(sample[worst])}. "
            f"That passes the limit of {limit}. Check the rates and their units, shorten the "
            "experiment, or replace the fastest reactions by their equilibrium."
        )
