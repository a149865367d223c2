"""From `evaluate`'s and training's flags, through the saved calibrator, to `predict`'s columns."""

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
from pytest import approx
from sklearn import metrics as peer

import adacal_jax
from adacal_jax import Config, posthoc, predict, reporting

COSTS = ("--cost_false_negative=5", "--cost_false_positive=1")


@pytest.fixture
def loans(tmp_path):
    chances, outcomes = tiny.scores(0, 4000, mean=-1.5)[:2]
    frame = pd.DataFrame({"score": chances**0.5, "label": np.where(outcomes, "yes", "no")})
    frame.assign(region=np.resize(list("ABCDE"), 4000)).to_csv(tmp_path / "loans.csv", index=False)
    return tmp_path / "loans.csv"


def predicted(source, flag=None):
    output = source.with_name("decided.csv")
    predict.main(
        [
            flag or f"--calibrator={source.parent}/out/calibrator.json",
            f"--input={source}",
            f"--output={output}",
        ]
    )
    return pd.read_csv(output, keep_default_na=False)


@pytest.mark.parametrize("positive", ["yes", "no"])
def test_the_reported_costs_are_those_of_predicts_decisions(loans, evaluate, positive):
    if positive == "no":
        pd.read_csv(loans).eval("score = 1 - score").to_csv(loans, index=False)
    frame, val = pd.read_csv(loans), loans.with_name("val.csv")
    frame[:2000].to_csv(val, index=False)
    frame[2000:].to_csv(loans, index=False)
    flags = (f"--val_predictions={val}", f"--positive_label={positive}", "--cost_referral=0.6", *COSTS)
    decision = evaluate(loans, *flags, page=False)["decision"]
    rows = predicted(loans)
    assert list(rows)[-3:] == ["calibrated", "decision", "refer"]
    assert ((rows.decision == positive) == (rows.calibrated > 1 / 6)).all()
    assert (rows.refer == rows.calibrated.between(0.12, 0.4)).all() and decision["threshold"] == approx(0.4)
    mistakes = (rows.decision != rows.label) * np.where(rows.label == positive, 5, 1)
    assert decision["outcome"]["cost"] == approx(np.where(rows.refer, 0.6, mistakes).mean())
    kept = rows[~rows.refer]
    (rates,) = (x for x in decision["outcome"]["rates"] if x["name"] == positive)
    assert rates["sensitivity"] == approx(peer.recall_score(kept.label, kept.decision, pos_label=positive))
    assert rates["precision"] == approx(peer.precision_score(kept.label, kept.decision, pos_label=positive))
    assert rates["specificity"] == approx((kept.decision != positive)[kept.label != positive].mean())


def test_the_page_opens_with_the_summary_and_judges_segments_after_calibration(loans, evaluate, capsys):
    flags = (
        "--calibrate_by=region",
        "--fail_if=calibrated.flagged_segments>0,decision.referred>0",
        *COSTS,
    )
    results, page = evaluate(loans, *flags)
    assert all(x["flagged"] and not x["calibrated_flagged"] for x in results["segments"]["region"].values())
    order = [
        "Before calibration",
        "After calibration",
        "With the rule",
        "Confusion matrix",
        "ranks a positive",
        "adacal predict",
    ]
    assert [page.index(text) for text in order] == sorted(map(page.index, order))
    assert 'class="flag"' not in page and "Equal-mass ECE" not in page
    assert "Average precision" not in capsys.readouterr().out


def test_a_calibrator_that_leaves_miscalibration_says_so(loans, evaluate):
    assert "Still measurably miscalibrated" in evaluate(loans, "--calibrator=temperature")[1]


def test_without_a_rule_predict_adds_no_decision(loans, evaluate):
    assert evaluate(loans, page=False)["decision"] is None
    assert list(predicted(loans))[-1] == "calibrated"


def test_an_unreachable_target_is_explained_and_refers_every_case(loans, evaluate, capsys):
    decision = evaluate(loans, "--min_precision=0.999", "--fail_if=decision.guaranteed<1", status=3)[0][
        "decision"
    ]
    assert decision["threshold"] is None and "cannot be guaranteed" in capsys.readouterr().out
    assert predicted(loans).refer.all() and "No threshold guarantees" in capsys.readouterr().out


