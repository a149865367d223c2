"""Inputs on which a default once gave a wrong answer, or lost a file."""

import errno
import json
import os

import jax
import numpy as np
import pandas as pd
import pytest
import tiny
from pytest import approx
from scipy import special

from adacal_jax import (
    Config,
    Dataset,
    decisions,
    evaluate,
    losses,
    metrics,
    monitor,
    posthoc,
    predict,
    reporting,
    train,
)
from adacal_jax._io.tables.opening import open_table
from adacal_jax._io.tables.table import Dialect
from adacal_jax.data.splitting import split_dataset
from adacal_jax.errors import UserError

COSTS = {"cost_false_negative": 5, "cost_false_positive": 1}


def frame(count=600, seed=0, shift=0.0, **columns):
    chances, labels = tiny.scores(seed, count)
    return pd.DataFrame({"label": labels, "score": special.expit(special.logit(chances) + shift), **columns})


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_positive_class_is_asked_for(here):
    rows = frame()
    probs, labels = np.c_[rows.score, 1 - rows.score], np.where(rows.label, "fraud", "ok")
    options = {"class_names": ["fraud", "ok"], "min_recall": 0.8}
    with pytest.raises(UserError, match="--positive_label"):
        reporting.analyze(probs, labels, **options)
    decided = reporting.analyze(probs, labels, positive_label="fraud", **options).calibrator.decide(probs)
    assert 0.8 < (decided.decision[labels == "fraud"] == "fraud").mean() < 0.95
    rows.assign(label=labels).to_csv("t.csv", index=False)
    with pytest.raises(UserError, match="--positive_label"):
        train(Config(dataset="t.csv", method="linear_probe", min_recall=0.9, progress=False))


def test_auditing_a_segment_does_not_put_it_into_the_rule():
    sex = np.tile(["f", "m"], 1000)
    rows = frame(2000, shift=np.where(sex == "f", 1, -1), sex=sex)
    audit = reporting.analyze(rows, segment_columns="sex", **COSTS)
    assert not audit.calibrator.cuts and "--calibrate_by=sex" in repr(audit)
    decided = audit.calibrator.decide(rows).decision == "1"
    assert audit.results["segments"]["sex"]["f"]["decisions"]["positive"] == approx(
        decided[::2].mean(), abs=0.03
    )
    corrected = reporting.analyze(rows, calibrate_by="sex").calibrator
    assert corrected.predict(rows) == approx(corrected.decide(rows).calibrated.to_numpy())
    with pytest.raises(UserError, match="corrects by 'sex'"):
        corrected.predict(rows.score)


def test_auto_keeps_the_order_of_binary_scores():
    rng = np.random.default_rng(0)
    odds = rng.normal(0, 2, 5000)
    calibrator = posthoc.calibrate(special.expit(odds), rng.logistic(size=5000) < odds - 0.35 * odds**2)
    assert (np.diff(calibrator.predict(np.linspace(0.001, 0.999, 200))) >= 0).all()


@pytest.mark.parametrize("positives", [3, 7])
def test_few_positives_correct_a_gross_error(positives):
    labels = np.arange(25 * positives) < positives
    scores = special.expit(np.random.default_rng(0).normal(-0.5, 1, len(labels)) + labels)
    assert posthoc.calibrate(scores, labels).predict(scores).mean() < 0.06


def test_repeated_ids_are_asked_about_before_a_guarantee():
    rows = frame(300, customer_id=np.arange(300)).iloc[np.arange(900) // 3]
    with pytest.raises(UserError, match="'customer_id'.*--group_column"):
        reporting.analyze(rows, min_recall=0.8)
    assert reporting.analyze(rows).results["conformal"] is None
    assert reporting.analyze(rows, min_recall=0.8, group_column="customer_id").results["decision"][
        "guaranteed"
    ]


def test_test_rows_can_refute_a_guarantee(here):
    frame(3000).to_csv("val.csv", index=False)
    for name, shift, status in (("same", 0, 0), ("shifted", -2, 3)):
        frame(3000, 1, shift).to_csv(f"{name}.csv", index=False)
        flags = [
            "--val_predictions=val.csv",
            "--max_error=0.15",
            "--fail_if=decision.guaranteed<1",
            "--noreport",
        ]
        assert evaluate.main([f"--predictions={name}.csv", *flags]) == status
    assert "refute" in posthoc.load("adacal_report/calibrator.json").rule.warnings[0]


def test_copies_share_a_split():
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.normal(size=(100, 4, 4))).repeat(4, 0), rng.integers(2, size=100).repeat(4)
    for dataset in (Dataset((x, y)), Dataset((x, y), test=(x[:80], y[:80]))):
        with pytest.warns(UserWarning, match="inputs are copies"):
            splits = split_dataset(dataset)
        seen = [{row.tobytes() for row in split.x} for split in (splits.train, splits.val, splits.test)]
        assert sum(map(len, seen)) == len(set.union(*seen)) == 100
    answers = rng.integers(2, size=(400, 3))  # So few distinct rows repeat in new data too.
    assert split_dataset(Dataset((answers, y))).test.annotations.groups is None


