import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
import tiny
from jax import export
from pytest import approx

from adacal_jax import losses, methods, metrics
from adacal_jax.training import steps
from adacal_jax.training.sharding import Devices
from adacal_jax.training.state import Recipe, scaled_epoch

SEVERAL = "class_adaptive_ls+mixup@0.4+auto_dropout+flsd"


def assert_same_weights(first, second, **tolerance):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, **tolerance), first.state.params, second.state.params
    )


@pytest.mark.parametrize("name", [*methods.METHODS, SEVERAL])
def test_one_trace_while_the_strength_changes(name):
    traces = []

    class Counting(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            traces.append(train)
            return nn.relu(nn.Dense(8)(x))

    history = tiny.fit(Counting(), method=name).history
    assert traces.count(True) == 1
    assert (history[0]["strength"] != history[-1]["strength"]) == (methods.get(name).steering is not None)
    assert history[-1]["val"]["accuracy"] > 0.42  # Chance is 0.33.


@pytest.mark.parametrize(
    ("name", "first", "rate", "low"),
    [("ls", 0.05, 0.5, 0), ("mixup", 0.2, 0.5, 0), ("dropout", 0.2, 0.5, 0), ("focal", 1, 10, -2)],
)
def test_the_history_follows_equation_4_4(name, first, rate, low):
    expected = first
    for record in tiny.fit(method=f"adaptive_{name}", epochs=10).history:
        assert record["strength"] == approx(expected, abs=1e-5)
        if record["epoch"] >= 2:
            expected = max(
                low,
                expected
                + rate * (record["val"]["overconfidence_error"] - record["val"]["underconfidence_error"]),
            )
    assert expected != first


@pytest.mark.parametrize("name", ["ls", "mixup", "dropout", "focal", "logit_l1"])
def test_strength_zero_gives_standards_weights_and_the_default_does_not(name):
    standard = tiny.fit(method="standard")
    assert_same_weights(tiny.fit(method=name, strength=0), standard, atol=1e-6)
    with pytest.raises(AssertionError):
        assert_same_weights(tiny.fit(method=name), standard, atol=1e-3)


def test_a_combination_is_its_parts():
    assert_same_weights(
        tiny.fit(method="ls@0.3+dropout@0+mixup@0"), tiny.fit(method="ls", strength=0.3), atol=1e-6
    )
    first, *_, last = (record["strength"] for record in tiny.fit(method=SEVERAL).history)
    assert first["mixup"] == last["mixup"] == approx(0.4) and len(last["class_adaptive_ls"]) == 3


def test_mixup_mixes_labels_as_it_mixes_inputs():
    labels = np.arange(6) % 3
    batch = methods.Batch(jax.nn.one_hot(labels, 3), jax.numpy.asarray(labels[None]), jax.numpy.ones((1, 6)))
    for epsilon in (np.float32(1), np.ones(6, "f")):
        mixed = methods.get("mixup").regularizer.on_batch(jax.random.key(0), batch, epsilon)
        np.testing.assert_allclose(
            (np.eye(3)[mixed.labels] * mixed.weights[..., None]).sum(0), mixed.inputs, atol=1e-6
        )


def test_dropout_is_the_identity_in_evaluation():
    plain, dropping = tiny.trainer(method="standard"), tiny.trainer(method="dropout")
    logits = [t.val_logits(t.devices.put(t.init(0.995))) for t in (plain, dropping)]
    np.testing.assert_array_equal(*logits)


def test_a_users_own_method():
    own = methods.Method(
        "mine", methods.Regularizer("mine", 0.05, (0, 1), loss=losses.label_smoothing), methods.AUTO
    )
    assert_same_weights(tiny.fit(method=own), tiny.fit(method="auto_ls"), atol=0)


def test_the_schedule():
    rates = Recipe(150, 351, 128).learning_rates
    assert [rates[epoch - 1] for epoch in (75, 76, 115, 116)] == approx([0.1, 0.01, 0.01, 0.001])
    assert [scaled_epoch(30, epochs) for epochs in (1, 2, 15, 150)] == [1, 1, 3, 30]


def test_the_optimiser_is_nesterov_with_clipping_then_coupled_decay():
    recipe, param, velocity = Recipe(150, 1, 1, clip_norm=2), np.float32([1, 2]), np.float32([0.5, 0])
    grad = np.array([1.2, 1.6]) + 5e-4 * param
    found = recipe.descend(np.float32([3, 4]), velocity, param, 0)
    np.testing.assert_allclose(
        found, [param - 0.1 * (grad + 0.9 * (0.9 * velocity + grad)), 0.9 * velocity + grad], rtol=1e-6
    )


def test_an_epoch_donates_its_state_and_never_waits_for_the_device(monkeypatch):
    trainer = tiny.trainer()
    state = trainer.run_epoch(trainer.devices.put(trainer.init(None)), trainer.feed(1))
    feed = trainer.feed(2)
    with monkeypatch.context() as patch:
        for name in ("_value", "block_until_ready", "__array__"):
            patch.setattr(type(state.step), name, property(lambda _: pytest.fail("The host waited.")))
        after = trainer.run_epoch(state, feed)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params)) and after.step == 8


