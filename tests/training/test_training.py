import dataclasses
import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import tiny
from jax import export
from pytest import approx

from adacal_jax import losses, methods, metrics
from adacal_jax.data.batches import Examples
from adacal_jax.devices import Devices
from adacal_jax.models import portable
from adacal_jax.training import setup
from adacal_jax.training.optimizer import build_optimizer, measure_optimizer
from adacal_jax.training.schedule import learning_rates, scaled_epoch
from adacal_jax.training.state import Weights

SEVERAL = "class_adaptive_ls+mixup@0.4+auto_dropout+flsd"


@pytest.fixture(scope="module")
def standard():
    return tiny.fit(method="standard")


def assert_same_weights(first, second, **tolerance):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, **tolerance), first.state.params, second.state.params
    )


@pytest.mark.parametrize("name", [*(name for name, x in methods.METHODS.items() if not x.probe), SEVERAL])
def test_one_trace_while_the_strength_changes(name):
    traces = []

    class Counting(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            traces.append(train)
            return nn.relu(nn.Dense(8)(x.reshape(len(x), -1)))

    shape = (4, 4, 1) if methods.get(name).regularizer.needs_images else (6,)
    start = {"strength": 0.5} if name == "adacal" else {}  # So short a run would stay at 0.
    history = tiny.fit(Counting(), shape, method=name, **start).history
    assert traces.count(True) == 1
    changed = len({str(epoch["strength"]) for epoch in history}) > 1
    assert changed == (methods.get(name).steering is not None)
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


@pytest.mark.parametrize("name", ["ls", "mixup", "dropout", "focal", "logit_l1", "mix", "deep_dropout"])
def test_strength_zero_gives_standards_weights_and_the_default_does_not(name, standard):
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


def test_validation_sees_no_dropout():
    parts, start = tiny.assembled(method="deep_dropout", strength=0.7)
    x = tiny.splits((6,))["val"][0]
    layers = [*start.state.params["backbone"].values(), start.state.params["head"]]
    x = (x - start.state.statistics["mean"]) / start.state.statistics["std"]
    for place, layer in enumerate(layers):
        x = (np.maximum(x, 0) if place else x) @ layer["kernel"] + layer["bias"]
    np.testing.assert_allclose(
        parts.predictor(start.state.weights, tiny.splits((6,))["val"][0]), x, atol=1e-5
    )


def test_deep_dropout_acts_below_the_last_layer_too():
    with pytest.raises(AssertionError):
        assert_same_weights(tiny.fit(method="deep_dropout@0.2"), tiny.fit(method="dropout"), atol=1e-3)


def test_a_users_own_method():
    own = methods.Method(
        "mine", methods.Regularizer("mine", 0.05, (0, 1), loss=losses.label_smoothing), methods.AUTO
    )
    assert_same_weights(tiny.fit(method=own), tiny.fit(method="auto_ls"), atol=0)


def test_the_schedules():
    rates = learning_rates("step", 0.1, 150, 351)
    assert [rates[epoch - 1, -1] for epoch in (75, 76, 115, 116)] == approx([0.1, 0.01, 0.01, 0.001])
    assert [scaled_epoch(30, epochs) for epochs in (1, 2, 15, 150)] == [1, 1, 3, 30]
    assert learning_rates("constant", 2, 3, 2, warmup_epochs=2).ravel() == approx([0.5, 1, 1.5, 2, 2, 2])
    assert learning_rates("cosine", 2, 3, 2).ravel() == approx(
        np.asarray(optax.cosine_decay_schedule(2, 6)(np.arange(6))), abs=1e-6
    )


def test_sgd_is_nesterov_with_clipping_then_coupled_decay():
    optimizer = build_optimizer("sgd", np.array([[0.1, 0.01]]), 5e-4, 2)
    param = np.float32([1, 2])
    velocity = 0
    state = optimizer.init(param)
    for rate in (0.1, 0.01):
        update, state = optimizer.update(np.float32([3, 4]), state, param)
        grad = np.array([1.2, 1.6]) + 5e-4 * param
        velocity = 0.9 * velocity + grad
        np.testing.assert_allclose(update, -rate * (grad + 0.9 * velocity), rtol=1e-5)


def test_an_own_optimizer_shows_its_schedule_and_its_settings():
    params, schedule = {"w": np.zeros((3, 3)), "b": np.zeros(3)}, optax.cosine_decay_schedule(1e-3, 40)
    rates, signature = measure_optimizer(optax.adam(schedule), params, 4, 10)
    assert rates.ravel() == approx(learning_rates("cosine", 1e-3, 4, 10).ravel(), abs=1e-6)
    others = (
        optax.adam(1e-3),
        optax.adamw(schedule, weight_decay=0.1),
        optax.adam(schedule, b1=0.8),
        optax.lion(schedule),
    )
    assert not any(
        measure_optimizer(other, params, 4, 10)[1] == approx(signature, rel=1e-3) for other in others
    )


def test_an_epoch_donates_its_state_and_never_waits_for_an_accelerator(monkeypatch):
    parts, start = tiny.assembled(devices=Devices(Devices.of(jax.devices()).mesh, "tpu"))
    state, _ = parts.dispatcher.run(
        Devices.of(jax.devices()).put(start.state), parts.batches.epoch(1), lambda _: None
    )
    chunks = list(parts.batches.epoch(2))
    with monkeypatch.context() as patch:
        for name in ("_value", "block_until_ready", "__array__"):
            patch.setattr(type(state.step), name, property(lambda _: pytest.fail("The host waited.")))
        after, _ = parts.dispatcher.run(state, chunks, lambda _: None)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params)) and after.step == 8


