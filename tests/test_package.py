import re
import subprocess
import sys

import pytest

import fsptorch as ft
from fsptorch.app.study import Study
from scripts.benchmarks.systems import toggle_study
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def loaded_by(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split()
    )


def test_the_command_starts_without_torch():
    assert not {"torch", "numpy", "pydantic"} & loaded_by("import fsptorch.app.cli")


def test_the_core_and_the_gpu_check_need_none_of_the_commands_libraries():
    loaded = loaded_by("from fsptorch import *; import scripts.benchmarks.gpu")
    assert "fsptorch.design.rank" in loaded
    assert not {"typer", "pydantic", "matplotlib", "jinja2", "triton", "pytest"} & loaded


def test_public_names_are_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in ft.__all__ if not re.search(rf"ft\.{name}\b", manual)] == []


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_in_the_manual_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_study_in_the_manual_runs(tmp_path):
    (tmp_path / "study.toml").write_text(blocks(ROOT / "docs/study-file.md", "toml")[0], "utf-8")
    assert Study.read(tmp_path / "study.toml", samples=2).rank().best.gain > 1


def test_the_toggle_study_runs_on_one_sample():
    ranking = Study.read(ROOT / "experiments/toggle.toml", samples=1).rank()
    assert list(ranking.space) == list(toggle_study().designs)
    assert ranking.best.gain > 2
