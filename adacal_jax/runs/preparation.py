"""What a run starts from, and what `config.json` says about it. Nothing here is slow."""

from typing import NamedTuple

import jax
import numpy as np
import optax

from adacal_jax.data.dataset import Splits
from adacal_jax.inputs.images import Images
from adacal_jax.inputs.streamed import Streamed
from adacal_jax.models import Classifier
from adacal_jax.runs.defaults import ResolvedConfig
from adacal_jax.runs.network import Network, Variables, started_from
from adacal_jax.training.state import Weights, first_weights


class Given(NamedTuple):
    """What a caller from Python may bring in place of the config's names."""

    network: Network | None = None
    optimizer: optax.GradientTransformation | None = None
    variables: Variables | None = None  # For a built-in model.
    own_data: bool = False


def first_model(
    config: ResolvedConfig, splits: Splits, network: Network, key: jax.Array
) -> tuple[Classifier, Weights]:
    statistics = splits.statistics
    if network.card is not None and isinstance(splits.input_type, Images):
        white = splits.input_type.white_level(splits.train.x)
        statistics = {
            name: white * np.array(getattr(network.card, name), np.float32) for name in ("mean", "std")
        }
    model = Classifier(network.backbone, len(splits.class_names))
    x = splits.train.x[:2]
    weights = first_weights(model, key, x.loaded() if isinstance(x, Streamed) else x, statistics)
    if network.variables is None:
        return model, weights
    collections = {"params": weights.params, "batch_stats": weights.batch_stats}
    for name, fresh in collections.items():
        if "backbone" in fresh:
            collections[name] = {
                **fresh,
                "backbone": started_from(fresh["backbone"], network.variables.get(name, {}), name),
            }
    return model, weights._replace(**collections)
