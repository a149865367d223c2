import json

import jax
import numpy as np
import oracle
import pytest
import tiny
from jax import export
from pytest import approx
from scipy import optimize, special
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from adacal_jax import posthoc
from adacal_jax.posthoc.table import MAPS

SCORES, OUTCOMES = tiny.scores(0, 1500)
BENT = SCORES**2
PROBS, LABELS = oracle.sample(0, 600, 4, sharpen=2)
CASES = [(name, BENT, OUTCOMES) for name in MAPS] + [
    (name, PROBS, LABELS) for name, row in MAPS.items() if not row.binary_only
]
every_case = pytest.mark.parametrize(
    ("method", "probs", "labels"), CASES, ids=[f"{name}-{x.ndim}" for name, x, _ in CASES]
)


def nll(probs, labels):
    probs = np.column_stack([1 - probs, probs]) if probs.ndim == 1 else probs
    return -np.log(probs[np.arange(len(labels)), labels]).mean()


@every_case
def test_each_applies_under_jit_and_survives_its_file(method, probs, labels, tmp_path):
    fitted = posthoc.calibrate(probs, labels, method)
    expected = fitted.predict(probs)
    assert expected.shape == probs.shape and (
        method == "identity" or nll(expected, labels) < nll(probs, labels)
    )
    np.testing.assert_allclose(
        jax.jit(lambda c, x: c.predict(x))(fitted, probs), expected, atol=2e-4 if "ovr" in method else 2e-5
    )
    any_batch = jax.ShapeDtypeStruct((*export.symbolic_shape("batch"), *probs.shape[1:]), np.float32)
    exported = export.export(jax.jit(fitted.predict))(any_batch)
    np.testing.assert_allclose(exported.call(np.float32(probs[:3])), expected[:3], atol=2e-5)
    fitted.save(tmp_path / "c.json")
    np.testing.assert_array_equal(posthoc.load(tmp_path / "c.json").predict(probs), expected)


@every_case
def test_whole_weights_are_repeated_rows(method, probs, labels):
    counts = np.random.default_rng(0).integers(1, 4, size=len(labels))
    rows = np.repeat(np.arange(len(labels)), counts)
    weighted = posthoc.calibrate(probs, labels, method, weights=counts)
    repeated = posthoc.calibrate(probs[rows], labels[rows], method)
    np.testing.assert_allclose(weighted.predict(probs), repeated.predict(probs), atol=2e-4)


def test_the_binary_ones_agree_with_scikit_learn():
    weights = np.random.default_rng(0).exponential(size=1500)
    odds = special.logit(BENT)
    new = np.linspace(0.05, 0.6, 50)
    expected = IsotonicRegression().fit(BENT, OUTCOMES, weights).predict(new)
    np.testing.assert_allclose(
        posthoc.calibrate(BENT, OUTCOMES, "isotonic", weights=weights).predict(new), expected, atol=1e-9
    )
    for method, features in {
        "platt": [odds],
        "quadratic": [odds, odds**2],
        "beta": [np.log(BENT), -np.log1p(-BENT)],
    }.items():
        x = np.column_stack(features)
        expected = (
            LogisticRegression(C=1e12, tol=1e-10, max_iter=999)
            .fit(x, OUTCOMES, weights)
            .predict_proba(x)[:, 1]
        )
        np.testing.assert_allclose(
            posthoc.calibrate(BENT, OUTCOMES, method, weights=weights).predict(BENT), expected, atol=1e-5
        )


def test_temperature_and_vector_are_the_released_ones():
    for method, fit in {"temperature": posthoc.fit_temperature, "vector": posthoc.fit_vector_scaling}.items():
        expected = oracle.softmax(np.asarray(fit(np.log(PROBS), LABELS).apply(np.log(PROBS))))
        np.testing.assert_allclose(
            posthoc.calibrate(PROBS, LABELS, method).predict(PROBS), expected, atol=1e-3
        )


def test_matrix_scaling_minimises_its_definition():
    n, k = PROBS.shape
    x = np.log(posthoc.calibrate(PROBS, LABELS, "temperature").predict(PROBS) * n / (n + 1) + 1 / (n + 1) / k)

    def output(flat):
        return oracle.softmax(x + x @ flat[k:].reshape(k, k) + flat[:k])

    penalty = np.concatenate([np.full(k, k), np.where(np.eye(k), k, k * (k - 1)).ravel()]) / n
    best = optimize.minimize(
        lambda flat: nll(output(flat), LABELS) + penalty @ flat**2, np.zeros(k + k * k)
    ).x
    np.testing.assert_allclose(
        posthoc.calibrate(PROBS, LABELS, "matrix").predict(PROBS), output(best), atol=1e-3
    )


def test_beta_stays_monotone():
    labels = np.random.default_rng(0).random(1500) < 0.2 + 2 * (SCORES - 0.35) ** 2
    assert (
        np.diff(posthoc.calibrate(SCORES, labels, "beta").predict(np.linspace(0.001, 0.999, 99))) >= 0
    ).all()


