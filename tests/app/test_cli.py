import base64
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import fsptorch as ft
from fsptorch.app import output
from fsptorch.app.signals import read_signal
from fsptorch.app.study import Study
from tests.catalogue import birth_death

STUDY = """
title = "Decay"
seed = 3

[model]
reactions = [" -> RNA; k * u", "RNA -> ; g * RNA"]
parameters = { k = 10, g = 1 }
inputs = { u = 1 }

[prior]
k = { median = 10, fold = 3 }
g = { distribution = "Uniform", low = 0.5, high = 2 }

[experiment]
times = ["dt", "2 * dt"]
cells = 100
observe = ["RNA"]
inputs.u = [["off", 0]]

[design]
samples = 8
choose = 2
grid = { dt = { start = 0.5, stop = 2, step = 0.5 }, off = [1, 9] }
"""


def result(tmp_path):
    return json.loads((tmp_path / "out/result.json").read_text("utf-8"), parse_constant=pytest.fail)


def test_a_study_gives_what_python_gives(run, tmp_path):
    code, printed = run(STUDY)
    model = ft.Model([" -> RNA; k * u", "RNA -> ; g * RNA"], {"k": 10, "g": 1}, inputs={"u": 1})
    grid = ft.Grid(
        lambda dt, off: ft.Experiment([dt, 2 * dt], 100, ["RNA"], {"u": ft.Steps({off: 0})}),
        dt=[0.5, 1, 1.5, 2],
        off=[1, 9],
    )
    saved = result(tmp_path)
    ranking = ft.rank(model, grid, saved["samples"])
    assert code == 0
    assert f"run {ranking.choose(2)}" in printed
    assert "cell sampling error, if the model is right" in printed
    assert (saved["format"], saved["seed"], saved["study"]["model"]["parameters"]) == (
        1,
        3,
        {"k": 10, "g": 1},
    )
    assert saved["versions"]["fsptorch"] == ft.__version__
    np.testing.assert_allclose([d["score"] for d in saved["designs"]], ranking.scores)
    assert saved["top"][0]["settings"] == list(ranking.best.settings)


def test_the_report_is_self_contained_and_keeps_text_as_text(run, tmp_path):
    listed = '[[experiment]]\nname = "$<i>{}$"\ntimes = [{}]\ncells = 1\nobserve = "RNA"\n'
    text = STUDY[: STUDY.index("[prior]")] + listed.format("a", 50) + listed.format("b", 60)
    code, printed = run(text.replace("Decay", "<script>x</script>\\u001b"))
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert code == 0
    assert "only k / g can be learned" in printed
    assert "\x1b" not in printed
    assert "<script>" not in page and "<i>" not in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 2
    assert result(tmp_path)["best"]["after"]["k"]["median"] == "Infinity"


@pytest.mark.parametrize("verb", ["design", "solve"])
def test_control_characters_do_not_spoil_the_figures(verb, command, tmp_path):
    odd = r"a\u0000\u0001\u001b\r\t\uffffz"
    text = STUDY[: STUDY.index("[prior]")] + f'time_unit = "{odd}"\n'
    text += f'[experiment]\nname = "{odd}"\ntimes = [1, 2]\ncells = 9\nobserve = "RNA"\n'
    (tmp_path / "study.toml").write_text(text, "utf-8")
    assert not command(verb, "study.toml", "--out", "out")[0]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    images = [base64.b64decode(each) for each in re.findall('base64,(.*?)"', page)]
    words = [word for image in images for word in ElementTree.fromstring(image).itertext()]
    assert any(re.search("a +z", word) for word in words)
    assert "\x00" not in page


