"""The family of timm's ResNets."""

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


def _timm_names(architecture: str) -> dict[str, tuple[str, str]]:
    """Maps each layer that an architecture can have to timm's names for its convolution and its batch norm.

    For example, "block0_0_conv1" maps to ("layer1.0.conv2", "layer1.0.bn2").
    timm counts stages and convolutions from 1, and we from 0.
    """
    depths, bottleneck = _ARCHITECTURES[architecture]
    layers = {"stem": ("conv1", "bn1")}
    for stage, depth in enumerate(depths):
        for block in range(depth):
            ours, theirs = f"block{stage}_{block}", f"layer{stage + 1}.{block}"
            layers[f"{ours}_shortcut"] = f"{theirs}.downsample.0", f"{theirs}.downsample.1"
            for i in range(3 if bottleneck else 2):
                layers[f"{ours}_conv{i}"] = f"{theirs}.conv{i + 1}", f"{theirs}.bn{i + 1}"
    return layers


def _convert_weights(card: Card, tensors: dict[str, np.ndarray]) -> dict[str, ArrayTree]:
    """Turns timm's tensors into Flax variables, and refuses any that our ResNet has no place for."""
    layers = {  # Those that the checkpoint has. Most blocks have no convolution on their shortcut.
        name: (conv, norm)
        for name, (conv, norm) in _timm_names(card.architecture).items()
        if name == "stem" or f"{conv}.weight" in tensors
    }
    kernels = {f"{conv}.weight" for conv, _ in layers.values()}
    norms_and_head = {norm for _, norm in layers.values()} | {"fc"}
    # Every tensor of a batch norm or of the head is accepted, such as "bn1.running_mean" and "fc.bias".
    used = kernels | {name for name in tensors if name.rpartition(".")[0] in norms_and_head}
    if unused := sorted(tensors.keys() - used):
        raise UserError(
            f"This is not a plain {card.architecture}: it also has the tensors {listed(unused, 3)}."
        )
    params, batch_stats = {}, {}
    for name, (conv, norm) in layers.items():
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
