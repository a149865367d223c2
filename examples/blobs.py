"""A stand-in for your data: five overlapping classes, and few enough examples to overfit."""

import numpy as np

_rng = np.random.default_rng(0)
_centres = 0.35 * _rng.normal(size=(5, 20))


def _draw(count):
    labels = _rng.integers(5, size=count)
    return np.float32(_centres[labels] + _rng.normal(size=(count, 20))), labels


train, val, test = _draw(1000), _draw(3000), _draw(5000)
