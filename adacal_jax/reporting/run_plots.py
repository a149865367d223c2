"""Plots of a run's history. Each takes matplotlib axes, or makes new ones, and returns them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from adacal_jax.reporting.plots import BLUE, GREY, PERCENT, RED, styled

History = Sequence[dict[str, Any]]


def _series(name: str, values: list[Any]) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(values[0], dict):
        for key in values[0]:
            if key != "edges":
                yield from _series(f"{name} {key}".strip(), [value[key] for value in values])
    elif values[0] is not None:
        yield name, np.array(values, float).reshape(len(values), -1)


def _by_epoch(ax: Axes | None, ylabel: str, xlabel: str = "Epoch") -> Axes:
    ax = styled(ax, xlabel, ylabel)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def plot_strength(history: History, *, ax: Axes | None = None) -> Axes:
    """The strength by epoch. Of a strength a class or a bin, the mean and the range."""
    ax, epochs = _by_epoch(ax, "Strength"), [record["epoch"] for record in history]
    for name, values in _series("", [record["strength"] for record in history]):
        several = values.shape[1] > 1
        (line,) = ax.plot(
            epochs, values.mean(1), ".-", ms=4, label=f"{name} {'mean and range' * several}".strip()
        )
        if several:
            ax.fill_between(
                epochs, values.min(1), values.max(1), color=line.get_color(), alpha=0.2, linewidth=0
            )
    if not ax.lines:
        ax.text(0.5, 0.5, "This method has no strength", ha="center", color=GREY, transform=ax.transAxes)
        ax.set_yticks([])
    elif ax.get_legend_handles_labels()[0]:
        for text in ax.legend(frameon=False, fontsize="small").get_texts():
            text.set_parse_math(False)
    return ax


def plot_validation_errors(history: History, *, ax: Axes | None = None) -> Axes:
    """Over- and underconfidence error on validation, by epoch."""
    ax, epochs = _by_epoch(ax, "Error on validation"), [record["epoch"] for record in history]
    for name, label, color, style in (
        ("overconfidence_error", "Overconfidence", RED, ".-"),
        ("underconfidence_error", "Underconfidence", BLUE, ".-"),
        ("noise_floor", "Noise floor of their sum", GREY, "--"),
    ):
        ax.plot(epochs, [record["val"][name] for record in history], style, ms=4, color=color, label=label)
    ax.set_ylim(bottom=0)
    ax.yaxis.set_major_formatter(PERCENT)
    ax.legend(frameon=False, fontsize="small")
    return ax


def plot_learned_epochs(learned_epochs: Any, epochs: int, *, ax: Axes | None = None) -> Axes:
    """The histogram of the epoch from which each training example stayed right; -1 is never."""
    ax, learned = _by_epoch(ax, "Training examples", "Learned epoch"), np.asarray(learned_epochs)
    shares = np.bincount(np.maximum(learned, 0), minlength=epochs + 1) / len(learned)
    ax.bar(np.arange(1, epochs + 1), shares[1:], color=BLUE)
    ax.bar(epochs + 1 + epochs // 15, shares[0], max(0.8, epochs / 40), color=RED, label="Never")
    ax.yaxis.set_major_formatter(PERCENT)
    ax.legend(frameon=False, fontsize="small")
    return ax
