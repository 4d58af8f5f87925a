from inspect import signature
from itertools import combinations_with_replacement

import numpy as np
import pytest
import torch

import fsptorch as ft
from fsptorch.design import sets
from fsptorch.design.question import Question
from tests.catalogue import birth_death, telegraph

GRID = ft.Grid(lambda t: ft.Experiment([t, 2 * t], 100, ["RNA"]), t=np.geomspace(0.05, 4, 9))
PRIOR = ft.Prior({"k": ft.lognormal(10, 3), "g": ft.lognormal(1, 3)})
CRITERIA = [ft.D(), ft.A(), ft.E(), ft.Ds("g"), ft.D(average="mean"), ft.E(average=0.2)]


def poisson_information(theta, experiment):
    k, g, t = theta["k"][:, None], theta["g"][:, None], torch.tensor(experiment.times).double()
    mean = k / g * (1 - torch.exp(-g * t))
    slope = torch.stack([mean, k * t * torch.exp(-g * t) - mean], -1)
    return 100 * torch.einsum("sti,stj,st->sij", slope, slope, 1 / mean)


@pytest.fixture(scope="module")
def ranking():
    return ft.rank(birth_death(), GRID, PRIOR, samples=16)


def test_scores_are_the_prior_mean_of_ln_d_with_its_error(ranking):
    merits = torch.stack([poisson_information(ranking.theta, e).logdet() for e in GRID], 1)
    torch.testing.assert_close(ranking.scores, merits.mean(0), atol=2e-4, rtol=0)
    torch.testing.assert_close(ranking.errors, merits.std(0) / 4, atol=2e-4, rtol=0)
    best, typical = merits.mean(0).max(0), merits.mean(0).median()
    assert ranking.best.settings == (GRID.settings[best.indices],)
    assert ranking.best.gain == pytest.approx(float((best.values - typical).div(2).exp()), rel=1e-3)


def test_ranges_before_and_after(ranking):
    best = ranking.best
    assert best.before["k"].median == pytest.approx(3, rel=0.01)
    information = poisson_information(ranking.theta, best.experiments[0])
    variance = (information + torch.eye(2) * (1.96 / np.log(3)) ** 2).inverse()[:, 1, 1]
    folds = (1.96 * variance.sqrt()).exp().numpy()
    assert best.after["g"].median == pytest.approx(np.median(folds), rel=1e-3)
    assert best.after["g"].percentile_90 == pytest.approx(np.sort(folds)[14], rel=1e-3)
    assert best.unlearnable == []


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize("as_matrix", [True, False])
def test_earlier_information_is_added(log, as_matrix):
    done, model = ft.Experiment([9], 5000, ["RNA"]), birth_death()
    matrix = ft.fisher(model, done, log=log)
    found = ft.rank(model, GRID, criterion=ft.E(), log=log, earlier=matrix if as_matrix else done)
    own = ft.fisher(model, GRID, log=log)
    torch.testing.assert_close(found.scores, ft.E()(own + matrix), rtol=1e-4, atol=0)
    torch.testing.assert_close(found.information[0], own, rtol=1e-4, atol=0)


def test_the_priors_information_is_added_on_request(ranking):
    found = ft.rank(birth_death(), GRID, PRIOR, samples=16, add_prior=True)
    exact = (ranking.information + PRIOR.information(["k", "g"])).logdet().mean(0)
    torch.testing.assert_close(found.scores, exact)


def brute_force(ranking, choices):
    criterion = ranking.criterion
    values = criterion(ranking.information[:, np.array(choices)].sum(2), ranking.free)
    scores = criterion.score(values.log() if criterion.logarithmic else values)
    return choices[scores.argmax()], float(scores.max())


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("criterion", CRITERIA, ids=repr)
def test_simultaneous_sets_equal_brute_force(ranking, criterion, count, monkeypatch):
    monkeypatch.setattr(sets, "_ROUND", 16)  # So that the bounds have to do the work.
    ranking = ranking.by(criterion)
    _, score = brute_force(ranking, list(combinations_with_replacement(range(9), count)))
    choice = ranking.choose(count)
    assert choice.proven
    assert choice.score == pytest.approx(score, rel=1e-9)


def test_greedy_sets_add_the_best_each_time(ranking):
    ranking, chosen = ranking.by(ft.E()), ()
    for _ in range(3):
        chosen, _ = brute_force(ranking, [(*chosen, design) for design in range(9)])
    assert ranking.choose(3, greedy=True).indices == chosen


def test_a_set_too_large_to_prove_cannot_be_improved_by_a_swap(ranking):
    choice = ranking.by(ft.E()).choose(20)
    swaps = [
        (*choice.indices[:i], d, *choice.indices[i + 1 :]) for i in range(20) for d in range(9)
    ]
    assert not choice.proven
    assert choice.score == pytest.approx(brute_force(ranking.by(ft.E()), swaps)[1], rel=1e-9)


@pytest.mark.parametrize("criterion", CRITERIA[:3], ids=repr)
def test_stationary_birth_and_death_tells_only_the_ratio(criterion):
    designs = {"few": ft.Experiment([60], 10, ["RNA"]), "many": ft.Experiment([50], 30, ["RNA"])}
    best = ft.rank(birth_death(), designs, criterion=criterion).best
    assert (best.settings, best.blind) == (({"name": "many"},), 1)
    assert best.unlearnable == ["k and g cannot be told apart: only k / g can be learned."]
    assert best.after["k"].median == np.inf


