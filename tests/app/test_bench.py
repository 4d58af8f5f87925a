import csv
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.app.test_cli import STUDY, result
from tests.app.test_distributed import LOOPBACK, free_port, pair

HEAD = 'method = "SampleMoments"' + STUDY[: STUDY.index("[experiment]")]
LAB = (
    HEAD
    + """
[lab]
horizon = 6
step = 0.5
observe = ["RNA"]
inputs.u = { levels = [0, 1, 2], switches = 2, dose = 6 }
samples = 4
budget = 500
sample_cost = 20

[search]
chains = 16
steps = 20
jitter = 0.1
"""
)


def test_a_lab_gets_a_schedule(run, tmp_path):
    code, printed = run(LAB)
    best, out = result(tmp_path)["best"], tmp_path / "out"
    rows, (experiment,) = (
        list(csv.DictReader((out / "schedule.csv").read_text().splitlines())),
        best["experiments"],
    )
    assert not code and sorted(os.listdir(out)) == ["report.html", "result.json", "schedule.csv"]
    assert [(float(r["time"]), int(r["cells"])) for r in rows if r["cells"]] == list(
        zip(experiment["times"], experiment["cells"], strict=True)
    )
    assert [[float(r["time"]), float(r["level"])] for r in rows if r["level"]] == experiment[
        "inputs"
    ]["u"]
    assert best["cells"] + 20 * len(experiment["times"]) == 500
    assert f"{best['gain']:.3g} times" in printed and f"loses {best['jitter_loss']:.1%}" in printed
    assert "Timeline" in (out / "report.html").read_text("utf-8")


def test_the_sequential_procedure_and_a_plate(run, tmp_path):
    assert not run(LAB + 'strategy = "Sequential"')[0]
    assert "Placing the samples" in (tmp_path / "out/report.html").read_text("utf-8")
    plate = '[plate]\nwells = 8\ncells = 50\nobserve = "RNA"\ntimes = [0.5, 1, 4]\n'
    plate += "doses.u = [0, 2]\ncontrols = [{ time = 1 }]"
    code, printed = run(HEAD + plate)
    assert not code and "The plate" in printed and result(tmp_path)["best"]["cells"] == 400


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAB.replace("dose =", "doze ="), 'Did you mean "dose"'),
        (STUDY + LAB[LAB.index("[lab]") :], "just one of"),
        (LAB.replace("step = 0.5", "step = 0.5\nhours = [9, 17]"), "list of (from, to)"),
    ],
    ids=["key", "both", "hours"],
)
def test_mistakes(text, message, run):
    assert message in run(text)[0]


def start(folder, *launcher):
    command = [
        sys.executable,
        *launcher,
        "-m",
        "fsptorch",
        "design",
        "study.toml",
        "--out",
        "out",
        "--device",
        "cpu",
    ]
    return subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | LOOPBACK,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_a_killed_search_resumes_and_ctrl_c_gives_the_best_so_far(tmp_path):
    (tmp_path / "study.toml").write_text(LAB.replace("steps = 20", "steps = 10_000_000"))
    checkpoint, steps = tmp_path / "out/search.checkpoint", [0]
    for ending in signal.SIGKILL, signal.SIGINT:
        with start(tmp_path) as process:
            while process.poll() is None and (
                not checkpoint.exists() or step(checkpoint) == steps[-1]
            ):
                time.sleep(0.2)
            process.send_signal(ending)
            printed = process.communicate()[0]
        steps.append(step(checkpoint))
    assert process.returncode == 0 and "to resume from" in printed and "best so far" in printed
    assert steps[2] > steps[1] > 0 and result(tmp_path)["best"]["interrupted"]


def step(checkpoint):
    with np.load(checkpoint) as saved:
        return int(saved["step"])


def test_no_thread_of_the_group_outlives_a_search_that_refines(tmp_path):
    study = LAB.replace("step = 0.5", "").replace("steps = 20", "seconds = 0.01")
    for status, printed, error in pair(tmp_path, "pass", study=study):
        assert status == 0 and "gloo" not in printed, error


def test_processes_share_the_chains(run, tmp_path):
    run(LAB)
    alone = result(tmp_path)["best"]
    with start(
        tmp_path,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ) as process:
        printed = process.communicate()[0]
    shared = result(tmp_path)["best"]
    assert (
        process.returncode == 0 and printed.count("At the bench") == 1 and "2 processes" in printed
    )
    assert shared["score"] == pytest.approx(alone["score"], abs=0.2)


def test_a_result_takes_the_earlier_ones_files_away_but_none_of_the_users(run, command, tmp_path):
    out = tmp_path / "out"
    run(LAB)
    (out / "notes.csv").write_text("mine")
    assert run(STUDY.replace("k * u", "k * 1e12"))[0] and (out / "schedule.csv").exists()
    assert not run(STUDY)[0]
    assert sorted(os.listdir(out)) == ["notes.csv", "report.html", "result.json"]
    run(LAB)
    (out / "schedule.csv").write_text("ticked off")
    assert "schedule.csv would be replaced" in run(LAB)[0]
    assert "schedule.csv is of an earlier run" in run(STUDY)[1]
    assert (out / "schedule.csv").read_text() == "ticked off"


@pytest.mark.parametrize("name", ["simulate", "validate"])
def test_no_command_replaces_the_design_that_it_reads(run, command, tmp_path, name):
    run(STUDY)
    before = (tmp_path / "out/result.json").read_bytes()
    assert "holds the design" in command(name, "study.toml", "--design", "out", "--out", "out")[0]
    assert (tmp_path / "out/result.json").read_bytes() == before


def test_no_table_of_cells_is_lost(run, command, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    (tmp_path / "cells.csv").write_text("measured")
    assert "cells.csv would be replaced" in command("simulate", "study.toml", "--out", ".")[0]
    assert (tmp_path / "cells.csv").read_text() == "measured"
    for seed in "12":
        assert not command("simulate", "study.toml", "--out", "out", "--seed", seed)[0]
    assert "holds simulated cells" in run(STUDY)[0]
