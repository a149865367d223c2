"""Saves stand-ins for a user's own data: python launch/make_example_data.py FOLDER [DATA_DIR]

`cifar100_files` has 5,000 of CIFAR-100's training images as files. `rare` has three of its classes in shares
of 80, 16 and 4%, with two crops of each photo, which `metadata.csv` names as a group. `rare_new` has those
classes' test images.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from adacal_jax.data.options import DataOptions
from adacal_jax.data.sources import load_dataset
from adacal_jax.data.splitting import split_dataset, stratified

RARE = {"bus": 400, "tractor": 80, "motorcycle": 20}

root = Path(sys.argv[1])
cifar = split_dataset(load_dataset("cifar100", DataOptions(*sys.argv[2:])))


def save(pixels: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


for row in stratified(cifar.train.y, 5000)[0]:
    save(cifar.train.x[row], root / "cifar100_files" / cifar.class_names[cifar.train.y[row]] / f"{row}.png")

lines = ["file_name,photo"]
for name, count in RARE.items():
    label = cifar.class_names.index(name)
    for row in np.flatnonzero(cifar.train.y == label)[:count]:
        for corner in (0, 2):
            save(cifar.train.x[row, corner:, corner:][:30, :30], root / "rare" / name / f"{row}_{corner}.png")
            lines.append(f"{name}/{row}_{corner}.png,{row}")
    for row in np.flatnonzero(cifar.test.y == label):
        save(cifar.test.x[row], root / "rare_new" / name / f"{row}.png")
(root / "rare" / "metadata.csv").write_text("\n".join(lines) + "\n")