def test_tables_and_earlier_experiments(tmp_path):
    (tmp_path / "start.csv").write_text("rna;P\n0;0,25\n4;0,75\n")
    (tmp_path / "samples.csv").write_text("sample,k,g\n0,8,1\n1,12,2\n")
    (tmp_path / "study.toml").write_text("""
        prior.table = "samples.csv"
        experiment = { times = [1, 2], cells = 1, observe = "RNA" }
        earlier = [{ times = [5], cells = 30, observe = "RNA" }]
        design = { criterion = "Ds", interest = ["g"], average = "mean" }
        [model]
        reactions = [" -> RNA; k", "RNA -> ; g * RNA"]
        parameters = { k = 10, g = 1 }
        initial = "start.csv"
    """)
    model = birth_death(initial=ft.StateTable({"RNA": [0, 4]}, [0.25, 0.75]))
    both = ft.Experiment([1, 2, 5], [1, 1, 30], ["RNA"])
    exact = 1 / ft.fisher(model, both, {"k": [8, 12], "g": [1, 2]}).inverse()[:, 1, 1]
    assert Study.read(tmp_path / "study.toml").rank().best.score == pytest.approx(
        float(exact.mean()), rel=1e-4
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("g * RNA", "gg * RNA", 'model: reaction 2, .* "gg". Did you mean "g"'),
        ("RNA -> ;", "RNA ;", 'reaction 2, .* expected one "->"'),
        ("k * u", "k * (1 - RNA / 2.5)", "reaction 1, .* negative"),
        ("k * u", "__import__(k)", 'unknown function "__import__"'),
        ("k * u", "k * 1e12", "passes the limit"),
        ("cells", "cels", 'experiment 1: unknown key "cels". Did you mean "cells"'),
        ("[design]", "[desing]", 'Did you mean "design"'),
        ("[model]", "[model", "not valid TOML.* line 5"),
        ("k = 10,", 'k = "ten",', "model.parameters.k: this should be a valid number"),
        ('observe = ["RNA"]', "", "does not say what is measured"),
        ("2 * dt", "2 * Dt", 'times: .* Did you mean "dt"'),
        ("2 * dt", "1 / (dt - 1)", "design dt = 0.5, off = 1: times has -2"),
        ('"off"', "1", 'no experiment uses "off"'),
        ("step = 0.5", "step = 1e-12", "limit of 200,000"),
        ("{ median = 10, fold = 3 }", "[1, 100]", "prior.k: for a range"),
        ("cells = 100", "", "cells: this is missing"),
        ("RNA -> ;", "rna -> ;", '"rna" is never made. Did you mean "RNA"'),
        ("RNA -> ;", "mRNA -> ;", "would make mRNA negative"),
        ("fold = 3", "fould = 3", 'prior.k: unknown key "fould"'),
        ("high = 2", "high = 0.1", "prior.g: .* low below high"),
        ("k = {", "kk = {", 'prior: unknown parameter "kk"'),
        (
            "inputs = { u = 1 }",
            'inputs = { u = 1 }\ninitial = "no.csv"',
            "no.csv cannot be read",
        ),
        ("choose = 2", 'criterion = "Ds"', "interest"),
    ],
)
def test_bad_input_names_the_place_and_spares_an_earlier_result(run, tmp_path, old, new, message):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/result.json").write_text("earlier")
    code, _ = run(STUDY.replace(old, new))
    assert re.match(f"error: study.toml: .*{message}", code)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["earlier"]


