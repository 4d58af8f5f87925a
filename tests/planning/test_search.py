import json
import subprocess
import sys
from itertools import combinations, pairwise, product

import numpy as np
import pytest
import torch

import fsptorch as ft
from fsptorch.design.question import Question
from fsptorch.planning import stored
from fsptorch.planning.designs import Bench
from fsptorch.planning.judge import Judge
from fsptorch.planning.strategies import scattered
from tests import ruess
from tests.conftest import ROOT

MODEL = ft.Model(
    [" -> M; k * u + b * v", "M -> ; g * M", "M -> M + P; c * M", "P -> ; 0.3 * P"],
    {"k": 3, "b": 1, "g": 0.5, "c": 0.4},
    inputs={"u": 0.1, "v": 0},
)
MOMENTS = {"method": ft.SampleMoments()}
QUICK = {"strategy": ft.Annealing(32), "steps": 60, **MOMENTS}
SMALL = ft.Lab(6, ["M"], {"u": ft.Switch([0.1, 1], switches=3)}, step=1, samples=2, cells=10)
PRIOR = {"k": ft.lognormal(3, 2), "g": ft.lognormal(0.5, 3)}
STRICT = ft.Lab(
    20,
    [["M"], ["P"], ["M", "P"]],
    {
        "u": ft.Switch([0, 0.5, 2], switches=4, shortest_pulse=1.2, shortest_gap=2, dose=5),
        "v": ft.Switch([0, 1, 3], washout=False, unattended=True),
    },
    step=0.5,
    samples=5,
    spacing=1.5,
    hours=[(0, 6), (12, 18.2)],
    cells=400,
    budget=1000,
    sample_cost=30,
    cell_cost=[1, 0.5, 2.5],
    experiments=2,
)


def check_strict(experiments, cultures):
    def attended(time):
        return time % 0.5 == 0 and (0 <= time <= 6 or 12 <= time <= 18.2)

    costs = dict(zip(STRICT.observe, STRICT.cell_cost, strict=True))
    assert sum(30 + n * costs[e.observe] for e in experiments for n in e.cells) <= 1000 + 1e-9
    assert sum(len(e.times) for e in experiments) <= 5 and len(set(cultures)) <= 2
    for culture in set(cultures):
        own = [e for e, c in zip(experiments, cultures, strict=True) if c == culture]
        times, (u, v) = sorted({t for e in own for t in e.times}), own[0].inputs.values()
        assert all(map(attended, [*times, *u.times])) and (np.diff(times) >= 1.5).all()
        assert all(0 < n <= 400 for e in own for n in e.cells)
        assert len(u.times) <= 4 and {*u.values} <= {0, 0.5, 2} and (np.diff(v.values) > 0).all()
        assert all(
            b - a >= (1.2 if level else 2)
            for (a, b), level in zip(pairwise(u.times), u.values, strict=False)
        )
        assert np.diff([0, *u.times, times[-1]]) @ [0.1, *u.values] <= 5 + 1e-9


def test_every_limit_holds_in_every_design_and_in_the_answer():
    bench = Bench(STRICT, MODEL)
    designs = scattered(bench, 200, (0,))
    assert len(np.unique(designs.events, axis=0)) > 150
    for n in range(len(designs)):
        runs = [run for run, _, _ in bench.groups(designs.samples[n])]
        check_strict(bench.experiments(designs[[n]], bench.cells(designs.samples[n])), runs)
    found = ft.search(MODEL, STRICT, **QUICK)
    check_strict(found.experiments, found.cultures)
    assert (
        all(n.is_integer() for e in found.experiments for n in e.cells) and 1 <= found.bound < 1.02
    )


