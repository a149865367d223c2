import jax
import numpy as np
import oracle
import pytest
import tiny
from pytest import approx
from scipy import special
from sklearn import calibration
from sklearn import metrics as sk

from adacal_jax import metrics, posthoc, predict, reporting

TAGS = ["cat", "dog", "rare bird"]


def sample(seed, count):
    """Overconfident scores, the true probabilities, and labels of which the last is rare."""
    rng = np.random.default_rng(seed)
    odds = rng.normal([0, -1, -4], 1.5, (count, 3))
    return (
        special.expit(1.8 * odds + 1),
        special.expit(odds),
        np.int32(rng.random((count, 3)) < special.expit(odds)),
    )


SCORES, TRUTH, LABELS = sample(0, 1500)


def nll(probs, labels):
    return -np.log(np.where(labels, probs, 1 - probs)).mean()


def test_a_metric_is_the_mean_over_labels_with_weights_and_under_jit():
    weights = np.random.default_rng(1).exponential(size=1500)
    each = [metrics.ece(p, y, binary=True, weights=weights) for p, y in zip(SCORES.T, LABELS.T, strict=True)]
    assert jax.jit(lambda p, y: metrics.ece(p, y, multilabel=True, weights=weights))(
        SCORES, LABELS
    ) == approx(np.mean(each))
    assert metrics.nll(special.logit(SCORES), LABELS, multilabel=True, from_logits=True) == approx(
        nll(SCORES, LABELS), rel=1e-5
    )
    assert metrics.auroc(SCORES, LABELS, multilabel=True) == approx(
        sk.roc_auc_score(LABELS, SCORES), abs=1e-6
    )
    with pytest.raises(ValueError, match=r"Row \(0, 1\)"):
        metrics.ece([[0.5, 1.5]], [[0, 1]], multilabel=True)


def test_the_calibrator_recovers_the_truth_saves_and_works_under_jit(tmp_path):
    posthoc.calibrate(SCORES, LABELS, multilabel=True, class_names=TAGS).save(tmp_path / "c.json")
    calibrator = posthoc.load(tmp_path / "c.json")
    scores, truth, _ = sample(1, 500)
    assert np.abs(calibrator.predict(scores) - truth).mean() < 0.015
    np.testing.assert_allclose(jax.jit(calibrator.predict)(scores), calibrator.predict(scores), atol=1e-4)


def test_a_label_without_positives_borrows_the_others_slope():
    labels = LABELS[:150] * [1, 1, 0]
    slopes = posthoc.calibrate(SCORES[:150], labels, "platt", multilabel=True).parameters["slopes"][0]
    # Fitted alone, its slope would be 0, and the label's ranking would be lost.
    assert slopes[:2].min() - 0.2 < slopes[2] < slopes[:2].max() + 0.2


@pytest.mark.parametrize(("count", "ratio"), [(None, 1.001), (200, 0.99)])
def test_goemotions_is_no_worse_than_a_sigmoid_for_each_label(shared, count, ratio):
    arrays = np.load(shared / "predictions/goemotions_minilm.npz")
    probs, labels = arrays["val_probs"][:count].astype(float), arrays["val_labels"][:count]
    odds, test_odds = (
        special.logit(np.clip(x, 1e-7, 1 - 1e-7)) for x in (probs, arrays["probs"].astype(float))
    )
    fits = [calibration._SigmoidCalibration().fit(x, y) for x, y in zip(odds.T, labels.T, strict=True)]
    theirs = np.column_stack([fit.predict(x) for fit, x in zip(fits, test_odds.T, strict=True)])
    ours = posthoc.calibrate(probs, labels, multilabel=True).predict(arrays["probs"])
    assert nll(ours, arrays["labels"]) <= ratio * nll(theirs, arrays["labels"])


@pytest.mark.parametrize(("score", "label"), [("score_{}", "label_{}"), ("{}_prob", "{}")])
def test_a_table_is_asked_about_then_reported_on_and_calibrated(tmp_path, evaluate, score, label):
    columns = {label.format(tag): y for tag, y in zip(TAGS[::-1], LABELS.T[::-1], strict=True)}
    columns |= {score.format(tag): p for tag, p in zip(TAGS, SCORES.T, strict=True)}
    path = tiny.write_csv(tmp_path / "t.csv", columns | {"site": ["a", "b"] * 750})
    with pytest.raises(ValueError, match="pass --multilabel"):
        evaluate(path)
    results, page = evaluate(path, "--multilabel", "--segment_columns=site", "--fail_if=calibrated.ece>0.05")
    eces = [oracle.figures(np.column_stack([1 - p, p]), y) for p, y in zip(SCORES.T, LABELS.T, strict=True)]
    assert results["test"]["nll"] == approx(np.mean([x["nll"] for x in eces]))
    assert results["test"]["ece"] == approx(float(metrics.ece(SCORES, LABELS, multilabel=True)), abs=1e-6)
    assert results["test_calibrated"]["nll"] == approx(nll(TRUTH, LABELS), rel=0.01)
    assert [row["name"] for row in results["classes"]] == TAGS and "3 of 3 labels" in page
    predict.main(
        [f"--calibrator={tmp_path}/out/calibrator.json", f"--input={path}", f"--output={tmp_path}/p.csv"]
    )
    assert np.abs(np.float64(tiny.read_csv(tmp_path / "p.csv")["p_dog"]) - TRUTH[:, 1]).mean() < 0.02


def test_an_unnamed_index_column_is_no_label(tmp_path, evaluate):
    columns = {"": np.arange(1500), "score_cat": SCORES[:, 0], "score_dog": SCORES[:, 1]}
    path = tiny.write_csv(tmp_path / "t.csv", columns | {"cat": LABELS[:, 0], "dog": LABELS[:, 1]})
    results, _ = evaluate(path, "--multilabel")
    assert results["test"]["nll"] == approx(nll(SCORES[:, :2], LABELS[:, :2]))


def test_arrays_are_asked_about_and_calibrated_scores_raise_no_alarm(tmp_path):
    for call in (posthoc.calibrate, metrics.ece, lambda *arrays: reporting.write_report(tmp_path, *arrays)):
        with pytest.raises(ValueError, match="multilabel"):
            call(SCORES, LABELS)
    results = reporting.write_report(tmp_path, TRUTH, LABELS, multilabel=True, baseline=SCORES, report=False)
    assert results["verdict"]["kind"] == "undetected" and results["comparison"]["better"] == "model"
    assert results["test"]["ece"] == approx(results["test"]["noise_floor"], rel=0.4)
