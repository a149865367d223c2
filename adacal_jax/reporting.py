"""Calibration reports and plots, for predictions from any framework."""

from typing import TYPE_CHECKING

from adacal_jax._io.lazy import lazy_exports

if TYPE_CHECKING:
    from adacal_jax.report.evaluation import write_report
    from adacal_jax.report.rendering.plots import (
        plot_binary_reliability,
        plot_confidence_histogram,
        plot_reliability,
        plot_risk_coverage,
    )
    from adacal_jax.report.rendering.run_plots import (
        plot_learned_epochs,
        plot_strength,
        plot_validation_errors,
    )

__all__ = [
    "plot_binary_reliability",
    "plot_confidence_histogram",
    "plot_learned_epochs",
    "plot_reliability",
    "plot_risk_coverage",
    "plot_strength",
    "plot_validation_errors",
    "write_report",
]

_MODULES = dict.fromkeys(__all__, "report.rendering.plots")
_MODULES |= dict.fromkeys(
    ("plot_learned_epochs", "plot_strength", "plot_validation_errors"), "report.rendering.run_plots"
)
__getattr__ = lazy_exports(__name__, _MODULES | {"write_report": "report.evaluation"})
