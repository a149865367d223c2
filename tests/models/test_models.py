import functools

import jax
import numpy as np
import pytest

from adacal_jax.models import Classifier, build_backbone, cpu, portable

RNG = np.random.default_rng(0)


def assert_same_value_and_gradient(functions, *arguments, tolerance=1e-4):
    def both(function):
        value, pull = jax.vjp(function, *arguments)
        return value, pull(np.float32(np.random.default_rng(1).normal(size=value.shape)))

    fast, reference = (jax.tree.leaves(jax.jit(both, static_argnums=0)(f)) for f in functions)
    rounding = 1e-6 * max(abs(leaf).max() for leaf in reference)  # All that is left of a gradient that is 0.
    for found, expected in zip(fast, reference, strict=True):
        np.testing.assert_allclose(found, expected, atol=tolerance * abs(expected).max() + rounding)


@pytest.mark.parametrize(
    ("height", "width", "channels", "size", "stride"),
    [
        (1, 1, 5, 3, 1),
        (2, 2, 5, 3, 1),
        (3, 4, 5, 3, 1),
        (4, 3, 5, 3, 2),
        (8, 7, 64, 3, 1),
        (5, 2, 64, 3, 1),
        (9, 10, 3, 3, 1),
        (7, 10, 16, 3, 1),
        (5, 6, 5, 1, 2),
        (9, 12, 128, 3, 1),
        (7, 10, 5, 3, 2),
        (9, 12, 3, 7, 2),
    ],
)
def test_cpu_convolutions_equal_the_plain_ones(height, width, channels, size, stride):
    maps, kernel = (
        np.float32(RNG.normal(size=s)) for s in ((3, height, width, channels), (size, size, channels, 6))
    )
    assert_same_value_and_gradient(
        [lambda x, k, f=f: f.conv(x, k, stride) for f in (cpu, portable)], maps, kernel
    )


@pytest.mark.parametrize("window", [2, 3])
def test_cpu_pooling_equals_the_plain_one_with_ties_and_negative_scales(window):
    maps = np.float32(RNG.integers(3, size=(3, 7, 6, 4)))
    assert_same_value_and_gradient(
        [functools.partial(forms.affine_pool, window=window) for forms in (cpu, portable)],
        maps,
        np.float32([1, -2, 0.5, -1]),
        np.ones(4, "f"),
    )


@pytest.mark.parametrize("name", ["vgg11", "resnet18"])
def test_whole_networks_share_parameters_and_agree(name):
    x = np.float32(RNG.normal(size=(8, 16, 16, 3)))
    models = [build_backbone(name, 2, "float32", p) for p in ("cpu", "tpu")]
    shapes = jax.eval_shape(lambda: models[0].init(jax.random.key(0), x, train=False))
    variables = jax.tree.map(lambda leaf: np.float32(RNG.normal(size=leaf.shape)), shapes)
    functions = [
        lambda p, m=m: m.apply({**variables, "params": p}, x, train=True, mutable=True)[0] for m in models
    ]
    assert_same_value_and_gradient(functions, variables["params"], tolerance=5e-3)


# The usual CIFAR-10 networks' counts. Ours of VGG11 lacks the 2,752 biases that batch norm cancels.
@pytest.mark.parametrize(
    ("name", "count"), [("vgg11", 9_231_114 - 2752), ("resnet18", 11_173_962), ("resnet50", 23_520_842)]
)
def test_parameter_counts(name, count):
    model = Classifier(build_backbone(name, 64, "float32", "tpu"), 10)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), np.zeros((1, 32, 32, 3), "f"), train=False))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == count


def test_batch_norm_keeps_pytorchs_running_statistics():
    from adacal_jax.models.layers import ConvNorm

    layer, x = ConvNorm(portable, 1, kernel_size=1), np.float32([1, 2, 6]).reshape(3, 1, 1, 1)
    variables = layer.init(jax.random.key(0), x, True)
    variables["params"]["kernel"] = np.ones((1, 1, 1, 1), "f")
    y, changed = layer.apply(variables, x, True, mutable=["batch_stats"])
    np.testing.assert_allclose(y, (x - 3) / x.std(), rtol=1e-5)
    np.testing.assert_allclose(jax.tree.leaves(changed), [[0.3], [0.9 + 0.1 * 7]], rtol=1e-6)
