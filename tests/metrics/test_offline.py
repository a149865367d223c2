"""The reports' NumPy forms agree with the jitted metrics, with weights and groups too."""

import jax
import numpy as np
import oracle
import pytest
from pytest import approx

from adacal_jax import metrics, posthoc
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.metrics.offline.row_scores import score_rows
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.offline.summary import compute_metrics
from adacal_jax.predictions.values import valid_rows

PROBS, LABELS = oracle.sample(0, 1500, 4, sharpen=1.5)
DESIGNS = {
    "plain": {},
    "weights": {"weights": np.random.default_rng(1).exponential(size=1500)},
    "groups": {"groups": np.arange(1500) // 5},
}


@pytest.fixture(scope="module", params=DESIGNS)
def both(request):
    design = DESIGNS[request.param]
    rows = Rows(PROBS, LABELS, **design).with_clean_weights()
    return design, compute_metrics(score_rows(rows, False, 15), Resampler(len(rows), rows.groups))


def test_values_agree(both):
    design, offline = both
    for name in offline.values.keys() - {"count", "noise_floor"}:
        jitted = getattr(metrics, name)(PROBS, LABELS, weights=design.get("weights"))
        assert offline.values[name] == approx(float(jitted), abs=2e-5), name


@pytest.mark.parametrize("name", ["ece", "debiased_ece"])
def test_noise_floors_agree_up_to_simulation_error(both, name):
    design, offline = both
    jitted = metrics.noise_floor(jax.random.key(0), PROBS, LABELS, metric=name, **design)
    width = float(jitted.high - jitted.low)
    assert offline.floors[name].mean == approx(float(jitted.mean), abs=0.06 * width)
    assert offline.floors[name].high == approx(float(jitted.high), abs=0.12 * width)


@pytest.mark.parametrize("name", ["ece", "accuracy", "nll"])
def test_intervals_agree_up_to_simulation_error(both, name):
    design, offline = both
    jitted = metrics.bootstrap_interval(jax.random.key(0), PROBS, LABELS, metric=name, **design)
    ends = float(jitted.low), float(jitted.high)
    assert offline.intervals[name] == approx(ends, abs=0.12 * (ends[1] - ends[0]))


def test_the_jitted_calibrators_equal_calibrates_with_weights_as_repeated_rows():
    counts = np.random.default_rng(0).integers(1, 4, 1500)
    logits, rows = np.log(PROBS) + [0.5, 0, 0, 0], np.repeat(np.arange(1500), counts)
    for method, fit in (("temperature", posthoc.fit_temperature), ("vector", posthoc.fit_vector_scaling)):
        expected = posthoc.calibrate(logits, LABELS, method, from_logits=True, weights=counts).predict(logits)
        jitted = jax.nn.softmax(fit(logits[rows], LABELS[rows]).apply(logits))
        np.testing.assert_allclose(jitted, expected, atol=1e-3)
    scores, outcomes = PROBS[:, 0], LABELS == 0
    expected = posthoc.calibrate(scores, outcomes, "platt", weights=counts).predict(scores)
    jitted = jax.nn.sigmoid(posthoc.fit_platt(scores[rows], outcomes[rows]).apply(scores))
    np.testing.assert_allclose(jitted, expected, atol=1e-4)


def test_the_jitted_metrics_reject_the_rows_that_the_tasks_reject():
    rows = np.float32(
        [[0.5, 0.5], [0.5, 0.505], [0.5, 0.53], [-0.01, 1.01], [np.nan, 1], [1.005, 0], [0.4, 0.4]]
    )
    accepted = np.isfinite(jax.vmap(lambda row: metrics.accuracy(row[None], np.zeros(1, int)))(rows))
    assert (
        accepted.tolist()
        == valid_rows(rows, False).tolist()
        == [True, True, False, False, False, True, False]
    )