@pytest.mark.parametrize("method", [ft.SampleMoments(), ft.LNA()], ids=repr)
def test_stored_propagators_give_what_a_solve_gives(method):
    model = MODEL.replace(initial=ft.Stationary())
    bench, question = Bench(STRICT, model), Question.of(model, PRIOR, samples=3, method=method)
    designs, quick = scattered(bench, 8, (1,)), stored.scorer(bench, question.setup)
    assert quick.quick
    quick(bench.propose(designs, 0, 0.5), slice(1, 3))  # Parts of these are remembered.
    for n, found in enumerate(quick(designs, slice(1, 3)).unbind(1)):
        experiments = bench.experiments(designs[[n]], bench.cells(designs.samples[n]))
        exact = ft.fisher(model, experiments, question.theta, method=method).sum(1)
        torch.testing.assert_close(found, exact[1:], rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize(
    ("method", "criterion", "prior"),
    [
        (ft.SampleMoments(), ft.D(), None),
        (ft.Gaussian(), ft.A(average=0.3), {"g": np.geomspace(0.1, 2, 9)}),
        (ft.FSP(), ft.E(), {"g": [0.2, 0.5, 0.9]}),
    ],
    ids=["moments", "quantile", "FSP"],
)
def test_it_finds_the_exhaustive_optimum(method, criterion, prior):
    patterns = [each for count in range(4) for each in combinations(range(6), count)]
    every = [
        ft.Experiment(
            times, 10, ["M"], {"u": ft.Steps({t: [1, 0.1][i % 2] for i, t in enumerate(switches)})}
        )
        for switches, times in product(patterns, combinations(range(7), 2))
    ]
    options = {"criterion": criterion, "free": ["k", "g"], "method": method}
    found = ft.search(MODEL, SMALL, prior, strategy=ft.Annealing(16), steps=24, **options)
    assert found.score == pytest.approx(
        ft.rank(MODEL, every, prior, **options).best.score, rel=1e-5
    )


def test_the_winner_is_scored_on_fresh_samples_beside_the_usual_design():
    found = ft.search(MODEL, SMALL, PRIOR, free=["k", "g"], samples=8, jitter=0.3, **QUICK)
    usual = ft.Experiment([3, 6], 10, ["M"], {"u": 1})
    own, other = (
        ft.fisher(MODEL, [*found.experiments, usual], found.theta, free=["k", "g"], **MOMENTS)
        .logdet()
        .mean(0)
    )
    assert found.score == pytest.approx(float(own)) and found.gain == pytest.approx(
        float((own - other).exp() ** 0.5)
    )
    assert found.fresh and not torch.isin(found.theta["k"], ft.Prior(PRIOR).sample(8)["k"]).any()
    assert 0 < found.jitter_loss < 0.3 and found.after["k"].median < found.before["k"].median


def test_poor_designs_are_dropped_after_a_few_samples():
    bench = Bench(SMALL, MODEL)
    pool = scattered(bench, 40, (0,))
    judge = Judge(bench, Question.of(MODEL, PRIOR, free=["k", "g"], samples=32, **MOMENTS), pool)
    heights, merits = judge(pool)
    raced, _ = judge(pool, merits[:, [heights.argmax()] * 40], 0.01)
    assert np.isinf(raced).sum() > 20 and np.isfinite(raced[heights > heights.max() - 0.01]).all()


def test_flashes():
    flashes = ft.Flashes([0, 1], half_life=2, switches=2, shortest_gap=2)
    lab = ft.Lab(8, ["P"], {"v": flashes}, step=2, samples=2, cells=10)
    options = {"free": ["b", "g"], **MOMENTS}
    (found,) = ft.search(MODEL, lab, steps=40, **options).experiments
    patterns = [
        dict(zip(t, v, strict=True))
        for t in combinations([0, 2, 4, 6], 2)
        for v in [(1, 0), (1, 1), (0, 1)]
    ]
    every = [
        ft.Experiment(t, 10, ["P"], {"v": ft.Decaying(p, 2)})
        for p in patterns
        for t in combinations([2, 4, 6, 8], 2)
    ]
    scores = ft.rank(MODEL, [found, *every], **options).scores
    assert scores[0] >= scores.max() - 1e-6


def test_continuous_times_and_levels_are_refined():
    """One sample of a decay is best at t = 1.5936 / g, and a Hill rate tells most at K / √2."""
    decay = ft.Model(["X -> ; g * X"], {"g": 0.37}, initial={"X": 50})
    found = ft.search(decay, ft.Lab(30, ["X"], samples=1, cells=1), **QUICK)
    assert found.experiments[0].times[0] == pytest.approx(1.5936 / 0.37, rel=5e-3)
    hill = ft.Model([" -> X; 9 * u^2 / (K^2 + u^2)"], {"K": 1.0}, inputs={"u": 0})
    lab = ft.Lab(1, ["X"], {"u": ft.Switch([0, 3], continuous=True)}, step=1, samples=1, cells=1)
    assert ft.search(hill, lab, **QUICK).experiments[0].inputs["u"].values[0] == pytest.approx(
        0.5**0.5, rel=1e-2
    )


def test_with_no_step_short_doses_and_hours_are_still_used():
    resting = MODEL.replace(inputs={"u": 0, "v": 0})
    lab = ft.Lab(1440, ["M"], {"u": ft.Switch(dose=5)}, samples=2, cells=10)
    (found,) = ft.search(
        resting, lab, free=["k"], strategy=ft.Annealing(32), steps=60, seconds=3, **MOMENTS
    ).experiments
    assert 1 in found.inputs["u"].values
    for hours in [(24.1, 24.3), (48.1, 48.3)], [(7, 7), (24.25, 24.25)]:
        (found,) = ft.search(
            MODEL, ft.Lab(72, ["M"], samples=2, hours=hours, cells=1), free=["k"], **QUICK
        ).experiments
        assert len(found.times) == 2 and all(
            any(a - 1e-6 <= t <= b + 1e-6 for a, b in hours) for t in found.times
        )


def test_the_papers_procedure_chooses_what_to_observe_and_keeps_money_for_cells():
    lab = ft.Lab(8, [["M"], ["P"]], step=1, samples=8, budget=1000, sample_cost=160)
    found = ft.search(
        MODEL, lab, free=["k", "g", "c"], strategy=ft.Sequential(4), steps=2, **MOMENTS
    )
    assert not found.unlearnable and found.cells >= 500


def test_the_papers_procedure():
    lab = ft.Lab(300, ["P"], {"g": ft.Switch()}, step=1, cells=1)
    options = {"criterion": ft.Ds(["r"]), "free": ruess.FREE, "steps": 150, **MOMENTS}
    found = ft.search(ruess.GENE, lab, strategy=ft.Sequential(32), **options)
    (times, curves), taken = found.curves, found.experiments[0].times
    assert curves.shape == (8, 301) and (np.diff(np.nanmax(curves, 1)) > 0).all()
    assert sorted([150, 300, *times[np.nanargmax(curves, 1)]]) == list(taken)
    assert np.exp(found.score) / 0.005**2 > 515.6


def test_a_seed_repeats_and_an_interrupted_search_resumes(tmp_path, monkeypatch):
    def run(**options):
        return ft.search(MODEL, STRICT, seed=5, **QUICK, **options)

    whole, calls, call = run(), [], Judge.__call__

    def interrupting(judge, *arguments):
        calls.append(None)
        if len(calls) == 30:
            raise KeyboardInterrupt
        return call(judge, *arguments)

    monkeypatch.setattr(Judge, "__call__", interrupting)
    part = run(checkpoint=tmp_path / "kept")
    check_strict(part.experiments, part.cultures)
    rest = run(checkpoint=tmp_path / "kept")
    assert part.interrupted and not rest.interrupted and part.score < whole.score
    assert rest.experiments == whole.experiments and rest.scored < whole.scored
    with pytest.raises(ft.InputError, match="checkpoint of another run"):
        run(checkpoint=tmp_path / "kept", free=["k"])
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ft.InputError, match="not a checkpoint"):
        run(checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_no_more_chains_run_than_the_seconds_allow(monkeypatch):
    """By a clock on which each design takes 0.1 ms, so that 10,000 fit, and a last batch."""
    judged, call = [], Judge.__call__

    def counting(judge, designs, *arguments):
        judged.append(len(designs))
        return call(judge, designs, *arguments)

    monkeypatch.setattr(Judge, "__call__", counting)
    monkeypatch.setattr("fsptorch.progress.clock", lambda: 1e-4 * sum(judged))
    options = {"strategy": ft.Annealing(10_000), "free": ["k", "g"], **MOMENTS}
    assert 8000 < ft.search(MODEL, SMALL, seconds=1, **options).scored < 12_000
    assert ft.search(MODEL, SMALL, steps=1, **options).scored > 20_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"strategy": ft.Annealing(10**6)}, "chains .* to 10,000"),
        (lambda: {"seconds": 0}, "seconds must be positive, not 0"),
        (lambda: {"jitter": -1}, "jitter must not be negative"),
    ],
)
def test_a_bad_setting_of_the_search_is_named(options, message):
    with pytest.raises(ft.InputError, match=message):
        ft.search(MODEL, SMALL, **options())


