"""Tiny problems that the tests share, so that they share compiled programs too."""

import csv
import dataclasses
import json
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image
from scipy import special

from adacal_jax import Config, Dataset
from adacal_jax.data.splitting import split_dataset
from adacal_jax.devices import Devices
from adacal_jax.models import network
from adacal_jax.runs.defaults import resolve, training_settings
from adacal_jax.training import fit as training
from adacal_jax.training import setup
from adacal_jax.training.loop import Trainer

FIXTURES = Path(__file__).parent / "fixtures"
CONFIG = Config(
    method="adaptive_ls", width=4, epochs=4, batch_size=32, learning_rate=0.05, progress=False, report=False
)
FLAGS = (
    "--method=adaptive_ls",
    "--width=4",
    "--epochs=4",
    "--batch_size=32",
    "--learning_rate=0.05",
    "--noreport",
)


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


def set_up(backbone=None, shape=(6,), devices=None, own_optimizer=None, **changes):
    data, devices = split_dataset(dataset(shape)), devices or Devices.of(jax.devices())
    resolved = resolve(config(**changes), type(data.input_type), own_model=backbone is not None)
    net = network.own_network(backbone) if backbone else network.network_for(vars(resolved), devices.platform)
    return setup.set_up(
        training_settings(resolved, len(data.train.y), type(data.input_type)),
        data,
        net,
        devices,
        own_optimizer,
    )


def assembled(*args, **options):
    """The trainer of a run that has no folder, and its first snapshot."""
    trainer = Trainer(set_up(*args, **options))
    return trainer, trainer.first_snapshot()


def fit(backbone=None, shape=(6,), **changes):
    """The last snapshot."""
    return training.fit(set_up(backbone, shape, **changes)).snapshot


def scores(seed, count, mean=-1.0):
    """Calibrated binary scores, and their outcomes."""
    rng = np.random.default_rng(seed)
    chances = special.expit(rng.normal(mean, 1.2, count))
    return chances, np.int32(rng.random(count) < chances)


def as_expected(chances):
    """Outcomes with just as many positives as the chances expect, in every run of rows."""
    return np.int32(np.diff(np.round(chances.cumsum()), prepend=0))


def downsampled(seed, count):
    """Calibrated scores with a tenth of the negatives kept, and the weights that undo that."""
    chances, outcomes = scores(seed, count, mean=-3.5)
    kept = (outcomes == 1) | (np.random.default_rng([seed, 1]).random(count) < 0.1)
    return chances[kept], outcomes[kept], np.where(outcomes[kept], 1.0, 10.0)


def loans(count, seed=0):
    rng = np.random.default_rng(seed)
    region, income = rng.choice(["north", "south", "007"], count), rng.lognormal(10, 1, count)
    is_hidden = rng.random(count) < 0.2
    defaults = (
        rng.logistic(size=count) < 3 * (region == "south") - 2 * (np.log(income) - 10) + 3 * is_hidden - 2
    )
    columns = {
        "loan_id": [f"{i:06}" for i in range(count)],
        "region": region,
        "income": np.where(is_hidden, np.nan, income),
    }
    return columns | {
        "customer": np.arange(count) // 2,
        "w": 1 + 2 * defaults,
        "outcome": np.where(defaults, "yes", "no"),
    }


def write_csv(path, columns):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [list(columns), *zip(*(np.asarray(c).tolist() for c in columns.values()), strict=True)]
        )
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}


def image_folder(root, counts=(60, 60, 60), size=8, seed=0):
    """A subfolder a class, of noisy images in which the channel of the class's number is brighter."""
    rng = np.random.default_rng(seed)
    for label, count in enumerate(counts):
        (root / "abc"[label]).mkdir(parents=True)
        for i in range(count):
            pixels = rng.integers(150, size=(size, size, 3)) + 60 * (np.arange(3) == label)
            Image.fromarray(np.uint8(pixels)).save(root / "abc"[label] / f"{label}{i:04}.png")
    return root


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


WORDS = [f"{topic}{k}" for topic in ("card", "loan", "fee", "the", "pizza") for k in range(8)]


def text_encoder(root):
    """A small BERT with random weights, in which a topic's words have similar embeddings."""
    import tokenizers
    from safetensors import numpy as safetensors

    rng, folder, tensors = np.random.default_rng(0), root / "encoder", {}
    folder.mkdir()
    vocabulary = {word: k for k, word in enumerate(["[CLS]", "[UNK]", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A", special_tokens=[("[CLS]", 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    dense = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
    for layer in (0, 1):
        for name in (*dense, "intermediate.dense", "output.dense"):
            tensors[f"encoder.layer.{layer}.{name}"] = rng.normal(0, 0.1, (16, 16))
        for name in ("attention.output", "output"):
            tensors[f"encoder.layer.{layer}.{name}.LayerNorm"] = np.ones(16)
    tensors["embeddings.LayerNorm"] = np.ones(16)
    tensors = {
        f"{name}.{part}": x if part == "weight" else np.zeros(16)
        for name, x in tensors.items()
        for part in ("weight", "bias")
    }
    tensors["embeddings.word_embeddings.weight"] = rng.normal(size=(6, 16)).repeat(8, 0)[6:] + rng.normal(
        0, 0.5, (42, 16)
    )
    tensors["embeddings.position_embeddings.weight"] = rng.normal(0, 0.1, (20, 16))
    tensors["embeddings.token_type_embeddings.weight"] = rng.normal(0, 0.1, (2, 16))
    safetensors.save_file({name: np.float32(x) for name, x in tensors.items()}, folder / "model.safetensors")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "bert", "max_position_embeddings": 20, **sizes})
    )
    return folder


def tickets(count, seed=0):
    """Texts in which 30% of the words are about the team's topic, and 10% about another team's."""
    rng = np.random.default_rng(seed)
    teams = rng.integers(3, size=count)

    def text(team):
        topics = rng.choice([team, (team + 1) % 3, 3], rng.integers(3, 15), p=[0.3, 0.1, 0.6])
        return " ".join(WORDS[8 * topic + rng.integers(8)] for topic in topics)

    return {"message": list(map(text, teams)), "team": np.array(["card", "loan", "fee"])[teams]}
