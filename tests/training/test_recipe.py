"""The parts of `adacal`, each against a plain NumPy account of it, and the recipe in a run folder."""

import flax.linen as nn
import jax
import numpy as np
import optax
import oracle
import pytest
import tiny
from pytest import approx
from scipy import optimize, special

import adacal_jax
from adacal_jax import Config, controller, mixing
from adacal_jax.data.text.encoder import Text
from adacal_jax.runs.callbacks import FolderCallbacks
from adacal_jax.runs.defaults import resolve, training_settings
from adacal_jax.training.muon import scale_by_muon
from adacal_jax.training.optimizer import build_optimizer
from adacal_jax.training.schedule import learning_rates

KEY = jax.random.key(0)


def muon_step(params, grads, rate=0.05):
    optimizer = build_optimizer("muon", np.full((1, 2), rate), 0.0, None)
    return optimizer.update(grads, optimizer.init(params), params)[0]


def test_muon_takes_a_relative_orthogonal_step_and_keeps_the_norm():
    rng = np.random.default_rng(0)
    shapes = {
        "backbone": {"first": {"kernel": (3, 3, 3, 8)}, "next": {"kernel": (3, 3, 8, 16)}},
        "head": {"kernel": (16, 5)},
    }
    params, grads = (
        jax.tree.map(lambda s: np.float32(rng.normal(size=s)), shapes, is_leaf=lambda s: isinstance(s, tuple))
        for _ in (1, 2)
    )
    updates = muon_step(params, grads)
    kernel, direction = (
        x["backbone"]["next"]["kernel"].reshape(72, 16).astype(float) for x in (params, grads)
    )
    direction /= np.linalg.norm(direction)
    for _ in range(5):
        gram = direction.T @ direction
        direction = direction @ (3.4445 * np.eye(16) - 4.775 * gram + 2.0315 * gram @ gram)
    radius = np.linalg.norm(kernel)
    moved = kernel - 0.05 * radius * direction / np.linalg.norm(direction)
    found = np.reshape(updates["backbone"]["next"]["kernel"], (72, 16))
    np.testing.assert_allclose(kernel + found, moved * radius / np.linalg.norm(moved), atol=1e-4)
    for adam in (lambda x: x["head"]["kernel"], lambda x: x["backbone"]["first"]["kernel"]):
        np.testing.assert_allclose(adam(updates), -0.004 * np.sign(adam(grads)), atol=1e-5)


@pytest.mark.parametrize(("rows", "columns", "rank"), [(72, 16, 16), (8, 40, 8), (576, 128, 1), (9, 9, 0)])
def test_the_gram_iteration_gives_optaxs_directions(rows, columns, rank):
    rng = np.random.default_rng(0)
    grad = jax.numpy.asarray(rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns)), "float32")
    matrix = optax.contrib.MuonDimensionNumbers()
    ours, theirs = scale_by_muon(), optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=matrix)
    found, expected = (muon.update(grad, muon.init(grad))[0] for muon in (ours, theirs))
    assert np.linalg.norm(found - expected) <= 2e-3 * np.linalg.norm(expected)


def test_the_gram_iteration_does_not_diverge_on_bfloat16_weights():
    rng, muon = np.random.default_rng(0), scale_by_muon()
    grad = jax.numpy.asarray(np.outer(rng.normal(size=72), rng.normal(size=16)), "bfloat16")
    found = muon.update(grad, muon.init(grad))[0]
    assert found.dtype == grad.dtype and 0.5 < np.linalg.norm(np.float32(found), 2) < 1.3


def test_muon_trains_a_kernel_that_starts_at_zero():
    zero, grad = ({"backbone": {"kernel": x}} for x in (np.zeros((8, 4), "f"), np.eye(8, 4, dtype="f")))
    assert np.linalg.norm(muon_step(zero, grad)["backbone"]["kernel"]) == approx(0.05 * 2, rel=1e-4)


def test_the_linear_schedule_ends_at_zero():
    assert learning_rates("linear", 2, 2, 2).ravel() == approx([2, 1.5, 1, 0.5])


@pytest.mark.parametrize("shape", [(32, 32, 3), (20, 28)])
def test_strength_zero_only_shifts_with_mirrored_edges(shape):
    images = np.float32(np.random.default_rng(0).normal(size=(24, *shape)))
    mixed, _, lam = mixing.trivial_mix(KEY, images, 0.0)
    reach, shifts = round(mixing._SHIFT * min(shape[:2])), set()
    for image, found in zip(images, np.asarray(mixed), strict=True):
        padded = np.pad(image, [(reach, reach)] * 2 + [(0, 0)] * (image.ndim - 2), "symmetric")
        crops = {
            (i, j): padded[i : i + shape[0], j : j + shape[1]]
            for i, j in np.ndindex(2 * reach + 1, 2 * reach + 1)
        }
        (shift,) = [at for at, crop in crops.items() if np.allclose(crop, found, atol=1e-4)]
        shifts.add(shift)
    assert (lam == 1).all() and len(shifts) > 4


