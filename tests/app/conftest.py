import sys

import pytest

from fsptorch.app import cli


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `fsptorch` in an empty folder, and gives its status or error, and what it printed."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["fsptorch", *words])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    return call


@pytest.fixture
def run(tmp_path, command):
    """Likewise `fsptorch design`, on a study's text."""

    def design(text, *options):
        (tmp_path / "study.toml").write_text(text, "utf-8")
        return command("design", "study.toml", "--out", "out", *options)

    return design
