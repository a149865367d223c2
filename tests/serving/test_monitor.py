import dataclasses
import json
import shlex

import numpy as np
import pandas as pd
import pytest
import tiny
from pytest import approx
from scipy import special
from sklearn import metrics as peer

import adacal_jax
from adacal_jax import Config, decisions, monitor, posthoc
from adacal_jax import evaluate as evaluate_command
from adacal_jax.errors import UserError
from adacal_jax.serving.monitor import summary
from adacal_jax.serving.monitor.flags import MonitorFlags
from adacal_jax.serving.monitor.reading import Baseline, NewData
from adacal_jax.serving.monitor.series import series
from adacal_jax.serving.rows import NewRows


def loans(seed, count=4000, rate=0.2, shift=0.0):
    """Overconfident scores. `rate` is the share of defaults, and `shift` moves every score."""
    rng = np.random.default_rng(seed)
    defaults = rng.random(count) < rate
    odds = 1.5 * (rng.normal(size=count) + 1.5 * defaults - 0.75) + special.logit(0.2) + shift
    return pd.DataFrame({"score": special.expit(2 * odds), "outcome": np.where(defaults, "yes", "no")})


@pytest.fixture
def calibrator(evaluate, tmp_path):
    loans(0, 8000).to_csv(tmp_path / "old.csv", index=False)
    evaluate(
        tmp_path / "old.csv",
        "--cost_false_negative=4",
        "--cost_false_positive=1",
        "--cost_referral=0.6",
        page=False,
    )
    return posthoc.load(tmp_path / "out/calibrator.json")


@pytest.fixture
def watch(tmp_path):
    def run(rows, *flags, status=0, model=f"--calibrator={tmp_path}/out/calibrator.json"):
        if isinstance(rows, pd.DataFrame):
            rows.to_csv(tmp_path / "new.csv", index=False)
            rows = tmp_path / "new.csv"
        assert monitor.main([model, f"--input={rows}", f"--output={tmp_path}/watch", *flags]) == status
        return json.loads((tmp_path / "watch/monitor.json").read_text(), parse_constant=pytest.fail)

    return run


def test_estimates_hold_when_only_the_applicants_change(calibrator, watch):
    rows = loans(1, 40_000)
    rows = rows[np.random.default_rng(0).random(len(rows)) < 0.1 + rows.score]
    (period,) = watch(rows)["periods"]
    probs, truth = calibrator.predict(rows.score), (rows.outcome == "yes").to_numpy()
    decided = calibrator.rule.decide(probs)
    kept = decided >= 0
    expected = {
        "accuracy": peer.accuracy_score(truth, probs > 0.5),
        "auroc": peer.roc_auc_score(truth, probs),
        "error": 1 - peer.accuracy_score(truth[kept], decided[kept]),
        "precision": peer.precision_score(truth[kept], decided[kept]),
        "recall": peer.recall_score(truth[kept], decided[kept]),
        "cost": np.where(kept, (decided != truth) * (1 + 3 * truth), 0.6).mean(),
    }
    assert period["drift"] and period["contradicts_label_shift"] and not period["miscalibrated"]
    for name, value in expected.items():
        low, high = period["intervals"][name]
        assert period["observed"][name] == approx(value, abs=1e-5)
        assert abs(period["estimated"][name] - value) < high - low < 0.07


def test_three_months_with_late_labels_and_the_command_that_refits(calibrator, watch, tmp_path, monkeypatch):
    months = [loans(1), loans(2, rate=0.37), loans(3, rate=0.37).assign(outcome=None)]
    rows = pd.concat([x.assign(date=f"{15 + k}/0{k + 1}/2026 09:30") for k, x in enumerate(months)]).sample(
        frac=1, random_state=0
    )
    results = watch(rows, "--time_column=date", "--fail_if=latest.drift>0", status=3)
    first, second, third = results["periods"]
    assert [(x["name"], x["rows"], x["drift"], x.get("miscalibrated")) for x in results["periods"]] == [
        ("2026-01", 4000, False, False),
        ("2026-02", 4000, True, True),
        ("2026-03", 4000, True, None),
    ]
    assert (
        third["estimated"]["priors"]["yes"] == approx(0.37, abs=0.04) and not third["contradicts_label_shift"]
    )
    assert second["under_label_shift"]["accuracy"] == approx(second["observed"]["accuracy"], abs=0.02)
    page = (tmp_path / "watch/report.html").read_text()
    for estimates in (third["estimated"], third["under_label_shift"]):  # The summary gives both costs.
        assert f"cost per case is {estimates['cost']:.3g}" in page
    assert f"{second['under_label_shift']['accuracy']:.2%} if only the priors changed" in page
    assert "from 2026-02 on" in results["advice"]["text"] and first["observed"]["rows"] == 4000
    monkeypatch.chdir(tmp_path)
    assert evaluate_command.main([*shlex.split(results["advice"]["code"])[2:], "--noreport"]) == 0
    assert posthoc.load("refitted/calibrator.json").rule.costs == approx(calibrator.rule.costs)


