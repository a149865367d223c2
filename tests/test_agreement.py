"""Routes to the same answer agree, or else one of them asks."""

import numpy as np
from pytest import approx

from adacal_jax import posthoc, reporting


def classes(count=1500, num_classes=3, seed=0):
    """Calibrated logits, and their labels."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(count, num_classes))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def test_a_baseline_is_compared_with_the_saved_calibrators_output(tmp_path):
    logits, labels = classes()
    posthoc.calibrate(3 * logits, labels, "temperature", from_logits=True).save(tmp_path / "stale.json")
    results = reporting.analyze(
        logits, labels, from_logits=True, calibrator=f"{tmp_path}/stale.json", baseline=logits / 1.6
    ).results
    assert results["comparison"]["differences"]["nll"]["model"] == approx(results["test_calibrated"]["nll"])
    assert results["comparison"]["better"] == "baseline"