def test_many_steps_a_dispatch_change_nothing():
    assert_same_weights(tiny.fit(steps_per_dispatch=3), tiny.fit(), atol=1e-6)


@pytest.mark.parametrize("count", [1, 3, 72])
def test_evaluation_drops_no_example(count):
    trainer = tiny.trainer()
    state = trainer.devices.put(trainer.init(None))
    np.testing.assert_allclose(
        trainer.logits(state, trainer.val.x[:count]), trainer.val_logits(state)[:count], atol=1e-6
    )


def test_bfloat16_keeps_float32_state_and_learns_alike():
    half, full = (tiny.fit(shape=(8, 8, 1), precision=precision) for precision in ("bfloat16", "float32"))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(half.state)} == {"float32", "int32"}
    assert 0 < abs(half.history[-1]["train_loss"] - full.history[-1]["train_loss"]) < 0.05


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(("model", "precision"), [("vgg11", "bfloat16"), ("resnet50", "float32")])
def test_the_step_lowers_for_accelerators_without_cpu_forms(platform, model, precision):
    devices = dataclasses.replace(Devices.of(jax.devices()), platform=platform)
    trainer = tiny.trainer(
        shape=(8, 8, 1),
        devices=devices,
        method=SEVERAL,
        model=model,
        precision=precision,
        augment="crop_flip",
    )
    step = steps.make_train_step(trainer.model, trainer.method.regularizer, trainer.recipe, devices)
    state = jax.eval_shape(trainer.blank_state, None)
    exported = export.export(steps.make_dispatch(step, devices, fused=True), platforms=[platform])
    text = exported(state, trainer.feed(1), np.int32(2)).mlir_module()
    assert text.count("stablehlo.convolution") >= {"vgg11": 23, "resnet50": 158}[model]
    assert "optimization_barrier" not in text


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_metrics_lower_for_accelerators_without_matrix_products(platform):
    def everything(key, probs, labels):
        state = metrics.CalibrationState.empty(7, classwise=True).update(probs, labels)
        scalars = [f(probs, labels) for f in (metrics.smooth_ece, metrics.debiased_ece, metrics.reliability)]
        return (
            state.compute(),
            [tuple(f(key, probs, labels)) for f in (metrics.noise_floor, metrics.bootstrap_interval)],
            jax.tree.leaves(scalars),
        )

    arguments = jax.random.key(0), np.zeros((600, 7), "f"), np.zeros(600, np.int32)
    assert (
        "dot_general"
        not in export.export(jax.jit(everything), platforms=[platform])(*arguments).mlir_module()
    )
