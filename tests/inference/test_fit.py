from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import optimize, stats

import fsptorch as ft
from fsptorch.engine.march import March
from tests import published
from tests.catalogue import immigration, telegraph

AT_REST = immigration(initial=ft.Stationary())
ONCE = ft.Experiment([0], 40, ["X"])
DATA = ft.simulate(AT_REST, ONCE)
TOTAL = DATA.samples[0].values.sum()
GAMMA = {"k": torch.distributions.Gamma(torch.tensor(3.0).double(), 0.5)}


def test_the_poisson_mean_with_its_error_profile_and_criteria():
    found = ft.fit(AT_REST, DATA, free=["k"])
    mean, error = TOTAL / 40, TOTAL**-0.5
    assert found.converged
    assert found.theta["k"].item() == pytest.approx(mean, rel=0.02 * error)
    assert found.errors["k"] == pytest.approx(error, rel=1e-3)
    best = stats.poisson.logpmf(DATA.samples[0].values, mean).sum()
    assert (found.aic, found.bic) == pytest.approx((2 - 2 * best, np.log(40) - 2 * best), abs=1e-3)

    def excess(k):
        return 40 * (k - mean) - TOTAL * np.log(k / mean) - 1.9207

    exact = optimize.brentq(excess, 1, mean), optimize.brentq(excess, mean, 99)
    assert ft.profile(found)["k"].range == pytest.approx(exact, rel=1e-3)


def test_a_prior_and_bounds():
    found = ft.fit(AT_REST, DATA, GAMMA, free=["k"])
    assert found.theta["k"].item() == pytest.approx((3 + TOTAL) / 40.5, rel=1e-3)
    for options in {"bounds": {"k": (0, 7)}}, {"prior": {"k": torch.distributions.Uniform(1, 7)}}:
        bounded = ft.fit(AT_REST, DATA, free=["k"], **options)
        assert (bounded.theta["k"].item(), bounded.at_bounds) == (pytest.approx(7), ["k"])


@pytest.mark.parametrize("start", [100, 1, 0.2])
def test_a_far_start_finds_the_optimum(start):
    data = ft.simulate(immigration(1000), ft.Experiment([0.5, 3], 50, ["X"]))
    near, far = (ft.fit(immigration(k), data, starts=1) for k in (1000, start))
    assert far.log_likelihood == pytest.approx(near.log_likelihood, abs=1e-2)


def test_a_bad_start_is_reported_and_the_rest_go_on():
    model = ft.Model(
        [" -> X; k * (3 - c)", "X -> ; s * X"], {"k": 5, "c": 1, "s": 1}, initial=ft.Stationary()
    )
    starts = {"k": [5, 5, 1e12], "c": [1, 4, 1]}
    found = ft.fit(
        model,
        DATA,
        free=["k", "c"],
        starts=starts,
        bounds={"k": (1, 1e12)},
        method=ft.FSP(max_states=2000),
    )
    assert [start.status for start in found.starts][:2] == ["converged", "failed"]
    assert "negative" in found.starts[1].reason
    assert (found.theta["k"] * (3 - found.theta["c"])).item() == pytest.approx(TOTAL / 40, rel=1e-3)
    with pytest.raises(ft.LimitError, match=r"row .* stationary start"):
        ft.fit(immigration(), DATA)


def test_what_cannot_be_learned_is_named():
    found = ft.fit(AT_REST, DATA, starts=1)
    assert found.unlearnable == ["k and g cannot be told apart: only k / g can be learned."]
    assert ft.profile(found, ["g"])["g"].range == (0, np.inf)


def test_many_data_sets_as_if_alone():
    datasets = ft.simulate(telegraph(), ft.Experiment([10, 40], 200, ["RNA"]), datasets=5)
    fits = ft.fit_each(telegraph(), datasets, free=["k_off", "k_r"])
    alone = ft.fit(telegraph(), datasets[3], free=["k_off", "k_r"], starts=1)
    assert fits[3].log_likelihood == pytest.approx(alone.log_likelihood, abs=1e-3)
    assert len({round(fit.log_likelihood) for fit in fits}) > 3


