import dataclasses

import jax
import numpy as np
import oracle
import pytest
from pytest import approx
from scipy import special, stats

from adacal_jax import conformal, decisions, posthoc
from adacal_jax.decisions.error_counts import error_counts, rate_of
from adacal_jax.metrics.offline.rows import Rows


def binary(seed, count, mean=-0.5):
    random = np.random.default_rng(seed)
    probs = special.expit(random.normal(mean, 2.5, count))
    return probs, (random.random(count) < probs).astype(int)


def test_two_costs_give_their_threshold():
    rule = decisions.from_costs(false_negative=3, false_positive=1)
    assert rule.decide([0.24, 0.25, 0.26]).tolist() == [0, 0, 1]
    assert rule.decide([[0.76, 0.24], [0.74, 0.26]]).tolist() == [0, 1]
    refers = decisions.from_costs(false_negative=3, false_positive=1, referral=0.3)
    assert refers.decide([0.09, 0.11, 0.69, 0.71]).tolist() == [0, -1, -1, 1]


def test_a_matrix_has_true_classes_in_its_rows_and_works_under_jit(strict_ranks):
    costs, probs = np.array([[0, 1, 1], [9, 0, 2], [4, 3, 0.0]]), oracle.sample(0, 500, 3)[0]
    expected = [[sum(p[true] * costs[true, said] for true in range(3)) for said in range(3)] for p in probs]
    wanted = np.where(np.min(expected, 1) > 0.7, -1, np.argmin(expected, 1))
    assert set(wanted) == {-1, 0, 1, 2}
    rule = decisions.from_costs(costs, referral=0.7)
    assert rule.decide(probs).tolist() == wanted.tolist()
    assert jax.jit(rule.decide)(probs).tolist() == wanted.tolist()
    assert jax.jit(lambda r, p: r.decide(p))(rule, np.full((1, 3), np.nan)).tolist() == [-1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: decisions.from_costs(false_negative=1), "both"),
        (lambda: decisions.from_costs(false_negative=-1, false_positive=1), "above 0"),
        (lambda: decisions.from_costs([[0, 1, 2], [1, 0, 2]]), "shape"),
        (lambda: decisions.from_costs(np.eye(3)), "gains"),
        (lambda: decisions.from_costs([[0, np.inf], [1, 0]]), "finite"),
        (lambda: decisions.from_costs(1 - np.eye(3)).decide([[0.5, 0.5]]), "3 classes"),
        (lambda: decisions.from_costs(1 - np.eye(2)).decide([2.5]), "2.5"),
        (lambda: decisions.fit(*binary(0, 9)), "exactly one"),
        (lambda: decisions.fit(*binary(0, 9), max_error=5), "between 0 and 1"),
        (lambda: decisions.fit(*oracle.sample(0, 9, 3), min_recall=0.9), "two classes"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_recall_threshold_is_the_binomial_order_statistic():
    probs, labels = binary(0, 1500)
    positives = np.sort(probs[labels == 1])
    allowed = np.flatnonzero(stats.binom.cdf(np.arange(100), len(positives), 0.05) <= 0.05)[-1]
    rule = decisions.fit(probs, labels, min_recall=0.95)
    assert (rule.decide(positives) == 0).sum() == allowed
    assert jax.jit(lambda r, p: r.decide(p))(rule, probs).tolist() == rule.decide(probs).tolist()


@pytest.mark.filterwarnings("ignore:No threshold")
@pytest.mark.parametrize("design", ["plain", "ties", "weights", "groups"])
@pytest.mark.parametrize("kind", ["max_error", "min_precision", "min_recall"])
def test_a_guarantee_seldom_fails_and_is_not_empty(kind, design):
    def draw(seed, count):
        random, extras = np.random.default_rng(seed), {}
        odds = random.normal(-0.5, 2.5, count)
        luck = random.random(count)
        if design == "groups":  # Half of a group's rows share one draw.
            extras["groups"] = np.arange(count) // 10
            luck = np.where(np.arange(count) % 2, luck, luck[extras["groups"] * 10])
        probs = special.expit(odds)
        return probs.round(1) if design == "ties" else probs, luck < probs, extras

    chances = special.expit(-0.5 + 2.5 * special.ndtri((np.arange(10_000) + 0.5) / 10_000))  # The population.
    new = chances.round(1) if design == "ties" else chances
    shortfalls, useful = 0, 0
    for seed in range(100):
        scores, labels, extras = draw(seed, 3000)
        if design == "weights":
            kept = labels | (np.arange(len(labels)) % 4 == 0)
            scores, labels, extras = scores[kept], labels[kept], {"weights": np.where(labels[kept], 1, 4)}
        rule = decisions.fit(scores, labels, **{kind: 0.12 if kind == "max_error" else 0.88}, **extras)
        said = rule.decide(new)
        if not rule.warnings:
            errors = {
                "max_error": np.where(said == 1, 1 - chances, chances)[said >= 0].mean(),
                "min_precision": 1 - chances[said == 1].mean(),
                "min_recall": chances[said == 0].sum() / chances.sum(),
            }
            shortfalls += errors[kind] > 0.12
            useful += errors[kind] > 0.06
    assert shortfalls <= 9 and useful >= 50


def test_independent_rows_in_groups_lose_little_and_copies_add_nothing():
    probs, labels = binary(0, 4000)

    def answered(*arrays, **options):
        return np.mean(decisions.fit(*arrays, max_error=0.1, **options).decide(probs) >= 0)

    assert answered(probs, labels, groups=np.arange(4000) % 100) == approx(answered(probs, labels), abs=0.04)
    copies = [x[:400].repeat(10) for x in (probs, labels, np.arange(4000))]
    assert answered(*copies[:2], groups=copies[2]) == approx(answered(probs[:400], labels[:400]), abs=0.04)


def test_the_clustered_variance_matches_a_direct_sum():
    random = np.random.default_rng(0)
    groups, steps = random.integers(0, 40, 900), random.integers(0, 3, 900)
    wrong = random.random(900) < np.where(groups < 8, 0.8, 0.05)
    counts = error_counts(steps, np.where(wrong, steps, 3), np.ones(900), groups, 3, 0.2)
    for step in range(3):
        kept = steps <= step
        rate = wrong[kept].mean()
        variance = (np.bincount(groups[kept], wrong[kept] - rate) ** 2).sum() / kept.sum() ** 2
        assert counts.rate[step] == approx(rate)
        assert 0.7 < counts.effective_rows[step] * variance / (rate * (1 - rate)) <= 1 + 1e-9


def test_too_few_rows_say_how_many_it_would_take():
    with pytest.warns(UserWarning, match=r"100 rows are too few.* about 3\d0\. The best estimate"):
        rule = decisions.fit([0.999] * 100, [1] * 100, max_error=0.01)
    assert rule.decide([0.999]).tolist() == [-1]
    assert decisions.fit([0.999] * 299, [1] * 299, max_error=0.01).decide([0.999]).tolist() == [1]
    with pytest.warns(UserWarning, match="20 groups are too few"):
        decisions.fit([0.999] * 2000, [1] * 2000, max_error=0.05, groups=np.arange(2000) % 20)
    with pytest.warns(UserWarning, match=r"even the most confident predictions are 50\.0% wrong"):
        decisions.fit([0.9] * 100, [0, 1] * 50, max_error=0.05)


def test_each_label_gets_its_own_threshold_which_is_saved(tmp_path):
    pairs = [binary(seed, 2000, mean) for seed, mean in enumerate([0, -2, -12])]
    probs, labels = (np.column_stack(x) for x in zip(*pairs, strict=True))
    with pytest.warns(UserWarning, match="^2: No threshold"):
        rule = decisions.fit(probs, labels, min_precision=0.8, multilabel=True)
    assert rule.threshold[1] == decisions.fit(*pairs[1], min_precision=0.8).threshold
    assert rule.decide(np.ones((1, 3))).tolist() == [[1, 1, 0]]
    calibrator = posthoc.calibrate(probs, labels, "identity", multilabel=True)
    dataclasses.replace(calibrator, rule=rule).save(tmp_path / "c.json")
    assert (posthoc.load(tmp_path / "c.json").rule.decide(probs) == rule.decide(probs)).all()


def test_abstention_uses_the_same_test():
    sample = oracle.sample(0, 2000, 4, sharpen=2)
    assert conformal.abstention(*sample, 0.2).threshold == decisions.fit(*sample, max_error=0.2).threshold


def test_an_unfamiliar_multilabel_row_is_referred_for_all_its_labels():
    rule = decisions.from_costs(false_negative=1, false_positive=1, multilabel=True)
    _, refer = rule.choose(np.full((2, 2), 0.9), np.array([True, False]))
    assert refer.tolist() == [[True, True], [False, False]]


def test_the_interval_of_a_rate_with_rare_heavy_events_is_as_wide_as_its_spread():
    events = np.random.default_rng(0).random((300, 20_000)) < 0.01
    weights = np.where(events, 100.0, 1.0)
    spread = np.std((events * weights).sum(1) / weights.sum(1))
    rows = Rows(values=np.zeros((20_000, 1)), labels=np.zeros(20_000, int), weights=weights[0])
    _, low, high = rate_of(events[0], np.ones(20_000, bool), rows)
    assert high - low == approx(2 * 1.96 * spread, rel=0.15)
