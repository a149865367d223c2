"""Reading a finished run's history and weights back from its folder."""

from pathlib import Path

import jax
import numpy as np

from adacal_jax._io.arrays import stored_array
from adacal_jax._io.errors import UserError
from adacal_jax.analysis.results import RunFacts
from adacal_jax.data.augment import standardize
from adacal_jax.models import Classifier
from adacal_jax.run_format import checkpoint, files
from adacal_jax.run_format.checkpoint import Arrays
from adacal_jax.run_format.records import Description, Epoch
from adacal_jax.runs import frozen
from adacal_jax.runs.identity import identity
from adacal_jax.training.checkpoints import Checkpoints
from adacal_jax.training.state import Weights


def _last_checkpoint(folder: Path, description: Description, needed_for: str) -> Arrays:
    arrays = Checkpoints(folder / files.CHECKPOINTS).read(description["config"]["epochs"])
    if arrays is None:
        raise UserError(
            f"The last checkpoint of {folder} is missing or damaged, and is needed for {needed_for}. "
            "Restore it from a copy, "
            "or move results.json away and train again, which resumes from the one before."
        )
    return arrays


def stored_history(folder: Path, description: Description) -> list[Epoch]:
    """From `history.jsonl`, or where that is damaged, from the last checkpoint."""
    history = files.read_history(folder, description["config"]["epochs"])
    return history or checkpoint.unpack_history(
        _last_checkpoint(folder, description, f"its damaged {files.HISTORY}")
    )


def stored_weights(folder: Path, description: Description, model: Classifier) -> Weights:
    """Those that the run was validated and tested with."""
    data = description["data"]
    arrays = _last_checkpoint(folder, description, "predictions")
    key = jax.random.key(0)
    arrays |= {
        name.replace(":average:", ":", 1): array
        for name, array in arrays.items()
        if name.startswith("state:average:")
    }

    def statistics() -> dict[str, np.ndarray]:
        return {
            name: arrays[f"state:statistics:{name}"]
            for name in ("mean", "std")
            if f"state:statistics:{name}" in arrays
        }

    if description["config"].get("freeze"):
        head = {name: arrays[f"state:params:head:{name}"] for name in ("kernel", "bias")}
        arrays = frozen.joined(
            frozen.read_frozen(folder / files.FROZEN), Weights({"head": head}, {}, statistics())
        )
    sample = jax.ShapeDtypeStruct((2, *data["input_shape"]), data["input_dtype"])
    shapes = jax.eval_shape(
        lambda x: model.init({"params": key, "dropout": key}, standardize(x, statistics()), train=False),
        sample,
    )
    return checkpoint.unflatten(
        Weights(shapes["params"], shapes.get("batch_stats", {}), statistics()), arrays
    )


def run_facts(description: Description, history: list[Epoch], learned_epochs: np.ndarray | None) -> RunFacts:
    settings = identity(description["config"])
    settings |= {name: Path(settings[name]).name for name in ("dataset", "pretrained") if settings[name]}
    return RunFacts(settings, description["method"], history, learned_epochs)


def stored_facts(folder: Path) -> RunFacts:
    description = files.read_description(folder)
    learned = folder / files.LEARNED_EPOCHS
    if not (folder / files.PREDICTIONS).is_file():
        raise files.unfinished(folder)
    facts = run_facts(
        description,
        stored_history(folder, description),
        stored_array(learned).read() if learned.exists() else None,
    )
    return (
        facts._replace(shift=files.read_results(folder).get("shift"))
        if (folder / files.RESULTS).exists()
        else facts
    )
