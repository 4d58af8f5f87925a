"""Exact sample paths of single cells."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsptorch.dynamics.setup import Method, Setup
from fsptorch.engine.devices import Device, as_device, within_memory
from fsptorch.engine.operator import Ints
from fsptorch.engine.threads import checkpoint, parallel_map
from fsptorch.errors import Error, InputError, LimitError, ModelError
from fsptorch.model.batch import Batch, Theta
from fsptorch.model.events import after
from fsptorch.model.network import Model
from fsptorch.model.values import as_seed, as_whole
from fsptorch.protocol.experiment import Experiment, as_experiment
from fsptorch.simulation import direct
from fsptorch.simulation.beginning import extrinsic_rates, first_states, longest_span
from fsptorch.simulation.timeline import Timeline

_MOST_NUMBERS = 10**9
_NUMBERS_AT_ONCE = 2 * 10**7
_SAMPLES_AT_ONCE = 64
_TURNS = 50_000  # Compiled code cannot be interrupted, so it returns this often.


@dataclass(frozen=True)
class Gillespie:
    """Simulate every reaction of every cell, on the CPU.

    Attributes:
        max_events: A path that heads for more than this many is refused.
    """

    max_events: float = 1e9

    def __post_init__(self) -> None:
        as_whole(self.max_events, "max_events", 1)


def sample_paths(
    model: Model,
    experiment: Experiment,
    theta: Theta | None = None,
    *,
    paths: int = 1,
    seed: int = 0,
    method: Gillespie | None = None,
    device: Device = None,
) -> dict[str, Tensor]:
    """The counts of single cells over time: for each species, int64 (*batch, path, time).

    Args:
        model: The reaction network.
        experiment: Its `times` and `inputs` are used.
        theta: Parameter overrides by name. Their shapes broadcast to the batch shape.
        paths: How many cells to follow for each batch member.
        seed: The result depends on it, but not on the number of threads.
        method: Its limit.
        device: Where the result goes; by default where the tensors in `theta` are.
    """
    experiment, batch = as_experiment(experiment, model), Batch.of(model, theta, "cpu")
    if not isinstance(method, Gillespie | None):
        raise InputError(f"method must be ft.Gillespie(...), not {method!r:.80}.")
    random = np.random.default_rng(as_seed(seed))
    paths = as_whole(paths, "paths", 1)
    found = follow(model, batch, experiment, paths, method or Gillespie(), random)
    counts = batch.unflatten(torch.from_numpy(found).to(as_device(device, (theta or {}).values())))
    return dict(zip(model.species, counts.unbind(-1), strict=True))


@within_memory()
def follow(
    model: Model,
    batch: Batch,
    experiment: Experiment,
    paths: int,
    method: Gillespie,
    random: np.random.Generator,
) -> Ints:
    """(sample, path, time, species)."""
    times, place = np.unique(experiment.times, return_inverse=True)
    shape = len(batch), paths, len(times), len(model.species)
    if np.prod(shape, dtype=float) > _MOST_NUMBERS:
        raise LimitError(f"the paths would have the shape {shape}, past the limit of 1e9 numbers.")
    setup, result = Setup(model, batch, (), Method()), np.empty(shape, np.int64)
    together = _SAMPLES_AT_ONCE // (8 if any(model.timed) else 1)
    for samples in np.array_split(np.arange(len(batch)), -(-len(batch) // together)):
        states, chances, wait = first_states(setup, experiment, samples)
        longest = longest_span(setup, samples)
        timeline = Timeline.of(setup, experiment, samples, wait, longest)
        first = np.concatenate([random.choice(len(states), paths, p=p / p.sum()) for p in chances])
        size = max(
            _NUMBERS_AT_ONCE // (len(timeline.edges) if longest < np.inf else 1), direct.LANES
        )
        own = result[samples[0] : samples[-1] + 1].reshape(len(first), *shape[2:])
        for top in range(0, len(first), size):
            part = slice(top, min(top + size, len(first)))
            sample = np.arange(part.start, part.stop) // paths
            rates = extrinsic_rates(setup, samples[sample], timeline.edges, random)
            seeds = random.integers(2**64, size=len(sample), dtype=np.uint64)
            run = _Run(
                setup,
                samples,
                timeline,
                (sample, seeds, states[first[part]], rates, own[part]),
                method,
            )
            run.through(times)
    return result if (np.diff(experiment.times) > 0).all() else result[:, :, place]


@dataclass(frozen=True)
class _Run:
    """Some paths, as `direct.advance` takes them."""

    setup: Setup
    samples: Ints
    timeline: Timeline
    paths: tuple[Any, ...]
    method: Gillespie

    def through(self, times: np.ndarray) -> None:
        """From each event to the next."""
        model, edges = self.setup.model, self.timeline.edges
        output, (_, _, counts, _, results) = np.full(len(edges) - 1, -1), self.paths
        output[np.searchsorted(edges[1:], times)] = np.arange(len(times))
        due = {int(np.searchsorted(edges[1:], t)) + 1: t for t in model.events if t <= times[-1]}
        for first, last in pairwise(sorted({0, *due, len(output)})):
            parts = min(torch.get_num_threads(), -(-len(counts) // direct.LANES))
            queues = np.array([*pairwise(np.linspace(0, len(counts), parts + 1).astype(np.int64))])
            parallel_map(partial(self._advance, output, first, last), list(queues))
            if last in due:
                counts[:] = after(model.events, due[last], model.species, counts)
                if output[last - 1] >= 0:
                    results[:, output[last - 1]] = counts

    def _advance(self, output: Ints, first: int, last: int, queue: Ints) -> None:
        model, program, values = self.setup.model, self.timeline.program, self.timeline.coefficients
        reaction, species = model.stoichiometry.nonzero()
        changes = np.stack([reaction, species, model.stoichiometry[reaction, species]], 1)
        burst = np.array(
            [model.species.index(r.burst[0]) if r.burst else 0 for r in model.reactions]
        )
        slots = np.array([*program.coefficients], np.int64)
        network = program.code, slots, program.rates, program.bursts, changes, burst
        varies = not np.array_equal(values[:, :, 0], values[:, :, 1], equal_nan=True)
        timeline = self.timeline.edges, np.array(values, order="C"), varies, output, first, last
        space = direct.workspace(program.size, len(model.reactions))
        _, clocks, places, _ = space
        status = direct.BUSY
        before = np.full((2, direct.LANES), -2.0)
        spent = np.zeros(direct.LANES)
        while status == direct.BUSY:
            checkpoint()
            status, lane, number = direct.advance(
                network, timeline, self.paths, space, queue, _TURNS
            )
            now = np.stack([places[0], clocks[0]])  # Each lane's path and time.
            same = (now[0] == before[0]) & (now[0] >= 0)
            spent = (spent + _TURNS) * same
            # At the last call's pace, once that has lasted, since a flurry may be brief.
            ahead = (
                _TURNS
                * (self.timeline.edges[last] - now[1])
                / (now[1] - before[1]).clip(min=1e-200)
            )
            heading = spent + ahead * (spent >= 1e-3 * self.method.max_events)
            if status == direct.BUSY and (same & (heading > self.method.max_events)).any():
                raise LimitError(
                    f"a path heads for more than {self.method.max_events:.3g} reactions, "
                    f"{self._where(space, int((heading * same).argmax()))}. Check the rates, "
                    "use moments, or raise the method's max_events."
                )
            before = now
        if status != direct.DONE:
            raise self._fault(status, space, lane, number)

    def _fault(self, status: int, space: tuple[Any, ...], lane: int, number: int) -> Error:
        rates = space[0][:, self.timeline.program.rates[number], lane]
        problem = "it makes a count negative. Its propensity must be zero then"
        if status == direct.BAD_RATE:
            problem = f"its propensity is {rates[0] if not 0 <= rates[0] < 1e150 else rates[1]:g}"
        return ModelError(
            f"{self.setup.model.reactions[number].place}: {problem}, {self._where(space, lane)}."
        )

    def _where(self, space: tuple[Any, ...], lane: int) -> str:
        registers, clocks, places, _ = space
        counts = zip(self.setup.model.species, registers[0, :, lane], strict=False)
        member = self.setup.batch.describe(self.samples[self.paths[0][places[0, lane]]])
        state = ", ".join(f"{name} = {count:g}" for name, count in counts)
        return f"at {state}, t = {clocks[0, lane]:.6g}, {member}"
