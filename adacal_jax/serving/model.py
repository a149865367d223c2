"""Inference with a trained network."""

import dataclasses
import functools
import re
from collections.abc import Callable

import jax
import numpy as np

from adacal_jax._io.cells import key
from adacal_jax._io.tables.names import IDENTIFIER
from adacal_jax._io.tables.table import Dialect, texts
from adacal_jax.devices import Devices
from adacal_jax.inputs.input_type import EncodeOptions, InputBlocks, InputType
from adacal_jax.models import Classifier
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.state import Weights


@dataclasses.dataclass(frozen=True, eq=False)
class ServedModel:
    """A trained network with the preprocessing of its inputs.

    Attributes:
      build: returns the classifier for a JAX platform name.
    """

    input_type: InputType
    build: Callable[[str], Classifier]
    weights: Weights
    batch_size: int

    def encode(
        self, source: object, dialect: Dialect = Dialect(), allow_unusual: bool = False
    ) -> InputBlocks:
        """Reads and preprocesses `source`. Returns its header and blocks of (columns, encoded inputs)."""
        return self.input_type.encode(source, EncodeOptions(self.weights.statistics, dialect, allow_unusual))

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """Returns `[N, K]` logits for encoded inputs."""
        predictor, weights = self._on_devices
        return predictor.logits(weights, np.asarray(inputs))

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
        return Predictor(self.build(devices.platform), devices, self.batch_size), devices.put(self.weights)
