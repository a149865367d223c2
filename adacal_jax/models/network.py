"""A backbone (built in, pretrained or the user's own) together with its initial weights."""

import hashlib
import sys
from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
from chex import ArrayTree

from adacal_jax._io.files import Json
from adacal_jax.errors import UserError
from adacal_jax.models import build_backbone
from adacal_jax.models.backbones import Features
from adacal_jax.models.family import Card
from adacal_jax.models.outline import outline
from adacal_jax.models.pretrained import family_of, read_card, read_variables

Variables = Mapping[str, ArrayTree]


class Network(NamedTuple):
    """A backbone, before training.

    Attributes:
      name: identifies the architecture in `config.json`.
      variables: initial weights that replace the backbone's random initialisation.
      card: the architecture and preprocessing of a pretrained checkpoint.
    """

    backbone: nn.Module
    name: str
    variables: Variables | None = None
    card: Card | None = None

    @property
    def weights_fingerprint(self) -> str | None:
        """A short hash of the initial weights and the pixel normalisation. None without initial weights."""
        if self.variables is None:
            return None
        normalisation = (self.card.mean, self.card.std) if self.card else None
        digest = hashlib.sha256(repr(normalisation).encode())
        for leaf in jax.tree.leaves(self.variables):
            digest.update(np.ascontiguousarray(leaf).view(np.uint8).data)
        return digest.hexdigest()[:16]


def own_network(model: object, variables: Variables | None = None) -> Network:
    """Wraps a user's Flax module. An NNX module or a bound Linen module keeps the weights that it has."""
    nnx = sys.modules.get("flax.nnx")  # Avoids importing NNX: if `model` is an NNX module, it is loaded.
    if nnx is not None and isinstance(model, nnx.Module):
        from adacal_jax.models.from_nnx import FromNNX, SplitModule

        if variables is not None:
            raise UserError(
                "An NNX module holds its own weights. Load them into it, and leave variables out."
            )
        split = SplitModule(model)
        return Network(
            FromNNX(split),
            # The class name, and a hash of the hyperparameters of the module and its submodules.
            name=f"{split.title}(nnx {hashlib.sha256(split.settings.encode()).hexdigest()[:8]})",
            variables=split.variables,
        )
    if not isinstance(model, nn.Module):
        raise UserError(
            "model must be an instance of a Flax module, Linen or NNX. Put a name in Config(model=...)."
        )
    if model.scope is not None:  # It is bound to its variables.
        model, bound_variables = model.unbind()
        variables = bound_variables if variables is None else variables
    if variables is not None and not (isinstance(variables, Mapping) and "params" in variables):
        raise UserError(
            'variables must be the backbone\'s own, as its init returns them: {"params": ..., '
            '"batch_stats": ...}.'
        )
    # `outline` is the class and its fields as text.
    return Network(model, name=outline(model), variables=variables)


def built_network(settings: Json, card: Card | None, platform: str) -> Network:
    """Builds the backbone that a run's settings name, without weights. `card` describes a pretrained one."""
    if card is None and settings["model"] is None:  # A linear probe of the inputs themselves.
        return Network(Features(), name="linear")
    if card is None:
        return Network(
            build_backbone(settings["model"], settings["width"], settings["precision"], platform),
            name=settings["model"],
        )
    image_size = settings.get("image_size") or card.image_size
    return Network(
        family_of(card.architecture).build(card, image_size, settings["precision"], platform),
        name=card.architecture,
        card=card,
    )


def network_for(settings: Json, platform: str, variables: Variables | None = None) -> Network:
    """Builds the backbone that a run's settings name, with pretrained weights or else `variables`."""
    if (source := settings["pretrained"]) is None:
        return built_network(settings, card=None, platform=platform)._replace(variables=variables)
    return built_network(settings, read_card(source), platform)._replace(variables=read_variables(source))


def load_variables(fresh: ArrayTree, given: ArrayTree, collection: str) -> ArrayTree:
    """Returns a tree with the structure and dtypes of `fresh`, and the values of `given`.

    `given` must hold each of its arrays, in the same shape. `collection`, such as "params", is for the error.
    """

    def by_path(tree: ArrayTree) -> dict[str, np.ndarray]:
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): leaf
            for path, leaf in jax.tree.leaves_with_path(tree)
        }

    wanted_arrays, given_arrays = by_path(fresh), by_path(given)
    for name, leaf in wanted_arrays.items():
        if name not in given_arrays or np.shape(given_arrays[name]) != leaf.shape:
            problem = f"have shape {np.shape(given_arrays[name])}" if name in given_arrays else "lack it"
            raise UserError(
                f"The backbone has {collection}/{name} of shape {leaf.shape}, but the variables {problem}."
            )
    return jax.tree.unflatten(
        jax.tree.structure(fresh),
        [np.asarray(given_arrays[name], leaf.dtype) for name, leaf in wanted_arrays.items()],
    )
