"""Inference with a trained network."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from adacal_jax._io.cells import key
from adacal_jax._io.tables.names import IDENTIFIER
from adacal_jax._io.tables.table import Dialect, texts
from adacal_jax.devices import Devices
from adacal_jax.inputs.input_type import EncodeOptions, InputBlocks, InputType
from adacal_jax.models import Classifier
from adacal_jax.models.classifier import WithFeatures
from adacal_jax.training.familiarity import Familiarity
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.state import Weights


class Outputs(NamedTuple):
    logits: np.ndarray
    features: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class ServedModel:
    """A trained network with the preprocessing of its inputs.

    Attributes:
      build: returns the classifier for a JAX platform name.
      familiarity: flags inputs unlike the training data. Runs of older releases have none.
    """

    input_type: InputType
    build: Callable[[str], Classifier]
    weights: Weights
    batch_size: int
    familiarity: Familiarity | None = None

    def encode(
        self, source: object, dialect: Dialect = Dialect(), allow_unusual: bool = False
    ) -> InputBlocks:
        """Reads and preprocesses `source`. Returns its header and blocks of (columns, encoded inputs)."""
        return self.input_type.encode(source, EncodeOptions(self.weights.statistics, dialect, allow_unusual))

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """Returns `[N, K]` logits for encoded inputs."""
        return self.outputs(inputs).logits.copy()

    def outputs(self, inputs: np.ndarray) -> Outputs:
        """Runs the network on encoded inputs."""
        predictor, weights = self._on_devices
        joined = predictor.logits(weights, np.asarray(inputs))
        return Outputs(*np.split(joined, [len(self.weights.params["head"]["bias"])], axis=1))

    def outputs_of(self, source: object) -> Outputs:
        """Encodes `source`, however unusual its values are, and runs the network on it."""
        parts = [self.outputs(inputs) for _, inputs in self.encode(source, allow_unusual=True).blocks]
        return Outputs(*map(np.concatenate, zip(*parts, strict=True)))

    def ids(self, source: object) -> list[str]:
        """Returns each row's file name or ID column, or else its position."""
        header, blocks = self.encode(source, allow_unusual=True)
        column = next((i for i, name in enumerate(header) if re.fullmatch(IDENTIFIER, key(name))), None)
        if column is None:
            return [str(row) for row in range(sum(len(inputs) for _, inputs in blocks))]
        return [cell for columns, _ in blocks for cell in texts(columns[column]).to_pylist()]

    @functools.cached_property
    def _on_devices(self) -> tuple[Predictor, Weights]:
        devices = Devices.of(jax.local_devices())
        model = self.build(devices.platform)
        both = WithFeatures(model.backbone, model.num_classes)
        return Predictor(both, devices, self.batch_size, self.input_type), devices.put(self.weights)
