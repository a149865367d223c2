"""Saves the data on which settings are chosen: python launch/make_tuning_data.py FOLDER [DATA_DIR]

All three splits of each set come from official training images that no reported small run uses.
"""

import sys
from pathlib import Path

import numpy as np

from adacal_jax.data.dataset import Split
from adacal_jax.data.options import DataOptions
from adacal_jax.data.sources import load_dataset
from adacal_jax.data.splitting import split_dataset, stratified


def training_images(name: str) -> Split:
    return split_dataset(load_dataset(name, DataOptions(*sys.argv[2:]))).train


def save(name: str, unused: Split, **sizes: int) -> None:
    arrays = {}
    for split, size in sizes.items():
        drawn, rest = stratified(unused.y, size)
        arrays |= {f"x_{split}": unused.x[drawn], f"y_{split}": unused.y[drawn]}
        unused = unused.take(rest)
    np.savez(Path(sys.argv[1], f"{name}_tuning.npz"), **arrays)


cifar = training_images("cifar100")
save("cifar100", cifar.take(stratified(cifar.y, 15_000)[1]), test=10_000, val=5_000, train=15_000)
save("fashion", training_images("fashion_mnist"), test=10_000, val=2_000, train=3_000)