def test_a_runs_refit_keeps_its_positive_class_and_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores, labels, weights = tiny.downsampled(0, 20_000)
    names, probs = np.array(["cat", "dog"]), np.column_stack([1 - scores, scores])
    rule = decisions.from_costs(false_negative=4, false_positive=1)
    fitted = dataclasses.replace(posthoc.calibrate(probs, labels, "platt", class_names=names), rule=rule)
    pd.DataFrame({"p_cat": 1 - scores, "p_dog": scores, "pet": names[labels], "w": weights}).to_csv(
        "scored.csv", index=False
    )
    request = MonitorFlags(
        workdir="run",
        input="new.csv",
        label_columns=["pet"],
        weight_column="w",
        encoding="utf-16",
        quoted=False,
    )
    prediction, evaluation = summary._recalibrate_run_command(request, fitted).split(" && ")
    assert {"--encoding=utf-16", "--noquoted"} <= set(shlex.split(prediction))
    assert evaluate_command.main([*shlex.split(evaluation)[2:], "--noreport"]) == 0
    refitted = posthoc.load("refitted/calibrator.json")
    assert refitted.rule.costs == approx(rule.costs)
    assert refitted.reference.priors[0][1] == approx(np.average(labels, weights=weights), abs=0.005)


def test_a_change_that_leaves_the_scores_alone_needs_labels(calibrator, watch, tmp_path):
    rows = loans(1)
    rows.loc[::8, "outcome"] = "yes"
    assert not watch(rows[["score"]], "--fail_if=drift>0,estimated.accuracy<70%")["periods"][0]["drift"]
    assert "cannot be seen" in (tmp_path / "watch/report.html").read_text()
    with pytest.raises(UserError, match="which no period has"):
        watch(rows[["score"]], "--fail_if=miscalibrated>0")
    watch(rows.assign(outcome=rows.outcome == "yes"), "--fail_if=miscalibrated>0", status=3)


def test_a_significant_but_small_change_raises_no_alarm(calibrator, watch, tmp_path):
    loans(1, 100_000).to_parquet(tmp_path / "reference.parquet")
    (period,) = watch(loans(2, 100_000, shift=0.08), f"--reference={tmp_path}/reference.parquet")["periods"]
    assert period["changes"][0]["p_value"] < 0.01 and not period["drift"] and not period["miscalibrated"]


