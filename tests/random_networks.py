"""Random finite networks, with answers from dense matrices that share no code with the package."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from scipy.integrate import solve_ivp
from scipy.stats import binom, poisson

import fsptorch as ft

# Each species' highest count. G is a promoter.
SHAPES = [{"X": 110}, {"G": 1, "X": 55}, {"X": 10, "Y": 10}, {"G": 1, "X": 7, "Y": 7}]
STEP = 1e-30  # Of the complex-step derivative.


def propagator(matrix, time):
    """Scaling and squaring of terms that are never negative, so that tiny entries are right too."""
    rate, eye = -matrix.diagonal().real.min(), np.eye(len(matrix))
    squarings = max(9, int(np.log2(1 + rate * time)) + 3)
    small, result = (matrix + rate * eye) * (time / 2**squarings), eye
    for order in range(14, 0, -1):
        result = eye + small @ result / order
    for _ in range(squarings):
        result = result / result.sum(0)
        result = result @ result
        result[abs(result.real) < 1e-140] = 0  # Subnormal numbers are slow.
    return result / result.sum(0)


@dataclass
class Network:
    caps: dict
    reactions: list  # Of (reactants, products, propensity), which is valid in Python too.
    parameters: dict
    start: dict
    stationary: bool
    times: list
    switches: dict
    observed: str
    detectors: list
    room: float = np.inf  # For all molecules together.

    @classmethod
    def drawn(cls, seed):
        random = np.random.default_rng(seed)
        caps, parameters, reactions = SHAPES[seed % len(SHAPES)], {}, []

        def rate(low, high):
            parameters[name := f"k{len(parameters)}"] = 10 ** random.uniform(low, high)
            return name

        def pick(options):
            return options[random.integers(len(options))]

        counted = [name for name in caps if name != "G"]
        if "G" in caps:
            speed = random.uniform(-2, 3)
            reactions += [([], ["G"], f"{rate(speed - 1, speed + 1)} * (1 - G)")]
            reactions += [(["G"], [], f"{rate(speed - 1, speed + 1)} * G")]
        for name in counted:
            speed, other = random.uniform(-2, 2), pick(counted)
            control = pick(["u", f"u / (1 + ({other} / 3)**2)", f"(u + {other} / (5 + {other}))"])
            birth = rate(speed - 1, speed + np.log10(caps[name] / 4)) + " * G" * ("G" in caps)
            reactions += [([], [name] * pick([1, 1, 1, 3]), f"{birth} * {control}")]
            reactions += [([name], [], f"{rate(speed, speed + 0.3)} * {name}")]
        for _ in range(random.integers(3)):
            a, b = pick(counted), pick(counted)
            scheme = pick([([a, a], [b], f"{a} * ({a} - 1)"), ([a], [b, b], a)])
            reactions += [(*scheme[:2], f"{10 ** random.uniform(-4, 1):.3g} * {scheme[2]}")]
        for i, (before, after, text) in enumerate(reactions):
            for name in counted:
                if (change := after.count(name) - before.count(name)) > 0:
                    text += f" * ({name} <= {caps[name] - change})"
            reactions[i] = before, after, text
        times = sorted(10 ** random.uniform(-1.5, 1.5, 2))
        moments = random.uniform(0, times[-1], random.integers(3))
        return cls(
            caps,
            reactions,
            parameters,
            {name: int(random.integers(cap + 1) * pick([0, 1])) for name, cap in caps.items()},
            random.random() < 0.25,
            times,
            {float(t): pick([0, 0.3, 4]) for t in moments},
            pick([*counted, " + ".join(counted)]),
            pick([[], [], [ft.Binomial(0.6)], [ft.Binomial(0.9), ft.FalseSpots(0.5)]]),
        )

    @classmethod
    def linear(cls, seed):
        """A pool whose molecules pass between forms, so that the moments close."""
        random, network = np.random.default_rng(seed), cls.drawn(seed)
        names, room = [(["X"], 60), (["X", "Y"], 12), (["X", "Y", "Z"], 6)][seed % 3]
        pool = f"({room} - {' - '.join(names)})"
        steps = [([], ["X"], f"u * {pool}"), ([names[-1]], [], names[-1])]
        steps += [([a], [b], a) for a, b in itertools.pairwise(names)]
        steps += [([b], [a], b) for a, b in itertools.pairwise(names) if random.random() < 0.5]
        steps += [([], [name], pool) for name in names[1:] if random.random() < 0.5]
        return replace(
            network,
            caps=dict.fromkeys(names, room),
            reactions=[(a, b, f"k{i} * {text}") for i, (a, b, text) in enumerate(steps)],
            parameters={f"k{i}": 10 ** random.uniform(-2, 2) for i in range(len(steps))},
            start={name: int(random.integers(room // len(names))) for name in names},
            switches={time: level or 0.05 for time, level in network.switches.items()},
            observed=names[random.integers(len(names))],
            room=room,
        )

    @property
    def model(self):
        lines = [f"{' + '.join(a)} -> {' + '.join(b)}; {text}" for a, b, text in self.reactions]
        start = ft.Stationary(self.start) if self.stationary else self.start
        return ft.Model(lines, self.parameters, inputs={"u": 1}, initial=start)

    @property
    def experiment(self):
        inputs = {"u": ft.Steps(self.switches)} if self.switches else {}
        return ft.Experiment(self.times, 1, {self.observed: self.detectors or None}, inputs)

    @property
    def states(self):
        box = itertools.product(*(range(cap + 1) for cap in self.caps.values()))
        return [state for state in box if sum(state) <= self.room]

    def _matrix(self, values):
        states = self.states
        index, counts = {s: i for i, s in enumerate(states)}, np.array(states)
        matrix = np.zeros((len(states),) * 2, np.result_type(*values.values()))
        for before, after, text in self.reactions:
            change = [after.count(name) - before.count(name) for name in self.caps]
            rates = eval(text, values | dict(zip(self.caps, counts.T, strict=True)))
            for i in np.flatnonzero(rates):
                matrix[index[tuple(counts[i] + change)], i] += rates[i]
                matrix[i, i] -= rates[i]
        return matrix

    def _first(self, values):
        p = np.array([float(state == tuple(self.start.values())) for state in self.states])
        return propagator(self._matrix(values | {"u": 1}), 1e12) @ p if self.stationary else p

    def _seen(self, p):
        counts = eval(self.observed, dict(zip(self.caps, np.array(self.states).T, strict=True)))
        return p @ (counts[:, None] == np.arange(counts.max() + 1))

    def under_ramp(self, knots, nudged):
        """The distributions and their slopes in one ln θ, by Radau; the rates are linear in u."""
        values = self.parameters | {nudged: self.parameters[nudged] * (1 + STEP * 1j)}
        dark, lit = (
            sp.csc_array(np.kron(np.eye(2), a.real) + np.kron([[0, 0], [1, 0]], a.imag / STEP))
            for a in (self._matrix(values | {"u": level}) for level in (0, 1))
        )
        light, p = lit - dark, self._first(values)
        z, found = np.append(p.real, p.imag / STEP), []
        for span in itertools.pairwise(sorted({*self.times, *knots})):

            def level(t):
                return np.interp(t, list(knots), list(knots.values()))

            z = solve_ivp(
                lambda t, z: dark @ z + level(t) * (light @ z),
                span,
                z,
                "Radau",
                jac=lambda t, _: dark + level(t) * light,
                rtol=1e-8,
                atol=1e-13,
            ).y[:, -1]
            found += [self._seen(z.reshape(2, -1))] * (span[1] in self.times)
        return np.swapaxes(found, 0, 1)

    def distributions(self, nudged=None):
        """Of the observed sum before any detector, (time, count)."""
        values = {n: v * (1 + STEP * 1j) if n == nudged else v for n, v in self.parameters.items()}
        p = self._first(values)
        clock, level, found = 0, 1, []
        for t in sorted([*self.times, *self.switches]):
            p = propagator(self._matrix(values | {"u": level}), t - clock) @ p
            clock, level = t, self.switches.get(t, level)
            found += [self._seen(p)] * (t in self.times)
        return np.array(found)

    def detected(self, p):
        for each in self.detectors:
            true, seen = np.arange(p.shape[1])[:, None], np.arange(p.shape[1] + 30)
            if isinstance(each, ft.Binomial):
                p = p @ binom.pmf(seen, true, each.probability)
            else:
                p = p @ poisson.pmf(seen - true, each.mean)
        return p

    def information(self):
        nudged = np.array([self.detected(self.distributions(name)) for name in self.parameters])
        p, slopes = nudged[0].real, nudged.imag / STEP
        scaled = slopes[:, p > 1e-100] / np.sqrt(p[p > 1e-100])
        return scaled @ scaled.T

    def moment_information(self, gaussian):
        """What the sample mean and variance tell, or would if the counts were normal."""
        nudged = np.array([self.detected(self.distributions(name)) for name in self.parameters])
        counts = np.arange(nudged.shape[2])
        mean = nudged @ counts
        second, third, fourth = (
            (nudged * (counts - mean[..., None]) ** n).sum(2) for n in (2, 3, 4)
        )
        v, skew = second[0].real, third[0].real * (not gaussian)
        noise = np.array([[v, skew], [skew, 2 * v**2 if gaussian else fourth[0].real - v**2]])
        slopes = np.array([mean.imag, second.imag]).T / STEP
        return (slopes @ np.linalg.solve(noise.T, slopes.swapaxes(1, 2))).sum(0)
