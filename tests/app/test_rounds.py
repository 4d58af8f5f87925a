import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import fsptorch as ft
from tests.catalogue import immigration


def result(folder):
    return json.loads(Path(folder, "result.json").read_text("utf-8"))


def edit(old, new):
    text = Path("study.toml").read_text("utf-8")
    assert old in text
    Path("study.toml").write_text(text.replace(old, new), "utf-8")


def test_from_a_table_to_the_next_experiment(command):
    assert command("new", ".", "--kind", "fit")[0] == 0
    assert "no fit in fsptorch-fit" in command("design", "study.toml")[0]
    edit("# [posterior]", "[posterior]\ndraws = 6\nwarmup = 3\nchains = 2")
    status, text = command("fit", "study.toml")
    assert status == 0
    assert "The model fits" in text.splitlines()[0]
    assert "have not mixed" in text.splitlines()[1]
    fit = result("fsptorch-fit")
    for name, value in {"k_on": 0.2, "k_off": 0.1, "k_r": 4, "gamma": 0.06}.items():
        assert abs(np.log(fit["theta"][name] / value)) < 3 * fit["errors"][name]
        assert fit["ranges"]["profile"][name] == pytest.approx(
            fit["ranges"]["Fisher"][name], rel=0.1
        )
    assert Path("fsptorch-fit/posterior.nc").exists()

    assert command("design", "study.toml", "--samples", "2")[0] == 0
    before = result("fsptorch-out")["best"]["before"]["k_r"]["median"]
    assert np.log(before) == pytest.approx(1.96 * fit["errors"]["k_r"], rel=0.01)
    assert "holds a fit" in command("design", "study.toml", "--out", "fsptorch-fit")[0]
    with Path("cells.csv").open("a") as table:
        table.write("60,3\n")
    assert "had another [data]" in command("design", "study.toml")[0]


def test_the_default_study_goes_all_the_way(command):
    command("new", ".")
    assert "there already" in command("new", ".")[0]
    assert "35 design(s)" in command("check", "study.toml")[1]
    edit('observe = ["RNA"]', 'observe.RNA = { detector = "Binomial", probability = 0.5 }')
    edit(
        "[design]",
        "[simulate]\ndatasets = 30\n"
        "[replicates]\nspread.k_r = 0.1\ncost = 500\nbudget = 9000\n[design]",
    )
    assert command("design", "study.toml", "--samples", "2")[0] == 0
    days = result("fsptorch-out")["best"]["settings"][0]["replicates"]
    assert days > 1
    assert command("simulate", "study.toml", "--design", "fsptorch-out")[0] == 0
    assert pd.read_csv("fsptorch-simulate/cells.csv").replicate.nunique() == days
    assert command("fit", "study.toml", "--data", "fsptorch-simulate/cells.csv")[0] == 0
    assert result("fsptorch-fit")["theta"]["gamma"] == pytest.approx(0.05, rel=0.15)
    assert command("validate", "study.toml", "--design", "fsptorch-out")[0] == 0
    assert min(result("fsptorch-validate")["coverage"].values()) > 0.75


def test_flow_cytometry_says_when_gain_and_translation_are_confounded(command):
    command("new", ".", "--kind", "flow")
    command("design", "study.toml")
    command("simulate", "study.toml", "--design", "fsptorch-out")
    assert (
        "cannot be told apart"
        not in command("fit", "study.toml", "--data", "fsptorch-simulate/cells.csv")[1]
    )
    assert result("fsptorch-fit")["theta"]["c"] == pytest.approx(50, rel=0.1)
    edit('"d"]', '"d", "gain"]')
    for words in ["design"], ["fit", "--data", "fsptorch-simulate/cells.csv"]:
        assert "c and gain cannot be told apart" in command(words[0], "study.toml", *words[1:])[1]


def test_the_search_starter(command):
    command("new", ".", "--kind", "search")
    assert "The search takes about" in command("check", "study.toml")[1]
    edit("seconds = 20", "steps = 3")
    assert "At the bench" in command("design", "study.toml")[1]


def test_solve_an_imported_model(command):
    Path("model.ant").write_text("species X = 0; k = 6; => X; k; X => ; X")
    study = '[model]\nantimony = "model.ant"\nparameters.k = 3\nevents = [{ t = 9, X = 1 }]\n'
    Path("study.toml").write_text(study + '[experiment]\nname = "=$_$"\ntimes = [8, 9]\n')
    assert command("solve", "study.toml")[0] == 0
    table = pd.read_csv("fsptorch-solve/distributions.csv")
    means = (table["count"] * table.probability).groupby(table.time).sum()
    np.testing.assert_allclose(means, [3 * (1 - np.exp(-8)), 1], rtol=1e-5)
    assert set(table.experiment) == {"'=$_$"}


def test_the_unit_of_time_is_not_taken_for_a_formula(command):
    study = '[model]\nreactions = [" -> X; 1"]\ntime_unit = "$_$"\n[experiment]\ntimes = [1]\n'
    Path("study.toml").write_text(study)
    assert command("solve", "study.toml")[0] == 0


def test_plots_take_and_return_axes():
    model, experiment = immigration(), ft.Experiment([1, 3], 200, ["X"])
    solution, fit = (
        ft.solve(model, experiment),
        ft.fit(model, ft.simulate(model, experiment), starts=1),
    )
    figure, axes = plt.subplots(5)
    assert ft.plot_distribution(solution, "X", axes[0]) is axes[0]
    np.testing.assert_allclose(
        ft.plot_mean(solution, "X", axes[1]).lines[0].get_ydata(), solution.mean("X")
    )
    assert (
        ft.plot_match(ft.check_fit(fit).matches[0], ax=axes[2]).patches[0].get_data().values.sum()
        > 195
    )
    assert ft.plot_profile(ft.profile(fit, ["k"])["k"], axes[3]).get_xlabel() == "k"
    outline = ft.plot_ellipse(fit.information, fit.free, ["g", "k"], axes[4]).lines[0].get_xdata()
    assert outline.max() == pytest.approx(2.4477 * fit.errors["g"], rel=1e-3)
    plt.close(figure)
