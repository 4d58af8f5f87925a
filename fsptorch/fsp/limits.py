"""Refuse, early, a solve that cannot be finished."""

from fsptorch.engine.march import March
from fsptorch.engine.operator import Ints, Operator
from fsptorch.errors import LimitError, ModelError
from fsptorch.fsp.forecast import Rates, forecast
from fsptorch.fsp.lattice import Counts
from fsptorch.fsp.problem import Problem
from fsptorch.fsp.snapshots import Snapshots

LARGE = 20_000  # States beside which any forecast is cheap.
_MOST_EVENTS = 1e9  # Rate × time. Beyond this, rounding alone nears the tolerance.
_MOST_MISSED = 1e10  # The information in what is lost. Less can be won back by a larger set.
_JUMPS = 50  # With bursts, each so many jumps from a state count as a state.
_HALO = 1.5  # Likewise so many rows.
_OVERFILL = 3  # How far a block may outgrow its planned size before it is split.
_SMALLER = (
    "Check the rates and their units, shorten the experiment, leave out an abundant species, "
    "use moments, or raise the method's"
)


class Crowded(Exception):  # noqa: N818
    """The set has outgrown the block. The samples listed need the room, and should leave."""

    def __init__(self, samples: Ints, states: int) -> None:
        self.samples, self.states = samples, states


def check_block(
    problem: Problem, states: Counts, members: Ints, leaking: Ints, rows: float = 1.0
) -> None:
    """Refuse a state set past the limit, and split a block that it overfills.

    Both arrays list samples: that of each member, and those that need the states.
    `rows` is expected for each state. With many species, the halo is most of them.
    """
    sample = leaking[0]
    if len(members) > _OVERFILL * problem.members(len(states)):
        raise Crowded(leaking, len(states))
    if (
        len(states) * max(len(problem.moves.changes) / _JUMPS, rows / _HALO, 1)
        > problem.method.max_states
    ):
        species = problem.model.species
        ranges = zip(species, states.min(0), states.max(0), strict=True)
        raise LimitError(
            f"the state set passes the limit of {problem.method.max_states:,} states "
            f"({', '.join(f'{name} from {low} to {high}' for name, low, high in ranges)}) "
            f"{problem.batch.describe(sample)}. {_SMALLER} max_states."
        )


def check_sensitivities(problem: Problem, snapshots: Snapshots) -> None:
    """Refuse those that have left the set without any probability, through a rate of 0."""
    for row in (snapshots.missed > _MOST_MISSED).nonzero()[0]:
        raise opened(f", {problem.batch.describe(snapshots.sample[row])}")


def opened(where: str) -> ModelError:
    """The error for a derivative that no set of likely states can give."""
    return ModelError(
        "there is no derivative at a level or parameter that makes a rate (nearly) 0, when any "
        f"other value would allow new counts{where}. Move it off that point, leave it out of "
        "`free`, or give it as a plain number."
    )


def check_forecast(
    problem: Problem, state: Counts, rates: Rates, duration: float, sample: int
) -> None:
    """Refuse if, on the way from that state, a limit is sure to be passed."""
    method, moves = problem.method, problem.moves
    for mean, states, work in forecast(state, moves.steps, rates, duration):
        if states > method.max_states or work > method.max_work:
            counts = zip(moves.model.species, mean, strict=True)
            name = "max_states" if states > method.max_states else "max_work"
            limit = f"{method.max_states:,} states" if name == "max_states" else name
            raise LimitError(
                f"the counts head for {', '.join(f'{s} = {n:.3g}' for s, n in counts)} or more "
                f"{problem.batch.describe(sample)}. That passes the limit of {limit}. "
                f"{_SMALLER} {name}."
            )


def check_work(
    problem: Problem, march: March, operator: Operator, matrix: Ints, sample: Ints
) -> None:
    """Refuse if even the cheapest way through the remaining time passes the limit."""
    rate = march.varying.rate if march.varying else -operator.spectrum[0][matrix] / 2
    left = march.end - march.clock
    products = march.products + rate * left
    if products.max() * operator.size > problem.method.max_work:  # Else spare a closer look.
        products = march.least_products(operator, matrix)
    worst = products.argmax()
    too_fast = rate[worst] * left[worst] > _MOST_EVENTS
    if too_fast or products[worst] * operator.size > problem.method.max_work:
        limit = f"{_MOST_EVENTS:.0e} for rate × time" if too_fast else "max_work"
        raise LimitError(
            f"reactions fire at up to {rate[worst]:.3g} per unit time, for a time of "
            f"{left[worst]:.3g} on {operator.size:,} states, "
            f"{problem.batch.describe(sample[worst])}. That passes the limit of {limit}. "
            "Check the rates and their units, shorten the experiment, or replace the fastest "
            "reactions by their equilibrium."
        )
