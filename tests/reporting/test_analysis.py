import dataclasses
import re

import numpy as np
import oracle
import pytest
import tiny
from pytest import approx
from scipy import special
from sklearn import linear_model, metrics

from adacal_jax.metrics.noise import NoiseFloor
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.resampling import NullDraws, Resampler
from adacal_jax.metrics.offline.row_scores import score_rows
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.offline.summary import binned_intervals, compute_metrics
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.tasks import TopLabel, numbered_classes, task_for
from adacal_jax.reporting.analysis import verdict
from adacal_jax.reporting.analysis.analysis import Options, analyse
from adacal_jax.reporting.analysis.binary import positive_class_metrics
from adacal_jax.reporting.analysis.calibration import Fits
from adacal_jax.reporting.analysis.classes import class_table
from adacal_jax.reporting.analysis.comparison import differences
from adacal_jax.reporting.analysis.limits import data_caveats
from adacal_jax.reporting.analysis.scored import score
from adacal_jax.reporting.analysis.segments import flagged, segment_table


def predictions(values, labels, val=None, **beside):
    values = np.column_stack([1 - values, values]) if values.ndim == 1 else values
    return Predictions(
        "", task_for(numbered_classes(values.shape[1])), Rows(values, labels, **beside), False, val
    )


def figures(values, labels, **beside):
    rows = Rows(values, labels, **beside).with_clean_weights()
    task = TopLabel(()) if values.ndim == 1 else predictions(values, labels).task
    return compute_metrics(task.score(rows, False, 15), Resampler(len(rows), rows.groups))


def binary(scores, labels, **beside):
    rows = predictions(scores, labels, **beside).test.with_clean_weights()
    task = task_for("01")
    outcomes = task.outcomes(rows, False, task.score(rows, False, 15))
    return positive_class_metrics(task, rows, False, outcomes, Resampler(len(rows), rows.groups))[0]


@pytest.mark.parametrize("classes", [3, 40])
def test_the_figures_are_the_oracles_and_whole_weights_repeat_rows(classes):
    probs, labels = oracle.sample(0, classes=classes)
    counts = np.random.default_rng(0).integers(4, size=500)
    for weights, rows in ((None, np.arange(500)), (counts, np.repeat(np.arange(500), counts))):
        found = figures(probs, labels, weights=weights).values
        expected = oracle.figures(probs[rows], labels[rows])
        assert {name: found[name] for name in expected} == approx(expected, abs=1e-6)
        assert found["smooth_ece"] == approx(
            oracle.smooth_ece(probs[rows].max(1), probs[rows].argmax(1) == labels[rows]), abs=2e-4
        )


def test_the_floors_are_what_redrawn_labels_give():
    probs, labels = oracle.sample(0, 1000, 5, sharpen=1)
    rng, found = np.random.default_rng(1), figures(probs, labels).floors
    redrawn = [
        oracle.figures(probs, (np.log(probs) + rng.gumbel(size=probs.shape)).argmax(1)) for _ in range(60)
    ]
    for name in ("ece", "equal_mass_ece", "classwise_ece"):
        values = [drawn[name] for drawn in redrawn]
        assert found[name].mean == approx(np.mean(values), abs=np.std(values) / 2)
        assert found[name].high - found[name].low == approx(3.3 * np.std(values), rel=0.35)


def test_weighted_binary_figures_agree_with_scikit_learn():
    scores, labels = tiny.scores(0, 3000)
    scores, weights = (scores**0.7).round(2).clip(0.01, 0.99), np.random.default_rng(1).exponential(size=3000)
    found = binary(scores, labels, weights=weights)
    for ours, theirs in (
        (found.auroc.value, metrics.roc_auc_score),
        (found.average_precision, metrics.average_precision_score),
        (found.nll, metrics.log_loss),
        (found.squared_error, metrics.brier_score_loss),
    ):
        assert ours == approx(theirs(labels, scores, sample_weight=weights), abs=1e-9)
    fit = linear_model.LogisticRegression(C=1e12, tol=1e-10).fit(
        special.logit(scores)[:, None], labels, weights
    )
    assert found.slope.value == approx(fit.coef_.item(), abs=1e-5)


def plain(seed):
    return (*tiny.scores(seed, 600), {})


def thinned(seed):
    scores, labels, weights = tiny.downsampled(seed, 4000)
    return scores, labels, {"weights": weights}


def repeated(seed):
    return (*(np.repeat(x, 16) for x in tiny.scores(seed, 200)), {"groups": np.repeat(np.arange(200), 16)})


