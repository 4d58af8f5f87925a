import antimony
import libsbml
import numpy as np
import pandas as pd
import pytest
import torch

import fsptorch as ft

BASE = "species X = 0; k = 6; g = 0.5; made: => X; k; lost: X => ; g * X\n"
TIMES = np.array([1.0, 3, 4])


def sbml(text, level=3, version=2):
    antimony.clearPreviousLoads()
    assert antimony.loadAntimonyString(text) >= 0, antimony.getLastError()
    document = libsbml.readSBMLFromString(antimony.getSBMLString(antimony.getMainModuleName()))
    assert document.setLevelAndVersion(level, version, False)
    return libsbml.writeSBMLToString(document)


def relaxed(start, level, t=TIMES, g=0.5):
    return level + (start - level) * np.exp(-g * t)


@pytest.mark.parametrize("level", [(2, 4), (3, 1), (3, 2)])
@pytest.mark.parametrize(
    ("text", "name", "mean"),
    [
        (BASE, "X", relaxed(0, 12)),
        (BASE + "X = 2 * k", "X", relaxed(12, 12)),
        (BASE + "y := 2 * X + time", "y", 2 * relaxed(0, 12) + TIMES),
        ("compartment c = 2; species X in c = 3; => X; 6; X => ; c * X / 2", "X", relaxed(6, 12)),
        ("compartment c = 2; species X in c = 3, $S in c = 4; S => X; S; X => ; X", "S", [8] * 3),
        (
            "compartment c = 2; species X in c = 3, $S in c = 4; S => X; S; X => ; X",
            "X",
            relaxed(6, 8),
        ),
        (
            "function f(g, k) g / k end; species X = 0; k = 12; => X; f(k, 2); X => ; X / 2",
            "X",
            relaxed(0, 12),
        ),
        ("species A = 9, B = 0; A -> B; 3 * (A - 2 * B) / 18", "A", relaxed(9, 6)),
        ("species X = 0; -> X; 6 - X / 2", "X", relaxed(0, 12)),
        (
            "species t = 0; => t; piecewise(6, time < 9 && !(1 > 2), 0); t => ; t / 2",
            "t_",
            relaxed(0, 12),
        ),
        ("species X = 0; s = 0; s' = 2; => X; s", "X", TIMES**2),
        (BASE + "at time >= 3: X = 40", "X", [relaxed(0, 12)[0], 40, relaxed(40, 12, 1)]),
        (
            BASE + "at time > 3: X = 2 * X",
            "X",
            [relaxed(0, 12)[0], *relaxed(2 * relaxed(0, 12, 3), 12, TIMES[1:] - 3)],
        ),
        (
            BASE + "at 3 <= time: k = k / 2",
            "X",
            [*relaxed(0, 12)[:2], relaxed(relaxed(0, 12, 3), 6, 1)],
        ),
    ],
)
def test_what_is_carried_over(text, name, mean, level):
    model = ft.Model.from_sbml(sbml(text, *level))
    np.testing.assert_allclose(ft.solve(model, ft.Experiment(TIMES)).mean(name), mean, rtol=1e-5)


def test_a_reversible_law_keeps_the_noise_of_both_ways():
    model = ft.Model.from_antimony("species A = 9, B = 0; A -> B; A - 2 * B")
    assert ft.stationary(model).variance("A").item() == pytest.approx(2)
    whole = ft.Model.from_antimony("species A = 9, B = 0; 2 A -> B; A * (A - 1) / 2")
    assert len(whole.reactions) == 1


@pytest.mark.parametrize(
    ("text", "variance"),
    [
        ("species A = 0; -> A; 10; A -> ; (1 - i) * A; i = 0.5", 20),
        ("species A = 10, B = 0; A -> B; v; v := A - back; back := B", 2.5),
        ("species A = 3, $S = 5; S + A -> 2 A; S * A - A * (A - 1)", 4.863),
    ],
)
def test_only_a_way_back_is_split_off(text, variance):
    found = ft.stationary(ft.Model.from_antimony(text)).variance("A")
    assert found.item() == pytest.approx(variance, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "changes", "mean"),
    [
        (
            "X => ; X / 2; X = x; x = 5; at time >= T: X = X + d; T = 9; d = 1",
            {"parameters": {"x": 20, "T": 4, "d": 50}},
            relaxed(20, 0) + 50 * (TIMES == 4),
        ),
        (
            BASE + "at time >= 3: k = 0",
            {"parameters": {"k": 3}},
            [*relaxed(0, 6)[:2], relaxed(relaxed(0, 6, 3), 0, 1)],
        ),
        (BASE + "at time > 0: k = 1", {"initial": ft.Stationary()}, relaxed(12, 2)),
        (
            "compartment c = 9; species $I in c = 2;"
            " substanceOnly species X = 0; => X; I; X => ; X / 2",
            {"inputs": {"I": 6}},
            relaxed(0, 12),
        ),
        (
            "species X = 0, $I = 0; => X; 12 * I; X => ; X / 2; at time >= 1: I = 0.5",
            {},
            relaxed(0, 12, TIMES - 1),
        ),
    ],
)
def test_changes_reach_starts_and_events(text, changes, mean):
    found = ft.solve(ft.Model.from_antimony(text, **changes), ft.Experiment(TIMES)).mean("X")
    np.testing.assert_allclose(found, mean, rtol=1e-5, atol=1e-9)


