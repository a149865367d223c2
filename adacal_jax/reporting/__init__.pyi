from .evaluation import analyze, write_report
from .rendering.plots import (
    plot_binary_reliability,
    plot_confidence_histogram,
    plot_reliability,
    plot_risk_coverage,
)
from .rendering.run_plots import plot_learned_epochs, plot_strength, plot_validation_errors
from .report import Report

__all__ = [
    "analyze",
    "Report",
    "plot_binary_reliability",
    "plot_confidence_histogram",
    "plot_learned_epochs",
    "plot_reliability",
    "plot_risk_coverage",
    "plot_strength",
    "plot_validation_errors",
    "write_report",
]