def test_priors_are_not_adapted_where_that_is_refuted_or_voids_a_guarantee(here):
    rows = frame(5000)
    reporting.write_report("r", rows, min_recall=0.9, report=False)
    rows[rows.score.between(0.4, 0.6)].to_csv("selected.csv", index=False)
    flags = ["--calibrator=r/calibrator.json", "--input=selected.csv", "--output=o.csv", "--adapt_priors"]
    with pytest.raises(UserError, match="--norule"):
        predict.main(flags)
    with pytest.raises(UserError, match="cannot be estimated"):
        predict.main([*flags, "--norule"])
    assert predict.main([*flags[:3], "--norule", "--base_rate=0.5"]) == 0


def test_the_monitor_remembers_the_weights():
    rows = pd.DataFrame(dict(zip(("score", "label", "w"), tiny.downsampled(0, 20_000), strict=True)))
    periods = reporting.analyze(rows, weight_column="w").calibrator.monitor(rows).periods
    assert not periods.miscalibrated.any() and not periods.drift.any()


@pytest.fixture(scope="module")
def calibrator():
    return reporting.analyze(frame(2000), **COSTS).calibrator


@pytest.mark.parametrize(
    "names",
    [
        ["2026-9", "2026-10", "2027-1"],
        ["2024-W8", "2024-W9", "2024-W10"],
        ["Dec 2023", "January 2024", "Feb 2024"],
        ["Q4 2023", "Q1 2024", "Q2 2024"],
        ["batch 9", "batch 10", "batch 11"],
        pd.period_range("2025-11", periods=3, freq="M"),
    ],
)
def test_periods_are_in_order_of_time(calibrator, names):
    rows = frame(300, t=pd.Series(names[::-1]).repeat(100).array)
    assert calibrator.monitor(rows, time_column="t").periods.index.tolist() == list(map(str, names))


@pytest.mark.parametrize("names", [["3/5/24", "4/5/24"], ["Nov", "Jan"], ["W52", "W1"], ["122025", "12026"]])
def test_an_unclear_order_of_periods_is_asked_about(calibrator, names):
    with pytest.raises(UserError, match="order in time"):
        calibrator.monitor(frame(200, t=np.repeat(names, 100)), time_column="t")


def test_late_labels_are_joined_and_the_drifting_input_is_named(calibrator, here, capsys):
    rng = np.random.default_rng(0)
    old, new = (
        frame(1000, k, id=np.arange(1000), age=rng.normal(40 + 15 * k, 10, 1000), debt=rng.random(1000))
        for k in (0, 1)
    )
    late = pd.concat([new[:600], new[:1].assign(label=1 - new.label[0]), new[:2].assign(id=[5000, 5001])])
    calibrator.save("c.json"), old.to_csv("old.csv", index=False)
    new.drop(columns="label").to_csv("new.csv", index=False), late[::-1][["id", "label"]].to_csv("late.csv")
    monitor.main(
        [
            "--calibrator=c.json",
            "--input=new.csv",
            "--reference=old.csv",
            "--labels=late.csv",
            "--id_column=id",
        ]
    )
    text = " ".join(capsys.readouterr().out.split())
    assert (
        "599 rows matched" in text and "2 of its rows match no" in text and "most first: input 'age'." in text
    )
    observed = json.loads((here / "adacal_monitor/monitor.json").read_text())["periods"][0]["observed"]
    assert observed["accuracy"] == approx(calibrator.monitor(new[1:600]).periods["observed.accuracy"].item())


def test_a_cost_tables_rows_may_be_decisions(here):
    (here / "costs.csv").write_text("predicted \\ actual,0,1\n0,0,10\n1,1,0\n")
    assert reporting.analyze(frame(), costs="costs.csv").results["decision"]["threshold"] == approx(1 / 11)


