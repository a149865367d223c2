"""Self-contained HTML pages. The templates escape everything that they are given."""

import base64
import html
import io
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adacal_jax.reporting.analysis.verdict import percent


class Picture(NamedTuple):
    name: str
    caption: str
    png: bytes

    @classmethod
    def of(cls, name: str, caption: str, figure: Figure) -> "Picture":
        """Renders a matplotlib figure as a PNG."""
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables also show the names.
            figure.savefig(buffer, format="png", dpi=130)
        return cls(name, caption, buffer.getvalue())

    @property
    def uri(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def stacked_figure(*heights: float) -> tuple[Figure, Sequence[Axes]]:
    """Returns a phone-width figure and its stacked axes, which share an x axis. `heights` are in inches."""
    figure = Figure(figsize=(4.6, sum(heights)), layout="constrained")
    grid = figure.subplots(nrows=len(heights), squeeze=False, sharex=True, height_ratios=heights)
    return figure, list(grid[:, 0])


def render(template: str, **context: object) -> str:
    """Renders the named file in `templates/` with the variables in `context`, and returns the HTML."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("adacal_jax.reporting.rendering"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    return environment.get_template(template).render(**context)


def in_notebook(page: str) -> str:
    """Wraps a page for a notebook's cell, in a frame so that its style does not leak into the notebook."""
    return f'<iframe srcdoc="{html.escape(page)}" width="100%" height="800" style="border: 0"></iframe>'
