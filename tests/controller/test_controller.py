import jax
import numpy as np
import oracle
import pytest
from pytest import approx

from adacal_jax import averaging, controller, methods, metrics
from adacal_jax.training.schedule import learning_rates

pytestmark = pytest.mark.usefixtures("strict_ranks")


def follow(rule, strength, signals):
    state, update, path = rule.init(strength), jax.jit(rule.update), []
    for signal in signals:
        strength, state = update(signal, state, strength)
        path.append(strength)
    return path


def test_the_thesis_rule_waits_moves_holds_and_clips():
    path = follow(controller.adaptive(0.5, start=2), 0.05, [0.1, 0.1, np.nan, -1.0, 4.0])
    assert path == approx([0.05, 0.1, 0.1, 0, 1])


def test_dropout_stays_below_one():
    rule = controller.adaptive(0.5, 1, methods.get("adaptive_dropout").regularizer.bounds)
    assert follow(rule, 0.99, [0.1]) == approx([0.995])


@pytest.mark.parametrize("num_bins", [1, 15, 100])
def test_the_gap_is_oc_less_uc_for_any_bins(num_bins):
    probs, labels = oracle.sample(0, sharpen=1.1)
    expected = oracle.figures(probs, labels, num_bins)
    gap = expected["overconfidence_error"] - expected["underconfidence_error"]
    assert controller.confidence_gap(probs, labels) == approx(gap, abs=1e-6)


def test_class_signals():
    probs, labels = oracle.sample(0)
    residuals, ranks = probs - np.eye(7)[labels], (-probs).argsort(1).argsort(1)
    for signal, chosen in {"predicted": ranks == 0, "top_r": ranks < 3, "threshold": probs > 0.1}.items():
        found = controller.class_gaps(probs, labels, signal=signal)
        np.testing.assert_allclose(found.gap, (residuals * chosen).sum(0) / chosen.sum(0), atol=1e-6)
        np.testing.assert_array_equal(found.support, chosen.sum(0))
    expected = np.where(probs > 0.5, residuals, -residuals).sum(0) / (probs.sum(0) + np.bincount(labels))
    np.testing.assert_allclose(
        controller.class_gaps(probs, labels, signal="classwise").gap, expected, atol=1e-6
    )


@pytest.mark.parametrize("signal", ["predicted", "top_r", "threshold", "classwise"])
def test_every_class_signal_has_the_sign_of_the_error(signal):
    for sharpen, sign in ((2, 1), (0.5, -1)):
        assert (
            sign * controller.class_gaps(*oracle.sample(0, 5000, sharpen=sharpen), signal=signal).gap > 0
        ).all()


def test_a_class_never_predicted_keeps_its_strength():
    gap = controller.confidence_gap([[0.7, 0.2, 0.1], [0.2, 0.7, 0.1]], [0, 0], per_class=True)
    assert follow(controller.adaptive(0.5, 1), np.full(3, 0.2), [gap])[0] == approx([0.05, 0.55, 0.2])


def test_adafocal_worked_values():
    gaps, edges = np.float32([0.1, -0.1, 0.1, -0.5, np.nan]), np.linspace(0, 1, 6)
    bins = metrics.Reliability(edges**2, None, 0.5 + gaps, np.full(5, 0.5), None, None)
    (moved,) = follow(
        controller.adafocal(), {"gamma": np.float32([1, 0.21, -0.21, -1.9, 3]), "edges": edges}, [bins]
    )
    assert moved["gamma"] == approx([1.10517, -0.2, 0.2, -2, 3], abs=1e-5)
    assert moved["edges"] == approx(edges**2)


def plant(epochs, needed, slope=1.0, lag=3.0):
    """Steers a model whose gap follows the strength with a lag. Returns the last gap and the strengths."""
    rates = learning_rates("step", 0.1, epochs, 23)[:, 0]
    rule, strength, absorbed, path = controller.auto(rates, 23), 0.05, 0.05, []
    state, update = rule.init(strength), jax.jit(rule.update)
    for epoch, rate in enumerate(rates):
        absorbed += (1 - np.exp(-10 * rate * 23 / lag)) * (strength - absorbed)
        gap = slope * (needed(epoch / epochs) - absorbed)
        strength, state = update(gap, state, strength)
        path.append(float(strength))
    return gap, path


