"""Write toggle_start.csv: cells with x = 6 and y = 30, after 3 hours without UV."""

import tomllib
from pathlib import Path

import fsptorch as ft

here = Path(__file__).parent
section = tomllib.loads((here / "toggle.toml").read_text("utf-8"))["model"]
model = ft.Model(**section | {"initial": {"x": 6, "y": 30}})
solution = ft.solve(model, ft.Experiment([3 * 3600]))
rows = zip(solution.states.tolist(), solution.probability[0].tolist(), strict=True)
lines = [f"{x},{y},{p:.7g}\n" for (x, y), p in rows if p > 1e-10]
(here / "toggle_start.csv").write_text("x,y,probability\n" + "".join(lines))
