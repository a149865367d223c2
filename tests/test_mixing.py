import jax
import numpy as np
import pytest
from pytest import approx

from adacal_jax import averaging, mixing

KEY = jax.random.key(0)
FLAT = np.broadcast_to(np.arange(2000, dtype=np.float32)[:, None, None, None], (2000, 16, 16, 2))


@pytest.mark.parametrize(("mixer", "strength"), [(mixing.cutmix, 1.0), (mixing.mix, 0.2)])
def test_the_labels_are_mixed_as_the_pixels_are(mixer, strength):
    mixed, partners, lam = jax.jit(mixer)(KEY, FLAT, strength)
    np.testing.assert_allclose(
        mixed.mean((1, 2, 3)), lam * np.arange(2000) + (1 - lam) * partners, rtol=1e-4, atol=1e-2
    )
    assert lam.min() < 0.9
    np.testing.assert_array_equal(jax.jit(mixer)(KEY, FLAT, 0.0)[0], FLAT)


def test_mix_takes_its_share_and_cuts_half_of_the_images():
    mixed, _, lam = mixing.mix(KEY, FLAT, 0.25)
    assert 1 - lam.mean() == approx(0.25, abs=0.015) and np.mean(np.ptp(mixed, axis=(1, 2, 3)) > 0) == approx(
        0.5, abs=0.05
    )
    assert 1 - mixing.mix(KEY, FLAT[:, 0, 0], 0.1)[2].mean() == approx(0.1, abs=0.01)


def test_augmix_grows_with_its_share_and_keeps_the_range():
    images = np.random.default_rng(0).normal(size=(64, 8, 8, 3)).astype(np.float32)
    found = [jax.jit(mixing.augmix)(KEY, images, share) for share in (0.0, 0.5, 1.0)]
    none, half, whole = (np.abs(x - images).mean() for x in found)
    assert (
        none == 0
        and half == approx(whole / 2, rel=0.25)
        and np.abs(found[2]).max() <= np.abs(images).max() + 1e-5
    )


@pytest.mark.parametrize("steps", [200, 2000])
def test_the_averages_horizon_follows_the_runs_length(steps):
    average = jax.lax.fori_loop(
        0, steps, lambda step, average: averaging.update(average, 1.0 * step, step), 0.0
    )
    assert average == approx(0.9 * steps, rel=0.01)


def test_batch_statistics_are_measured_whatever_the_momentum():
    def forward(stats, batch):
        return stats | {"slow": 0.999 * stats["slow"] + 0.001 * batch, "fast": 0.5 * (stats["fast"] + batch)}

    stats = {name: np.float32([7, 7]) for name in ("slow", "fast", "unused")}
    found = averaging.batch_statistics(forward, stats, np.float32([[1, 20], [3, 40]]))
    np.testing.assert_allclose(
        [found["slow"], found["fast"], found["unused"]], [[2, 30], [2, 30], [7, 7]], rtol=1e-3
    )