@pytest.mark.parametrize(
    ("classes", "reference_rows", "grouped"), [(2, 300, False), (2, 2000, True), (5, 1000, False)]
)
def test_few_series_without_drift_raise_any_alarm(classes, reference_rows, grouped):
    def draw(rng, count):
        logits = 2 * rng.normal(size=(count, classes)) + np.arange(classes)
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        rows = np.arange(count // 5).repeat(5) if grouped else np.arange(count)
        return logits[rows], labels[rows], rows if grouped else None

    alarms = 0
    for rng in map(np.random.default_rng, range(40)):
        logits, labels, groups = draw(rng, reference_rows)
        calibrator = posthoc.calibrate(logits, labels, "vector", True, groups=groups)
        logits, labels, groups = draw(rng, 6000)
        rows = NewRows(
            calibrator.distributions(calibrator.predict(logits)), labels=labels[:, None], groups=groups
        )
        data = NewData(rows, list(map(str, range(12))), np.arange(6000) // 500, MonitorFlags(), [])
        alarms += any(
            x.drifted or x.miscalibrated for x in series(data, calibrator, Baseline(calibrator.reference, {}))
        )
    assert alarms <= 4


@pytest.mark.parametrize(
    ("times", "flags", "names"),
    [
        (["2026-01-04", "2026-01-05 23:59", "2026-01-11"], ["--period=week"], ["2025-12-29", "2026-01-05"]),
        (["2026-01-02", "2026-01-01"], [], ["2026-01-01", "2026-01-02"]),
        (
            pd.to_datetime(["2026-01-31 23:30", "2026-02-01 00:30"]).tz_localize("Asia/Tokyo"),
            [],
            ["2026-01", "2026-02"],
        ),
        ([10, 9, 100], [], ["9", "10", "100"]),
        (["<b>$a^$ 2", "<b>$a^$ 1"], [], ["<b>$a^$ 1", "<b>$a^$ 2"]),
    ],
)
def test_periods(calibrator, watch, tmp_path, times, flags, names):
    loans(1, len(times)).assign(when=times).to_parquet(tmp_path / "new.parquet")
    assert [
        x["name"] for x in watch(tmp_path / "new.parquet", "--time_column=when", *flags)["periods"]
    ] == names
    assert "<b>$" not in (tmp_path / "watch/report.html").read_text()


def test_bad_input_is_named_and_nothing_is_lost(calibrator, watch, tmp_path):
    for rows, flags, message in [
        (
            loans(1, 2).assign(day=["01/02/2026", "03/04/2026"]),
            ["--time_column=day"],
            "day-first or month-first",
        ),
        (loans(1, 2).assign(day=["2026-01-01", ""]), ["--time_column=day"], "row 3, column 'day'"),
        (loans(1, 2).assign(day="19 Feb 2024"), ["--time_column=day"], "Write it as 2024-01-31"),
        (loans(1, 3).assign(outcome=["", "yes", "maybe"]), [], "row 4, column 'outcome': 'maybe'"),
        (loans(1, 2), [f"--output={tmp_path}"], "is not ours"),
    ]:
        (tmp_path / "report.html").write_text("mine")
        with pytest.raises(UserError, match=message):
            watch(rows, *flags)
    dataclasses.replace(calibrator, reference=None).save(tmp_path / "out/calibrator.json")
    with pytest.raises(UserError, match="--reference"):
        watch(loans(1))
    assert not watch(loans(1), f"--reference={tmp_path}/old.csv")["periods"][0]["drift"]


def test_weights_undo_downsampling(calibrator, watch):
    rows = loans(1, 20_000)
    rows = rows.assign(w=np.where(rows.outcome == "yes", 1, 5))[
        (rows.outcome == "yes") | (rows.index % 5 == 0)
    ]
    watch(rows, "--fail_if=drift>0", status=3)
    watch(rows, "--weight_column=w", "--fail_if=drift>0,miscalibrated>0")


def test_multilabel_arrays(watch, tmp_path):
    chances, outcomes = (x.reshape(-1, 3) for x in tiny.scores(0, 18_000))
    calibrator = posthoc.calibrate(chances[:3000], outcomes[:3000], multilabel=True, class_names="abc")
    rule = decisions.from_costs(false_negative=2, false_positive=1, multilabel=True)
    dataclasses.replace(calibrator, rule=rule).save(tmp_path / "c.json")
    np.savez(tmp_path / "new.npz", probs=chances[3000:] ** [1, 0.4, 1], labels=outcomes[3000:])
    (period,) = watch(tmp_path / "new.npz", model=f"--calibrator={tmp_path}/c.json")["periods"]
    assert {x["name"] for x in period["changes"] if x["alarm"]} == {"scores of 'b'", "class priors of 'b'"}
    assert period["miscalibrated"] and list(period["observed"]["priors"].values()) == approx(
        outcomes[3000:].mean(0)
    )


@pytest.mark.filterwarnings("ignore")
def test_a_runs_inputs_are_watched_by_column(watch, tmp_path):
    def table(seed):
        return pd.DataFrame(tiny.loans(1500, seed))[["region", "income", "outcome"]]

    table(0).to_csv(tmp_path / "train.csv", index=False)
    config = Config(
        dataset=f"{tmp_path}/train.csv", label_column="outcome", epochs=3, report=False, progress=False
    )
    adacal_jax.train(dataclasses.replace(config, workdir=f"{tmp_path}/run"))
    new = pd.concat([table(1), table(2).eval("income = 3 * income"), table(3).replace("north", "west")])
    for flags in ([], [f"--reference={tmp_path}/train.csv"]):
        periods = watch(new, "--period_rows=1500", *flags, model=f"--workdir={tmp_path}/run")["periods"]
        inputs = [[x["name"] for x in p["changes"] if x["alarm"] and "input" in x["name"]] for p in periods]
        assert inputs == [[], ["input 'income'"], ["input 'region'"]] and periods[1]["miscalibrated"]

    # Errors give the line that an editor shows, and know the delimiter, as with a calibrator alone.
    for weights, message in [(["1", "x"], "row 4, column 'w': 'x'"), (["1", "1.200"], "thousands separator")]:
        rows = table(1)[:2].assign(w=weights).to_csv(sep=";", index=False)
        (tmp_path / "new.csv").write_text(f"Loans\n{rows}")
        with pytest.raises(UserError, match=message):
            watch(tmp_path / "new.csv", "--weight_column=w", model=f"--workdir={tmp_path}/run")


def test_the_fitted_label_column_wins_over_one_that_differs_in_case(calibrator):
    rows = loans(1)
    expected = calibrator.monitor(rows).periods["observed.accuracy"].item()
    rows.insert(0, "Outcome", "no")
    assert calibrator.monitor(rows).periods["observed.accuracy"].item() == expected
    with pytest.raises(UserError, match="'Outcome', 'OUTCOME' all match"):
        calibrator.monitor(rows.rename(columns={"outcome": "OUTCOME"}))


def test_the_refit_command_keeps_every_digit_of_the_costs(calibrator):
    rule = decisions.from_costs(false_negative=1234567.25, false_positive=1, referral=0)
    command = summary._refit_command(MonitorFlags(input="a.csv"), dataclasses.replace(calibrator, rule=rule))
    assert {"--cost_false_negative=1234567.25", "--cost_referral=0.0"} <= set(shlex.split(command))