@pytest.mark.parametrize("epochs", [15, 150])
@pytest.mark.parametrize(("slope", "lag"), [(0.5, 3), (1, 1), (1, 9), (2, 3)])
def test_auto_arrives_whatever_the_length_and_the_plant(epochs, slope, lag):
    assert abs(plant(epochs, lambda _: 0.25, slope, lag)[0]) < slope * 0.2 / 5  # A fifth of the first gap.


def test_auto_does_not_wind_up_at_a_bound():
    gap, path = plant(30, lambda time: -0.1 if time < 0.5 else 0.1)
    assert path[14] == 0 and path[17] > 0.05 and abs(gap) < 0.005


def test_auto_trusts_a_class_by_its_support():
    rule = controller.auto([0.1], 100, early_gain=1)
    signal = controller.ClassGaps(
        np.float32([0.1, 0.1, -0.1, -0.1, np.nan]), np.float32([1800, 50, 1800, 50, 0])
    )
    assert follow(rule, np.full(5, 0.2), [signal])[0] == approx([0.29, 0.22, 0.11, 0.18, 0.2], abs=1e-6)
    assert follow(rule, 0.2, [np.nan, np.nan]) == approx([0.2, 0.2])


def test_auto_does_not_ask_again_for_what_has_not_shown_yet():
    """At so low a rate the gap stands still, and without a lag model the strength winds up."""
    path = follow(controller.auto([0.1] + [1e-7] * 39, 23), 0.05, [0.1] * 40)
    assert path[-1] == approx(0.05 + 3 * 0.1, abs=0.005)  # The need, and twice the rest as overshoot.


def averaged_plant(epochs, needed, slope=1.0, **options):
    """As `plant`, for the average of weights that follow within some 50 steps."""
    rule = controller.forecast([0.1] * epochs, 100, (0, 0.5), **options)
    strength = 0.12
    weights = 0.12
    average = 0.12
    path = []
    state, update = rule.init(strength), jax.jit(rule.update)
    for epoch in range(epochs):
        for step in range(100 * epoch, 100 * epoch + 100):
            weights += (float(strength) - weights) / 50
            average += averaging.rate(step) * (weights - average)
        gap = slope * (needed((epoch + 1) / epochs) - average)
        strength, state = update(gap, state, strength)
        path.append(float(strength))
    return gap, path


@pytest.mark.parametrize("epochs", [15, 100])
@pytest.mark.parametrize("slope", [0.6, 1, 1.6])
def test_forecast_arrives_with_a_rising_need_and_does_not_wind_down_early(epochs, slope):
    gap, path = averaged_plant(epochs, lambda time: 0.2 * time - 0.04, slope)
    assert abs(gap) < 0.012 and min(path[: epochs // 2 - 1]) >= 0.119


def test_forecast_needs_to_know_the_averages_lag():
    knowing, ignorant = (
        averaged_plant(30, lambda time: 0.3 * time, averaged=flag)[0] for flag in (True, False)
    )
    assert abs(knowing) < abs(ignorant) / 2


def test_forecast_holds_on_nan_and_recovers():
    path = follow(controller.forecast([0.1] * 4, 100), 0.1, [np.nan, 0.05, np.nan, 0.05])
    assert path[0] == approx(0.1) and path[2] == path[1] > 0.1 and np.isfinite(path[3])


def test_several_strengths_share_one_gap():
    logits, labels = np.log(oracle.sample(0, sharpen=2)[0]), oracle.sample(0)[1]

    def natural_change(name):
        method = methods.get(name)
        signal, rule = method.control(methods.Plan((0.1,), 100))
        first = method.regularizer.init(None, 7)
        moved, _ = rule.update(signal(logits, labels), rule.init(first), first)
        if "+" not in name:
            first, moved = {name: first}, {name: moved}
        scales = {part: methods.get(part).regularizer.scale.to_natural for part in first}
        return sum(float(scale(moved[part]) - scale(first[part])) for part, scale in scales.items())

    assert natural_change("auto_ls+auto_deep_dropout+auto_augmix") == approx(
        natural_change("auto_ls"), rel=1e-3
    )


def test_the_forecast_multiplies_in_full_precision_on_an_accelerator():
    rule = controller.forecast([0.1] * 4, 10)
    text = jax.jit(rule.update).lower(0.0, rule.init(0.1), 0.1).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
