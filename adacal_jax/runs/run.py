"""A finished run: its figures, and its model."""

import dataclasses
import functools
import os
import re
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

from adacal_jax import posthoc
from adacal_jax._io.cells import key
from adacal_jax._io.errors import UserError
from adacal_jax._io.files import Json, local_path
from adacal_jax._io.tables.names import IDENTIFIER
from adacal_jax._io.tables.table import Dialect, texts
from adacal_jax.compat.runs import upgrade_data
from adacal_jax.devices import Devices
from adacal_jax.inputs.input_type import InputBlocks
from adacal_jax.inputs.registry import load_input_type
from adacal_jax.models import Classifier, pretrained
from adacal_jax.posthoc.logs import probabilities
from adacal_jax.predictions.runs import read_run_predictions
from adacal_jax.reporting.sections import shift_section
from adacal_jax.reporting.summary import closing_table
from adacal_jax.run_format import files
from adacal_jax.run_format.records import Description, Epoch
from adacal_jax.runs.exporting import export_model
from adacal_jax.runs.network import Network, built_network, own_network
from adacal_jax.runs.stored import stored_history, stored_weights
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.state import Weights


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run:
    """What `train` and `load` return.

    Attributes:
      workdir: the run folder.
      description: its `config.json`.
      results: its `results.json`.
      history: its `history.jsonl`, a dict an epoch.
    """

    workdir: Path
    description: Description
    results: Json
    history: list[Epoch]
    _network: Network | None = None

    @property
    def test(self) -> Json:
        """The test figures, by the metrics' names."""
        return self.results["test"]

    @property
    def test_scaled(self) -> Json:
        """The same after temperature scaling."""
        return self.results["test_scaled"]

    @property
    def temperature(self) -> float:
        return self.results["temperature"]

    @property
    def class_names(self) -> list[str]:
        return self.description["data"]["class_names"]

    @functools.cached_property
    def calibrator(self) -> posthoc.Calibrator:
        """The one that was chosen on validation. For a run that stored none, it is fitted now."""
        if (self.workdir / files.CALIBRATOR).exists():
            return posthoc.load(self.workdir / files.CALIBRATOR)
        val = read_run_predictions(self.workdir).val
        assert val is not None
        return posthoc.calibrate(val.values, val.labels, from_logits=True, class_names=self.class_names)

    def __repr__(self) -> str:
        report = self.workdir / files.REPORT
        shift = f"\n\n{shift_section(self.results).as_text()}" if self.results.get("shift") else ""
        return (
            f"{closing_table(self.results, is_run=True)}{shift}\nReport: "
            f"{report if report.exists() else self.workdir / files.RESULTS}"
        )

    def inputs(self, x: object) -> np.ndarray:
        """New rows as the network and its export take them, prepared as the training data was.

        `x` is an array like the training inputs, not standardised; a DataFrame; a list of image files; or the
        path of an image, a folder of images, a table or an .npy file.
        """
        return np.concatenate([block for _, block in self.rows(x).blocks])

    def ids(self, x: object) -> list[str]:
        """Names the rows: an image's path within its folder, a table's ID column, or else numbers."""
        header, blocks = self.rows(x)
        column = next((i for i, name in enumerate(header) if re.fullmatch(IDENTIFIER, key(name))), None)
        if column is None:
            return [str(row) for row in range(sum(len(block) for _, block in blocks))]
        return [cell for columns, _ in blocks for cell in texts(columns[column]).to_pylist()]

    def logits(self, x: object) -> np.ndarray:
        """The network's logits `[N, K]`, for anything that `inputs` takes."""
        return np.concatenate([self.network_logits(block) for _, block in self.rows(x).blocks])

    def predict(self, x: object, *, scaled: bool | None = None, calibrated: bool = False) -> np.ndarray:
        """Probabilities `[N, K]`, for anything that `inputs` takes.

        Args:
          scaled: apply the fitted temperature. By default only `temperature_scaling` does.
          calibrated: apply the run's calibrator instead.
        """
        if scaled and calibrated:
            raise UserError(
                "Pass scaled=True for the temperature, or calibrated=True for the calibrator, not both."
            )
        logits = self.logits(x)
        if calibrated:
            return np.asarray(self.calibrator.predict(logits), np.float32)
        if self.description["method"]["scaled"] if scaled is None else scaled:
            logits = logits / np.float32(self.temperature)
        return np.asarray(probabilities(logits))

    def export(self, path: str | os.PathLike) -> None:
        """Writes one file with standardisation, network and calibrator inside, for any batch size.

        `jax.export.deserialize(bytearray(data)).call(run.inputs(x))` gives what `predict` does with
        `calibrated=True`.
        """
        export_model(
            local_path(path, "path"),
            self._classifier("tpu"),
            self._weights,
            self.calibrator,
            self.description["data"],
        )

    def rows(self, x: object, dialect: Dialect = Dialect()) -> InputBlocks:
        return load_input_type(upgrade_data(self.description)).encode(x, self._weights.statistics, dialect)

    def network_logits(self, inputs: np.ndarray) -> np.ndarray:
        predictor, weights = self._predictor
        return predictor.logits(weights, inputs)

    def _classifier(self, platform: str) -> Classifier:
        config, model, network = self.description["config"], self.description["model"], self._network
        if network is None:
            if config["model"] is None and "card" not in model:
                raise UserError(f"This run used your own backbone: load(workdir, model={model['name']}).")
            network = built_network(
                config, pretrained.Card(**model["card"]) if "card" in model else None, platform
            )
        return Classifier(network.backbone, len(self.class_names))

    @functools.cached_property
    def _weights(self) -> Weights:
        return stored_weights(self.workdir, self.description, self._classifier("cpu"))

    @functools.cached_property
    def _predictor(self) -> tuple[Predictor, Weights]:
        devices = Devices.of(jax.local_devices())
        return Predictor(
            self._classifier(devices.platform), devices, self.description["config"]["batch_size"]
        ), devices.put(self._weights)


def opened(folder: Path) -> Run:
    description = files.read_description(folder)
    return Run(folder, description, files.read_results(folder), stored_history(folder, description))


def load(workdir: str | os.PathLike, model: nn.Module | nnx.Module | None = None) -> Run:
    """Opens a finished run. If it used your own backbone, `predict` needs that as `model`."""
    run = opened(local_path(workdir, "workdir").absolute())
    network = None if model is None else own_network(model)
    if network is not None and network.name != run.description["model"]["name"]:
        raise UserError(f"This run's model is {run.description['model']['name']}, not {network.name}.")
    return dataclasses.replace(run, _network=network)
