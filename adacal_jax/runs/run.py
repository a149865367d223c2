"""A finished run: its metrics, history and model."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import flax.linen as nn
import numpy as np

from adacal_jax import posthoc
from adacal_jax._io import file_names
from adacal_jax._io.files import Json, local_path
from adacal_jax._io.tables.table import Dialect
from adacal_jax.data.registry import load_input_type
from adacal_jax.errors import UserError
from adacal_jax.metrics.log_space import probabilities
from adacal_jax.models import Classifier
from adacal_jax.models.family import Card
from adacal_jax.models.network import Network, built_network, own_network
from adacal_jax.posthoc.fitting import with_reference
from adacal_jax.reporting.rendering.sections import shift_section
from adacal_jax.reporting.rendering.summary import console_text
from adacal_jax.reporting.results import Results
from adacal_jax.runs import metadata
from adacal_jax.runs.migrations import upgrade_data
from adacal_jax.runs.records import Description
from adacal_jax.runs.saved_predictions import read_run_predictions
from adacal_jax.runs.stored import stored_familiarity, stored_history, stored_weights
from adacal_jax.serving.deployment import Deployment
from adacal_jax.serving.export import export_model
from adacal_jax.serving.flags import InputFlags
from adacal_jax.serving.model import ServedModel
from adacal_jax.training.history import Epoch

if TYPE_CHECKING:
    import pandas as pd
    from flax import nnx


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run:
    """A finished run, as `train` and `load` return it.

    Attributes:
      workdir: the run folder.
      description: its `config.json`.
      results: its `results.json`.
      history: its `history.jsonl`, one dict per epoch.
    """

    workdir: Path
    description: Description
    results: Json
    history: list[Epoch]
    _network: Network | None = None

    @property
    def test(self) -> Json:
        """The test metrics by name, such as `accuracy`, `nll` and `ece`."""
        return self.results["test"]

    @property
    def test_scaled(self) -> Json:
        """The test metrics after temperature scaling."""
        return self.results["test_scaled"]

    @property
    def temperature(self) -> float:
        """The temperature that minimises the validation NLL."""
        return self.results["temperature"]

    @property
    def class_names(self) -> list[str]:
        """The class names, in the order of the probability columns."""
        return self.description["data"]["class_names"]

    @functools.cached_property
    def calibrator(self) -> posthoc.Calibrator:
        """The calibrator chosen on the validation split. It is fitted on demand if the run stored none."""
        if (self.workdir / file_names.CALIBRATOR).exists():
            return posthoc.load(self.workdir / file_names.CALIBRATOR)
        val = read_run_predictions(self.workdir).val
        assert val is not None
        labels = np.array(self.class_names)[val.labels]  # Indices could be taken for names such as "1".
        return posthoc.calibrate(val.values, labels, from_logits=True, class_names=self.class_names)

    def __repr__(self) -> str:
        page = self.workdir / file_names.REPORT
        report = page if page.exists() else self.workdir / file_names.RESULTS
        results = Results.from_json(self.results)
        shift = f"\n\n{shift_section(results.shift, results.task).as_text()}" if results.shift else ""
        return f"{console_text(results, is_run=True)}{shift}\nReport: {report}"

    def inputs(self, x: object, *, allow_unusual: bool = False) -> np.ndarray:
        """Encodes new data as the training data was encoded.

        Args:
          x: an array like the training inputs, not standardised; a DataFrame; a list of texts or image files;
            or the path of an image, a folder of images, a table or an .npy file.
          allow_unusual: warn, instead of raising, if most of a table's column is unlike the training data.

        Returns:
          The `[N, ...]` array that the network and its export take.
        """
        blocks = [inputs for _, inputs in self._model.encode(x, allow_unusual=allow_unusual).blocks]
        # A table's blocks are `EncodedRows`, an ndarray subclass that lets `predict` accept them as encoded
        # already. `concatenate` returns a plain array, so `view` restores the type.
        return np.concatenate(blocks).view(type(blocks[0]))

    def ids(self, x: object) -> list[str]:
        """Returns an identifier for each row of `x`, in the order of `predict`'s output.

        Args:
          x: anything that `inputs` takes.

        Returns:
          Each image's path within its folder, the values of a table's ID column, or else row numbers.
        """
        return self._model.ids(x)

    def logits(self, x: object, *, allow_unusual: bool = False) -> np.ndarray:
        """Computes the network's uncalibrated logits.

        Args:
          x: anything that `inputs` takes.
          allow_unusual: warn, instead of raising, if most of a table's column is unlike the training data.

        Returns:
          `[N, K]` logits.
        """
        blocks = self._model.encode(x, allow_unusual=allow_unusual).blocks
        return np.concatenate([self.network_logits(inputs) for _, inputs in blocks])

    def predict(
        self,
        x: object,
        *,
        scaled: bool | None = None,
        calibrated: bool | None = None,
        allow_unusual: bool = False,
    ) -> np.ndarray:
        """Predicts calibrated class probabilities, as the `predict` command does.

        `predict(x)` applies the run's calibrator. `predict(x, scaled=True)` applies only temperature scaling.
        `predict(x, calibrated=False)` and `predict(x, scaled=False)` both give the network's plain softmax.

        Args:
          x: anything that `inputs` takes.
          scaled: whether to divide the logits by the fitted temperature.
          calibrated: whether to apply the calibrator. By default it is applied unless `scaled` is passed.
          allow_unusual: warn, instead of raising, if most of a table's column is unlike the training data.

        Returns:
          `[N, K]` probabilities, with columns in the order of `class_names`.
        """
        if scaled and calibrated:
            raise UserError(
                "Pass scaled=True for the temperature, or calibrated=True for the calibrator, not both."
            )
        if calibrated is None:
            calibrated = scaled is None
        if calibrated:
            # Runs the network and then the calibrator, with the `predict` command's default flags.
            answers = self._deployment.answers(x, InputFlags(), allow_unusual)
            return np.concatenate([answer.probs for answer in answers.blocks], dtype=np.float32)
        logits = self.logits(x, allow_unusual=allow_unusual)
        return np.asarray(probabilities(logits / np.float32(self.temperature if scaled else 1)))

    def decide(self, x: object, *, allow_unusual: bool = False) -> "pd.DataFrame":
        """Calibrates, decides and checks for unfamiliar inputs, exactly as the `predict` command does.

        Args:
          x: one input or many: texts; PIL images, their files' bytes, or uint8 arrays of any size; a row as a
            dict; or anything that `inputs` takes. For a text run a string is a text, and a file is a `Path`.
          allow_unusual: warn, instead of raising, if most of a table's column is unlike the training data.

        Returns:
          A row for each input, with `p_CLASS`, `unfamiliar` and, with a rule, `decision` and `refer`.
        """
        return self._deployment.decide(x, allow_unusual)

    def unfamiliar(self, x: object) -> np.ndarray:
        """Flags inputs that are unlike the training data, as the `predict` command does.

        Args:
          x: anything that `inputs` takes.

        Returns:
          A bool for each row. About `Config.unfamiliar_rate` of ordinary inputs are flagged too.
        """
        if (familiarity := self._model.familiarity) is None:
            raise UserError(
                "This run is from an older release, and stored no training features. Train it again."
            )
        return familiarity.is_unfamiliar(self._model.outputs_of(x).features)

    def export(self, path: str | os.PathLike) -> None:
        """Exports the whole model as one file, for any batch size. It takes what `inputs` returns.

        An `.onnx` file needs the extra `onnx`. It returns what `decide` does, and a text model's
        `tokenizer.json` is written beside it. A `.jax` file returns what `predict` does, by
        `jax.export.deserialize(bytearray(data)).call(inputs)`.

        Args:
          path: the file to write. It may replace an earlier export, but no other file.
        """
        export_model(local_path(path, "path"), self._model, self.calibrator)

    def rows(
        self, x: object, dialect: Dialect = Dialect(), *, allow_unusual: bool = False
    ) -> tuple[list[str], Iterator[tuple[list, np.ndarray]]]:
        """Encodes new data like `inputs`, but one block of rows at a time, to limit memory use.

        Args:
          x: anything that `inputs` takes.
          dialect: the encoding, delimiter, quoting and sheet of a table file.
          allow_unusual: warn, instead of raising, if most of a table's column is unlike the training data.

        Returns:
          The names of the columns that identify rows, and an iterator of (those columns, encoded inputs).
        """
        table, blocks = self._model.encode(x, dialect, allow_unusual)
        return table.header, ((block.columns, inputs) for block, inputs in blocks)

    def network_logits(self, inputs: np.ndarray) -> np.ndarray:
        """Computes logits for inputs that are encoded already.

        Args:
          inputs: the result of `inputs`.

        Returns:
          `[N, K]` logits.
        """
        return self._model.logits(inputs)

    @functools.cached_property
    def _deployment(self) -> Deployment:
        return deployment(self)

    @functools.cached_property
    def _model(self) -> ServedModel:
        """The run's network, weights and input type."""
        config, model_record = self.description["config"], self.description["model"]
        # The library can rebuild a built-in model, a pretrained one (from its card), and a linear probe.
        can_rebuild = (
            config["model"] is not None or "card" in model_record or model_record["name"] == "linear"
        )
        if self._network is None and not can_rebuild:
            raise UserError(f"This run used your own backbone: load(workdir, model={model_record['name']}).")

        def build(platform: str) -> Classifier:
            card = Card(**model_record["card"]) if "card" in model_record else None
            network = self._network or built_network(config, card, platform)
            return Classifier(network.backbone, len(self.class_names))

        # The CPU's classifier only gives the names and shapes of the weights to read.
        members = [
            stored_weights(self.workdir, self.description, build("cpu"), member)
            for member in range(config.get("members") or 1)
        ]
        return ServedModel(
            input_type=load_input_type(upgrade_data(self.description), self.workdir),
            build=build,
            members=members,
            batch_size=config["batch_size"],
            flip_tta=self.description.get("flip_tta", False),
            familiarity=stored_familiarity(self.workdir),
        )


