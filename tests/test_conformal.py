import jax
import numpy as np
import oracle
import pytest
import tiny
from pytest import approx

from adacal_jax import conformal

NEW, TRUTH = oracle.sample(999, 4000, 4, sharpen=2)


@pytest.mark.parametrize("score", ["lac", "aps"])
@pytest.mark.parametrize("per_class", [False, True])
def test_sets_reach_their_coverage_for_a_miscalibrated_model(score, per_class):
    fits = [
        conformal.fit(*oracle.sample(seed, 300, 4, sharpen=2), 0.8, score, per_class) for seed in range(60)
    ]
    covered = np.mean([sets.predict(NEW)[np.arange(4000), TRUTH] for sets in fits], 0)
    assert covered.mean() == approx(0.805, abs=0.02)
    assert not per_class or min(covered[k == TRUTH].mean() for k in range(4)) > 0.775
    assert (jax.jit(lambda sets, x: sets.predict(x))(fits[0], NEW) == fits[0].predict(NEW)).mean() > 0.999
    np.testing.assert_array_equal(fits[0].predict(NEW[5:6]), fits[0].predict(NEW)[5:6])


def test_the_threshold_is_the_right_order_statistic_or_infinite():
    scores = np.arange(1, 10) / 10
    assert conformal.fit(scores, [1] * 9, 0.8).predict([0.19, 0.2])[:, 1].tolist() == [False, True]
    assert conformal.fit(scores, [1] * 9, 0.91).predict([0.0]).all()
    assert conformal.fit(scores, [1] * 9, 0.5, per_class=True).predict([1.0])[0, 0]


def test_weighted_sets_cover_the_population():
    scores, labels, weights = tiny.downsampled(0, 60_000)
    new, truth = tiny.scores(1, 20_000, mean=-3.5)
    assert conformal.fit(scores, labels, weights=weights).predict(new)[
        np.arange(20_000), truth
    ].mean() == approx(0.9, abs=0.015)


def test_abstaining_keeps_the_error_under_the_limit():
    new, truth = oracle.sample(999, 50_000, 4, sharpen=2)
    found = [
        conformal.abstention(*oracle.sample(seed, 2000, 4, sharpen=2), max_error=0.2) for seed in range(200)
    ]
    errors = [np.mean((new.argmax(1) != truth)[new.max(1) >= safe.threshold]) for safe in found]
    assert sum(error > 0.2 for error in errors) <= 16 and np.mean(errors) > 0.14
    assert conformal.abstention(new[:30], truth[:30], max_error=0.01).threshold == np.inf


@pytest.mark.parametrize("score", ["lac", "aps"])
@pytest.mark.parametrize("coverage", [0.8, 0.9, 0.95])
def test_tied_scores_keep_their_sets_despite_rounding_errors(score, coverage):
    rng = np.random.default_rng(0)
    scores = rng.choice([0.1, 0.3, 0.5, 0.8, 0.9], 2000)
    labels, probs = (rng.random(2000) < scores).astype(int), np.column_stack([1 - scores, scores])
    sets = conformal.fit(probs, labels, coverage, score)
    expected = sets.predict(probs)
    assert expected[np.arange(2000), labels].mean() >= coverage
    for same_rows in (scores, np.float32(scores), probs * (1 + 3e-7), probs * (1 - 3e-7)):
        np.testing.assert_array_equal(sets.predict(same_rows), expected)
    half = np.float16(scores)
    assert (
        conformal.fit(half, labels, coverage, score).predict(half)[np.arange(2000), labels].mean() >= coverage
    )