def test_the_sampler_against_a_conjugate_case(tmp_path):
    few = ft.simulate(immigration(0.1, initial=ft.Stationary()), ft.Experiment([0], 10, ["X"]))
    posterior = ft.sample_posterior(
        ft.fit(AT_REST, few, GAMMA, free=["k"]), 150, chains=32, warmup=15
    )
    exact = stats.gamma(3 + few.samples[0].values.sum(), scale=1 / 10.5)
    assert stats.kstest(posterior.draws["k"].ravel(), exact.cdf).statistic < 0.03
    assert not posterior.unmixed
    posterior.save(tmp_path / "draws.nc")
    with xr.open_dataset(tmp_path / "draws.nc", group="posterior") as saved:
        assert saved["k"].dims == ("chain", "draw")
        np.testing.assert_array_equal(saved["k"], posterior.draws["k"])


def test_chains_resume_and_say_when_they_have_not_mixed(tmp_path):
    found, options = ft.fit(AT_REST, DATA, free=["k"]), {"chains": 2, "warmup": 3}
    short = ft.sample_posterior(found, 5, **options, checkpoint=tmp_path / "chains")
    assert repr(short).startswith("The chains have not mixed for k")
    resumed = ft.sample_posterior(found, 9, **options, checkpoint=tmp_path / "chains")
    assert torch.equal(resumed.draws["k"], ft.sample_posterior(found, 9, **options).draws["k"])
    with pytest.raises(ft.InputError, match="another run"):
        ft.sample_posterior(
            ft.fit(AT_REST, DATA, GAMMA, free=["k"]), 9, **options, checkpoint=tmp_path / "chains"
        )


def test_replicates_widen_the_error_to_that_of_their_mean():
    days = ft.Replicates({"k": 0.3})
    data = ft.simulate(AT_REST, [ft.Experiment([0], 3000, ["X"])] * 8, replicates=days)
    found, logs = (
        ft.fit(AT_REST, data, free=["k"], replicates=days),
        np.log([s.values.mean() for s in data.samples]),
    )
    spread = np.sqrt((2 * 0.09 + 8 * logs.var()) / 9)
    assert found.theta["k"].log().item() == pytest.approx(logs.mean(), abs=3e-3)
    assert (found.spread["k"], found.errors["k"]) == pytest.approx(
        (spread, spread / 8**0.5), rel=0.01
    )
    assert not ft.check_fit(found).misfits
    assert ft.check_fit(ft.fit(AT_REST, data, free=["k"])).misfits


