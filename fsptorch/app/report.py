"""report.html: one file that needs nothing else."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from fsptorch import __version__
from fsptorch.app import plots
from fsptorch.app.study import Study
from fsptorch.app.summary import Passage
from fsptorch.design.choice import Prospect


@dataclass(frozen=True)
class Pictures:
    """A section of figures, which `draw` makes."""

    heading: str
    caption: str
    draw: Callable[[], list[Figure]]


def render(
    study: Study, passages: list[Passage], pictures: list[Pictures], answer: Prospect
) -> str:
    """The page."""
    template = files("fsptorch.app").joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    # A name with $ in it is text, and the browser has fonts for any script.
    with mpl.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": ""}):
        drawn = [(each, [*map(_image, each.draw())]) for each in pictures]
        ellipses = _image(plots.ellipses(answer))
    return environment.from_string(template).render(
        study=study, passages=passages, drawn=drawn, ellipses=ellipses, version=__version__
    )


def _image(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
