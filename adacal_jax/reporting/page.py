"""Self-contained HTML pages. The templates escape everything that they are given."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from adacal_jax.reporting.verdict import percent


class Picture(NamedTuple):
    name: str
    caption: str
    png: bytes

    @classmethod
    def of(cls, name: str, caption: str, figure: Figure) -> "Picture":
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=130)
        return cls(name, caption, buffer.getvalue())

    @property
    def uri(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def stacked(*heights: float) -> tuple[Figure, Sequence[Any]]:
    """A figure narrow enough for a phone, with axes of these heights in inches that share their x axis."""
    figure = Figure(figsize=(4.6, sum(heights)), layout="constrained")
    return figure, list(
        figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    )


def render(template: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("adacal_jax.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = percent
    return environment.get_template(template).render(**context)
