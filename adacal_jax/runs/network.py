"""A run's network: built in, pretrained or the user's own, and the weights that it starts from."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
from chex import ArrayTree
from flax import nnx

from adacal_jax._io.errors import UserError
from adacal_jax._io.files import Json
from adacal_jax.models import build_backbone, pretrained
from adacal_jax.models.classifier import build_pretrained
from adacal_jax.models.from_nnx import FromNNX, SplitModule
from adacal_jax.runs.config import Config
from adacal_jax.runs.identity import as_dict
from adacal_jax.runs.outline import outline

Variables = Mapping[str, ArrayTree]


class Network(NamedTuple):
    """`variables` replace the backbone's own initialisation, and `card` is a pretrained one's."""

    backbone: nn.Module
    name: str
    variables: Variables | None = None
    card: pretrained.Card | None = None

    @property
    def weights_fingerprint(self) -> str | None:
        if self.variables is None:
            return None
        digest = hashlib.sha256(repr(self.card and (self.card.mean, self.card.std)).encode())
        for leaf in jax.tree.leaves(self.variables):
            digest.update(np.ascontiguousarray(leaf).view(np.uint8).data)
        return digest.hexdigest()[:16]


def own_network(model: object, variables: Variables | None = None) -> Network:
    """A bound Linen module and an NNX module bring their weights with them."""
    if isinstance(model, nnx.Module):
        if variables is not None:
            raise UserError(
                "An NNX module holds its own weights. Load them into it, and leave variables out."
            )
        split = SplitModule(model)
        return Network(
            FromNNX(split),
            f"{split.title}(nnx {hashlib.sha256(split.settings.encode()).hexdigest()[:8]})",
            split.variables,
        )
    if not isinstance(model, nn.Module):
        raise UserError(
            "model must be an instance of a Flax module, Linen or NNX. Put a name in Config(model=...)."
        )
    if model.scope is not None:
        model, bound = model.unbind()
        variables = bound if variables is None else variables
    if variables is not None and not (isinstance(variables, Mapping) and "params" in variables):
        raise UserError(
            'variables must be the backbone\'s own, as its init returns them: {"params": ..., '
            '"batch_stats": ...}.'
        )
    return Network(model, outline(model), variables)


def built_network(settings: Json, card: pretrained.Card | None, platform: str) -> Network:
    """The backbone that a config names, without any weights."""
    if card is None:
        return Network(
            build_backbone(settings["model"], settings["width"], settings["precision"], platform),
            settings["model"],
        )
    size = settings.get("image_size") or card.image_size
    return Network(
        build_pretrained(card.architecture, size, settings["precision"], platform),
        card.architecture,
        card=card,
    )


def network_for(config: Config, platform: str, variables: Variables | None = None) -> Network:
    """The same with its first weights, where they are pretrained or given."""
    if config.pretrained is None:
        return built_network(as_dict(config), None, platform)._replace(variables=variables)
    network = built_network(as_dict(config), pretrained.read_card(config.pretrained), platform)
    return network._replace(variables=pretrained.read_variables(config.pretrained))


def started_from(fresh: ArrayTree, given: ArrayTree, collection: str) -> ArrayTree:
    """The given arrays in the structure of the backbone's own, all of which they must cover."""

    def named(tree: ArrayTree) -> dict[str, np.ndarray]:
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): leaf
            for path, leaf in jax.tree.leaves_with_path(tree)
        }

    wanted, found = named(fresh), named(given)
    for name, leaf in wanted.items():
        if name not in found or np.shape(found[name]) != leaf.shape:
            has = f"have shape {np.shape(found[name])}" if name in found else "lack it"
            raise UserError(
                f"The backbone has {collection}/{name} of shape {leaf.shape}, but the variables {has}."
            )
    return jax.tree.unflatten(
        jax.tree.structure(fresh), [np.asarray(found[name], leaf.dtype) for name, leaf in wanted.items()]
    )
