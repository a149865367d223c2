from .evaluation import write_report
from .rendering.plots import (
    plot_binary_reliability,
    plot_confidence_histogram,
    plot_reliability,
    plot_risk_coverage,
)
from .rendering.run_plots import plot_learned_epochs, plot_strength, plot_validation_errors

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
