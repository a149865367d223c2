"""`evaluate --calibrator=FILE` must report on exactly what `predict` writes."""

import numpy as np
import pandas as pd
import pytest
import tiny
from pytest import approx
from scipy import special
from sklearn.metrics import log_loss

from adacal_jax import posthoc, predict, reporting
from adacal_jax.errors import UserError


def loans(seed, shift=0.0):
    chances, outcomes = tiny.scores(seed, 6000)
    region = np.resize(["007", "north"], 6000)
    margin = 2 * special.logit(chances) + 2 * (region == "north") - shift
    return pd.DataFrame({"margin": margin, "region": region, "status": np.where(outcomes, "bad", "good")})


@pytest.fixture
def saved(evaluate, tmp_path):
    loans(0).to_csv(tmp_path / "old.csv", index=False)
    reading = ("--score_column=margin", "--from_logits", "--label_column=status", "--positive_label=bad")
    costs = ("--cost_false_negative=3", "--cost_false_positive=1")
    evaluate(tmp_path / "old.csv", *reading, *costs, "--calibrate_by=region", page=False)
    return f"--calibrator={(tmp_path / 'out').rename(tmp_path / 'deployed')}/calibrator.json"


def test_the_gate_sees_the_deployed_calibrator_and_needs_no_other_flag(saved, evaluate, tmp_path):
    loans(1).to_csv(new := tmp_path / "new.csv", index=False)
    evaluate(new, saved, "--fail_if=ece>0.04,calibrated.ece>0.04,raw.ece<0.04", page=False)
    loans(1, shift=1.5).to_csv(new, index=False)
    evaluate(new, saved, "--fail_if=ece>0.04", page=False, status=3)
    results, page = evaluate(new, saved, "--fail_if=calibrated.ece>0.04", status=3)
    assert "nothing was fitted" in page and not (tmp_path / "out/calibrator.json").exists()
    predict.main([saved, f"--input={new}", f"--output={tmp_path}/p.csv"])
    rows = pd.read_csv(tmp_path / "p.csv")
    assert results["binary_calibrated"]["nll"] == approx(log_loss(rows.status == "bad", rows.calibrated))
    cost = (rows.decision != rows.status) * np.where(rows.status == "bad", 3, 1)
    assert results["decision"]["outcome"]["cost"] == approx(cost.mean())


def test_what_would_refit_or_replace_it_is_refused(saved, evaluate, tmp_path):
    with pytest.raises(UserError, match="nothing is fitted"):
        evaluate(tmp_path / "old.csv", saved, "--max_error=0.1")
    with pytest.raises(UserError, match="would be lost"):
        evaluate(tmp_path / "old.csv", saved, f"--output={tmp_path}/deployed")
    with pytest.raises(UserError, match="Unknown calibrator"):
        evaluate(tmp_path / "old.csv", "--calibrator=plat")
    loans(1).drop(columns="region").to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(UserError, match="region"):
        evaluate(tmp_path / "new.csv", saved)


def test_classes_are_matched_by_name(tmp_path):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(2000, 3))
    labels = (2 * logits + [1, 0, -1] + rng.gumbel(size=logits.shape)).argmax(1)
    calibrator = posthoc.calibrate(logits, labels, "vector", True, class_names=["a", "b", "c"])
    calibrator.save(path := tmp_path / "c.json")
    options = {"from_logits": True, "calibrator": path}
    results = reporting.write_report(
        tmp_path / "r", logits[:, [1, 2, 0]], (labels - 1) % 3, class_names="bca", **options
    )
    assert results["test_calibrated"]["nll"] == approx(log_loss(labels, calibrator.predict(logits)))
    with pytest.raises(UserError, match="is for the classes"):
        reporting.write_report(tmp_path / "r", logits, labels, class_names="abx", **options)


def test_multilabel(tmp_path):
    chances, outcomes = (x.reshape(-1, 3) for x in tiny.scores(0, 3000))
    calibrator = posthoc.calibrate(chances**0.5, outcomes, multilabel=True)
    calibrator.save(tmp_path / "c.json")
    results = reporting.write_report(tmp_path / "r", chances**0.5, outcomes, calibrator=tmp_path / "c.json")
    expected = log_loss(outcomes.ravel(), calibrator.predict(chances**0.5).ravel())
    assert results["test_calibrated"]["nll"] == approx(expected)
