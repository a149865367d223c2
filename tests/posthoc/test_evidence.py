"""The correction of `auto` grows with its evidence."""

import runpy
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
from pytest import approx
from scipy import special

from adacal_jax import conformal, posthoc, predict, reporting

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/calibrator_harm.py"))


def report(tmp_path, *arrays, **options):
    return reporting.write_report(tmp_path, *arrays, report=False, **options)


@pytest.mark.parametrize("positives", [0, 2])
def test_few_positives_leave_the_model_alone(tmp_path, positives):
    scores, labels = np.linspace(0.001, 0.03, 100), np.isin(np.arange(100), [40, 80][:positives])
    assert posthoc.calibrate(scores, labels).predict([0.01, 0.5, 0.99]) == approx([0.01, 0.5, 0.99])
    with pytest.warns(UserWarning, match="fitted as asked, but may do harm"):
        assert posthoc.calibrate(scores, labels, "platt").method == "platt"
    saved = report(tmp_path, scores, labels)["calibrator"]
    assert saved["method"] == "identity"


def test_a_class_that_was_filtered_out_is_named_and_keeps_its_probability():
    probs, labels = oracle.sample(0, 700, 4, sharpen=1)
    with pytest.warns(UserWarning, match="no row is of class 'c'"):
        calibrator = posthoc.calibrate(probs[labels != 2], labels[labels != 2], class_names=list("abcd"))
    assert calibrator.predict([[0.02, 0.02, 0.9, 0.06]])[0, 2] == approx(0.9)


def test_a_class_that_is_absent_by_chance_still_allows_a_temperature():
    probs, labels = oracle.sample(0, 200, 80, sharpen=3)
    assert len(set(labels)) < 80 and posthoc.calibrate(probs, labels).method.startswith("temperature")


def test_one_huge_weight_gets_no_verdict_and_no_fit(tmp_path):
    results = report(tmp_path, *tiny.scores(0, 300), weights=np.r_[1e6, np.ones(299)])
    assert results["verdict"]["headline"] == "Too little evidence to judge calibration"
    assert results["calibrator"]["method"] == "identity"
    assert any("effective sample size of 1." in note for note in results["notes"])


def test_auto_seldom_harms_a_calibrated_model():
    cases = [
        (count, problem, spread)
        for count in (50, 200)
        for problem in SIMULATION["PROBLEMS"]
        for spread in (0, 2.5)
    ]
    assert sum(SIMULATION["is_harmed"](seed, *case) for seed, case in enumerate(cases * 4)) <= 2


def test_groups_of_uneven_size_seldom_raise_a_false_alarm():
    alarms = [
        SIMULATION["false_alarms"](seed, 2, dependence) for seed in range(20) for dependence in (0.9, 1)
    ]
    assert (np.sum(alarms, 0) <= 4).all()


def test_a_biased_site_is_still_flagged_among_uneven_groups(tmp_path):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(0, 1.5, 400)
    groups, scores = rng.choice(400, 3000, p=sizes / sizes.sum()), rng.uniform(0.3, 0.9, 3000)
    noise = special.ndtr(0.5 * rng.normal(size=400)[groups] + 0.75**0.5 * rng.normal(size=3000))
    labels = noise < scores - 0.28 * (groups % 3 == 0)
    sites = report(tmp_path, scores, labels, groups=groups, segments={"site": groups % 3})["segments"]["site"]
    assert [site["flagged"] for site in sites.values()] == [True, False, False]


def test_the_intervals_of_one_error_respect_the_groups_and_each_other(tmp_path):
    probs, labels = np.tile([0.998, 0.001, 0.001], (737, 1)), np.int32(np.arange(737) == 5)
    intervals = report(tmp_path, probs, labels, groups=np.arange(737) % 56)["intervals"]
    assert 0.998 - intervals["accuracy"][0] == approx(intervals["overconfidence_error"][1], abs=0.01)


