import sys

import pytest

from fsptorch.app import cli


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs `fsptorch design` on a study's text, and gives what it printed or its error."""
    monkeypatch.chdir(tmp_path)

    def design(text, *options):
        (tmp_path / "study.toml").write_text(text, "utf-8")
        monkeypatch.setattr(
            sys, "argv", ["fsptorch", "design", "study.toml", "--out", "out", *options]
        )
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    return design
