"""Inference with a trained network."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from adacal_jax._io.tables.names import IDENTIFIER, is_named_like
from adacal_jax._io.tables.table import Dialect, as_strings
from adacal_jax.data.input_type import EncodeOptions, InputBlocks, InputType
from adacal_jax.devices import Devices
from adacal_jax.models import Classifier
from adacal_jax.training.familiarity import Familiarity
from adacal_jax.training.predictor import Outputs, Predictor, ensemble_logits, forward
from adacal_jax.training.state import Weights


@dataclasses.dataclass(frozen=True, eq=False)
class ServedModel:
    """A trained network with the preprocessing of its inputs.

    Attributes:
      build: returns the classifier for a JAX platform name.
      members: the weights of the network, or of each member of an ensemble.
      familiarity: flags inputs unlike the training data. Runs of older releases have none.
    """

    input_type: InputType
    build: Callable[[str], Classifier]
    members: list[Weights]
    batch_size: int
    flip_tta: bool
    familiarity: Familiarity | None = None

    def encode(
        self, source: object, dialect: Dialect = Dialect(), allow_unusual: bool = False
    ) -> InputBlocks:
        """Reads and preprocesses `source`. Returns its table and blocks of (raw rows, encoded inputs)."""
        return self.input_type.encode(
            source, EncodeOptions(self.members[0].statistics, dialect, allow_unusual)
        )

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """Returns `[N, K]` logits for encoded inputs."""
        return self.outputs(inputs).logits

    def outputs(self, inputs: np.ndarray) -> Outputs:
        predictor, members = self._on_devices
        return predictor(members, np.asarray(inputs))

    def outputs_of(self, source: object, dialect: Dialect = Dialect()) -> Outputs:
        """Encodes `source`, however unusual its values are, and runs the network on it."""
        blocks = [
            self.outputs(inputs) for _, inputs in self.encode(source, dialect, allow_unusual=True).blocks
        ]
        return Outputs(
            logits=np.concatenate([block.logits for block in blocks]),
            features=np.concatenate([block.features for block in blocks]),
        )

    def ids(self, source: object) -> list[str]:
        """Returns each row's file name or ID column, or else its position."""
        table, blocks = self.encode(source, allow_unusual=True)
        # The first column that is named like an ID or a file name.
        id_column = next((i for i, name in enumerate(table.header) if is_named_like(name, IDENTIFIER)), None)
        if id_column is None:
            return [str(row) for row in range(sum(len(inputs) for _, inputs in blocks))]
        return [cell for block, _ in blocks for cell in as_strings(block.columns[id_column]).to_pylist()]

    def forward_fn(self, platform: str) -> Callable[[list[Weights], jax.Array], Outputs]:
        """Returns the pure function `(members, inputs) -> Outputs`, built for a JAX platform.

        Its logits are the ensemble's, and its features are the first member's.
        """
        model = self.build(platform)

        def network(members: list[Weights], inputs: jax.Array) -> Outputs:
            outputs = [forward(model, weights, inputs, self.flip_tta) for weights in members]
            return Outputs(ensemble_logits([output.logits for output in outputs]), outputs[0].features)

        return network

    @functools.cached_property
    def _on_devices(self) -> tuple[Predictor, list[Weights]]:
        devices = Devices.of(jax.local_devices())
        predictor = Predictor(self.forward_fn(devices.platform), devices, self.batch_size, self.input_type)
        return predictor, devices.put(self.members)