@pytest.mark.parametrize(
    "draw", [lambda seed: tiny.scores(seed, 500), lambda seed: oracle.sample(seed, 300, 3, sharpen=1)]
)
def test_auto_leaves_a_calibrated_model_alone(draw):
    assert sum(posthoc.calibrate(*draw(seed)).method == "identity" for seed in range(20)) >= 17


def test_auto_is_not_fooled_by_repeated_rows():
    rows = np.repeat(np.arange(150), 16)
    assert posthoc.calibrate(SCORES[rows], OUTCOMES[rows]).method == "isotonic"
    assert posthoc.calibrate(SCORES[rows], OUTCOMES[rows], groups=rows).method == "identity"


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("ferrer_cifar100_resnet20", 1.1317),
        ("ferrer_agnews_gpt2", 0.7038),
        ("ferrer_sst2_gpt2_4shot", 0.3010),
        ("ferrer_pathmnist_resnet50", 0.1297),
        ("lucena_airlines_forest", 0.6826),
        ("lucena_mozilla_boosting", 0.1367),
        ("kumar_mmlu_llama13b", 1.2325),
    ],
)
def test_auto_is_within_two_percent_of_probmetrics(shared, name, peer):
    arrays = np.load(shared / f"predictions/{name}.npz")
    kind = "logits" if "logits" in arrays else "probs"
    x, y = arrays[kind], arrays["labels"]
    fit, (x, y) = (
        ((arrays[f"val_{kind}"], arrays["val_labels"]), (x, y))
        if "val_labels" in arrays
        else ((x[::2], y[::2]), (x[1::2], y[1::2]))
    )
    assert nll(posthoc.calibrate(*fit, from_logits=kind == "logits").predict(x), y) < 1.02 * peer


@pytest.mark.parametrize("method", [name for name in MAPS if name != "identity"])
def test_votes_and_separable_rows_give_no_certainty(method):
    votes = np.random.default_rng(0).binomial(10, SCORES) / 10
    for scores, labels in ((votes, OUTCOMES), (SCORES[:40], SCORES[:40] > 0.5)):
        found = posthoc.calibrate(scores, labels, method).predict(
            [0.0, 1.0] if scores is votes else [0.45, 0.55]
        )
        assert 1e-3 < found[0] < found[1] < 1 - 1e-3


def test_a_masked_class_stays_masked():
    logits = np.log(PROBS)
    logits[::3, 3] = -np.inf
    for method in ("temperature", "vector", "matrix"):
        found = posthoc.calibrate(logits, LABELS, method, from_logits=True).predict(logits)
        assert (found[::3, 3] == 0).all() and np.isfinite(found).all() and (found[1::3] > 0).all()


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
@pytest.mark.parametrize("method", ["temperature", "vector", "matrix_nonlinear", "platt_ovr", "isotonic_ovr"])
def test_a_masked_class_stays_masked_and_spoils_no_other_row(method, mask):
    logits = np.log(PROBS)
    expected = posthoc.calibrate(logits, LABELS, method, from_logits=True).predict(logits)
    masked = np.vstack([logits, logits[:3] - 5])
    masked[-3:, 3] = mask
    found = posthoc.calibrate(masked, [*LABELS, 0, 1, 3], method, from_logits=True).predict(masked)
    assert (found[-3:, 3] == 0).all() and np.isfinite(found).all()
    assert np.abs(found[:-3] - expected).mean() < 0.005


@pytest.mark.filterwarnings("ignore:.*may do harm")
@pytest.mark.parametrize(
    "method, mask", [("temperature", -np.inf), ("temperature", -1e4), ("platt_ovr", -np.inf)]
)
def test_a_class_that_is_always_masked_changes_nothing_for_a_model_without_errors(method, mask):
    labels = np.arange(60) % 3
    logits = 3 * np.eye(3)[labels] + np.random.default_rng(0).normal(0, 0.3, (60, 3))
    wider = np.column_stack([logits, np.full(60, mask)])
    expected = posthoc.calibrate(logits, labels, method, from_logits=True).predict(logits)
    found = posthoc.calibrate(wider, labels, method, from_logits=True).predict(wider)
    assert found[:, :3] == approx(expected, abs=1e-6)


def test_many_scores_are_fitted_as_they_would_be_one_by_one():
    scores, labels = tiny.scores(0, 150_000)
    expected = LogisticRegression(C=1e12, tol=1e-10).fit(special.logit(scores**2)[:, None], labels)
    assert posthoc.calibrate(scores**2, labels, "platt").parameters["slope"] == approx(
        expected.coef_.item(), rel=1e-4
    )


