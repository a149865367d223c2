"""Plots of a run's history. Each takes matplotlib axes, or makes new ones, and returns them."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from adacal_jax.methods.strength import strength_components
from adacal_jax.report.rendering.drawing import BLUE, GREY, PERCENT, RED, styled
from adacal_jax.training.history import Epoch

History = Sequence[Epoch]


def _by_epoch(ax: Axes | None, ylabel: str, xlabel: str = "Epoch") -> Axes:
    ax = styled(ax, xlabel, ylabel)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def plot_strength(history: History, *, ax: Axes | None = None) -> Axes:
    """The strength by epoch. Of a strength a class or a bin, the mean and the range."""
    ax = _by_epoch(ax, "Strength")
    epochs = [record["epoch"] for record in history]
    logged = [strength_components(record["strength"]) for record in history]
    for name in logged[0]:
        values = np.array([found[name] for found in logged])
        several = values.shape[1] > 1
        (line,) = ax.plot(
            epochs, values.mean(1), ".-", ms=4, label=f"{name} mean and range".strip() if several else name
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
    ax = _by_epoch(ax, "Error on validation")
    epochs = [record["epoch"] for record in history]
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


def plot_learned_epochs(learned_epochs: ArrayLike, epochs: int, *, ax: Axes | None = None) -> Axes:
    """The histogram of the epoch from which each training example stayed right; -1 is never."""
    ax = _by_epoch(ax, "Training examples", "Learned epoch")
    learned = np.asarray(learned_epochs)
    shares = np.bincount(np.maximum(learned, 0), minlength=epochs + 1) / len(learned)
    ax.bar(np.arange(1, epochs + 1), shares[1:], color=BLUE)
    ax.bar(epochs + 1 + epochs // 15, shares[0], max(0.8, epochs / 40), color=RED, label="Never")
    ax.yaxis.set_major_formatter(PERCENT)
    ax.legend(frameon=False, fontsize="small")
    return ax
