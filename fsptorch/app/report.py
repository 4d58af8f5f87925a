"""report.html: one file that needs nothing else."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from fsptorch import __version__
from fsptorch.app.study import Study


@dataclass(frozen=True)
class Passage:
    """A heading, a table whose first row is its header, and notes."""

    heading: str
    table: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in self.table]
        text = "\n  ".join([self.heading, *rows, *self.notes])
        # A study's text must not steer the terminal.
        return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


@dataclass(frozen=True)
class Pictures:
    """A section of figures, which `draw` makes."""

    heading: str
    caption: str
    draw: Callable[[], list[Figure]]


def render(study: Study, passages: list[Passage], pictures: list[Pictures]) -> str:
    """The page."""
    template = files("fsptorch.app").joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    # The browser has fonts for any script.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        drawn = [(each, [*map(_image, each.draw())]) for each in pictures]
    return environment.from_string(template).render(
        study=study, passages=passages, drawn=drawn, version=__version__
    )


def _image(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
