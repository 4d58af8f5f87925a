import json

import numpy as np
import pytest
import torch

import fsptorch as ft
from scripts.benchmarks import baselines, systems
from tests.catalogue import birth_death, fim_error, telegraph

RNA = ft.Experiment([5, 20], 100, ["RNA"])


def test_birth_and_death_matches_the_poisson_formula():
    k, t = np.logspace(-1, 2, 50)[:, None], np.array([2.5, 5, 7.5, 10])
    found = ft.fisher(birth_death(), ft.Experiment(t, 500, ["RNA"]), {"k": k[:, 0]}, log=False)
    mean = k * (1 - np.exp(-t))
    slope = np.stack([mean / k, k * t * np.exp(-t) - mean], -1)
    exact = 500 * np.einsum("bti,btj,bt->bij", slope, slope, 1 / mean)
    assert max(map(fim_error, found, exact)) < 1e-4
    at_one = ft.fisher(birth_death(k=1), ft.Experiment(t, 500, ["RNA"]), log=False)
    np.testing.assert_allclose(at_one.diagonal(), [1955.2893, 1735.304], rtol=1e-6)


def test_the_bursting_gene_matches_the_reference_matrices(reference):
    for case in json.loads((reference / "bursting_fims.json").read_text())["cases"]:
        theta = dict(zip(telegraph().parameters, case["theta_kon_koff_kr_gamma"], strict=True))
        experiment = ft.Experiment(case["times_min"], case["cells_per_time"], ["RNA"])
        found = ft.fisher(telegraph(), experiment, theta, free=["k_off", "k_r"], log=False)
        assert fim_error(found, case["fsp"]) < 1e-4


def test_the_toggle_switch_matches_an_independent_solve():
    study = systems.toggle_study()
    model, experiment = study.model.replace(initial={"x": 6, "y": 30}), study.designs[233]
    job = systems.toggle(model).job(np.array([*model.parameters.values()]), [experiment])
    (exact,) = baselines.fims(job, baselines.Setting((110, 95), tolerance=1e-8))
    assert fim_error(ft.fisher(model, experiment), 100 * exact) < 1e-4


def test_chebyshev_terms_that_grow_by_many_orders_are_not_cut_off():
    study = systems.toggle_study()
    values = [1.58e-3, 3.68e-3, 1.78e-2, 4.66e-2, 1.52e-2, 1.31e-2, 5.6e-4]
    theta, designs = dict(zip(study.model.parameters, values, strict=True)), study.designs[8:168:14]
    exact = ft.fisher(study.model, designs, theta, method=ft.FSP(1e-7, ft.Uniformization()))
    assert max(map(fim_error, ft.fisher(study.model, designs, theta), exact)) < 1e-4


def test_scale_and_subset():
    model = telegraph()
    log, theta = ft.fisher(model, RNA), torch.tensor([5, 0.15], dtype=torch.float64)
    linear = ft.fisher(model, RNA, free=["k_r", "k_off"], log=False)
    assert fim_error(linear * torch.outer(theta, theta), log[[2, 1]][:, [2, 1]]) < 1e-5


def test_the_order_of_reactions_and_parameters_does_not_matter():
    model = telegraph()
    state = model.__getstate__()
    other = model.replace(
        reactions=state["reactions"][::-1], parameters=dict(reversed(state["parameters"].items()))
    )
    assert fim_error(ft.fisher(other, RNA).flip(0, 1), ft.fisher(model, RNA)) < 1e-5


@pytest.mark.parametrize("count", [1, 2])
def test_a_batch_of_samples_and_designs_equals_one_at_a_time(count, threads):
    threads(count)
    reactions = [" -> N; k * (0.1 + u)", "N -> C; e * N", "C -> ; C"]
    model = ft.Model(reactions, {"k": 1, "e": 1}, inputs={"u": 0})
    designs = [
        ft.Experiment(times, 10, observe, {"u": ft.Steps({1: level, off: 0})})
        for times, observe in [([0.5, 2.5, 4], ["N", "C"]), ([4, 2], ["C"])]
        for level, off in [(1, 2), (1, 3), (2, 2)]
    ]
    k = np.array([0.01, 12, 1, 4])
    together = ft.fisher(model, designs, {"k": k})
    assert together.shape == (4, 6, 2, 2)
    for s, d in np.ndindex(4, 6):
        assert fim_error(together[s, d], ft.fisher(model, designs[d], {"k": k[s]})) < 1e-4


@pytest.mark.parametrize("n", [0.5, 2.0])
def test_a_free_hill_exponent_at_count_zero_equals_finite_differences(n):
    model = ft.Model([" -> X; 8 / (1 + (X / K)^n)", "X -> ; X"], {"K": 3, "n": n})
    experiment, steps = ft.Experiment([2], 1, ["X"]), np.exp(1e-4 * np.eye(2))
    values = np.array([3, n]) * np.concatenate([steps, 1 / steps, np.ones((1, 2))])
    theta = dict(zip(["K", "n"], values.T, strict=True))
    p = ft.solve(model, experiment, theta, method=ft.FSP(1e-9)).marginal("X")[:, 0, :20]
    s = (p[:2] - p[2:4]) / 2e-4
    assert fim_error(ft.fisher(model, experiment), s / p[4] @ s.T) < 1e-4


@pytest.mark.parametrize("extra", [0, 1e-5])
def test_another_sample_loses_no_information(extra):
    more = ft.Experiment([extra, *RNA.times], 100, ["RNA"])
    before, after = (torch.linalg.eigvalsh(ft.fisher(telegraph(), e)) for e in (RNA, more))
    assert (after >= before * (1 - 1e-5)).all()


def test_a_fixed_start_has_no_information():
    start = ft.solve(birth_death(), ft.Experiment([3])).as_start()
    assert not ft.fisher(birth_death(initial=start), ft.Experiment([0], 1, ["RNA"])).any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_sensitivities_do_not_depend_on_the_callers_autograd_mode(mode):
    expected = ft.fisher(telegraph(), RNA, {"k_r": torch.tensor([4.0, 5, 6])})
    with mode():
        found = ft.fisher(telegraph(), RNA, {"k_r": torch.tensor([4.0, 5, 6])})
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"free": ["kk"]}, 'Did you mean "k"'),
        ({"free": ["k", "k"]}, "twice"),
        ({"theta": {"K": 1}}, 'theta: unknown parameter "K"'),
        ({"theta": {"k": [1, 2], "g": [1, 2, 3]}}, "do not broadcast"),
        ({"theta": {"g": 0}}, "no logarithm"),
        ({"theta": {"k": 0}, "log": False}, "infinite at 0"),
        ({"method": "fsp"}, "method must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ft.Error, match=message):
        ft.fisher(birth_death(), RNA, **arguments)


def test_a_species_that_influences_nothing_observed_costs_no_states():
    reactions = [" -> RNA; k", "RNA -> ; g * RNA", "RNA -> RNA + P; c * RNA"]
    model = ft.Model(reactions, {"k": 10, "g": 1, "c": 1e6}, initial={"P": 7})
    found = ft.fisher(model, RNA, method=ft.FSP(max_states=200))
    assert fim_error(found[:2, :2], ft.fisher(birth_death(), RNA)) < 1e-5
    assert not found[2].any()
