import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from pytest import approx

from adacal_jax import metrics
from adacal_jax.metrics.zero_copy import split_for_zero_copy

pytestmark = pytest.mark.usefixtures("strict_ranks")
NAMES = [*oracle.figures(*oracle.sample(0)), "smooth_ece"]


def binary(confidence, right):
    return np.stack([confidence, 1 - np.array(confidence)], 1), 1 - np.array(right)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "expected"),
    [
        ("ece", binary([0.95, 1], [1, 0]), {}, 0.475),
        ("ece", binary([0.5, 0.75], [1, 0]), {"num_bins": 2}, 0.625),
        ("overconfidence_error", binary([0.5, 0.75], [1, 0]), {"num_bins": 2}, 0.375),
        ("underconfidence_error", binary([0.5, 0.75], [1, 0]), {"num_bins": 2}, 0.25),
        ("classwise_ece", ([[1, 0], [1, 0]], [0, 1]), {}, 0.5),
        ("ece", ([[0.9, 0.1]], [0]), {"from_logits": True}, 0.310026),
        ("ece", ([[0.8, 0.2], [0.2, 0.8]], [1, 1]), {"num_bins": 2}, 0.3),
        ("classwise_ece", ([[0.8, 0.2], [0.2, 0.8]], [1, 1]), {"num_bins": 2}, 0.5),
        ("ece", ([[0.95, 0.05], [1, 0], [np.nan, np.nan]], [0, 1, -100]), {"mask": [1, 1, 0]}, 0.475),
        ("brier", ([[0.7, 0.2, 0.1]], [1]), {}, 1.14),
        ("top_label_brier", ([[0.7, 0.2, 0.1]], [1]), {}, 0.49),
        ("equal_mass_ece", binary([0.75] * 4, [1, 1, 1, 0]), {"num_bins": 2}, 0),
        ("equal_mass_ece", binary([0.75] * 4, [0, 1, 1, 1]), {"num_bins": 2}, 0),
        ("equal_mass_ece", binary([0.6, 0.9], [1, 0]), {}, 0.65),
        ("classwise_ece", ([[0.7, 0.2, 0.1], [0.2, 0.7, 0.1]], [0, 1]), {}, 0.2),
        ("debiased_ece", binary([0.9] * 4, [1, 1, 0, 0]), {}, 0.276887),
        ("confidence_balance", binary([1.0], [1]), {}, 1),
        ("nll", ([[1.0, 0.0]], [1]), {}, 27.631021),
        ("nll", ([[200.0, 0.0, -np.inf]], [1]), {"from_logits": True}, 200),
        ("accuracy", ([[0.4, 0.4, 0.2], [0.2, 0.4, 0.4], [0.2, 0.4, 0.4]], [1, 1, 2]), {}, 1 / 3),
    ],
)
def test_worked_cases(name, arguments, options, expected):
    assert getattr(metrics, name)(*arguments, **options) == approx(expected, abs=2e-6)


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_the_oracle(seed):
    probs, labels = oracle.sample(seed, sharpen=[0.5, 1, 3, 30][seed % 4])
    if seed % 3 == 0:  # Ties, zeros, and values on the bins' edges.
        probs = np.float32(
            [
                np.random.default_rng(i).multinomial(15, p / p.sum()) / 15
                for i, p in enumerate(np.float64(probs))
            ]
        )
    for name, expected in oracle.figures(probs, labels).items():
        assert getattr(metrics, name)(probs, labels) == approx(expected, rel=1e-5, abs=2e-6), name


@pytest.mark.parametrize("sharpen", [0.5, 1, 8])
def test_smooth_ece_agrees_with_the_oracle(sharpen):
    probs, labels = oracle.sample(1, sharpen=sharpen)
    expected = oracle.smooth_ece(np.float64(probs.max(1)), probs.argmax(1) == labels)
    assert metrics.smooth_ece(probs, labels) == approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_logits_masks_leading_axes_and_transformations_change_nothing(name):
    metric, (probs, labels) = getattr(metrics, name), oracle.sample(2)
    logits = np.concatenate([np.log(probs), np.full((100, 7), np.nan)]).reshape(20, 30, 7)
    padded = np.concatenate([labels, np.full(100, -100)]).reshape(20, 30)
    masked = jax.jit(jax.vmap(lambda z, y: metric(z, y, mask=y >= 0, from_logits=True)))
    good, bad = masked(np.stack([logits, logits]), np.stack([padded, abs(padded)]))
    assert good == approx(float(metric(probs, labels)), abs=2e-6)
    assert np.isnan(bad)


@pytest.mark.parametrize("name", ["ece", "mce", "equal_mass_ece", "smooth_ece", "accuracy"])
def test_top_label_data_gives_the_same(name):
    metric, (probs, labels) = getattr(metrics, name), oracle.sample(2)
    assert metric(probs.max(1), probs.argmax(1) == labels, top_label=True) == approx(
        float(metric(probs, labels))
    )