@pytest.mark.parametrize(("spread", "days"), [(1e-3, 1), (0.03, 5)])
def test_a_design_buys_days_when_they_differ(spread, days):
    replicates = ft.Replicates({"k": spread}, cost=1000, budget=7000)
    best = ft.rank(AT_REST, ONCE, free=["k"], replicates=replicates).best
    variances = [(spread**2 + 1 / (10 * (7000 // n - 1000))) / n for n in range(1, 7)]
    assert best.settings[0]["replicates"] == 1 + np.argmin(variances) == days
    assert best.information.item() == pytest.approx(1 / min(variances), rel=1e-4)
    assert days * (best.experiments[0].cells[0] + 1000) <= 7000


def test_a_fit_is_the_next_prior_and_counts_once():
    first, more = ft.fit(AT_REST, DATA, free=["k"]), ft.simulate(AT_REST, ONCE, seed=1)
    best = ft.rank(AT_REST, ONCE, first.prior, free=["k"]).best
    assert best.knowledge.earlier[0].item() == pytest.approx(TOTAL, rel=1e-2)
    assert np.exp(best.score) == pytest.approx(2 * TOTAL, rel=1e-2)
    second, both = (
        ft.fit(AT_REST, more, first.prior, free=["k"]),
        ft.fit(AT_REST, [DATA, more], free=["k"]),
    )
    assert second.ranges["k"] == pytest.approx(both.ranges["k"], rel=2e-3)
    with pytest.raises(ft.InputError, match="twice"):
        ft.fit(AT_REST, DATA, second.prior, free=["k"])
    with pytest.raises(ft.InputError, match="twice"):
        ft.rank(AT_REST, ONCE, first.prior, free=["k"], earlier=DATA.experiments)


@pytest.mark.parametrize("method", [ft.FSP(), ft.Gaussian()])
def test_a_wrong_model_is_caught_and_a_right_one_is_not(method):
    bursty = ft.Model([" -> geometric(3) X; k", "X -> ; g * X"], {"k": 3, "g": 1})
    datasets = ft.simulate(bursty, ft.Experiment([1, 4], 300, ["X"]), datasets=20)
    assert sum(not ft.check_fit(f).fits for f in ft.fit_each(bursty, datasets, method=method)) <= 1
    wrong = ft.check_fit(ft.fit(immigration(), datasets[0], method=method, starts=1))
    assert wrong.verdict.startswith("The model does not fit: 2 of 2")


def test_a_stray_cell_is_named_by_its_row():
    frame = pd.concat([DATA.to_frame(), pd.DataFrame({"time": [0], "X": [90]})], ignore_index=True)
    data = ft.read_cells(frame, counts=["X"])
    found = ft.fit(AT_REST, data, free=["k"], outliers=0.02)
    assert ft.check_fit(found).rarest[0][0] == "row 40 (t = 0; X = 90)"
    assert found.theta["k"].item() == pytest.approx(TOTAL / 40, rel=3e-3)


def test_validation_tells_a_sound_design_from_a_weak_one():
    sound = ft.validate(immigration(), ft.Experiment([0.5, 3], 100, ["X"]), datasets=300)
    frame = sound.to_frame()
    np.testing.assert_allclose(frame.found, frame.expected, rtol=0.15)
    np.testing.assert_allclose(frame.coverage, 0.95, atol=0.04)
    assert not sound.doubtful
    assert ft.validate(immigration(), ft.Experiment([3, 4], 3, ["X"]), datasets=60).doubtful


def test_stl1_is_fitted_better_than_published(outside):
    found = ft.fit(published.STL1, published.stl1_cells(outside("smfish")), starts=1, iterations=6)
    assert found.log_likelihood > -24761


def test_cells_are_known_again_in_a_longer_or_regrouped_table():
    frame = ft.simulate(AT_REST, ft.Experiment([0], 900, ["X"]), {"k": 0.4}).to_frame()
    frame["day"] = np.arange(900) // 300
    first = ft.read_cells(frame, counts=["X"], where={"day": [0, 1]})
    prior = ft.fit(AT_REST, first, free=["k"], starts=1).prior
    for options in {}, {"replicate": "day"}, {"where": {"day": 1}}:
        with pytest.raises(ft.InputError, match="twice"):
            ft.fit(AT_REST, ft.read_cells(frame, counts=["X"], **options), prior, free=["k"])
    with pytest.raises(ft.InputError, match="twice"):
        ft.fit(AT_REST, [first, first])
    assert ft.fit(
        AT_REST, ft.read_cells(frame, counts=["X"], where={"day": 2}), prior, free=["k"]
    ).converged


def test_each_data_set_has_its_own_replicates():
    days = ft.Replicates({"k": 0.3})
    datasets = [ft.simulate(AT_REST, [ONCE] * n, replicates=days, seed=n) for n in (3, 5, 3)]
    for data, found in zip(
        datasets, ft.fit_each(AT_REST, datasets, free=["k"], replicates=days), strict=True
    ):
        alone = ft.fit(AT_REST, data, free=["k"], replicates=days, starts=1)
        assert (found.errors["k"], found.aic) == pytest.approx(
            (alone.errors["k"], alone.aic), rel=1e-3
        )


@pytest.mark.parametrize("kind", ["scattered times", "one stray", "too wide"])
def test_misfits_that_no_one_histogram_shows(kind):
    random = np.random.default_rng(0)
    times = np.arange(450) % 150 if kind == "scattered times" else 0
    counts = random.poisson(
        random.gamma(20 if kind == "scattered times" else 100, 1, 450)
        * (2 if kind == "scattered times" else 0.5)
    )
    if kind == "one stray":
        counts = np.append(random.poisson(50, 449), 120)
    data = ft.read_cells(pd.DataFrame({"time": times, "X": counts}), counts=["X"])
    assert not ft.check_fit(ft.fit(AT_REST, data, free=["k"], starts=1)).fits


def test_a_costly_start_goes_by_way_of_the_moments():
    found = ft.fit(
        immigration(1e6, initial=ft.Stationary()),
        DATA,
        free=["k"],
        bounds={"k": (1, 1e6)},
        starts=1,
    )
    assert found.theta["k"].item() == pytest.approx(TOTAL / 40, rel=1e-3)


def test_a_large_model_gets_the_full_limits_whatever_the_error_says(monkeypatch):
    monkeypatch.setattr("fsptorch.inference.fitting._MODEST_STATES", 10)
    monkeypatch.setattr(ft.LimitError, "__str__", lambda _: "too large")
    found = ft.fit(AT_REST, DATA, free=["k"], starts=1)
    assert found.theta["k"].item() == pytest.approx(TOTAL / 40, rel=1e-3)


def test_seconds_end_a_fit_by_the_clock_that_a_search_uses(monkeypatch):
    options = {"free": ["k"], "starts": {"k": [3]}, "seconds": 1e-9}
    assert not ft.fit(AT_REST, DATA, **options).converged
    monkeypatch.setattr("fsptorch.progress.time", SimpleNamespace(monotonic=lambda: 0.0))
    assert ft.fit(AT_REST, DATA, **options).converged


@pytest.fixture
def steps(monkeypatch):
    """Counts the solver's steps, and makes each a second on the fit's clock."""
    taken, attempt = [], March.attempt

    def counted(*arguments):
        taken.append(attempt(*arguments))
        return taken[-1]

    monkeypatch.setattr(March, "attempt", counted)
    for module in "fitting", "scoring":
        monkeypatch.setattr(f"fsptorch.inference.{module}.clock", taken.__len__)
    return taken


@pytest.mark.parametrize(("seconds", "taken"), [(0.5, 4), (100, 101)])
def test_seconds_cut_short_the_solves_that_an_absurd_count_calls_for(seconds, taken, steps):
    data = ft.read_cells(pd.DataFrame({"time": 1, "X": [5, 7, 6, 10**6] + [6] * 96}), counts=["X"])
    with pytest.raises(ft.LimitError, match=r"row 3 .* give `outliers`"):
        ft.fit(immigration(), data, free=["k"], starts=1, seconds=seconds)
    assert len(steps) == taken


def test_seconds_cut_short_a_step_and_keep_the_point_before_it(steps):
    # So many times that a solve takes several steps, between which it can be stopped.
    data = ft.simulate(immigration(), ft.Experiment(np.linspace(1, 9, 80), 1, ["X"]))
    options = {"free": ["k"], "starts": {"k": [3]}}
    steps.clear()
    ft.fit(immigration(), data, iterations=0, **options)
    found = ft.fit(immigration(), data, seconds=len(steps) + 0.5, **options)
    assert (found.theta["k"].item(), found.converged) == (pytest.approx(3), False)


def test_a_large_model_says_when_the_seconds_did_not_allow_one_solve(monkeypatch):
    monkeypatch.setattr("fsptorch.inference.fitting._MODEST_STATES", 10)
    with pytest.raises(ft.LimitError, match=r"more `seconds`\.$"):
        ft.fit(AT_REST, DATA, free=["k"], starts=1, seconds=1e-9)


@pytest.mark.parametrize("seconds", [0, -1])
def test_seconds_must_be_positive(seconds):
    with pytest.raises(ft.InputError, match="seconds must be positive"):
        ft.fit(AT_REST, DATA, free=["k"], seconds=seconds)
    with pytest.raises(ft.InputError, match="seconds must be positive"):
        ft.sample_posterior(ft.fit(AT_REST, DATA, free=["k"], starts=1), seconds=seconds)


def test_a_full_disk_leaves_the_earlier_draws(tmp_path, monkeypatch):
    def full(self, path, engine):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    found = ft.sample_posterior(ft.fit(AT_REST, DATA, free=["k"], starts=1), 4, chains=2, warmup=0)
    (tmp_path / "draws").write_text("whole")
    monkeypatch.setattr(xr.DataTree, "to_netcdf", full)
    with pytest.raises(ft.InputError, match="No space"):
        found.save(tmp_path / "draws")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


@pytest.mark.parametrize(
    ("initial", "time"), [({}, 60), (ft.Stationary(), 0)], ids=["empty", "at rest"]
)
def test_a_start_at_which_a_rate_is_zero_does_not_pass_for_the_maximum(initial, time):
    reactions = [" -> A; 10 * p", " -> X; 10 * (1 - p)", "A -> ; A", "X -> ; X / 4"]
    model = ft.Model(reactions, {"p": 1}, initial=initial)
    data = ft.simulate(model, ft.Experiment([time], 200, ["A + X"]), {"p": 0.7})
    found = ft.fit(model, data, bounds={"p": (0.5, 1)}, starts=1)
    mean = data.samples[0].values.mean()
    assert float(found.theta["p"]) == pytest.approx((40 - mean) / 30, abs=1e-3)
    with pytest.raises(ft.ModelError, match="would allow new counts"):
        ft.fisher(model, ft.Experiment([time], 1, ["A + X"]))