def test_numbered_segments_are_codes_and_letter_case_is_ignored(tmp_path, evaluate):
    scores, labels = tiny.scores(0, 1200)
    columns = {
        "store": np.arange(1200) % 20 + 101,
        "zone": np.arange(1200) % 40,
        "channel": ["web", "Web", "WEB", "shop"] * 300,
    }
    path = tiny.write_csv(tmp_path / "t.csv", {"label": labels, "score": scores} | columns)
    for flag, zones in (("--categorical_columns=", 5), ("--categorical_columns=zone", 40)):
        results = evaluate(path, "--segment_columns=store,zone,channel", flag, page=False)
        assert [len(rows) for rows in results["segments"].values()] == [20, zones, 2]
        assert any("--categorical_columns" in note for note in results["notes"]) == (zones == 5)


@pytest.mark.parametrize(
    ("cell", "cause"), [("80,000", "thousands separator"), ("abc", "not a finite number")]
)
def test_a_bad_cell_of_a_numeric_segment_is_named(tmp_path, cell, cause):
    amount = np.linspace(1e3, 1e5, 2000)
    labels = tiny.as_expected(np.where(amount > 5e4, 0.85, 0.2))
    calibrator = posthoc.calibrate(np.full(2000, 0.5), labels, segments={"amount": amount})
    calibrator.save(tmp_path / "c.json")
    tiny.write_csv(tmp_path / "new.csv", {"score": [0.5, 0.5], "amount": ["80000", cell]})
    with pytest.raises(ValueError, match=f"row 3, column 'amount'.*{cause}"):
        predict.main(
            [f"--calibrator={tmp_path}/c.json", f"--input={tmp_path}/new.csv", f"--output={tmp_path}/o.csv"]
        )
    with pytest.raises(ValueError, match=cause):
        calibrator.predict([0.5], {"amount": [cell]})


def test_labels_may_be_names_or_one_hot_and_columns_are_matched_by_name():
    probs, labels = oracle.sample(0, 600, 3, sharpen=2)
    names, one_hot = np.array(["low", "mid", "high"]), np.eye(3)[labels]
    expected = posthoc.calibrate(probs, labels, "vector").predict(probs)
    for spelling in (names[labels], one_hot):
        calibrator = posthoc.calibrate(probs, spelling, "vector", class_names=names)
        np.testing.assert_allclose(calibrator.predict(probs), expected)
    frame = pd.DataFrame(probs, columns=[f"p_{name}" for name in names])
    np.testing.assert_allclose(calibrator.predict(frame[["p_high", "p_low", "p_mid"]]), expected)
    assert conformal.abstention(probs, one_hot, 0.2) == conformal.abstention(probs, labels, 0.2)


def test_a_published_threshold_gives_the_reported_result_on_float64_scores(tmp_path):
    scores = np.tile(np.arange(1, 10) / 10, 400)
    labels = np.int32(np.random.default_rng(0).random(3600) < scores)
    found = report(tmp_path, scores, labels, calibrator="identity", coverage=0.8, max_error=0.25)["conformal"]
    (least,) = found["overall"]["least_probability"]
    assert len(repr(least)) <= 5
    assert np.mean(np.where(labels, scores, 1 - scores) >= least) == approx(
        found["overall"]["coverage"], abs=0.02
    )
    answered = np.maximum(scores, 1 - scores) >= found["abstention"]["threshold"]
    assert answered.mean() == approx(found["abstention"]["answered"], abs=0.02)


@pytest.mark.parametrize(
    ("count", "classes", "margin", "advice"),
    [(2000, 3, 8, "sets are empty"), (300, 77, 4, "are in every set")],
)
def test_useless_sets_are_remarked_on(tmp_path, count, classes, margin, advice):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=count)
    logits = rng.normal(size=(count, classes)) + margin * np.eye(classes)[labels]
    assert advice in " ".join(
        report(tmp_path, logits, labels, from_logits=True, calibrator="identity")["conformal"]["warnings"]
    )
