"""report.html: one file that needs nothing else."""

import base64
import io
import warnings
from importlib.resources import files

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure

from fsptorch import __version__
from fsptorch.app import plots
from fsptorch.app.result import Result
from fsptorch.app.summary import summarise


def render(result: Result) -> str:
    """The page."""
    template = files("fsptorch.app").joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    # A name with $ in it is text, and the browser has fonts for any script.
    with mpl.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": ""}):
        landscape = [_image(figure) for figure in plots.landscape(result.ranking) if result.top]
        ellipses = _image(plots.ellipses(result.answer))
    return environment.from_string(template).render(
        study=result.study,
        passages=summarise(result),
        landscape=landscape,
        ellipses=ellipses,
        version=__version__,
    )


def _image(figure: Figure) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
