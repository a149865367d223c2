"""Loading pretrained networks from the Hugging Face hub or a folder, without PyTorch or pickles.

To add a family, write a `Family` and list it in `FAMILIES`.
"""

import contextlib
import functools
import json
import re
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from chex import ArrayTree

from adacal_jax._io.errors import UserError, one_line
from adacal_jax.models.family import Card, Family, FineTuning
from adacal_jax.models.timm_resnet import TIMM_RESNET

FAMILIES = (TIMM_RESNET,)
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


def _file(source: str, name: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        if not (folder / name).is_file():
            raise UserError(
                f"{folder} must hold {_CONFIG} and {_WEIGHTS}, and has no {name}. Pickles are never loaded."
            )
        return folder / name
    if not (match := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", source)):
        raise UserError(
            f"pretrained is {source!r}, which is neither a folder nor a name such as timm/resnet18.a1_in1k."
        )
    import huggingface_hub
    from huggingface_hub import errors

    causes = {  # Subclasses come before their base classes.
        errors.GatedRepoError: "the model is gated. Accept its terms on huggingface.co, and set HF_TOKEN",
        errors.RepositoryNotFoundError: "no such model is visible. Check its spelling, or set HF_TOKEN",
        errors.RevisionNotFoundError: "the model has no such revision",
        errors.LocalEntryNotFoundError: "the hub cannot be reached, and the file is not in the local cache",
        errors.EntryNotFoundError: "the model has no such file. Only safetensors weights are read",
    }
    try:
        return Path(huggingface_hub.hf_hub_download(match[1], name, revision=match[2]))
    except Exception as error:  # The hub's errors share no class with those of its HTTP library.
        why = next((text for kind, text in causes.items() if isinstance(error, kind)), one_line(error))
        raise UserError(
            f"{source} is not a local folder, and its {name} could not be downloaded from the Hugging Face "
            f"hub: {why}."
        ) from error


def _unsupported(reason: str) -> UserError:
    supported = "; ".join(f"{family.publisher} {', '.join(family.architectures)}" for family in FAMILIES)
    return UserError(f"{reason}. The supported networks are {supported}.")


def family_of(architecture: str) -> Family:
    return next(family for family in FAMILIES if architecture in family.architectures)


def read_card(source: str) -> Card:
    """Reads the architecture and preprocessing of a checkpoint, given its hub name or folder."""
    text, card = _file(source, _CONFIG).read_bytes(), None
    for family in FAMILIES:
        with contextlib.suppress(json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            card = family.preprocessing(json.loads(text))
            if card.architecture in family.architectures:
                return card
    if card is not None:
        raise _unsupported(f"{source} is a {card.architecture}")
    raise _unsupported(f"The {_CONFIG} of {source} is not {' or '.join(f.publisher for f in FAMILIES)}")


def build_pretrained(architecture: str, image_size: int, precision: str, platform: str) -> nn.Module:
    """Returns the backbone of a pretrained architecture, without weights."""
    return family_of(architecture).build(architecture, image_size, precision, platform)


def read_variables(source: str) -> dict[str, ArrayTree]:
    """Returns the backbone's `params` and `batch_stats`, without the checkpoint's classification head."""
    import safetensors
    import safetensors.numpy

    try:
        tensors = safetensors.numpy.load_file(_file(source, _WEIGHTS))
        tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
        card = read_card(source)
        variables = family_of(card.architecture).convert_weights(tensors)
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(
            f"The {_WEIGHTS} of {source} is damaged, or does not fit its {_CONFIG}: {error}"
        ) from error
    backbone = build_pretrained(card.architecture, card.image_size, "float32", "tpu")
    images = jax.ShapeDtypeStruct((1, card.image_size, card.image_size, len(card.mean)), np.float32)
    layers = jax.eval_shape(functools.partial(backbone.init, train=False), jax.random.key(0), images)[
        "params"
    ]
    if extra := sorted(variables["params"].keys() - layers.keys()):  # type: ignore[union-attr]
        raise UserError(
            f"The {_WEIGHTS} of {source} has the layer {extra[0]}, which a {card.architecture} lacks."
        )
    return variables


def default_settings(source: str) -> FineTuning:
    """Returns the fine-tuning defaults of a checkpoint's family.

    The checkpoint is only read if the families disagree, so that listing a sweep's runs needs no download.
    """
    if len(shared := {family.defaults for family in FAMILIES}) == 1:
        return shared.pop()
    return family_of(read_card(source).architecture).defaults
