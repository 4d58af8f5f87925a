"""Two real processes, on loopback."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from fsptorch.app.study import Study
from tests.app.test_cli import STUDY

COMMAND = ["design", "study.toml", "--out", "out", "--samples", "64", "--device", "cpu"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
# The command, with something done before each group that the second process takes.
MEDDLING = """
import atexit, contextlib, glob, os, time
from fsptorch import InputError
from fsptorch.app.cli import main
from fsptorch.fsp.sweep import Sweep

solve = Sweep._solve

def meddle(sweep, task):
    if task.samples[0] > 0:
        print("group", flush=True)
        if os.environ["RANK"] == "1":
            {}
        else:
            time.sleep(0.1)
    return solve(sweep, task)

@atexit.register
def name_the_threads():
    for path in glob.glob("/proc/self/task/*/comm"):
        with contextlib.suppress(OSError), open(path) as name:
            print("thread at exit:", name.read())

Sweep._solve = meddle
main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def pair(folder, action, second=(), study=STUDY):
    """Run two ranks with no torchrun above them, as on two machines; give (status, out, err)."""
    (folder / "study.toml").write_text(study)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2", **LOOPBACK}
    shared |= {"TORCHELASTIC_RUN_ID": "test", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", MEDDLING.format(action), *COMMAND, *extra],
            cwd=folder,
            env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, extra in enumerate([(), second])
    ]
    try:
        outputs = [process.communicate(timeout=240) for process in processes]
        return [(p.returncode, *output) for p, output in zip(processes, outputs, strict=True)]
    finally:
        for process in processes:
            process.kill()


def test_torchrun_gives_the_one_process_answer(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "fsptorch"]
    done = subprocess.run(
        torchrun + COMMAND, cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "one of 2 processes" in done.stderr
    assert done.stdout.count("Wrote") == 1
    saved = json.loads((tmp_path / "out/result.json").read_text())
    alone = Study.read(tmp_path / "study.toml", samples=64).rank()
    np.testing.assert_allclose(
        [design["score"] for design in saved["designs"]], alone.scores, atol=1e-5
    )
    assert saved["best"]["indices"] == list(alone.choose(2).indices)


def test_a_slow_process_takes_fewer_groups(tmp_path):
    (status, first, _), (other, second, _) = pair(tmp_path, "time.sleep(4)")
    assert (status, other) == (0, 0)
    assert first.count("group") > second.count("group") > 0
    assert first.count("group") + second.count("group") == 8


@pytest.mark.parametrize(
    ("action", "second", "message"),
    [
        ("os._exit(9)", (), "another process stopped"),
        ("raise InputError('only here')", (), "only here"),
        ("pass", ("--seed", "1"), "different models, designs or priors"),
    ],
)
def test_trouble_in_one_process_ends_the_run_with_no_result(tmp_path, action, second, message):
    (status, first, error), (other, last, _) = pair(tmp_path, action, second)
    assert status == 1 and other != 0, error
    assert message in error and "Traceback" not in error
    assert "gloo" not in first + last  # A thread that outlives the interpreter can abort it.
    assert not (tmp_path / "out").exists()
