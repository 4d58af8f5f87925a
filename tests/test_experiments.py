import json
import runpy
import sys

import pytest


@pytest.fixture
def quickly(tmp_path, monkeypatch):
    def run(name):
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(tmp_path)])
        runpy.run_module(f"experiments.{name}", run_name="__main__")
        figures = {path.stem for path in tmp_path.glob("*.png")}
        return json.loads((tmp_path / "result.json").read_text("utf-8")), figures

    return run


def test_fox_and_munsky(quickly):
    found, figures = quickly("fox_munsky")
    assert figures == {*(f"fig{n}" for n in range(1, 8)), "fig7e", "s3", "s4", "s7"}
    assert found["fig1"]["largest relative error of the FSP"] < 1e-4
    assert [*found["fig5"]["E"].values()] == pytest.approx([6.105, 2.620, 7.543], abs=1e-3)


def test_ruess(quickly):
    found, figures = quickly("ruess")
    assert figures == {"fig1", "compared", "fig2"}
    dual = [*found["table1"]["unplanned dual"].values()]
    assert dual == pytest.approx([10.3106, 18.6882, 11.3211, 271.5223], abs=1e-4)


def test_rounds(quickly):
    found, figures = quickly("rounds")
    assert figures == {"rounds"}
    assert max(found["r.m.s. error in ln θ"].values()) < 0.3
