"""Weights, groups, binary scores, ignored labels and other axes."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import sklearn.metrics
import tiny
from pytest import approx

from adacal_jax import losses, metrics

PROBS, LABELS = oracle.sample(0)
SCORES, OUTCOMES = tiny.scores(0, 500)
COUNTS = np.random.default_rng(0).integers(4, size=500)
ROWS = np.repeat(np.arange(500), COUNTS)


def test_whole_weights_are_repeated_rows():
    expected = oracle.figures(PROBS[ROWS], LABELS[ROWS])
    assert {name: getattr(metrics, name)(PROBS, LABELS, weights=COUNTS) for name in expected} == approx(
        expected, abs=3e-6
    )
    state = metrics.CalibrationState.empty(7, classwise=True)
    for part in (slice(250), slice(250, None)):
        state = state.update(PROBS[part], LABELS[part], weights=COUNTS[part] / 7)
    found = state.compute()
    assert [found[name] for name in ("ece", "nll", "classwise_ece")] == approx(
        [expected[name] for name in ("ece", "nll", "classwise_ece")], abs=3e-6
    )


def test_ranking_agrees_with_scikit_learn():
    scores, weights = SCORES.round(1), np.random.default_rng(1).exponential(size=500)
    for ours, theirs in (
        (metrics.auroc, sklearn.metrics.roc_auc_score),
        (metrics.average_precision, sklearn.metrics.average_precision_score),
    ):
        assert ours(scores, OUTCOMES, weights=weights) == approx(
            theirs(OUTCOMES, scores, sample_weight=weights), abs=1e-5
        )
    wrong = (PROBS.argmax(1) != LABELS)[np.argsort(-PROBS.max(1))]
    assert metrics.aurc(PROBS, LABELS) == approx(np.mean(wrong.cumsum() / np.arange(1, 501)), abs=1e-5)


def test_binary_scores_and_multi_label():
    size, mean, rate = oracle.width_bins(np.float32(SCORES**0.5), OUTCOMES, 15)
    expected = size @ np.maximum(mean - rate, 0) / 500
    by_label = jax.vmap(lambda s, y: metrics.overconfidence_error(s, y, binary=True))(
        np.stack([SCORES**0.5] * 2), np.stack([OUTCOMES] * 2)
    )
    assert by_label.tolist() == approx([expected] * 2, abs=1e-6)
    assert metrics.nll(SCORES, OUTCOMES, binary=True) == approx(
        sklearn.metrics.log_loss(OUTCOMES, SCORES), abs=1e-6
    )
    with pytest.raises(ValueError, match="binary=True"):
        metrics.ece(SCORES, OUTCOMES)


def test_ignored_labels_and_a_class_axis_that_is_not_last():
    maps = PROBS.reshape(5, 10, 10, 7).transpose(0, 3, 1, 2)
    padded = np.where(COUNTS, LABELS, -100).reshape(5, 10, 10)
    with pytest.raises(ValueError, match="axis=1"):
        metrics.ece(maps, padded)
    expected = oracle.figures(PROBS[COUNTS > 0], LABELS[COUNTS > 0])["ece"]
    assert metrics.ece(maps, padded, axis=1, ignore_label=-100) == approx(expected, abs=1e-6)


@pytest.mark.parametrize("kind", ["weights", "groups"])
def test_false_alarms_stay_near_five_percent(kind):
    def draw(seed):
        if kind == "weights":
            return [x[:600] for x in tiny.downsampled(seed, 6000)]
        return [np.repeat(x, 16) for x in (*tiny.scores(seed, 60), np.arange(60))]

    def p_value(seed):
        scores, labels, beside = draw(seed)
        return metrics.noise_floor(
            jax.random.key(seed), scores, labels, binary=True, num_draws=100, **{kind: beside}
        ).p_value

    assert 1 <= sum(p_value(seed) <= 0.05 for seed in range(100)) <= 10


def test_an_interval_over_groups_is_that_of_their_rows_once():
    rows = np.repeat(np.arange(500), 4)
    once = metrics.bootstrap_interval(jax.random.key(0), PROBS, LABELS, metric="nll")
    grouped = metrics.bootstrap_interval(
        jax.random.key(0), PROBS[rows], LABELS[rows], metric="nll", groups=rows.astype(str)
    )
    assert grouped.high - grouped.low == approx(float(once.high - once.low), rel=0.15)


def test_pytorch_tensors_with_a_gradient_or_in_bfloat16():
    torch = pytest.importorskip("torch")
    for logits in (torch.tensor(np.log(PROBS), requires_grad=True), torch.tensor(np.log(PROBS)).bfloat16()):
        expected = oracle.figures(oracle.softmax(logits.detach().double().numpy()), LABELS)["ece"]
        assert metrics.ece(logits, torch.tensor(LABELS), from_logits=True) == approx(expected, abs=1e-5)


def test_losses_take_narrow_labels_masked_classes_and_half_precision():
    assert losses.cross_entropy(np.zeros((1, 256), "f"), np.uint8([255])) == approx(np.log(256))
    logits = jnp.array([1.0, 0.5, -jnp.inf])
    for loss, strength in ((losses.label_smoothing, 0.15), (losses.mbls, 0.1)):
        value, gradient = jax.value_and_grad(loss)(logits, 0, strength)
        assert value == approx(loss(logits[:2], 0, strength)) and gradient[2] == 0
    assert losses.mixup(jax.random.key(0), jnp.ones((4, 2), jnp.bfloat16), 0.2)[0].dtype == jnp.bfloat16


@pytest.mark.parametrize("metric", [metrics.nll, metrics.brier, metrics.classwise_ece])
def test_a_metric_of_all_classes_refuses_top_1_confidences(metric):
    with pytest.raises(ValueError, match="needs every class's probability"):
        metric([0.9, 0.6], [1, 0], top_label=True)


@pytest.mark.parametrize(
    "metric", [metrics.aurc, metrics.classwise_ece, metrics.confidence_balance, metrics.top_label_brier]
)
def test_multilabel_is_the_mean_over_the_labels(metric):
    rng = np.random.default_rng(0)
    scores, labels = rng.random((200, 3)), rng.random((200, 3)) < 0.4
    by_label = [metric(scores[:, k], labels[:, k], binary=True) for k in range(3)]
    assert metric(scores, labels, multilabel=True) == pytest.approx(np.mean(by_label), abs=1e-6)
    with pytest.raises(ValueError, match="a metric of one number"):
        metrics.reliability(scores, labels, multilabel=True)
