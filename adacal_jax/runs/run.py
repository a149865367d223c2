"""A finished run: its figures, and its model."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from adacal_jax.data.dataset import as_inputs
from adacal_jax.errors import UserError
from adacal_jax.models import Classifier, build_backbone
from adacal_jax.reporting import run_files
from adacal_jax.reporting.summary import closing_table
from adacal_jax.runs.fingerprint import outline
from adacal_jax.training.checkpoints import Checkpoints, unflatten
from adacal_jax.training.sharding import Devices
from adacal_jax.training.steps import Predictor


class _Weights(NamedTuple):
    params: Any
    batch_stats: Any
    statistics: dict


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
    description: dict[str, Any]
    results: dict[str, Any]
    history: list[dict[str, Any]]
    _backbone: nn.Module | None = None

    @property
    def test(self) -> dict[str, Any]:
        """The test figures, by the metrics' names."""
        return self.results["test"]

    @property
    def test_scaled(self) -> dict[str, Any]:
        """The same after temperature scaling."""
        return self.results["test_scaled"]

    @property
    def temperature(self) -> float:
        return self.results["temperature"]

    @property
    def class_names(self) -> list[str]:
        return self.description["data"]["class_names"]

    def __repr__(self) -> str:
        return f"{closing_table(self.results, trained=True)}\nReport: {self.workdir / run_files.REPORT}"

    def predict(self, x: Any, *, scaled: bool | None = None) -> np.ndarray:
        """Probabilities `[N, K]` for inputs as they were given for training, not standardised.

        `scaled` applies the fitted temperature. By default only `temperature_scaling` does.
        """
        x, data = as_inputs(x, "given"), self.description["data"]
        shape = tuple(data["input_shape"])
        if len(shape) == 3 and x.shape[1:] + (1,) == shape:
            x = x[..., None]
        if x.shape[1:] != shape:
            raise UserError(f"This run takes a batch of inputs of shape {shape}, but x has shape {x.shape}.")
        if (
            data["input_dtype"] == "uint8"
            and x.dtype.kind == "f"
            and (x.min() < 0 or x.max() <= 1)
            and (x % 1).any()
        ):
            raise UserError(
                "This run was trained on pixels from 0 to 255, but x looks rescaled. Pass raw pixels."
            )
        predictor, weights = self._model
        logits = predictor.logits(weights, predictor.batches(x), len(x))
        if self.description["method"]["scaled"] if scaled is None else scaled:
            logits = logits / np.float32(self.temperature)
        return np.asarray(jax.nn.softmax(logits))

    @functools.cached_property
    def _model(self) -> tuple[Predictor, _Weights]:
        config, data = self.description["config"], self.description["data"]
        devices, backbone = Devices.of(jax.local_devices()), self._backbone
        if backbone is None:
            if config["model"] is None:
                raise UserError(
                    "This run used your own backbone: load(workdir, "
                    f"model={self.description['model']['name']})."
                )
            backbone = build_backbone(config["model"], config["width"], config["precision"], devices.platform)
        model = Classifier(backbone, len(self.class_names))
        arrays = Checkpoints(self.workdir / run_files.CHECKPOINTS).read(config["epochs"])
        if arrays is None:
            raise UserError(
                f"The last checkpoint of {self.workdir} is missing or damaged. Delete its results.json and "
                "train again, which resumes from the one before."
            )
        sample = jax.ShapeDtypeStruct(
            (2, *data["input_shape"]), "float32" if data["standardized"] else data["input_dtype"]
        )
        key = jax.random.key(0)
        shapes = jax.eval_shape(lambda x: model.init({"params": key, "dropout": key}, x, train=False), sample)
        statistics = {
            name: arrays[f"state:statistics:{name}"] for name in ("mean", "std") if data["standardized"]
        }
        weights = unflatten(_Weights(shapes["params"], shapes.get("batch_stats", {}), statistics), arrays)
        return Predictor(model, devices, config["batch_size"]), devices.put(weights)


def load(workdir: str | os.PathLike, model: nn.Module | None = None) -> Run:
    """Opens a finished run. If it used your own backbone, `predict` needs that as `model`."""
    path = Path(workdir).expanduser().absolute()
    description = run_files.read_config(path)
    if model is not None and outline(model) != description["model"]["name"]:
        raise UserError(f"This run's model is {description['model']['name']}, not {outline(model)}.")
    return Run(path, description, run_files.read_results(path), run_files.read_history(path), model)