@pytest.mark.parametrize("criterion", [ft.D(), ft.A(), ft.Ds("g")], ids=repr)
def test_a_few_singular_samples_count_against_a_design_but_do_not_blind_the_score(criterion):
    designs = [ft.Experiment([t, 2 * t], 1000, ["RNA"]) for t in (1, 2, 5, 10)]
    prior = {"k": ft.lognormal(10, 2), "g": ft.lognormal(1, 10)}
    best = ft.rank(birth_death(), designs, prior, criterion=criterion).best
    assert best.indices in [(0,), (1,)]
    assert best.blind == 0
    assert best.after["g"].median < 1.25


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize("g", [[1], [1, 1.05, 0.98, 0.6]], ids=["everywhere", "in most samples"])
def test_a_direction_that_no_design_can_learn_does_not_sway_the_ranking(g, log):
    """At rest only k / g shows. The first design keeps a trace of more, of about 1e-11."""
    designs = [ft.Experiment([t, 2 * t], n, ["RNA"]) for t, n in [(13, 100), (15, 1000)]]
    ranking = ft.rank(birth_death(), designs, {"g": g}, log=log)
    assert float(ranking.merits[0].diff()) == pytest.approx(np.log(10), abs=1e-3)
    assert (ranking.best.indices, ranking.best.blind) == ((1,), len(g) == 1)


def test_a_direction_that_is_faint_only_beside_the_others_still_counts():
    designs = [ft.Experiment([t, 2 * t], n, ["RNA"]) for t, n in [(11.5, 1e8), (30, 1e9)]]
    best = ft.rank(birth_death(), designs, method=ft.SampleMoments()).best
    assert (best.indices, best.blind) == ((0,), 0)


def test_a_direction_that_one_design_of_many_informs_still_counts():
    blind, keen = (ft.Experiment([t, 2 * t], 1000, ["RNA"]) for t in (30, 9))
    ranking = ft.rank(birth_death(), [blind] * 20_000 + [keen], method=ft.SampleMoments())
    assert (ranking.best.indices, ranking.best.blind) == ((20_000,), 0)


def test_two_singular_designs_make_a_regular_pair():
    ranking = ft.rank(birth_death(), [ft.Experiment([t], 100, ["RNA"]) for t in (0.2, 0.7, 9)])
    pair = ranking.choose(2)
    assert (ranking.best.blind, pair.blind, pair.indices, pair.unlearnable) == (1, 0, (1, 2), [])


def test_a_sample_past_a_limit_is_reported_and_the_rest_are_as_if_alone():
    k = np.linspace(1, 10, 10)
    found = ft.rank(birth_death(), GRID, {"k": np.insert(k, 4, 1e4)}, method=ft.FSP(max_states=300))
    assert list(found.failed) == [4]
    assert "limit of 300 states" in found.failed[4]
    torch.testing.assert_close(
        found.merits, ft.rank(birth_death(), GRID, {"k": k}).merits, atol=2e-4, rtol=0
    )
    with pytest.raises(ft.LimitError, match="more than 10%"):
        ft.rank(birth_death(), GRID, {"k": [1, 1e4]}, method=ft.FSP(max_states=300))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ft.rank(birth_death(), GRID).wins(0, 99), "from 0 to 8"),
        (lambda: ft.Grid(lambda t: None, dt=[1]), "do not suit"),
        (lambda: birth_death().replace(k=3), 'unknown argument "k"'),
        (
            lambda: ft.rank(birth_death(), ft.Grid(lambda replicates: GRID[0], replicates=[1, 2])),
            'only a budget sets "replicates"',
        ),
        (lambda: ft.rank(birth_death(), []), "no design"),
        (lambda: ft.rank(birth_death(), GRID, {"kk": [1]}), 'prior: unknown parameter "kk"'),
        (lambda: ft.rank(birth_death(), GRID, criterion="D"), "criterion must be"),
        (lambda: ft.rank(birth_death(), GRID, criterion=ft.Ds("k"), free=["g"]), "interest"),
        (lambda: ft.rank(birth_death(), GRID, earlier=np.eye(3)), "2 × 2"),
        (lambda: ft.rank(birth_death(), GRID, earlier=-np.eye(2)), "negative eigenvalue"),
        (
            lambda: ft.rank(telegraph(), ft.Experiment([1], 1, ["G_on"]), free=["k_r"]),
            "no design or set",
        ),
        (lambda: ft.Grid(lambda a, b: None, a=range(1000), b=range(1000)), "limit of 200,000"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ft.Error, match=message):
        call()


def test_nearly_free_replicates_are_no_more_than_the_cells():
    days = ft.Replicates({"k": 0.5}, cost=1e-30, budget=100)
    assert ft.rank(birth_death(), GRID, replicates=days).best.settings[0]["replicates"] <= 50


def test_search_and_allocate_have_the_defaults_that_rank_shows():
    shown, used = (signature(call).parameters for call in (ft.rank, Question.of))
    for name in shown.keys() - {"designs", "group", "progress"}:
        assert used[name].default == shown[name].default, name
