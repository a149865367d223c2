"""Reading a finished run's history and weights back from its folder."""

from pathlib import Path

import jax
import numpy as np

from adacal_jax import posthoc
from adacal_jax._io import file_names
from adacal_jax._io.arrays import select_by_prefix, stored_array, stored_arrays
from adacal_jax._io.files import Json
from adacal_jax.data.images.augment import standardize
from adacal_jax.errors import UserError
from adacal_jax.models import Classifier
from adacal_jax.reporting.results import RunFacts
from adacal_jax.runs import metadata
from adacal_jax.runs.checkpoint_arrays import Arrays, unflatten, unpack_history
from adacal_jax.runs.checkpoints import Checkpoints
from adacal_jax.runs.identity import result_settings
from adacal_jax.runs.migrations import stored_method
from adacal_jax.runs.records import Description
from adacal_jax.training.familiarity import Familiarity
from adacal_jax.training.frozen import with_head
from adacal_jax.training.history import Epoch
from adacal_jax.training.state import Weights

_INPUT_MEAN_STD_PREFIX = "state:statistics:"  # In a checkpoint.


def _last_checkpoint(folder: Path, description: Description, needed_for: str) -> Arrays:
    """Reads the last epoch's checkpoint. `needed_for` completes the error message if it cannot be read."""
    arrays = Checkpoints(folder / file_names.CHECKPOINTS).read(description["config"]["epochs"])
    if arrays is None:
        raise UserError(
            f"The last checkpoint of {folder} is missing or damaged, and is needed for {needed_for}. "
            "Restore it from a copy, "
            "or move results.json away and train again, which resumes from the previous checkpoint."
        )
    return arrays


def stored_history(folder: Path, description: Description) -> list[Epoch]:
    """Reads the history from `history.jsonl`, or from the last checkpoint if that file is damaged."""
    history = metadata.read_history(folder, description["config"]["epochs"])
    return history or unpack_history(
        _last_checkpoint(folder, description, needed_for=f"its damaged {file_names.HISTORY}")
    )


def _network_weights(arrays: Arrays, description: Description, model: Classifier) -> Weights:
    """Arranges flat `arrays` as the model's weights. Its `init` is traced only for the tree and shapes."""
    data, key = description["data"], jax.random.key(0)
    statistics = select_by_prefix(arrays, _INPUT_MEAN_STD_PREFIX)
    shapes = jax.eval_shape(
        lambda x: model.init({"params": key, "dropout": key}, standardize(x, statistics), train=False),
        jax.ShapeDtypeStruct((2, *data["input_shape"]), data["input_dtype"]),  # A dummy batch.
    )
    return unflatten(Weights(shapes["params"], shapes.get("batch_stats", {}), statistics), arrays)


def stored_weights(folder: Path, description: Description, model: Classifier, member: int) -> Weights:
    """Reads the weights that a member was validated and tested with: the averaged ones, if it has them."""
    arrays = _last_checkpoint(file_names.member_folder(folder, member), description, needed_for="predictions")
    # Any averaged weights replace the plain ones: "state:average:params:w" overwrites "state:params:w".
    averaged = select_by_prefix(arrays, "state:average:")  # Strips the prefix, which leaves "params:w".
    arrays |= {f"state:{name}": array for name, array in averaged.items()}
    if not description["config"].get("freeze"):
        return _network_weights(arrays, description, model)
    # A frozen run's checkpoint holds only the head. The backbone has a file of its own.
    if not (path := folder / file_names.FROZEN).is_file():
        raise UserError(f"{path} is missing, and holds this run's frozen backbone. Restore it from a copy.")
    backbone = {name: stored.read() for name, stored in stored_arrays(path).items()}
    head = {name: arrays[f"state:params:head:{name}"] for name in ("kernel", "bias")}
    # The head was trained on standardised features, so `with_head` folds their mean and std into it.
    feature_mean_std = select_by_prefix(arrays, _INPUT_MEAN_STD_PREFIX)
    return with_head(
        frozen=_network_weights(backbone, description, model),
        trained=Weights(params={"head": head}, batch_stats={}, statistics=feature_mean_std),
    )


def stored_familiarity(folder: Path) -> Familiarity | None:
    """Reads the sample of training features, or returns None for a run of an older release."""
    if not (path := folder / file_names.FAMILIAR).is_file():
        return None
    # `[()]` turns a 0-d array into a scalar, and leaves other arrays as they are.
    fields: Json = {name: stored.read()[()] for name, stored in stored_arrays(path).items()}
    return Familiarity(**fields)


def run_facts(description: Description, history: list[Epoch], learned_epochs: np.ndarray | None) -> RunFacts:
    """Collects the settings and training history that a run's report shows.

    `learned_epochs`, if tracked, is `[N]`: the epoch from which each training example stayed correct.
    """
    settings = result_settings(description["config"]) | {"method": stored_method(description)}
    settings |= {  # Of a path, the report shows only the last part.
        name: Path(settings[name]).name for name in ("dataset", "test_data", "pretrained") if settings[name]
    }
    return RunFacts(
        settings,
        is_scaled=description["method"]["scaled"],
        is_steered=description["method"]["steered"],
        history=history,
        learned_epochs=learned_epochs,
    )


def stored_facts(folder: Path) -> RunFacts:
    """Reads what a run's report shows besides its predictions: settings, history and shift metrics."""
    description = metadata.read_description(folder)
    metadata.finished_file(folder, file_names.PREDICTIONS)  # Called only for its error.
    learned_path = folder / file_names.LEARNED_EPOCHS
    facts = run_facts(
        description,
        stored_history(folder, description),
        learned_epochs=stored_array(learned_path).read() if learned_path.exists() else None,
    )
    if (folder / file_names.RESULTS).exists():
        results = metadata.read_results(folder)
        facts = facts._replace(shift=results.get("shift"))
        if results.get("decision") and (folder / file_names.CALIBRATOR).exists():
            facts = facts._replace(rule=posthoc.load(folder / file_names.CALIBRATOR).rule)
    return facts
