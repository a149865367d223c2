import compiling
import jax
import numpy as np
import oracle
import pytest
from pytest import approx

from adacal_jax import metrics

KEY = jax.random.key(0)


def trials(function, count, rows, shifts):
    """`function` on many data sets whose confidence is too high by each of `shifts`: `[count, shifts]`."""
    rng = np.random.default_rng(rows)
    confidence = rng.uniform(0.4, 0.95, (count, rows))
    correct = rng.random((count, 1, rows)) < confidence[:, None] - np.array(shifts)[:, None]

    def one(trial):
        key, confidence, by_shift = trial
        return jax.vmap(lambda hits: function(key, confidence, hits, top_label=True, num_draws=200))(by_shift)

    every = jax.jit(lambda *trials: jax.lax.map(one, trials), compiler_options=compiling.FULL_OPTIONS)
    return jax.device_get(every(jax.random.split(KEY, count), confidence, correct))


def test_a_calibrated_model_is_flagged_one_time_in_twenty():
    assert 0.03 < np.mean(trials(metrics.noise_floor, 600, 300, [0]).p_value <= 0.05) < 0.07


def test_three_points_of_overconfidence_are_caught():
    assert (trials(metrics.noise_floor, 20, 10_000, [0.03]).p_value <= 0.05).all()


def test_the_interval_covers_the_true_ece():
    shifts = np.array([0, 0.02, 0.15])
    interval = trials(metrics.bootstrap_interval, 400, 1000, shifts)
    # 95%, less the noise of 400 trials.
    assert np.mean((interval.low <= shifts) & (shifts <= interval.high), 0).min() >= 0.925
    assert np.mean(interval.high - interval.low, 0).max() < 0.08


def test_the_floor_of_one_bin_is_the_binomials_mean_deviation():
    floor = metrics.noise_floor(
        KEY, np.full(1000, 0.7), np.arange(1000) < 700, top_label=True, num_draws=4000
    )
    assert floor.mean == approx(np.sqrt(2 * 0.21 / 1000 / np.pi), rel=0.05)
    assert floor.low < floor.mean < floor.high and floor.p_value == 1


@pytest.mark.parametrize("metric", ["classwise_ece", "equal_mass_ece", "mce"])
def test_other_floors_match_redrawn_labels(metric):
    probs, labels = oracle.sample(0, count=200, classes=3)
    noise = np.random.default_rng(0).gumbel(size=(60, *probs.shape))
    expected = np.mean(
        [oracle.figures(probs, redrawn)[metric] for redrawn in (np.log(probs) + noise).argmax(2)]
    )
    assert metrics.noise_floor(KEY, probs, labels, metric=metric).mean == approx(expected, rel=0.1)


def downsampled_classes(seed, sharpen=1):
    """Three classes with a fifth of class 0's rows kept, and the weights that undo that."""
    probs, labels = oracle.sample(seed, count=3000, classes=3, sharpen=sharpen)
    kept = (labels > 0) | (np.random.default_rng([seed, 1]).random(3000) < 0.2)
    return probs[kept][:2000], labels[kept][:2000], np.where(labels[kept][:2000], 1, 5)


def test_the_weighted_classwise_floor_matches_fresh_downsampled_data():
    def error(probs, labels, weights):
        rows = np.repeat(np.arange(len(labels)), weights)
        by_class = [oracle.width_bins(probs[rows, k], labels[rows] == k, 10) for k in range(3)]
        return np.mean([size @ abs(mean - rate) / len(rows) for size, mean, rate in by_class])

    def floor(probs, labels, weights):
        return metrics.noise_floor(
            KEY, probs, labels, metric="classwise_ece", num_bins=10, num_draws=300, weights=weights
        )

    errors = np.array([error(*downsampled_classes(seed)) for seed in range(200)])
    calibrated = floor(*downsampled_classes(1))
    assert calibrated.mean == approx(np.mean(errors), rel=0.06)
    assert calibrated.high == approx(np.quantile(errors, 0.95), rel=0.1)
    assert calibrated.p_value == approx(np.mean(errors >= errors[1]), abs=0.1)
    assert floor(*downsampled_classes(1, sharpen=1.5)).p_value < 0.05


def test_masked_rows_take_no_part():
    probs, labels = oracle.sample(0)
    padded = np.concatenate([np.full_like(probs, np.nan), probs]), np.concatenate([labels - 99, labels])
    mask = np.arange(1000) >= 500
    assert metrics.noise_floor(KEY, *padded, mask=mask).mean == approx(
        float(metrics.noise_floor(KEY, probs, labels).mean), rel=0.05
    )
    scores = -np.log(probs[np.arange(500), labels])
    half = 1.96 * scores.std() / np.sqrt(500)
    interval = metrics.bootstrap_interval(KEY, *padded, mask=mask, metric="nll")
    assert list(map(float, interval)) == approx(
        (scores.mean(), scores.mean() - half, scores.mean() + half), abs=half / 5
    )


def test_ten_right_answers_prove_little():
    assert metrics.bootstrap_interval(KEY, np.full(10, 0.99), np.ones(10), top_label=True).high > 0.27


def test_an_unknown_metric_lists_the_valid_ones():
    with pytest.raises(ValueError, match="equal_mass_ece"):
        metrics.bootstrap_interval(KEY, [[0.5, 0.5]], [0], metric="mce")


@pytest.mark.parametrize("confidence", [0.5, 0.7, 0.9])
def test_an_error_of_zero_gives_the_same_whatever_rounding_leaves_of_it(confidence):
    rows = np.full(1000, confidence), np.arange(1000) < 1000 * confidence
    assert metrics.confidence_balance(*rows, top_label=True) == 1
    high = metrics.bootstrap_interval(KEY, *rows, top_label=True).high
    assert high == approx(1.96 * np.sqrt(confidence * (1 - confidence) / 1000), rel=0.1)