@pytest.mark.parametrize("draw", [plain, thinned, repeated])
def test_false_alarms_stay_near_five_percent(draw):
    kinds = [
        verdict.binary_verdict(binary(scores, labels, **beside)).kind
        for scores, labels, beside in map(draw, range(80))
    ]
    assert 1 <= sum(kind != "undetected" for kind in kinds) <= 9
    scores, labels, beside = draw(0)
    assert (
        verdict.binary_verdict(binary(np.minimum(1.8 * scores, 0.99), labels, **beside)).kind == "too_often"
    )


@pytest.mark.parametrize("draw", [plain, thinned, repeated])
def test_fifty_calibrated_segments_seldom_get_a_flag(draw):
    def is_flagged(seed):
        parts = [draw(50 * seed + i) for i in range(10)]
        scores, labels = (np.concatenate([part[i] for part in parts]) for i in (0, 1))
        beside = {name: np.concatenate([part[2][name] for part in parts]) for name in parts[0][2]}
        units = np.arange(len(scores)) // (16 if "groups" in beside else 1)
        outcomes = Outcomes(
            scores, labels == 1, 15, beside.get("weights"), units if "groups" in beside else None
        )
        return bool(flagged(segment_table({"site": units % 50}, outcomes, None)))

    assert sum(map(is_flagged, range(40))) <= 5


def test_guarantees_allow_for_segment_corrections_that_only_the_saved_calibrator_has(monkeypatch):
    scores, site = np.tile(tiny.scores(0, 3000)[0], 2), np.repeat(["branch", "web"], 3000)
    labels = tiny.as_expected(scores + np.repeat([-0.3, 0.3], 3000) * scores * (1 - scores))
    # As when the evidence suffices on all the rows, but on no four fifths of them.
    monkeypatch.setattr(Fits, "calibrated", lambda self: None)
    options = Options(calibrate_by=["site"], calibrator="identity")
    results = analyse(predictions(scores, labels, segments={"site": site}), options)
    assert results.calibrator.cuts and not results.guarantees.exact


def test_errors_that_cancel_between_segments_reach_the_verdict():
    scores = np.tile(np.sort(tiny.scores(0, 3000)[0]), 3)
    site = np.repeat(["branch", "broker", "web"], 3000)
    labels = tiny.as_expected(scores + np.repeat([-0.3, 0, 0.3], 3000) * scores * (1 - scores))
    results = analyse(predictions(scores, labels, segments={"site": site}), Options(calibrate_by=["site"]))
    assert [row.flagged for row in results.segments["site"].values()] == [True, False, True]
    own = site == "branch"
    assert results.segments["site"]["branch"].predicted_over_observed == approx(
        scores[own].sum() / labels[own].sum()
    )
    assert results.verdict.kind == "segments" and "site branch" in results.verdict.text
    assert results.segments["site"]["branch"].calibrated_over_observed == approx(1, abs=0.04)


@pytest.mark.parametrize("error", [0, 0.05])
def test_the_interval_of_ece_covers_and_its_floor_holds_its_level(error):
    covered, alarms, resampler = 0, 0, Resampler(1000, None)
    for seed in range(60):
        rng = np.random.default_rng(seed)
        chances = rng.uniform(0.3, 1, 1000)
        outcomes = Outcomes(chances, rng.random(1000) < chances - error, 15)
        low, high = binned_intervals(outcomes, outcomes.equal_width_bins, resampler, "ece")["ece"]
        covered += low <= error <= high
        alarms += NullDraws(outcomes, resampler).noise_floor("ece").p_value <= 0.05
    assert covered >= 55 and (alarms >= 30 if error else alarms <= 7)


def test_two_equally_good_models_are_seldom_told_apart():
    wins, resampler = 0, Resampler(400, None)
    for seed in range(20):
        scores, labels = tiny.scores(seed, 400)
        noisy = special.expit(
            special.logit(scores) + np.random.default_rng([seed, 1]).normal(0, 0.5, (2, 400))
        )
        found = differences(*(score(predictions(x, labels), 15, resampler) for x in noisy), resampler)
        wins += sum(found[name].better is not None for name in ("nll", "auroc", "accuracy", "ece"))
    assert wins <= 0.1 * 80


