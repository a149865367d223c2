import jax
import numpy as np
import pytest
from pytest import approx
from scipy import optimize, special

from adacal_jax import metrics, posthoc
from adacal_jax.posthoc import nonlinear
from adacal_jax.posthoc.sample import Sample

WEIGHTS = np.array([0.4, -0.3, -0.3, -0.2, 0.1, 0, 0, 0.05, 0.3])


def stage(w, logits):
    """The definition, by interpolation."""
    logs = special.log_softmax(logits, 1)
    h = special.entr(np.exp(logs)).sum(1, keepdims=True) / np.log(logs.shape[1])
    knots = np.array([0, 1, 2, 4, 6, 9, 14, 1e3])
    bent = np.interp(
        logs.max(1, keepdims=True) - logs, knots, np.r_[0, (np.exp(w[:7].cumsum()) * np.diff(knots)).cumsum()]
    )
    return -bent * np.exp(w[7] * np.log(h + 0.001) + w[8] * h)


def bent_sample(count, classes):
    rng = np.random.default_rng(0)
    logits = 4 * rng.normal(size=(count, classes))
    return logits, (stage(WEIGHTS, logits) + rng.gumbel(size=logits.shape)).argmax(1)


def test_the_stage_is_its_definition_keeps_the_order_and_works_under_jit():
    logits, _ = bent_sample(50, 6)
    np.testing.assert_allclose(nonlinear.bend(WEIGHTS, logits), stage(WEIGHTS, logits), atol=1e-9)
    np.testing.assert_allclose(jax.jit(nonlinear.bend)(WEIGHTS, logits), stage(WEIGHTS, logits), atol=1e-4)
    np.testing.assert_array_equal(nonlinear.bend(WEIGHTS, logits).argsort(1), logits.argsort(1))


@pytest.mark.parametrize("classes", [5, 40])  # With 40, the fit merges classes of similar gaps.
def test_the_fit_minimises_the_penalised_nll(classes):
    logits, labels = bent_sample(600, classes)

    def loss(w):
        nll = -special.log_softmax(stage(w, logits), 1)[np.arange(600), labels].sum()
        return nll + 5 * w[1:7] @ w[1:7] + 2 * w[7:] @ w[7:]

    fitted = nonlinear.fit_bend(logits, Sample(logits, labels, np.ones(600)))
    assert loss(fitted) == approx(optimize.minimize(loss, fitted, method="L-BFGS-B").fun, abs=0.1)


def test_auto_takes_the_stage_where_no_temperature_reaches_the_floor():
    logits, labels = bent_sample(8000, 8)
    fit, test = slice(3000), slice(3000, None)
    errors = {}
    for method in ("auto", "temperature"):
        calibrator = posthoc.calibrate(logits[fit], labels[fit], method, from_logits=True)
        errors[calibrator.method] = metrics.nll(calibrator.predict(logits[test]), labels[test])
    best = metrics.nll(stage(WEIGHTS, logits[test]), labels[test], from_logits=True)
    assert errors["temperature_nonlinear"] - best < 0.3 * (errors["temperature"] - best)


@pytest.mark.parametrize(
    ("name", "nll"), [("ferrer_cifar100_repvgg", 0.8212), ("ferrer_agnews_gpt2", 0.6869)]
)
def test_published_predictions_reach_the_trials_nll(shared, name, nll):
    arrays = np.load(shared / f"predictions/{name}.npz")
    logits, labels = arrays["logits"].astype(float), arrays["labels"]
    probs = posthoc.calibrate(logits[::2], labels[::2], from_logits=True).predict(logits[1::2])
    assert metrics.nll(probs, labels[1::2]) < 1.002 * nll