@pytest.mark.parametrize("classes", [2, 4])
def test_segments_get_a_shrunk_correction_and_an_unseen_one_none(classes, tmp_path):
    probs, labels = oracle.sample(0, 6000, classes, sharpen=1)
    site = np.where(np.arange(6000) < 20, 7, np.arange(6000) % 3)
    biased = oracle.softmax(
        np.log(probs) + np.outer(np.select([site == 0, site == 1], [0.8, -0.8]), np.arange(classes) == 0)
    )
    assert not posthoc.calibrate(probs, labels, segments=site).cuts
    posthoc.calibrate(biased, labels, segments={"site": site}).save(tmp_path / "c.json")
    fitted = posthoc.load(tmp_path / "c.json")
    assert np.abs(fitted.predict(biased, site) - probs).mean() < np.abs(biased - probs).mean() / 2
    np.testing.assert_allclose(
        fitted.predict(biased, np.full(6000, 99)), fitted.predict(biased, {}), atol=1e-12
    )
    np.testing.assert_allclose(jax.jit(fitted.predict)(biased, site), fitted.predict(biased, site), atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda text: text.replace('"slope": 0.', '"slope": 1.'), "checksum"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 4'), "newer release"),
        (lambda text: "[1]", "not a calibrator"),
    ],
)
def test_a_damaged_file_is_refused_and_a_reformatted_one_is_not(tmp_path, damage, cause):
    path = tmp_path / "c.json"
    posthoc.calibrate(BENT, OUTCOMES, "platt").save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), newline="\r\n")
    assert posthoc.load(path).method == "platt"
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=cause):
        posthoc.load(path)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: posthoc.calibrate(PROBS, LABELS, "platt"), "two classes"),
        (lambda: posthoc.calibrate(PROBS, LABELS, "spline"), "isotonic"),
        (lambda: posthoc.calibrate(np.log(PROBS), LABELS), "from_logits=True"),
        (lambda: posthoc.calibrate(PROBS, LABELS + 1), "from 0 to 3"),
        (lambda: posthoc.calibrate(PROBS, LABELS, weights=-np.ones(600)), "0 or more"),
        (lambda: posthoc.calibrate(PROBS, LABELS, groups=[1, 2]), "2 values"),
        (lambda: posthoc.calibrate(PROBS, LABELS, "identity").predict(PROBS[:, :3]), "for 4 classes"),
        (lambda: posthoc.calibrate(BENT, OUTCOMES, "platt").predict([np.nan]), "nan is not a number"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("method", ["platt", "beta", "quadratic"])
def test_one_masked_binary_logit_does_not_spoil_the_fit(method):
    odds = special.logit(np.float64(BENT))
    expected = posthoc.calibrate(odds, OUTCOMES, method, from_logits=True).predict(odds)
    with_mask = posthoc.calibrate([*odds, -1e9], [*OUTCOMES, 0], method, from_logits=True)
    assert with_mask.predict(odds) == approx(expected, abs=0.002)


def test_a_zero_that_the_fit_never_saw_stays_below_tiny_probabilities():
    sharp = special.softmax(10 * np.log(np.float64(PROBS)), 1)
    found = posthoc.calibrate(sharp, LABELS, "temperature").predict([[1, 1e-15, 1e-30, 0]])[0]
    assert (np.diff(found) < 0).all() and found[-1] > 0
    odds = 10 * special.logit(np.float64(SCORES))
    binary = posthoc.calibrate(special.expit(odds), OUTCOMES, "temperature")
    assert (np.diff(binary.predict([1e-10, special.expit(odds.min()), 0])) < 0).all() and odds.min() < -40


@pytest.mark.parametrize("method", ["platt_ovr", "isotonic_ovr"])
def test_one_vs_rest_agrees_under_jit_on_votes_and_on_sharp_scores(method):
    probs = np.float64(PROBS) / np.float64(PROBS).sum(1, keepdims=True)
    votes = np.random.default_rng(0).multinomial(10, probs) / 10
    for values in (votes, special.softmax(3 * np.log(probs), 1)):
        calibrator = posthoc.calibrate(values, LABELS, method)
        assert np.asarray(jax.jit(calibrator.predict)(values)) == approx(
            calibrator.predict(values), abs=0.002
        )


@pytest.mark.parametrize("values", [(False, True), (1.0, np.nan)])
def test_boolean_and_missing_segments_are_corrected_under_jit(values):
    segment = np.arange(len(SCORES)) % 2
    scores, column = special.expit(special.logit(SCORES) + 3 * segment - 1.5), np.array(values)[segment]
    calibrator = posthoc.calibrate(scores, OUTCOMES, segments=column)
    found = np.asarray(jax.jit(calibrator.predict)(scores, column))
    assert calibrator.cuts and found == approx(calibrator.predict(scores, column), abs=1e-3)


def test_labels_that_may_be_indices_or_names_are_asked_about():
    kept, names = LABELS < 3, ["1", "2", "3", "4"]
    with pytest.raises(ValueError, match="may be indices"):
        posthoc.calibrate(PROBS[kept], LABELS[kept] + 1, "identity", class_names=names)