def test_many_steps_a_dispatch_change_nothing():
    assert_same_weights(tiny.fit(steps_per_dispatch=3), tiny.fit(), atol=1e-6)


@pytest.mark.parametrize("count", [1, 3, 72])
def test_evaluation_drops_no_example(count):
    parts, start = tiny.assembled()
    x, weights = tiny.splits((6,))["val"][0], start.state.weights
    np.testing.assert_allclose(
        parts.predictor(weights, x[:count]), parts.predictor(weights, x)[:count], atol=1e-6
    )


def test_bfloat16_keeps_float32_state_and_learns_alike():
    half, full = (tiny.fit(shape=(8, 8, 1), precision=precision) for precision in ("bfloat16", "float32"))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(half.state)} == {"float32", "int32", "uint32"}
    assert 0 < abs(half.history[-1]["train_loss"] - full.history[-1]["train_loss"]) < 0.05


@pytest.mark.parametrize(("model", "precision"), [("vgg11", "bfloat16"), ("resnet50", "float32")])
def test_the_step_lowers_for_accelerators_without_cpu_forms(model, precision, monkeypatch):
    def from_shapes(model, key, inputs, statistics):
        shapes = jax.eval_shape(functools.partial(model.init, train=False), key, inputs)
        return Weights(
            *jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), (shapes["params"], shapes["batch_stats"])),
            statistics,
        )

    monkeypatch.setattr(setup, "first_weights", from_shapes)
    devices = dataclasses.replace(Devices.of(jax.devices()), platform="tpu")
    parts, start = tiny.assembled(
        shape=(8, 8, 1),
        devices=devices,
        method=SEVERAL,
        model=model,
        precision=precision,
        augment="crop_flip",
    )
    batches = Examples(np.zeros((4, 32, 8, 8, 1), "f"), np.zeros((4, 32), np.int32), np.ones((4, 32), "f"))
    for platform in ("tpu", "cuda"):
        text = export.export(parts.dispatcher.run_chunk, platforms=[platform])(
            (start.state, np.float32(0)), batches, np.int32(2)
        ).mlir_module()
        assert text.count("stablehlo.convolution") >= {"vgg11": 23, "resnet50": 158}[model]
        assert "optimization_barrier" not in text
        assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)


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


def test_the_average_is_validated_with_batch_statistics_of_its_own():
    parts, start = tiny.assembled(shape=(8, 8, 1), method="averaged_mix")
    last = list(parts.epochs(start))[-1]
    state, inputs = last.state, np.concatenate([chunk.batches.inputs for chunk in parts.batches.epoch(4)])
    x = (inputs.reshape(-1, 8, 8, 1) - state.statistics["mean"]) / state.statistics["std"]
    maps = np.asarray(portable.conv(x, state.average.params["backbone"]["conv0"]["kernel"], 1)).reshape(
        4, -1, 4
    )
    found = state.weights.batch_stats["backbone"]["conv0"]
    np.testing.assert_allclose(
        [found["mean"], found["var"]], [maps.mean((0, 1)), maps.var(1, ddof=1).mean(0)], atol=1e-4
    )
    assert np.abs(state.average.params["head"]["kernel"] - state.params["head"]["kernel"]).max() > 1e-3
    val_x, val_y = tiny.splits()["val"]
    logits = parts.predictor(state.weights, val_x)
    assert last.history[-1]["val"]["nll"] == approx(
        float(metrics.nll(logits, val_y, from_logits=True)), abs=1e-5
    )


def test_only_an_epochs_few_numbers_leave_the_devices(monkeypatch):
    """A CPU's transfers pass JAX's guard, so the arrays that reach the host are counted too."""
    trainer, start = tiny.assembled(shape=(8, 8, 1), method="adacal", augment="flip")
    epochs, sizes = trainer.epochs(start), []
    array_type = type(next(epochs).state.step)
    real = array_type.__array__
    monkeypatch.setattr(array_type, "__array__", lambda x, *a, **k: sizes.append(x.size) or real(x, *a, **k))
    with jax.transfer_guard_device_to_host("disallow"):
        snapshot = next(epochs)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(snapshot.state))
    assert 10 < len(sizes) < 20 and max(sizes) <= 139  # The 139 rows' order is drawn on the device.
