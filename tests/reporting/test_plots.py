import numpy as np
from matplotlib.figure import Figure

from adacal_jax import reporting


def test_plots_take_and_return_axes_and_draw_no_empty_bar():
    probs, labels = [[0.9, 0.1], [0.9, 0.1], [0.6, 0.4]], [0, 1, 0]
    for plot in (reporting.plot_reliability, reporting.plot_confidence_histogram):
        ax = Figure().add_subplot()
        assert plot(probs, labels, ax=ax) is ax and len(ax.patches) == 2
    curve = reporting.plot_risk_coverage(probs, labels, ax=Figure().add_subplot()).lines[0].get_xydata()
    np.testing.assert_allclose(curve, [[2 / 3, 1 / 2], [1, 1 / 3]])
