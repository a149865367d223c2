"""Plots of a run's history. Each takes matplotlib axes, or makes new ones, and returns them."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from adacal_jax.methods.strength import strength_components
from adacal_jax.reporting.rendering.drawing import BLUE, GREY, PERCENT, RED, add_legend, styled
from adacal_jax.training.history import Epoch

History = Sequence[Epoch]


def _epoch_axes(ax: Axes | None, ylabel: str, xlabel: str = "Epoch") -> Axes:
    ax = styled(ax, xlabel, ylabel)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def plot_strength(history: History, *, ax: Axes | None = None) -> Axes:
    """Plots the regularisation strength in each epoch.

    Per-class and per-bin strengths are drawn as their mean, with a band from the minimum to the maximum.

    Args:
      history: a run's training history, with one record per epoch.
      ax: the matplotlib axes to draw on. By default, a new figure is created.

    Returns:
      The axes that were drawn on.
    """
    ax = _epoch_axes(ax, "Strength")
    epochs = [record["epoch"] for record in history]
    # A strength may have several named components. Each is a 1-D array.
    components_by_epoch = [strength_components(record["strength"]) for record in history]
    for name in components_by_epoch[0]:
        values = np.array([components[name] for components in components_by_epoch])  # [epochs, values]
        is_vector = values.shape[1] > 1  # One value for each class or bin.
        label = f"{name} mean and range".strip() if is_vector else name  # A bare strength is named "".
        (line,) = ax.plot(epochs, values.mean(1), ".-", ms=4, label=label)
        if is_vector:
            ax.fill_between(
                epochs, values.min(1), values.max(1), color=line.get_color(), alpha=0.2, linewidth=0
            )
    add_legend(ax)
    return ax


def plot_validation_errors(history: History, *, ax: Axes | None = None) -> Axes:
    """Plots the validation over- and underconfidence errors by epoch, with the noise floor of their sum.

    Args:
      history: a run's training history, with one record per epoch.
      ax: the matplotlib axes to draw on. By default, a new figure is created.

    Returns:
      The axes that were drawn on.
    """
    ax = _epoch_axes(ax, "Validation calibration error")
    epochs = [record["epoch"] for record in history]
    for name, label, color, style in (
        ("overconfidence_error", "Overconfidence", RED, ".-"),
        ("underconfidence_error", "Underconfidence", BLUE, ".-"),
        ("noise_floor", "Noise floor of their sum", GREY, "--"),
    ):
        ax.plot(epochs, [record["val"][name] for record in history], style, ms=4, color=color, label=label)
    ax.set_ylim(bottom=0)
    ax.yaxis.set_major_formatter(PERCENT)
    add_legend(ax)
    return ax


def plot_learned_epochs(learned_epochs: ArrayLike, epochs: int, *, ax: Axes | None = None) -> Axes:
    """Plots a histogram of the epoch in which each training example was learned.

    Args:
      learned_epochs: `[N]` integers. Each is the epoch, counted from 1, from which an example stayed
        correctly classified, or -1 if it was never learned.
      epochs: the number of epochs trained.
      ax: the matplotlib axes to draw on. By default, a new figure is created.

    Returns:
      The axes that were drawn on.
    """
    ax = _epoch_axes(ax, "Training examples", "Learned epoch")
    learned = np.asarray(learned_epochs)
    # The share of the examples learned in each epoch. Those never learned (-1) are counted at index 0.
    shares = np.bincount(np.maximum(learned, 0), minlength=epochs + 1) / len(learned)
    ax.bar(np.arange(1, epochs + 1), shares[1:], color=BLUE)
    # Their bar stands apart on the right. Its gap and its width grow with the axis, to stay visible.
    ax.bar(epochs + 1 + epochs // 15, shares[0], width=max(0.8, epochs / 40), color=RED, label="Never")
    ax.yaxis.set_major_formatter(PERCENT)
    add_legend(ax)
    return ax
