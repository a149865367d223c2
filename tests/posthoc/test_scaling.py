import warnings

import jax
import numpy as np
import oracle
import pytest
from pytest import approx
from scipy import optimize, special

from adacal_jax import metrics, posthoc

pytestmark = pytest.mark.usefixtures("strict_ranks")


@pytest.mark.parametrize(
    ("row", "labels", "from_logits", "temperature", "converged"),
    [
        ([4.0, 0], [0, 0, 0, 1], True, 3.640957, True),
        ([4.0, 0, -np.inf], [0, 0, 0, 1], True, 3.640957, True),
        ([0.9, 0.1], [0, 0, 0, 1], False, 2, True),
        ([1.0, 0], [1, 1, 1, 0], True, 100, False),
        ([1.0, 0], [0, 0, 0, 0], True, 0.01, False),
        ([1.0, 1.0], [0, 0, 0, 1], True, 1, False),
    ],
)
def test_worked_temperatures(row, labels, from_logits, temperature, converged):
    fit = posthoc.fit_temperature([row] * 4, labels, from_logits=from_logits)
    assert (fit.temperature, fit.converged) == (approx(temperature, rel=2e-6), converged)


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_a_row_whose_true_class_is_masked_is_left_out(mask):
    fit = posthoc.fit_temperature([[4.0, 0, mask]] * 5, [0, 0, 0, 1, 2])
    assert fit.temperature == approx(4 / np.log(3), rel=2e-6)


@pytest.mark.parametrize("sharpen", [0.3, 1, 4])
def test_the_temperature_minimises_the_nll_under_jit(sharpen):
    probs, labels = oracle.sample(0, sharpen=sharpen)
    logits = np.log(np.float64(probs))

    def nll(temperature):
        return -special.log_softmax(logits / temperature, 1)[np.arange(500), labels].mean()

    best = optimize.minimize_scalar(nll, bounds=(0.05, 20), options={"xatol": 1e-8}).x
    assert jax.jit(posthoc.fit_temperature)(logits, labels).temperature == approx(best, rel=1e-5)


@pytest.mark.parametrize("centre", [0, -6])
def test_platt_is_logistic_regression(centre):
    rng = np.random.default_rng(0)
    odds = rng.normal(centre, 2, 20_000)
    labels = rng.random(20_000) < special.expit(0.6 * odds - 1)

    def loss(w):
        return np.logaddexp(0, (1 - 2 * labels) * (w[0] * odds + w[1])).sum()

    fit = jax.jit(posthoc.fit_platt)(special.expit(odds), labels)
    assert fit.converged and [fit.slope, fit.intercept] == approx(optimize.minimize(loss, [1, 0]).x, abs=1e-3)
    assert special.expit(fit.apply(special.expit(odds))).mean() == approx(labels.mean(), rel=1e-3)


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [1, 1, 1, 1]])
def test_platt_says_when_there_is_no_optimum(labels):
    assert not posthoc.fit_platt([0.1, 0.2, 0.8, 0.9], labels).converged


def test_vector_scaling_removes_a_class_bias_and_shrinks_to_the_temperature():
    probs, labels = oracle.sample(0, count=8000, classes=4)
    logits = np.log(probs) + np.array([2, 0, 0, -1])
    val, test = (logits[:4000], labels[:4000]), (logits[4000:], labels[4000:])
    tempered, fit = posthoc.fit_temperature(*val), posthoc.fit_vector_scaling(*val)
    errors = [
        metrics.classwise_ece(f.apply(test[0]), test[1], num_bins=10, from_logits=True)
        for f in (fit, tempered)
    ]
    assert fit.converged and errors[0] < errors[1] / 3
    assert posthoc.fit_vector_scaling(*val, l2=1e7).scale == approx(1 / float(tempered.temperature), rel=1e-3)


def test_apply_takes_the_form_that_was_fitted_on():
    fit = posthoc.fit_temperature([[0.9, 0.1]] * 4, [0, 0, 0, 1], from_logits=False)
    assert jax.nn.softmax(fit.apply([0.9, 0.1])) == approx([0.75, 0.25])
    assert np.isnan(fit.apply([3.0, -2.0])).all()


def test_invalid_input_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        posthoc.fit_temperature([[np.nan, 0]], [0])
    assert np.isnan(jax.jit(posthoc.fit_temperature)(np.zeros((1, 2)), np.array([2])).temperature)


@pytest.mark.parametrize("fit", [posthoc.fit_temperature, posthoc.fit_vector_scaling])
def test_probabilities_in_place_of_logits_are_refused(fit):
    probs, labels = oracle.sample(0)
    with warnings.catch_warnings(action="error", category=UserWarning):
        fitted = fit(np.log(probs), labels)
        fitted.apply(np.log(probs))
    for mistake in (lambda: fit(probs, labels), lambda: fitted.apply(jax.numpy.array(probs))):
        with pytest.raises(ValueError, match="look like probabilities"):
            mistake()


@pytest.mark.parametrize("rows", [2, 1000])
def test_platt_gives_nan_for_a_score_above_one_in_a_batch_of_any_size(rows):
    unchanged = posthoc.Platt(slope=1.0, intercept=0.0, converged=True, from_logits=False)
    log_odds = unchanged.apply(np.array([1.03] + [0.5] * (rows - 1)))
    assert np.isnan(log_odds[0]) and np.allclose(log_odds[1:], 0, atol=1e-6)
