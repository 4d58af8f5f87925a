"""What the scripts share: their arguments, and a folder of results and figures."""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from tqdm import tqdm

BLUE, PURPLE, GREEN, ORANGE, GREY = "#0072b2", "#8e44ad", "#009e73", "#d55e00", "#8a8f98"


@dataclass
class Run:
    """One run of a script.

    Attributes:
        out: Its folder.
        quick: Whether to do only enough to show that it works.
        seed: Of all that is random.
        device: Where to work.
        reference: A folder with the authors' stored inputs, or None.
        results: What goes into result.json.
    """

    out: Path
    quick: bool
    seed: int
    device: str | None
    reference: Path | None = None
    results: dict[str, Any] = field(default_factory=dict)

    def size(self, full: Any, quick: Any) -> Any:
        """Whichever suits this run."""
        return quick if self.quick else full

    @contextmanager
    def figure(self, name: str, rows: int = 1, columns: int = 1, **options: Any) -> Iterator[Any]:
        """Axes to draw on, which are then saved as name.png."""
        with mpl.rc_context({"legend.frameon": False, "legend.fontsize": "small"}):
            figure = Figure((max(3.5 * columns, 5.5), 0.4 + 2.8 * rows), layout="constrained")
            yield figure.subplots(rows, columns, **options)
            figure.savefig(self.out / f"{name}.png", dpi=90)


def main(about: str | None, parts: Sequence[Callable[[Run], None]], stored: bool = False) -> None:
    """Run the parts that the command line asks for, and save the results after each."""
    parser, names = argparse.ArgumentParser(description=about), [part.__name__ for part in parts]
    parser.add_argument("--out", type=Path, default=Path("fsptorch-out"), metavar="DIR")
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    if stored:
        parser.add_argument("--reference", type=Path, help="a folder with the authors' inputs")
    arguments = vars(parser.parse_args())
    wanted = [part for part in parts if part.__name__ in arguments["only"]]
    run = Run(**{key: value for key, value in arguments.items() if key != "only"})
    run.out.mkdir(parents=True, exist_ok=True)
    run.results = {"seed": run.seed, "quick": run.quick, "seconds": {}}
    for part in (bar := tqdm(wanted, unit="part", disable=None)):
        bar.set_description(part.__name__)
        began = time.perf_counter()
        part(run)
        run.results["seconds"][part.__name__] = round(time.perf_counter() - began, 1)
        text = json.dumps(run.results, indent=1, default=lambda array: array.tolist())
        (run.out / "result.json").write_text(text + "\n", "utf-8")
    print(f"Wrote result.json and the figures to {run.out}")