@pytest.mark.parametrize("groups", [None, np.arange(501) // 3])
def test_no_row_is_scored_by_a_choice_or_a_fit_that_saw_it(groups):
    probs, labels = oracle.sample(0, count=501, classes=3, sharpen=2)
    changed = np.where(np.arange(501) == 0, probs[0].argmin(), labels)
    first, second = (analyse(predictions(probs, y, groups=groups), Options()) for y in (labels, changed))
    for name in ("temperature", "calibrated"):
        moved = (
            first.scored[name].predictions.test.values != second.scored[name].predictions.test.values
        ).any(1)
        assert not moved[: 1 if groups is None else 3].any() and moved.mean() == approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [
        (-0.2, -0.2, "overconfident"),
        (0.2, 0.1, "underconfident"),
        (0.25, -0.35, "both"),
        (0, 0, "undetected"),
    ],
)
def test_verdicts(low, high, kind):
    confidence, spread = np.repeat([0.6, 0.9], 150), np.tile(np.arange(150) + 0.5, 2) / 150
    found = verdict.top_label_verdict(figures(confidence, spread < confidence + np.repeat([low, high], 150)))
    assert found.kind == kind
    assert bool(re.search(r"too little data to detect less than \d\.\d\d%", found.text)) == (
        kind == "undetected"
    )


def test_errors_that_cancel_within_one_bin_are_not_called_undetected():
    confidence, spread = np.repeat([0.61, 0.65], 150), np.tile(np.arange(150) + 0.5, 2) / 150
    found = figures(confidence, spread < np.repeat([0.83, 0.43], 150))
    assert found.floors["ece"].p_value > 0.5 and verdict.top_label_verdict(found).kind == "uneven"


@pytest.mark.parametrize(
    ("slope", "shift", "kind"),
    [(1, 0, "undetected"), (2, 0, "too_extreme"), (0.5, 0, "too_flat"), (1, -1, "too_rarely")],
)
def test_binary_verdicts(slope, shift, kind):
    rng = np.random.default_rng(1)
    odds = rng.normal(0, 2, 2000)
    labels = np.int32(rng.random(2000) < special.expit(odds))
    assert verdict.binary_verdict(binary(special.expit(slope * odds + shift), labels)).kind == kind


@pytest.mark.parametrize(("slope", "inverted"), [(-0.02, False), (-1, True)])
def test_scores_are_called_inverted_only_beyond_noise(slope, inverted):
    odds, spread = np.repeat([-2.0, 2], 1000), np.tile(np.arange(1000) + 0.5, 2) / 1000
    found = binary(special.expit(odds), np.int32(spread < special.expit(slope * odds)))
    assert found.slope.value < 0
    assert ("higher scores to negatives" in verdict.binary_verdict(found).headline) == inverted


@pytest.mark.parametrize(("p_value", "said"), [(1 / 201, True), (0.03, False)])
def test_a_clean_top_label_does_not_hide_a_classwise_error(p_value, said):
    floors = {"ece": NoiseFloor(0, 0, 0, 0.5), "classwise_ece": NoiseFloor(0.01, 0, 0, p_value)}
    found = dataclasses.replace(figures(*oracle.sample(0)), values={"classwise_ece": 0.02}, floors=floors)
    assert ("2.00% (floor 1.00%)" in verdict.beyond_top_label(found, [])) == said


@pytest.mark.parametrize("shares", [[0.8, 0.16, 0.04], [0.9, 0.1]])
def test_a_collapsed_model_is_no_better_than_the_base_rate(shares):
    labels = np.repeat(np.arange(len(shares)), np.int32(500 * np.array(shares)))
    results = analyse(predictions(np.tile(shares, (500, 1)), labels), Options())
    assert results.verdict.headline == "No better than the base rate"
    assert results.base_rate.nll == approx(results.variants["raw"].top_label.values["nll"])


def test_a_useful_model_of_a_rare_event_is_not_called_collapsed():
    scores, labels = tiny.scores(0, 5000, mean=-5.5)
    assert scores.max() < 0.5 and analyse(predictions(scores, labels), Options()).verdict.kind == "undetected"


@pytest.mark.parametrize("count", [24, 500])
def test_a_small_validation_set_is_noted(count):
    notes = data_caveats(predictions(*oracle.sample(0), val=Rows(*oracle.sample(1, count))))
    assert any(f"only {count} rows" in note for note in notes) == (count == 24)


def test_only_classes_beyond_noise_are_flagged():
    def flags(probs, labels, **beside):
        found = predictions(probs, labels, **beside)
        return [row.flag for row in class_table(found, score_rows(found.test, False, 15))]

    assert sum(any(flags(*oracle.sample(seed, 300, 50, sharpen=1))) for seed in range(100)) <= 5
    probs, labels = oracle.sample(0, 5000, 50, sharpen=1)
    assert flags(probs, np.where(labels == 1, 0, labels)) == ["too rarely", "too often"] + [None] * 48
    rows = np.repeat(np.arange(500), 16)
    assert any(flags(probs[rows], labels[rows])) and not any(flags(probs[rows], labels[rows], groups=rows))


def test_the_reports_sets_and_threshold_keep_their_promise():
    found = analyse(
        predictions(*oracle.sample(0, 20_000, 5)), Options(calibrator="identity", coverage=0.8, max_error=0.2)
    ).guarantees
    assert found.overall.coverage == approx(0.8, abs=0.015) and found.per_class.lowest_class_coverage > 0.76
    assert 0.15 < found.abstention.error < 0.2 and 0.3 < found.abstention.answered < 0.9