def test_moles_become_molecules():
    text = sbml("species X = 1e-3; X => ; X").replace("<model ", '<model substanceUnits="u" ')
    unit = '<unitDefinition id="u"><listOfUnits><unit kind="mole" exponent="1" scale="-18" '
    unit += 'multiplier="1"/></listOfUnits></unitDefinition>'
    text = text.replace(
        "<listOfCompartments>",
        f"<listOfUnitDefinitions>{unit}</listOfUnitDefinitions><listOfCompartments>",
    )
    for options, start in ({}, 602), ({"molecules": 5000}, 5):
        found = ft.solve(ft.Model.from_sbml(text, **options), ft.Experiment([1])).mean("X")
        assert found.item() == pytest.approx(start / np.e, rel=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "at X > 3: X = 0", 'trigger "X > 3"'),
        (BASE + "at 2 after time > 3: X = 0", "delay"),
        (BASE + "=> X; delay(X, 2)", '"delay"'),
        (BASE + "=> X; factorial(X)", '"factorial"'),
        (BASE + "=> 1.5 X; k", "stoichiometry"),
        (BASE + "z = 1; 0 = z - X", "algebraic rule"),
        (BASE + "constraint: X < 5", "constraint"),
        (BASE + "z = 0; z' = X", 'ode "z" reads "X"'),
        (BASE + "at time > 1: k = X", '"k" can be set only'),
        ("species A = 3, B = 1; A -> B; ln((A + 1) / (B + 1))", "cannot be split"),
        ("species A = 3, B = 1; A -> B; 2 - B", "cannot be split"),
        ("species X = 0.25; X => ; X", "`molecules`"),
        ("species X = 1; X => ; k * X", '"k": it has no initial value'),
        ("X => ;; =>", "not valid Antimony"),
    ],
)
def test_the_rest_is_refused_by_name(text, message):
    with pytest.raises(ft.InputError, match=message):
        ft.Model.from_antimony(text)


def test_files_and_changes(tmp_path):
    (tmp_path / "model.xml").write_text(sbml(BASE), "utf-16")
    model = ft.Model.from_sbml(
        tmp_path / "model.xml", inputs={"k": 1}, parameters={"g": 2}, initial=ft.Stationary()
    )
    assert (dict(model.parameters), dict(model.inputs)) == ({"g": 2}, {"k": 1})
    found = ft.solve(model, ft.Experiment([0, 20], inputs={"k": 8})).mean("X")
    np.testing.assert_allclose(found, [0.5, 4], rtol=1e-5)
    with pytest.raises(ft.InputError, match='input "gg"'):
        ft.Model.from_sbml(tmp_path / "model.xml", parameters={"gg": 2})
    with pytest.raises(ft.InputError, match="not valid SBML"):
        ft.Model.from_sbml("<sbml><model></sbml>")


def test_information_and_likelihood_pass_through_an_event():
    model = ft.Model([" -> X; k", "X -> ; X"], {"k": 5}, events={2: {"X": 0}})
    experiment, mean = ft.Experiment([2, 3], 50, ["X"]), 5 * (1 - 1 / np.e)
    assert ft.fisher(model, experiment).item() == pytest.approx(50 * mean, rel=1e-4)
    data, k = (
        ft.simulate(model, experiment),
        torch.tensor(5.0, dtype=torch.float64, requires_grad=True),
    )
    ft.log_likelihood(model, data, {"k": k}).backward()
    assert 5 * k.grad.item() == pytest.approx(data.samples[1].values.sum() - 50 * mean, abs=1e-3)
    with pytest.raises(ft.InputError, match="cannot follow an event"):
        ft.solve(model, experiment, method=ft.LNA())


def test_moments_of_a_definition():
    model = ft.Model.from_antimony(BASE + "y := k * X + 1; z := X^2")
    found, mean = ft.solve(model, ft.Experiment(TIMES), method=ft.LNA()), relaxed(0, 12)
    np.testing.assert_allclose(
        [found.mean("y"), found.variance("y")], [6 * mean + 1, 36 * mean], rtol=1e-6
    )
    np.testing.assert_allclose(
        ft.solve(model, ft.Experiment(TIMES)).mean("z"), mean + mean**2, rtol=1e-5
    )


def test_the_stochastic_test_suite(outside):
    for path in sorted(outside("dsmts").glob("*/*.xml")):
        if path.parent.name == "00033":
            with pytest.raises(ft.InputError, match="trigger"):
                ft.Model.from_sbml(path)
            continue
        model = ft.Model.from_sbml(path)
        if "l3v1" in path.name:
            assert repr(model) == repr(ft.Model.from_sbml(str(path).replace("l3v1", "l3v2")))
            continue
        exact = pd.read_csv(next(path.parent.glob("*results.csv")))
        experiment = ft.Experiment(exact.time)
        solution, paths = (
            ft.solve(model, experiment),
            ft.sample_paths(model, experiment, paths=10_000),
        )
        for name in {column.rsplit("-", 1)[0] for column in exact.columns[1:]}:
            mean, sd = exact[f"{name}-mean"].to_numpy(), exact[f"{name}-sd"].to_numpy()
            np.testing.assert_allclose(solution.mean(name), mean, rtol=1e-5, atol=1e-9)
            np.testing.assert_allclose(solution.variance(name).sqrt(), sd, rtol=1e-5, atol=1e-9)
            if name in paths:
                z = (paths[name].numpy() - mean)[:, sd > 0] / sd[sd > 0]
                # The suite's Y takes the counts as normal. Case 3's heavy tail spreads it far more.
                spread = (z**2).std(0) if path.parent.name == "00003" else 2**0.5
                assert np.abs(100 * z.mean(0)).max() < 3, path.name
                assert np.abs(100 * ((z**2).mean(0) - 1) / spread).max() < 5, path.name