def test_tags_are_paired_with_their_own_probabilities():
    parts = {tag: frame(300, k) for k, tag in enumerate(["c", "c++", "c#"])}
    columns = {}
    for tag, rows in parts.items():
        columns |= {
            f"{tag}_pred": 1 * (rows.score > 0.5),
            f"{tag}_prob": rows.score,
            f"{tag}_true": rows.label,
        }
    expected = np.mean([-np.log(abs(1 - x.label - x.score)) for x in parts.values()])
    assert reporting.analyze(pd.DataFrame(columns), multilabel=True).metrics.before.nll == approx(expected)


@pytest.mark.parametrize(
    "cells", [["order 12", "refund 100", "where is 3"], ["Hello,\nit is late", "thanks"]]
)
def test_a_table_of_one_column_is_not_split(here, cells):
    table = open_table(tiny.write_csv(here / "t.csv", {"text": cells}), Dialect())
    assert [cell for block in table.blocks() for cell in block.columns[0].to_pylist()] == cells


def test_every_entry_takes_the_same_input_and_gives_one_nll():
    probs, labels = np.array([[1e-20, 0.5, 0.5], [0.33, 0.33, 0.33]] * 30), np.array([0, 1] * 30)
    one_hot = np.eye(3)[labels]
    found = reporting.analyze(probs, one_hot).metrics.before.nll
    assert found == approx(float(metrics.nll(probs, labels)), rel=1e-5)
    assert posthoc.calibrate(probs, one_hot).predict(probs).sum(1) == approx(1)
    with pytest.raises(UserError, match="look like probabilities"):
        posthoc.fit_temperature(np.full((30, 2), 0.5), labels[:30])


def test_class_names_name_a_binary_score():
    assert reporting.analyze(frame(), class_names=["paid", "lost"]).results["positive_label"] == "lost"


def test_a_negative_mixup_strength_mixes_nothing():
    x = np.float32(np.arange(8))[:, None]
    assert (losses.mixup(jax.random.key(0), x, -0.5)[0] == x).all()


@pytest.mark.parametrize("failing_write", [1, 2, 4])
def test_a_report_is_replaced_whole_or_not_at_all(here, monkeypatch, failing_write):
    reporting.write_report("r", frame(shift=1))
    before, writes = {path: path.read_bytes() for path in (here / "r").iterdir()}, iter(range(1, 99))
    with pytest.raises(UserError, match="no calibrator"):
        reporting.write_report("r", frame(20), report=False)

    def fsync(_):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        reporting.write_report("r", frame(seed=1, shift=-1))
    assert {path: path.read_bytes() for path in (here / "r").iterdir()} == before


def test_an_input_is_never_overwritten(calibrator, here):
    (here / "parts").mkdir(), frame().to_parquet("parts/a.parquet"), calibrator.save("c.json")
    (here / "costs.csv").write_text("0,1\n5,0\n")
    with pytest.raises(UserError, match="overwrite the input"):
        predict.main(["--calibrator=c.json", "--input=parts", "--output=parts/a.parquet", "--overwrite"])
    with pytest.raises(UserError, match="overwrite the input"):
        evaluate.main(["--predictions=parts", "--costs=costs.csv", "--export=costs.csv", "--overwrite"])


def test_the_report_compares_with_the_raw_model_in_counts_of_rows():
    rows = frame(shift=1.5)
    report = reporting.analyze(rows, **COSTS)
    missed, false_alarms = (((rows.score > 0.5) != rows.label)[rows.label == k].sum() for k in (1, 0))
    today = next(line for line in repr(report).splitlines() if line.startswith("Today")).split()
    assert today[6:8] == [str(missed), str(false_alarms)] and today[-1] == str(5 * missed + false_alarms)
    assert len(repr(report).splitlines()) <= 17 and "With the rule" in report._repr_html_()


def test_thresholds_for_f1_on_goemotions(shared):
    arrays = np.load(shared / "predictions/goemotions_minilm.npz")
    probs, labels, val_probs, val_labels = (arrays[x] for x in ("probs", "labels", "val_probs", "val_labels"))
    options = {"multilabel": True, "maximize": "f1"}
    report = reporting.analyze(probs, labels, val_probs=val_probs, val_labels=val_labels, **options)
    calibrator = report.calibrator
    decided = decisions.fit(calibrator.predict(val_probs), val_labels, **options).decide(
        calibrator.predict(probs)
    )
    macro_f1 = np.mean(2 * (decided * labels).sum(0) / (decided.sum(0) + labels.sum(0)))
    assert macro_f1 >= 0.311 and f"{macro_f1:.3f}" in repr(report)