def test_a_few_rows_still_get_their_rule(loans, evaluate):
    pd.read_csv(loans).head(30).to_csv(loans, index=False)
    evaluate(loans, *COSTS)
    rows = predicted(loans)
    assert ((rows.decision == "yes") == (rows.score > 1 / 6)).all()


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2\n3,0,4\n5,6,0\n",
        "c,a,b\n0,5,6\n2,0,1\n4,3,0\n",
        ",c,a,b\nb,4,3,0\na,2,0,1\nc,0,5,6\n",
        "truth;a;b;c\na;0;1,0;2\nb;3;0;4\nc;5;6;0\n",
    ],
)
def test_a_table_of_costs_is_matched_by_name(tmp_path, text):
    (tmp_path / "costs.csv").write_text(text)
    results = reporting.write_report(
        tmp_path, *oracle.sample(0, 60, 3), class_names="abc", costs=tmp_path / "costs.csv", report=False
    )
    assert results["decision"]["costs"] == [[0, 1, 2], [3, 0, 4], [5, 6, 0]]


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ([COSTS[0]], "", "both"),
        ([*COSTS, "--min_recall=0.9"], "", "Choose one"),
        (["--cost_referral=1"], "", "needs the costs"),
        ([], 'no,yes\n0,1.5\n"2,000",0\n', "thousands separator"),
        ([], "no,maybe\n0,1\n5,0\n", "'maybe'"),
        ([], "no,yes\n0,1\nhigh,0\n", "must be a number"),
        ([], "0,1,1\n1,0,1\n1,1,0\n1,1,1\n", "a row of costs for each"),
    ],
)
def test_bad_decision_flags_are_named_before_anything_is_written(loans, evaluate, flags, text, message):
    (costs := loans.with_name("costs.csv")).write_text(text)
    with pytest.raises(ValueError, match=message):
        evaluate(loans, *(flags or [f"--costs={costs}"]))
    assert not (loans.parent / "out").exists()


def test_multi_label_decisions_list_each_rows_labels(tmp_path, evaluate):
    pairs = {tag: tiny.scores(seed, 300, mean=-1.5)[:2] for seed, tag in enumerate(["cat", "dog"])}
    columns = {
        f"{kind}_{tag}": pair[k] * 1
        for tag, pair in pairs.items()
        for k, kind in enumerate(["score", "label"])
    }
    tiny.write_csv(tmp_path / "tags.csv", columns)
    evaluate(tmp_path / "tags.csv", "--multilabel", *COSTS)
    rows = predicted(tmp_path / "tags.csv")
    assert set(rows.decision) == {"", "cat", "dog", "cat|dog"}
    assert (rows.decision.str.contains("dog") == (rows.p_dog > 1 / 6)).all()


@pytest.mark.filterwarnings(
    "ignore:The validation set", "ignore:These columns", "ignore:The strength", "ignore:.*far outside"
)
def test_a_run_saves_its_rule_and_a_finished_run_takes_another(tmp_path):
    pd.DataFrame(tiny.loans(800)).drop(columns="w").to_csv(source := tmp_path / "loans.csv", index=False)
    settings = {
        "dataset": source,
        "label_column": "outcome",
        "epochs": 1,
        "workdir": tmp_path / "run",
        "report": False,
    }
    with pytest.raises(ValueError, match="costs.csv"):
        adacal_jax.train(Config(**settings, costs=tmp_path / "costs.csv"))
    assert not (tmp_path / "run/config.json").exists()
    first = adacal_jax.train(Config(**settings, min_recall=0.5))
    assert first.calibrator.rule.kind == "min_recall" and "recall of at least 50%" in repr(first)
    adacal_jax.train(Config(**settings, cost_false_negative=3, cost_false_positive=1))
    assert adacal_jax.train(Config(**settings)).results["decision"]["threshold"] == 0.25
    assert posthoc.load(tmp_path / "run/calibrator.json").rule.kind == "costs"
    rows = predicted(source, f"--workdir={tmp_path / 'run'}")
    assert ((rows.decision == "yes") == (rows.p_yes > 0.25)).all()
