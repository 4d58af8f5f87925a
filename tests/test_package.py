import re
import runpy
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import fsptorch as ft
from fsptorch.app.cli import app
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
    assert not {"typer", "pydantic", "matplotlib", "jinja2", "bs4", "triton", "pytest"} & loaded


def test_public_names_are_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in ft.__all__ if not re.search(rf"ft\.{name}\b", manual)] == []


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    assert runpy.run_path("page.py", run_name="__main__")["ft"] is ft


def test_the_study_in_the_manual_runs(tmp_path):
    (tmp_path / "study.toml").write_text(blocks(ROOT / "docs/study-file.md", "toml")[0], "utf-8")
    assert Study.read(tmp_path / "study.toml", samples=2).rank().best.gain > 1


def test_the_toggle_study_runs_on_one_sample():
    ranking = Study.read(ROOT / "experiments/toggle.toml", samples=1).rank()
    assert list(ranking.space) == list(toggle_study().designs)
    assert ranking.best.gain > 2


@pytest.mark.parametrize("page", [p for p in PAGES if "tutorial" in p.name], ids=lambda p: p.name)
def test_a_tutorial_can_be_followed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind, text in re.findall(r"```(toml|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if kind == "toml":
            with open("study.toml", "a", encoding="utf-8") as study:
                study.write(text)
            continue
        for line in text.splitlines():
            done = CliRunner().invoke(app, line.split()[1:], catch_exceptions=False)
            print(done.output)
            assert done.exit_code == 0
    # Each ends with a fit, whose wording says whether the steps agree with each other.
    assert re.search("The model fits|data sets bear out", done.output)


def test_links_in_the_manual_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in slugs, (page.name, anchor)


def test_the_api_page_lists_the_public_names():
    table = re.findall(r"^\|.*", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(table))) == set(ft.__all__)