def test_an_interrupted_run_spares_an_earlier_result(run, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    run(STUDY)
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    monkeypatch.setattr(output, "render", interrupt)
    assert run(STUDY, "--seed", "4")[0] != 0
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_full_disk_spares_an_earlier_result(run, tmp_path):
    resource = pytest.importorskip("resource")
    run(STUDY)
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = len(before[tmp_path / "out" / "report.html"]) // 2
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status, printed = run(STUDY, "--seed", "4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write in out" in status
    assert "Best" in printed
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_kill_while_writing_spares_an_earlier_result(tmp_path):
    output.save(tmp_path, {"result.json": "old", "report.html": "old"})
    code = """if True:
        import os, pathlib, signal
        from fsptorch.app import output
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        output.save(pathlib.Path(), {"result.json": "new", "report.html": "new"})
    """
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -9
    assert [(tmp_path / name).read_text() for name in ("result.json", "report.html")] == ["old"] * 2


def test_an_output_folder_that_cannot_be_made(run, tmp_path):
    (tmp_path / "out").write_text("a file")
    assert "cannot write in out" in run(STUDY)[0]


def test_a_seed_repeats_in_another_process(run, tmp_path):
    run(STUDY)
    first = result(tmp_path)
    words = [sys.executable, "-m", "fsptorch", "design", "study.toml", "--out", "out"]
    subprocess.run(words, check=True, capture_output=True)
    assert result(tmp_path) == first
    run(STUDY, "--seed", "4")
    assert result(tmp_path)["samples"] != first["samples"]


def test_a_parameter_that_only_two_doses_together_can_tell(run, tmp_path):
    code, printed = run("""
        [model]
        reactions = [" -> X; k * u / (K + u)"]
        parameters = { k = 5, K = 1, spare = 1 }
        inputs = { u = 0 }
        [prior]
        spare = { median = 1, fold = 2 }
        [experiment]
        times = [1]
        cells = 100
        observe = "X"
        inputs.u = "dose"
        [design]
        criterion = "Ds"
        interest = ["K"]
        free = ["k", "K"]
        samples = 2
        choose = 2
        grid.dose = [0.01, 0.5, 100]
    """)
    assert code == 0
    assert result(tmp_path)["best"]["indices"] == [1, 2]
    assert "None is enough by itself" in printed
    assert "spare: uncertain in the prior but not free" in printed


@pytest.mark.parametrize(
    ("text", "signal"),
    [
        (
            '{ pulses = { start = 0, width = "off / 20", period = 0.5, count = 3 } }',
            ft.Pulses(0, 0.05, 0.5, 3),
        ),
        ('{ ramp = [[0, 0], ["off", 2]] }', ft.Ramp({0: 0, 1: 2})),
        ('{ decaying = [[0, 3]], half_life = "off" }', ft.Decaying({0: 3}, 1)),
    ],
)
def test_signals_are_read_and_written_alike(text, signal, run, tmp_path):
    study = STUDY.replace('[["off", 0]]', text).replace("[1, 9]", "[1]")
    assert not run(study, "--samples", "2")[0]
    assert Study.read(tmp_path / "study.toml").designs[0].inputs["u"] == signal
    saved = result(tmp_path)["best"]["experiments"][0]["inputs"]["u"]
    assert read_signal(saved, "u", lambda number: lambda _: number, tmp_path)({}) == signal


def test_a_measured_input_drives_an_ode_from_a_stationary_start(tmp_path):
    (tmp_path / "u.csv").write_text("Dose curve\n\nTime;U\n0;1\n1,5;2,5\n", "utf-8")
    more = 'inputs = { u = 1 }\nodes = { Y = "u - Y" }\ninitial = { stationary = {} }'
    text = STUDY.replace("inputs = { u = 1 }", more).replace("k * u", "k * Y")
    text = text.replace('[["off", 0]]', '{ ramp = "u.csv" }').replace(", off = [1, 9]", "")
    (tmp_path / "study.toml").write_text(text, "utf-8")
    study = Study.read(tmp_path / "study.toml")
    t = np.array([0.5, 1])  # With u = 1 + t, Y = t + exp(-t).
    exact = 10 * (t - 1 + (t + 2) * np.exp(-t))
    np.testing.assert_allclose(ft.solve(study.model, study.designs[0]).mean("RNA"), exact, 1e-5)


def test_a_study_with_moments_and_a_dual_reporter(run, tmp_path):
    more = (
        'extrinsic.a = { mean = "k", variance = 4, reversion = 0.1 }\ndual_reporter = {}\n[prior]'
    )
    text = (
        STUDY.replace("k * u", "a * u")
        .replace("[prior]", more)
        .replace('["RNA"]', '["RNA_1", "RNA_2"]')
    )
    assert not run('method = "SampleMoments"' + text)[0]
    saved = result(tmp_path)
    laws = {"a": ft.CIR("k", 4, 0.1)}
    model = ft.Model(
        [" -> RNA; a * u", "RNA -> ; g * RNA"], {"k": 10, "g": 1}, inputs={"u": 1}, extrinsic=laws
    )
    designs = Study.read(tmp_path / "study.toml").designs
    ranking = ft.rank(ft.dual_reporter(model), designs, saved["samples"], method=ft.SampleMoments())
    np.testing.assert_allclose([each["score"] for each in saved["designs"]], ranking.scores)
    assert "LNA takes no `max_states`" in run(text + '[method]\nname = "LNA"\nmax_states = 9')[0]


def test_an_earlier_experiment_without_cells_is_named(run):
    assert "earlier.cells: this is missing" in run(STUDY + "[earlier]\ntimes = [1]")[0]


def test_an_infinity_in_the_study_is_kept_in_the_result(run, tmp_path):
    assert not run(STUDY + "[fit]\nbounds.k = [1, inf]", "--samples", "2")[0]
    assert result(tmp_path)["study"]["fit"]["bounds"] == {"k": [1, "Infinity"]}