def deployment(run: Run) -> Deployment:
    """Returns a run's network and calibrator, ready to predict and to monitor.

    The calibrator's `reference` is what new data is compared with. If an older run stored none, it is
    computed from the validation split.
    """
    calibrator, config = run.calibrator, run.description["config"]
    if calibrator.reference is None and (val := read_run_predictions(run.workdir).val) is not None:
        calibrator = with_reference(calibrator, val)
    assert calibrator.reference is not None
    # Record in the reference which columns of a table hold the labels, weights and groups.
    columns: Json = {name: config.get(name) for name in ("label_column", "weight_column", "group_column")}
    reference = dataclasses.replace(calibrator.reference, **columns)
    return Deployment(dataclasses.replace(calibrator, reference=reference), run._model)


def open_run(folder: Path, own_backbone: Network | None = None) -> Run:
    """Reads the finished run in `folder`. Its weights are loaded on first use."""
    description = metadata.read_description(folder)
    return Run(
        folder, description, metadata.read_results(folder), stored_history(folder, description), own_backbone
    )


def load(workdir: str | os.PathLike, model: "nn.Module | nnx.Module | None" = None) -> Run:
    """Opens a finished run.

    Args:
      workdir: the run folder, of any released format.
      model: if the run used your own backbone, an instance of it. Only prediction needs it.

    Returns:
      The run, with its metrics, history and `predict`.
    """
    network = None if model is None else own_network(model)
    run = open_run(local_path(workdir, "workdir").absolute(), network)
    if network is not None and network.name != run.description["model"]["name"]:
        raise UserError(f"This run's model is {run.description['model']['name']}, not {network.name}.")
    return run