@pytest.mark.parametrize(("shared", "chance"), [(0, 1.0), (0.1, 1.0), (1, 0.3)])
def test_images_that_share_a_pattern_are_shifted_less_often(shared, chance):
    rng = np.random.default_rng(0)
    images = np.float32(rng.random((1000, 16, 16)) + shared * rng.random((16, 16)))
    found, _, _ = mixing.trivial_mix(KEY, images, 0.0)
    is_shifted = np.abs(found - images).max((1, 2)) > 1e-4
    assert is_shifted.mean() == approx(chance * 8 / 9, abs=0.04)  # One of the nine shifts is no shift.


@pytest.mark.parametrize(("strength", "changed", "mixed"), [(0.4, 0.4, 0), (1.0, 1, 0.5), (1.5, 1, 1)])
def test_the_strength_sets_how_many_images_are_changed_and_mixed(strength, changed, mixed):
    images = np.float32(np.random.default_rng(0).random((1000, 7, 7, 3)))  # Too small to be shifted.
    found, _, lam = mixing.trivial_mix(KEY, images, strength)
    assert np.mean(lam < 1) == approx(mixed, abs=0.05)
    assert 0.7 * changed < np.mean(np.abs(found - images).max((1, 2, 3)) > 1e-4) <= changed + 0.03
    assert found.min() > -1e-5 and found.max() < 1 + 1e-5


def test_the_signal_is_the_log_of_the_best_weighted_temperature():
    rng = np.random.default_rng(0)
    logits, weights = rng.normal(size=(300, 4)), rng.random(300)
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    best = optimize.minimize_scalar(
        lambda t: -weights @ special.log_softmax(3 * logits / np.exp(t), 1)[np.arange(300), labels], (0, 2)
    )
    assert controller.log_temperature(3 * logits, labels, weights=weights) == approx(best.x, abs=1e-4)


def test_the_controller_waits_then_follows_its_target():
    rule, strength, found = controller.track_temperature(20), 0.5, []
    state = rule.init(strength)
    for signal in (9.0, 9.0, 0.0, np.nan, -9.0, 9.0):
        strength, state = rule.update(signal, state, strength)
        found.append(float(strength))
    moved = 0.5 + 1.5 * (0.25 - 0.42 * 3 / 20)
    assert found == approx([0.5, 0.5, moved, moved, 0, 1.5])


@pytest.mark.parametrize("augment", ["none", "flip"])
def test_the_mirror_image_is_used_only_where_training_flips(augment, tmp_path):
    run = adacal_jax.train(tiny.config(method="adacal", augment=augment, workdir=tmp_path), tiny.dataset())
    x = tiny.splits()["test"][0]
    logits = adacal_jax.load(tmp_path).logits(x)
    np.testing.assert_allclose(logits, np.load(tmp_path / "predictions.npz")["logits"], atol=1e-5)
    assert np.allclose(logits, run.logits(x[:, :, ::-1]), atol=1e-4) == (augment == "flip")
    assert run.test["nll"] == run.test_scaled["nll"]


def test_the_mirror_image_is_refused_without_flips(tmp_path):
    with pytest.raises(ValueError, match="--augment=flip"):
        adacal_jax.train(tiny.config(flip_tta=True, workdir=tmp_path), tiny.dataset())


def test_it_trains_a_users_backbone_without_normalisation():
    class Plain(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.relu(nn.Conv(8, (3, 3))(nn.relu(nn.Conv(8, (3, 3))(x))))

    assert (
        tiny.fit(Plain(), (7, 7, 1), method="adacal", learning_rate=None).history[-1]["val"]["accuracy"]
        > 0.55
    )


def test_the_default_method_suits_the_data(hub):
    assert resolve(Config()).method == "adacal"
    assert resolve(Config(), Text).method == resolve(Config(pretrained=hub)).method == "linear_probe"
    thesis = training_settings(resolve(Config(dataset="cifar100", method="adaptive_ls")), 45_000)
    assert thesis.optimizer == ("sgd", "step", 0, False, 0.1, 5e-4, None)
    assert (thesis.batch_size, thesis.epochs, thesis.flip_tta) == (128, 150, False)


def test_an_ensemble_is_the_mean_of_its_seeds_and_resumes_and_exports(tmp_path, monkeypatch):
    data, x = tiny.dataset((6,)), tiny.splits((6,))["test"][0]
    alone = [adacal_jax.train(tiny.config(seed=seed, workdir=tmp_path / str(seed)), data) for seed in (2, 3)]
    expected = np.mean([oracle.softmax(run.logits(x)) for run in alone], 0)
    config, real, epochs = (
        tiny.config(seed=1, members=2, workdir=tmp_path / "both"),
        FolderCallbacks.on_epoch,
        [],
    )

    def interrupted(self, snapshot):
        real(self, snapshot)
        epochs.append(len(snapshot.history))
        if len(epochs) == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(FolderCallbacks, "on_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        adacal_jax.train(config, data)
    adacal_jax.train(config, data)
    assert epochs == [1, 2, 3, 4] * 2
    run = adacal_jax.load(tmp_path / "both")
    np.testing.assert_allclose(oracle.softmax(run.logits(x)), expected, atol=1e-5)
    np.testing.assert_allclose(
        np.exp(np.load(run.workdir / "predictions.npz")["logits"]), expected, atol=1e-5
    )
    run.export(tmp_path / "model.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes())).call(x)
    np.testing.assert_allclose(exported, run.calibrator.predict(np.log(expected)), atol=1e-4)
