"""Loading pretrained networks from the Hugging Face hub or a folder, without PyTorch or pickles.

To add a family, write a `Family` and list it in `FAMILIES`.
"""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
from chex import ArrayTree

from adacal_jax.errors import UserError
from adacal_jax.models.family import Card, Family, FineTuning
from adacal_jax.models.hub import CONFIG, TOKENIZER, WEIGHTS, checkpoint_file
from adacal_jax.models.timm_resnet import TIMM_RESNET
from adacal_jax.models.transformer_families import TEXT_TRANSFORMERS, VISION_TRANSFORMERS

FAMILIES = (TIMM_RESNET, VISION_TRANSFORMERS, TEXT_TRANSFORMERS)


def _read_json(source: str, name: str) -> Any:
    """Returns the parsed content of a checkpoint's JSON file, or None if it has no such file."""
    path = checkpoint_file(source, name)
    try:
        return None if path is None else json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"The {name} of {source} is damaged: {error}.") from error


def family_of(architecture: str) -> Family:
    return next(family for family in FAMILIES if architecture in family.architectures)


def read_card(source: str) -> Card:
    """Reads the architecture and preprocessing of a checkpoint, given its hub name or folder."""
    config = _read_json(source, CONFIG)
    # Each family looks for the architecture's name under its own key.
    architectures = [config.get(family.key) if isinstance(config, dict) else None for family in FAMILIES]
    for family, architecture in zip(FAMILIES, architectures, strict=True):
        if architecture in family.architectures:
            try:
                return family.read_card(config, functools.partial(_read_json, source))
            except (KeyError, TypeError) as error:
                raise UserError(f"The settings of {source} are incomplete: {error!r}.") from error
    supported = "; ".join(f"{family.publisher} {', '.join(family.architectures)}" for family in FAMILIES)
    architecture = next((name for name in architectures if name), "model of an unknown kind")
    raise UserError(f"{source} is a {architecture}. The supported networks are {supported}.")


def read_tokenizer(source: str) -> str:
    if (tokenizer := _read_json(source, TOKENIZER)) is None:
        raise UserError(
            f"{source} has no {TOKENIZER}. Save the model and its AutoTokenizer into a folder with "
            "save_pretrained, which writes one, and give that folder."
        )
    return json.dumps(tokenizer)


def _weight_files(source: str) -> list[Path]:
    """Returns the checkpoint's one file of weights, or its shards."""
    paths = [checkpoint_file(source, WEIGHTS)]
    if paths[0] is None and (index := _read_json(source, f"{WEIGHTS}.index.json")):
        # The index maps each tensor to the file of its shard.
        paths = [
            checkpoint_file(source, Path(name).name) for name in sorted(set(index["weight_map"].values()))
        ]
    if None in paths:
        raise UserError(f"{source} has no {WEIGHTS}, or lacks one of its shards. Pickles are never loaded.")
    return [path for path in paths if path is not None]  # All of them: this narrows the type.


def read_variables(source: str) -> dict[str, ArrayTree]:
    """Returns the backbone's `params` and `batch_stats`, without the checkpoint's classification head."""
    import safetensors.numpy

    try:
        shards = map(safetensors.numpy.load_file, _weight_files(source))
        tensors = {
            name: tensor.astype(np.float32, copy=False) for shard in shards for name, tensor in shard.items()
        }
        card = read_card(source)
        return family_of(card.architecture).convert_weights(card, tensors)
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(
            f"The {WEIGHTS} of {source} is damaged, or does not fit its {CONFIG}: {error}"
        ) from error


def default_settings(source: str) -> FineTuning:
    if source.startswith("timm/"):  # Known without a download, so that a sweep can list its runs offline.
        return TIMM_RESNET.defaults
    return family_of(read_card(source).architecture).defaults
