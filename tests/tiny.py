"""Tiny problems that the tests share, so that they share compiled programs too."""

import dataclasses
import time

import jax
import numpy as np

from adacal_jax import Config, Dataset
from adacal_jax.data.dataset import split_dataset
from adacal_jax.runs.config import resolve
from adacal_jax.runs.single import build_trainer
from adacal_jax.training import loop
from adacal_jax.training.sharding import Devices

CONFIG = Config(width=4, epochs=4, batch_size=32, learning_rate=0.05, progress=False)
FLAGS = ("--width=4", "--epochs=4", "--batch_size=32", "--learning_rate=0.05")


def splits(shape=(8, 8, 1)):
    """Three noisy classes. No split's size is a multiple of the batch, or of 8 devices."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(3, *shape)) * 2 / np.sqrt(np.prod(shape))

    def draw(count):
        y = rng.integers(3, size=count)
        return np.float32(centres[y] + rng.normal(size=(count, *shape))), y

    return {"train": draw(139), "val": draw(501), "test": draw(501)}


def dataset(shape=(8, 8, 1), **changes):
    return Dataset(**splits(shape) | changes)


def save(path, shape=(8, 8, 1)):
    arrays = {
        f"{xy}_{name}": array
        for name, pair in splits(shape).items()
        for xy, array in zip("xy", pair, strict=True)
    }
    np.savez(path, **arrays)
    return path


def config(**changes):
    return dataclasses.replace(CONFIG, **changes)


def trainer(backbone=None, shape=(6,), devices=None, **changes):
    resolved = resolve(config(**changes), tabular=len(shape) == 1, own_model=backbone is not None)
    return build_trainer(
        resolved, split_dataset(dataset(shape)), backbone, devices or Devices.of(jax.devices())
    )


def fit(backbone=None, shape=(6,), **changes):
    """The last snapshot of a run that has no folder."""
    made = trainer(backbone, shape, **changes)
    return loop.fit(
        made, loop.Snapshot(made.init(changes.get("strength")), [], None), lambda _: None, 15, False
    )


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)