def test_the_module_keeps_the_limits_while_it_trains():
    light = ft.Switch([0.05, 2], continuous=True, switches=2, shortest_pulse=2, dose=6)
    lab = ft.Lab(10, ["P"], {"u": light}, samples=3, spacing=2.5, cells=10)
    objective = ft.DesignObjective(MODEL, lab, free=["k", "g"], **MOMENTS)
    optimiser, first = (
        torch.optim.Adam(objective.parameters(), 0.05, maximize=True),
        objective().item(),
    )
    for _ in range(8):
        optimiser.zero_grad()
        objective().backward()
        optimiser.step()
        objective.constrain()
    (found,), last = objective.experiments(), objective().item()
    u = found.inputs["u"]
    assert last > first + 0.1 and np.diff(found.times).min() > 2.5 - 1e-6
    assert np.diff([0, *u.times, found.times[-1]]) @ [0.1, *u.values] < 6 + 1e-6
    assert last == pytest.approx(
        float(ft.fisher(MODEL, found, free=["k", "g"], **MOMENTS).logdet())
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ft.Lab(9, ["M"], step=2, cells=1, hours=[(0.5, 1.5)]), "contradict.*hours"),
        (lambda: ft.Lab(9, ["M"], budget=10, sample_cost=10), "contradict.*budget"),
        (
            lambda: ft.Lab(9, ["M"], {"u": ft.Switch([1], dose=0.01)}, step=1, cells=1),
            "contradict.*dose",
        ),
        (lambda: ft.Plate(1, 9, ["M"], [1], controls=[{"time": 0}]), "contradict.*controls"),
        (lambda: ft.Lab(9, ["M"], cells=1), "can tell anything about b"),
        (
            lambda: ft.Lab(9, ["M"], {"v": ft.Switch(switches=0)}, cells=1),
            "that the lab can run can tell",
        ),
        (lambda: ft.Lab(9, ["M"], {"v": ft.Switch(washout="no")}, cells=1), "true or false"),
        (lambda: ft.Lab(9, ["M"], spacing=None, cells=1), "spacing must be a number"),
        (lambda: ft.Lab(9, ["M"]), "give `cells`"),
        (lambda: ft.Lab(9, ["M"], {"w": ft.Switch()}, cells=1), 'unknown input "w"'),
        (lambda: ft.Lab(9, ["M"], {"u": [0, 1]}, cells=1), "ft.Switch"),
        (lambda: ft.Lab(9, ["M"], step=1e-9, cells=1), "steps long"),
    ],
)
def test_limits_that_cannot_be_met_are_named(make, message):
    with pytest.raises(ft.InputError, match=message):
        ft.search(MODEL, make(), free=["b"], **QUICK)


def test_an_infinite_dose_is_no_limit():
    assert ft.Switch(dose=float("inf")) == ft.Switch()


def printed(module, *arguments):
    command = [sys.executable, "-m", f"experiments.{module}", *arguments]
    return subprocess.run(
        command, cwd=ROOT, check=True, capture_output=True, text=True
    ).stdout.splitlines()


def test_the_switching_script():
    found = json.loads(printed("switching", "--target", "V_a", "--steps", "150")[-1])
    value = 1 / ruess.information(found["times"], found["switches"]).inverse()[1, 1]
    assert found["value"] == pytest.approx(float(value)) and value > 12.8646
    assert len(found["switches"]) <= 12 and len(set(found["times"])) == 10


def test_the_training_script():
    lines = printed("train_design", "--steps", "5")
    assert float(lines[-1].split()[-1]) > float(lines[0].split()[-1])
