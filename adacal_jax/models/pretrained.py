"""timm's ResNets, from the Hugging Face hub or from a folder, read with no PyTorch and no pickle."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from chex import ArrayTree

from adacal_jax._io.errors import UserError

ARCHITECTURES = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
}
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


class Card(NamedTuple):
    """What a checkpoint says of itself. `mean` and `std` are for pixels from 0 to 1."""

    architecture: str
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def _file(source: str, name: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        if not (folder / name).is_file():
            raise UserError(
                f"{folder} must hold timm's {_CONFIG} and {_WEIGHTS}, and has no {name}. "
                "Pickles are never loaded."
            )
        return folder / name
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise UserError(
            f"pretrained is {source!r}, which is neither a folder nor a name such as timm/resnet18.a1_in1k."
        )
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except Exception as error:  # The hub's errors share no class with those of its HTTP library.
        why = str(error).strip().splitlines()[0][:200]
        raise UserError(
            f"{source} is no folder here, and its {name} could not be had from the Hugging Face hub: {why}"
        ) from error


def read_card(source: str) -> Card:
    path = _file(source, _CONFIG)
    known = f"timm's {', '.join(ARCHITECTURES)}"
    try:
        content = json.loads(path.read_bytes())
        inputs = content["pretrained_cfg"]
        card = Card(
            content["architecture"], inputs["input_size"][-1], tuple(inputs["mean"]), tuple(inputs["std"])
        )
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The {_CONFIG} of {source} is not timm's. The networks that can be read are {known}."
        ) from error
    if card.architecture not in ARCHITECTURES:
        raise UserError(f"{source} is a {card.architecture}. The networks that can be read are {known}.")
    return card


def _layers(names: list[str]) -> dict[str, tuple[str, str]]:
    """Our name of each layer, and timm's of its convolution and of its batch norm."""
    layers = {"stem": ("conv1", "bn1")}
    for name in names:
        if match := re.fullmatch(r"(layer(\d)\.(\d+))\.(?:conv(\d)|downsample\.0)\.weight", name):
            block, stage, place, number = match.groups()
            ours = f"block{int(stage) - 1}_{place}"
            if number:
                layers[f"{ours}_conv{int(number) - 1}"] = f"{block}.conv{number}", f"{block}.bn{number}"
            else:
                layers[f"{ours}_shortcut"] = f"{block}.downsample.0", f"{block}.downsample.1"
    return layers


def read_variables(source: str) -> dict[str, ArrayTree]:
    """The backbone's `params` and `batch_stats`, without the checkpoint's own head."""
    import safetensors
    import safetensors.numpy

    try:
        arrays = {
            name: array.astype(np.float32)
            for name, array in safetensors.numpy.load_file(_file(source, _WEIGHTS)).items()
        }
        params, batch_stats = {}, {}
        for name, (conv, norm) in _layers(list(arrays)).items():
            kernel = np.ascontiguousarray(arrays[f"{conv}.weight"].transpose(2, 3, 1, 0))
            params[name] = {
                "kernel": kernel,
                "scale": arrays[f"{norm}.weight"],
                "bias": arrays[f"{norm}.bias"],
            }
            batch_stats[name] = {"mean": arrays[f"{norm}.running_mean"], "var": arrays[f"{norm}.running_var"]}
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(
            f"The {_WEIGHTS} of {source} is damaged, or is not a ResNet of timm's: {error}"
        ) from error
    return {"params": params, "batch_stats": batch_stats}
