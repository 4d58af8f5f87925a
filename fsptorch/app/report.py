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
        return _printable("\n  ".join([self.heading, *rows, *self.notes]))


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
    page = environment.from_string(template)
    return _printable(page.render(study=study, passages=passages, drawn=drawn, version=__version__))


def _printable(text: str) -> str:
    """A control character in a study's text would steer the terminal, or make an SVG unreadable."""
    return text.translate({ord(c): " " for c in set(text) if not (c.isprintable() or c == "\n")})


def _image(figure: Figure) -> str:
    buffer = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    svg = _printable(buffer.getvalue()).encode()
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
