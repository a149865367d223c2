"""Building the description of a run that is stored as `config.json`."""

import hashlib
import importlib.metadata
import platform
import typing

import jax
from chex import ArrayTree

import adacal_jax
from adacal_jax.data.dataset import Splits
from adacal_jax.data.registry import save_input_type
from adacal_jax.methods import Method
from adacal_jax.models.backbones import VGG11
from adacal_jax.models.network import Network
from adacal_jax.runs.defaults import ResolvedConfig
from adacal_jax.runs.identity import as_dict
from adacal_jax.runs.own_code import backbone_fingerprint, method_fingerprints
from adacal_jax.runs.records import FORMAT_VERSION, DataRecord, Description, MethodRecord, ModelRecord
from adacal_jax.training.setup import Setup
from adacal_jax.training.state import Weights

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def _describe_data(splits: Splits, weights: Weights) -> DataRecord:
    record = {
        "fingerprint": splits.fingerprint,
        "sizes": {"train": len(splits.train.y), "val": len(splits.val.y), "test": len(splits.test.y)},
        "standardized": bool(weights.statistics),  # They are empty if the inputs are used as they are.
        "class_names": list(splits.class_names),
        **save_input_type(splits.input_type),
    }
    if splits.read_options:
        record["read_options"] = splits.read_options
    return typing.cast(DataRecord, record)


def _describe_model(network: Network, params: ArrayTree) -> ModelRecord:
    """Records the network's name and size, and fingerprints of its shapes and of any given weights."""
    shapes = [
        (jax.tree_util.keystr(path, simple=True, separator="/"), leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(params)
    ]
    record = ModelRecord(
        fingerprint=hashlib.sha256(repr((network.name, shapes)).encode()).hexdigest()[:16],
        name=network.name,
        parameters=sum(leaf.size for leaf in jax.tree.leaves(params)),
    )
    if (fingerprint := network.weights_fingerprint) is not None:
        record["weights"] = fingerprint
    elif isinstance(network.backbone, VGG11) and network.backbone.feature_scale != 1:
        # A wide VGG11 initialises its last batch norm at this scale, not at the usual 1. The shapes do not
        # show that, so it is recorded to keep a sweep from pooling runs with different initialisations.
        record["init"] = f"scale{network.backbone.feature_scale:g}"
    if network.card is not None:
        record["card"] = network.card._asdict()
    return record


def describe_run(
    config: ResolvedConfig,
    method: MethodRecord,
    network: Network,
    setup: Setup,
    has_own_backbone: bool,
) -> Description:
    """Returns the content of `config.json`."""
    mesh = setup.devices.mesh
    versions = {"adacal_jax": adacal_jax.__version__, "python": platform.python_version()}
    description = Description(
        format_version=FORMAT_VERSION,
        config=as_dict(config),
        method=method,
        flip_tta=setup.settings.flip_tta,
        data=_describe_data(setup.splits, setup.weights),
        model=_describe_model(network, setup.weights.params),
        versions=versions | {package: importlib.metadata.version(package) for package in _PACKAGES},
        devices={
            "count": mesh.size,
            "kind": mesh.devices[0].device_kind,
            "processes": jax.process_count(),
        },
    )
    if setup.optimizer_signature is not None:
        description["optimizer"] = setup.optimizer_signature
    description["own_code"] = {"backbone": backbone_fingerprint(setup)} if has_own_backbone else {}
    if isinstance(config.method, Method):
        description["own_code"] |= method_fingerprints(setup)
    return description
