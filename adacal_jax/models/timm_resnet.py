"""The family of timm's ResNets."""

import re

import jax.numpy as jnp
import numpy as np
from chex import ArrayTree

from adacal_jax._io.files import Json
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.models.backbones import ImageNetResNet
from adacal_jax.models.family import Card, Family, FineTuning, ReadJson

# The number of blocks in each stage, and whether they are bottleneck blocks.
_ARCHITECTURES = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
}


def _read_card(config: Json, read: ReadJson) -> Card:
    preprocessing = config["pretrained_cfg"]
    # Any `model_args` are refused but these three, which only affect the head or timm's own training.
    if changes := config.get("model_args", {}).keys() - {"num_classes", "drop_rate", "drop_path_rate"}:
        raise UserError(
            f"This checkpoint changes its architecture with model_args ({listed(sorted(changes))}), which is "
            "not supported."
        )
    return Card(
        architecture=config["architecture"],
        image_size=preprocessing["input_size"][-1],  # Of [channels, height, width].
        mean=tuple(preprocessing["mean"]),
        std=tuple(preprocessing["std"]),
    )


def _build(card: Card, image_size: int, precision: str, platform: str) -> ImageNetResNet:
    depths, bottleneck = _ARCHITECTURES[card.architecture]
    return ImageNetResNet(
        dtype=jnp.dtype(precision),
        cpu_forms=platform == "cpu",
        depths=depths,
        bottleneck=bottleneck,
        image_size=image_size,
    )


def _timm_names(tensor_names: list[str]) -> dict[str, tuple[str, str]]:
    """Maps each of our layer names to timm's names for its convolution and its batch norm.

    The tensor "layer1.0.conv2.weight" gives "block0_0_conv1": ("layer1.0.conv2", "layer1.0.bn2").
    timm counts stages and convolutions from 1, and we from 0.
    """
    layers = {"stem": ("conv1", "bn1")}
    for name in tensor_names:
        if match := re.fullmatch(r"(layer(\d)\.(\d+))\.(?:conv(\d)|downsample\.0)\.weight", name):
            timm_block, stage, block_index, conv_number = match.groups()
            our_block = f"block{int(stage) - 1}_{block_index}"
            if conv_number:  # It is None for "downsample", the shortcut's projection.
                layers[f"{our_block}_conv{int(conv_number) - 1}"] = (
                    f"{timm_block}.conv{conv_number}",
                    f"{timm_block}.bn{conv_number}",
                )
            else:
                layers[f"{our_block}_shortcut"] = f"{timm_block}.downsample.0", f"{timm_block}.downsample.1"
    return layers


def _possible_layers(architecture: str) -> set[str]:
    """Returns our names for all the layers that an architecture can have."""
    depths, bottleneck = _ARCHITECTURES[architecture]
    layers = ["conv0", "conv1", "conv2", "shortcut"] if bottleneck else ["conv0", "conv1", "shortcut"]
    blocks = [f"block{stage}_{i}" for stage, depth in enumerate(depths) for i in range(depth)]
    return {"stem"} | {f"{block}_{layer}" for block in blocks for layer in layers}


def _convert_weights(card: Card, tensors: dict[str, np.ndarray]) -> dict[str, ArrayTree]:
    """Turns timm's tensors into Flax variables, and refuses any that our ResNet has no place for."""
    layers = _timm_names(list(tensors))  # {our layer's name: (timm's convolution, timm's batch norm)}
    kernels = {f"{conv}.weight" for conv, _ in layers.values()}
    norms_and_head = {norm for _, norm in layers.values()} | {"fc"}
    # Every tensor of a batch norm or of the head is accepted, such as "bn1.running_mean" and "fc.bias".
    used = kernels | {name for name in tensors if name.rpartition(".")[0] in norms_and_head}
    if unused := sorted(tensors.keys() - used):
        raise UserError(
            f"This checkpoint is not a plain ResNet: it also has the tensors {listed(unused, 3)}."
        )
    expected = _possible_layers(card.architecture)
    params, batch_stats = {}, {}
    for name, (conv, norm) in layers.items():
        if name not in expected:
            raise UserError(f"This checkpoint has the layer {name}, which a {card.architecture} lacks.")
        kernel = np.ascontiguousarray(tensors[f"{conv}.weight"].transpose(2, 3, 1, 0))  # OIHW to HWIO.
        params[name] = {"kernel": kernel, "scale": tensors[f"{norm}.weight"], "bias": tensors[f"{norm}.bias"]}
        batch_stats[name] = {"mean": tensors[f"{norm}.running_mean"], "var": tensors[f"{norm}.running_var"]}
    return {"params": params, "batch_stats": batch_stats}


TIMM_RESNET = Family(
    publisher="timm's",
    key="architecture",
    architectures=tuple(_ARCHITECTURES),
    read_card=_read_card,
    build=_build,
    convert_weights=_convert_weights,
    defaults=FineTuning(),
)