@pytest.mark.parametrize("num_bins", [10, 15, 100])
def test_an_edge_belongs_to_the_bin_below(num_bins):
    edges = np.float32(np.arange(1, num_bins + 1) / num_bins)
    confidence = np.concatenate([[0], edges, np.nextafter(edges[:-1], np.float32(2))])
    bins = metrics.reliability(confidence, np.ones(len(confidence)), num_bins=num_bins, top_label=True)
    np.testing.assert_array_equal(bins.count, 2)
    np.testing.assert_array_equal(
        np.bincount(metrics.bins.equal_width_index(np.float32(confidence), num_bins)), 2
    )


def test_bfloat16_counts_every_row():
    probs, labels = jnp.tile(jnp.array([[0.75, 0.25]], jnp.bfloat16), (1000, 1)), np.arange(1000) % 2
    assert metrics.ece(probs, labels) == approx(0.25)
    assert metrics.CalibrationState.empty(2).update(probs, labels).compute()["count"] == 1000


def test_rounding_is_tolerated():
    probs, labels = oracle.sample(0, classes=100)
    for rounded in (probs.round(3), jnp.asarray(probs, jnp.bfloat16), np.float16(probs)):
        assert metrics.ece(rounded, labels) == approx(
            oracle.figures(np.float32(rounded), labels)["ece"], abs=1e-6
        )


def test_equal_values_do_not_drift():
    probs, labels = np.tile(np.float32([0.9, 0.1]), (2_000_000, 1)), np.arange(2_000_000) % 2
    for name, expected in {"ece": 0.4, "classwise_ece": 0.4, "brier": 0.82}.items():
        assert getattr(metrics, name)(probs, labels) == approx(expected, abs=1e-5)


def test_empty_bins_keep_their_place_and_error_bars_are_wilsons():
    bins = metrics.reliability(*binary([0.99] * 10, [1] * 10))
    assert bins.count.tolist() == [0] * 14 + [10] and np.isnan(bins.accuracy[:14]).all()
    assert (bins.low[-1], bins.high[-1]) == approx((0.7225, 1), abs=1e-4)


@pytest.mark.parametrize(
    ("probs", "labels", "mask", "cause"),
    [
        ([[0.5, 0.5], [np.nan, 0.5]], [0, 0], None, "Row 1.*NaN"),
        ([[0.5, 0.5], [0.5, 0.5]], [0, -100], None, "label -100"),
        ([[0.5, 0.5], [0.5, 0.5]], [0, -1], None, "label -1"),
        ([[0.5, 0.5], [0.5, 0.5]], [0, 2], None, "from 0 to 1"),
        ([[0.5, 0.5], [0.5, 0.5]], [0, 0.5], None, "whole numbers"),
        ([[0.5, 0.5], [2.0, -1.0]], [0, 0], None, "from_logits"),
        ([[0.5, 0.5], [0.5, 0.4]], [0, 0], None, "sums to 0.9"),
        ([[0.5, 0.5], [0.5, 0.5]], [0, 0], [0, 0], "every row is masked"),
        ([[0.5, 0.5], [0.5, 0.5]], [0, 0], [1, 0.5], "weights"),
    ],
)
def test_invalid_input_raises_and_is_nan_under_jit(probs, labels, mask, cause):
    with pytest.raises(ValueError, match=cause):
        metrics.ece(probs, labels, mask=mask)
    assert np.isnan(jax.jit(metrics.ece)(np.array(probs), np.array(labels), mask=mask and np.array(mask)))


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (([0.2, 0.8], [1, 1]), {}, "last axis"),
        (([[0.2, 0.8]], [1, 1]), {}, "shape"),
        (([[0.2, 0.8]], [2**32]), {}, "out of range"),
        (([[0.2, 0.8]], ["a"]), {}, "real numbers"),
        ((np.zeros((0, 2)), []), {}, "empty"),
        (([[0.2, 0.8]], [1]), {"num_bins": 0}, "num_bins"),
        (([[np.inf, 0]], [1]), {"from_logits": True}, "inf"),
        (([93.5], [1]), {"top_label": True}, "confidence 93.5"),
    ],
)
def test_bad_arguments_are_named(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        metrics.ece(*arguments, **options)


@pytest.mark.parametrize("offset", [1, 4, 14])
def test_a_large_numpy_array_is_read_in_place_with_the_same_result(offset):
    rng = np.random.default_rng(0)
    probs, labels = np.float32(rng.dirichlet(np.ones(70), (2, 4000))), rng.integers(70, size=(2, 4000))
    room = np.empty(probs.size + 32, np.float32)
    start = -room.ctypes.data % 64 // 4 + offset
    unaligned = room[start : start + probs.size].reshape(probs.shape)
    unaligned[:] = probs
    view = split_for_zero_copy(unaligned).aligned
    assert np.shares_memory(view, unaligned) and view.ctypes.data % 64 == 0
    for metric in (metrics.ece, metrics.brier):
        assert metric(unaligned, labels) == approx(float(metric(jnp.array(probs), labels)), rel=1e-5)
    for row in ((0, 0), (1, 3999)):
        unaligned[row] = np.nan
        with pytest.raises(ValueError, match=rf"Row \({row[0]}, {row[1]}\).*NaN"):
            metrics.ece(unaligned, labels)
        unaligned[row] = probs[row]
