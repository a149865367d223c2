"""Routes to the same answer agree, or else one of them asks."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
from pytest import approx
from scipy import special
from sklearn import metrics as peer

import adacal_jax
from adacal_jax import metrics, monitor, posthoc, predict, reporting
from adacal_jax.errors import UserError
from adacal_jax.reporting import gate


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


def test_a_baseline_of_probabilities_is_not_read_as_log_odds():
    scores, labels = tiny.scores(0, 500)
    with pytest.raises(UserError, match="Give both models in the same form"):
        reporting.analyze(special.logit(scores), labels, from_logits=True, baseline=scores)


def test_a_score_is_not_inverted_for_a_calibrator_of_the_other_class(tmp_path):
    scores, outcomes = tiny.scores(0, 1000)
    fitted = reporting.analyze(scores, 1 - outcomes, positive_label=0)
    fitted.calibrator.save(path := f"{tmp_path}/c.json")
    with pytest.raises(UserError, match="--positive_label"):
        reporting.analyze(scores, 1 - outcomes, calibrator=path)
    again = reporting.analyze(scores, 1 - outcomes, calibrator=path, positive_label=0)
    assert again.results["binary"]["auroc"] == approx(fitted.results["binary"]["auroc"])


def test_frames_whose_columns_are_in_another_order_are_refused():
    logits, labels = classes()
    frame = pd.DataFrame(special.softmax(logits, 1), columns=["cat", "dog", "emu"])
    swapped = frame[["dog", "cat", "emu"]]
    for other in ({"baseline": swapped}, {"val_probs": swapped[::-1], "val_labels": labels[::-1]}):
        with pytest.raises(UserError, match="same order"):
            reporting.analyze(frame, labels, **other)


def test_saturated_scores_are_ranked_exactly():
    scores, labels = tiny.scores(0, 2000)
    odds = special.logit(np.float64(scores))
    sharp = special.expit(4 * odds + 16)
    assert metrics.auroc(sharp, labels) == approx(peer.roc_auc_score(labels, sharp), abs=1e-5)
    expected = peer.average_precision_score(labels, odds)
    report = reporting.analyze(
        np.c_[odds + 40, odds], np.c_[labels, labels], from_logits=True, multilabel=True
    )
    assert report.results["test"]["average_precision"] == approx(expected)


def test_a_limit_in_percent_equals_its_fraction():
    assert gate.failures(gate.parse_conditions(["accuracy<99.9%"]), {"accuracy": 0.999}) == []


def test_the_monitor_averages_over_the_labels_as_a_report_does():
    rng = np.random.default_rng(0)
    scores = special.expit(0.5 * rng.normal(size=(6000, 3)) + [-3, -1.5, 1.5])
    labels = (rng.random(scores.shape) < scores).astype(int)
    frame = pd.DataFrame(scores, columns=list("abc")).add_prefix("score_")
    frame = frame.join(pd.DataFrame(labels, columns=list("abc")).add_prefix("label_"))
    report = reporting.analyze(frame, multilabel=True, calibrator="identity")
    period = report.calibrator.monitor(frame).periods.iloc[0]
    assert period["observed.auroc"] == approx(peer.roc_auc_score(labels, scores), abs=1e-5)
    assert period["estimated.auroc"] == approx(period["observed.auroc"], abs=0.02)
    assert period["observed.ece"] == approx(report.results["test"]["ece"], abs=1e-6)


def test_predicts_output_is_not_calibrated_twice(tmp_path):
    logits, labels = classes()
    frame = pd.DataFrame(special.softmax(2.5 * logits, 1), columns=["p_cat", "p_dog", "p_emu"])
    frame["label"] = np.array(["cat", "dog", "emu"])[labels]
    calibrator = reporting.analyze(frame).calibrator
    calibrator.save(path := f"{tmp_path}/c.json")
    frame.to_csv(tmp_path / "new.csv", index=False)
    predict.main([f"--calibrator={path}", f"--input={tmp_path}/new.csv", f"--output={tmp_path}/log.csv"])
    log, raw_columns = pd.read_csv(tmp_path / "log.csv"), ["input_p_cat", "input_p_dog", "input_p_emu"]
    for route in (calibrator.predict, calibrator.monitor, lambda x: reporting.analyze(x, calibrator=path)):
        with pytest.raises(UserError, match=f"--class_columns={','.join(raw_columns)}"):
            route(log)
    expected = calibrator.monitor(frame).periods["observed.ece"].item()
    assert calibrator.monitor(log, class_columns=raw_columns).periods["observed.ece"].item() == approx(
        expected
    )
    report = reporting.analyze(
        log, calibrator=path, class_columns=raw_columns, class_names=["cat", "dog", "emu"]
    )
    assert report.results["test_calibrated"]["ece"] == approx(expected, abs=1e-6)


@pytest.mark.parametrize("names", [["yes", "no"], ["0", "1", "10", "2"], ["cat", "dog", "emu"]])
@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("shift", [0, 1])
def test_the_monitor_reads_an_npz_files_labels_in_its_order_of_classes(names, multilabel, shift, tmp_path):
    logits, labels = classes(num_classes=len(names))
    probs, file_labels = special.softmax(logits, 1), (labels + shift) % len(names)
    accuracy = np.mean(probs.argmax(1) == labels)
    if multilabel:
        labels = np.eye(len(names), dtype=int)[labels]
        file_labels, accuracy = np.roll(labels, shift, 1), np.mean((probs > 0.5) == labels)
    posthoc.calibrate(probs, labels, "identity", class_names=names, multilabel=multilabel).save(
        tmp_path / "c.json"
    )
    np.savez(
        tmp_path / "new.npz",
        probs=np.roll(probs, shift, 1),
        labels=file_labels,
        class_names=np.roll(names, shift),
    )
    files = [f"--calibrator={tmp_path}/c.json", f"--input={tmp_path}/new.npz", f"--output={tmp_path}/out"]
    monitor.main(files)
    (period,) = json.loads((tmp_path / "out/monitor.json").read_text())["periods"]
    assert period["observed"]["accuracy"] == approx(accuracy)


QUIET = {"method": "linear_probe", "progress": False, "report": False}


@pytest.mark.filterwarnings("ignore")
def test_a_run_on_groups_raises_no_alarm_for_new_groups_of_the_same_population(tmp_path):
    rng = np.random.default_rng(0)

    def visits(patients, each):
        patient, x = np.arange(patients).repeat(each), rng.normal(size=patients * each)
        traits = {name: rng.normal(50, 12, patients)[patient] for name in ("age", "bmi", "pulse")}
        return pd.DataFrame(
            {"patient": patient, "x": x, "label": 1 * (x > rng.normal(size=len(x))), **traits}
        )

    adacal_jax.train(
        adacal_jax.Config(workdir=f"{tmp_path}/run", group_column="patient", **QUIET), visits(60, 50)
    )
    visits(600, 10).to_csv(tmp_path / "new.csv", index=False)
    monitor.main([f"--workdir={tmp_path}/run", f"--input={tmp_path}/new.csv", f"--output={tmp_path}/out"])
    (period,) = json.loads((tmp_path / "out/monitor.json").read_text())["periods"]
    assert [change["alarm"] for change in period["changes"] if "input" in change["name"]] == [False] * 4


def test_a_float32_segment_column_gets_the_corrections_of_float64():
    scores, labels = tiny.scores(0, 4000)
    ratio = np.random.default_rng(1).integers(1, 21, 4000) / 20
    biased = special.expit(special.logit(np.float64(scores)) + 3 * ratio)
    calibrator = posthoc.calibrate(biased, labels, segments=ratio)
    assert calibrator.cuts and calibrator.predict(biased, np.float32(ratio)) == approx(
        calibrator.predict(biased, ratio)
    )


@pytest.mark.filterwarnings("ignore")
def test_a_long_file_of_dates_in_another_order_is_not_read_both_ways(tmp_path):
    def days(count, span, spelling):
        dates = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(count) * span // count, "D")
        return pd.DataFrame({"date": dates.strftime(spelling), "label": 1 * (dates.dayofweek > 4)})

    run = adacal_jax.train(adacal_jax.Config(workdir=f"{tmp_path}/run", **QUIET), days(600, 300, "%d/%m/%Y"))
    assert run.predict(days(15, 15, "%m/%d/%Y")) == approx(run.predict(days(15, 15, "%Y-%m-%d")))
    header, blocks = run.rows(days(15, 15, "%Y-%m-%d"))
    assert header == ["date", "label"] and [(len(cells), len(x)) for cells, x in blocks] == [(2, 15)]
    days(3000, 15, "%m/%d/%Y").assign(note="x" * 1500).to_csv(tmp_path / "long.csv", index=False)
    with pytest.raises(UserError, match="Write dates as 2024-01-31"):
        run.predict(tmp_path / "long.csv")


@pytest.mark.filterwarnings("ignore")
def test_rescaled_pixels_are_refused_by_a_run_on_raw_float_pixels(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (400, 4, 4, 3)).astype(np.float32)
    config = adacal_jax.Config(
        workdir=f"{tmp_path}/run", model="mlp", epochs=1, **QUIET | {"method": "standard"}
    )
    run = adacal_jax.train(config, adacal_jax.data.Dataset(train=(x, np.arange(400) % 2)))
    assert run.predict(x).shape == (400, 2)
    with pytest.raises(UserError, match="Pass raw pixels"):
        run.predict(x / 255)


@pytest.mark.parametrize("num_classes", [2, 4])
def test_a_zero_that_validation_lacked_costs_what_it_does_in_predicts_output(num_classes):
    (logits, labels), (val_logits, val_labels) = (
        classes(1000, num_classes),
        classes(1000, num_classes, seed=1),
    )
    probs, val_probs = special.softmax(2 * logits, 1), special.softmax(2 * val_logits, 1)
    probs[0] = np.eye(num_classes)[(labels[0] + 1) % num_classes]
    report = reporting.analyze(probs, labels, val_probs=val_probs, val_labels=val_labels)
    true_probs = report.calibrator.predict(probs)[np.arange(1000), labels]
    assert report.results["test_calibrated"]["nll"] == approx(-np.log(true_probs.clip(1e-12)).mean())


def test_the_monitor_asks_about_npz_labels_that_may_count_from_one(tmp_path):
    logits, labels = classes()
    probs = special.softmax(logits, 1)
    posthoc.calibrate(probs, labels, "identity", class_names=["1", "2", "3"]).save(tmp_path / "c.json")
    np.savez(tmp_path / "new.npz", probs=probs[labels < 2], labels=labels[labels < 2] + 1)
    with pytest.raises(UserError, match="may be indices"):
        monitor.main(
            [f"--calibrator={tmp_path}/c.json", f"--input={tmp_path}/new.npz", f"--output={tmp_path}/out"]
        )
