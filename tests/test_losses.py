import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from pytest import approx

from adacal_jax import losses

pytestmark = pytest.mark.usefixtures("strict_ranks")
KEY = jax.random.key(0)


def test_worked_values():
    assert losses.label_smoothing([2.0, 0, 0], 0, 0.3) == approx(0.639545, abs=1e-6)
    assert losses.flsd(np.log([[0.1, 0.9], [0.25, 0.75]]), [0, 0]) == approx([1.35965, 0.58484], abs=1e-5)
    assert losses.mbls([12.0, 0, 5], 0) - losses.cross_entropy([12.0, 0, 5], 0) == approx(0.066667, abs=1e-6)


def test_the_definitions():
    probs, labels = oracle.sample(0, count=50)
    z, p = np.log(np.float64(probs)) + 1, np.float64(probs[np.arange(50), labels])
    q = np.where(probs < p[:, None], probs, 0).max(1)
    alpha = np.linspace(0, 1, 7)[labels]
    targets = (1 - alpha[:, None]) * np.eye(7)[labels] + alpha[:, None] / 7
    for found, expected in [
        (losses.label_smoothing(z, labels, alpha), -(targets * np.log(probs)).sum(1)),
        (losses.focal(z, labels), -((1 - p) ** 3) * np.log(p)),
        (losses.inverse_focal(z, labels), -((1 + p) ** 2) * np.log(p)),
        (losses.dual_focal(z, labels), -((1 - p + q) ** 5) * np.log(p)),
        (losses.logit_l1(z, labels), -np.log(p) + 0.05 * abs(z).sum(1) / 7),
        (
            losses.adafocal(z, labels, [4, -1.5], [0, 0.5, 1]),
            -np.where(p <= 0.5, (1 - p) ** 4, (1 + p) ** 1.5) * np.log(p),
        ),
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("loss", [losses.focal, losses.signed_focal, losses.dual_focal])
@pytest.mark.parametrize("gamma", [0, 0.2, 0.5])
def test_focal_at_saturation(loss, gamma):
    value, grad = jax.value_and_grad(loss)(jnp.array([1000.0, 0]), 0, gamma)
    assert value == 0 and grad.tolist() == [0, 0]


def test_misuse_gives_no_plausible_number():
    assert np.isnan(losses.focal([[1.0, 0], [1, 0]], [-1, 2])).all()
    with pytest.raises(ValueError, match="by label"):
        losses.label_smoothing(np.zeros((2, 3)), [0, 1], np.zeros(3))


def test_mixup():
    x, mixup = np.arange(12, dtype=np.float32).reshape(6, 2), jax.jit(losses.mixup)
    np.testing.assert_array_equal(mixup(KEY, x, 0.0)[0], x)
    assert np.isfinite(mixup(KEY, x, 1e-4)[0]).all()
    mixed, partners, lam = mixup(KEY, x, 2.0)
    np.testing.assert_allclose(mixed, float(lam) * x + (1 - float(lam)) * x[partners], rtol=1e-6)
    lams = jax.jit(jax.vmap(lambda key: losses.mixup(key, jnp.asarray(x), 0.2)[2]))(
        jax.random.split(KEY, 5000)
    )
    assert lams.var() == approx(1 / (4 * (2 * 0.2 + 1)), rel=0.03)
    mixed, _, lam = mixup(KEY, x, np.float32([0, 0, 0, 5, 5, 5]))
    assert (mixed[:3] == x[:3]).all() and (lam[3:] >= 0.5).all() and (lam[3:] < 1).all()


def test_dropout():
    dropped = jax.jit(losses.dropout)(KEY, np.ones((3, 20_000), np.float32), np.float32([0, 0.2, 0.995]))
    assert (dropped == 0).mean(1) == approx([0, 0.2, 0.995], abs=0.01)
    assert dropped.max(1) == approx([1, 1.25, 200], rel=1e-4)
