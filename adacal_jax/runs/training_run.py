"""One run: fit, predict, analyse, save, render."""

import contextlib
import dataclasses
import socket
from pathlib import Path

import flax.linen as nn
import jax
import optax
from flax import nnx
from jax.experimental.compilation_cache import compilation_cache

from adacal_jax._io.console import say
from adacal_jax._io.errors import UserError
from adacal_jax._io.files import make_folder
from adacal_jax.data import Dataset, sources
from adacal_jax.data.dataset import Splits
from adacal_jax.devices import Devices, warn_of_idle_accelerator
from adacal_jax.inputs.input_type import InputType
from adacal_jax.predictions.predictions import Predictions, Rows
from adacal_jax.predictions.runs import run_predictions
from adacal_jax.run_format import files
from adacal_jax.run_format.records import Description
from adacal_jax.runs import frozen
from adacal_jax.runs.assembly import Keys, assemble, descent
from adacal_jax.runs.checks import check_given, check_run, warn_about_run
from adacal_jax.runs.config import Config
from adacal_jax.runs.defaults import ResolvedConfig, resolve
from adacal_jax.runs.description import describe_run
from adacal_jax.runs.folder import RunFolder, progress_in
from adacal_jax.runs.identity import folder_name
from adacal_jax.runs.loading import load_splits, stored_read_options
from adacal_jax.runs.network import Variables, network_for, own_network
from adacal_jax.runs.preparation import Given, first_model
from adacal_jax.runs.run import Run, opened
from adacal_jax.runs.shift import add_shift, check_shift, wants_shift
from adacal_jax.training.hosts import LeadProcess
from adacal_jax.training.loop import Parts, run_epochs
from adacal_jax.training.progress import Progress
from adacal_jax.training.snapshot import Snapshot

RUNS_FOLDER = "adacal_runs"


def train(
    config: Config | None = None,
    dataset: Dataset | None = None,
    model: nn.Module | nnx.Module | None = None,
    optimizer: optax.GradientTransformation | None = None,
    variables: Variables | None = None,
) -> Run:
    """Trains one run, or resumes it, or opens it if it is finished.

    Args:
      config: the settings; by default `adaptive_ls` on the embedded data.
      dataset: your own arrays, or a DataFrame, in place of `config.dataset`.
      model: your own backbone, in place of `config.model`. It returns features, and the last layer is added
        here. A Linen module is called as `model(x, train=...)`. An NNX module or a bound one starts from the
        weights that it has.
      optimizer: any optax transformation, in place of the config's optimiser, rate, schedule and decay.
      variables: the backbone's first `params` and `batch_stats`, as its `init` returns them.

    Returns:
      The finished run.
    """
    config = config or Config()
    given = Given(
        None if model is None else own_network(model, variables), optimizer, variables, dataset is not None
    )
    check_given(config, given)
    if dataset is None:
        sources.check_exists(config.dataset)
    else:
        config = dataclasses.replace(
            config, dataset=dataset.name if isinstance(dataset, Dataset) else "table"
        )
    if jax.process_count() == 1:  # Before a long download. Of several, it is not yet known which will write.
        make_folder(Path(config.workdir or RUNS_FOLDER).expanduser(), "workdir")
    return train_on(config, _splits_for(config, dataset, given), given)


def _default_workdir(config: Config, input_type: type[InputType], extra: list[str], given: Given) -> Path:
    return Path(RUNS_FOLDER, folder_name(resolve(config, input_type, given.network is not None), *extra))


def _python_marks(splits: Splits, given: Given) -> list[str]:
    """What tells apart, in a folder's name, data and models that were given in Python."""
    if not given.own_data and given.network is None:
        return []
    return [splits.fingerprint, "None" if given.network is None else given.network.name]


def _splits_for(config: Config, dataset: object, given: Given) -> Splits:
    """Loads the splits. If the run's folder exists already, they are read with that run's options."""
    options = {}
    if config.workdir is not None:
        options = stored_read_options(Path(config.workdir).expanduser())
    elif not given.own_data and given.network is None:
        options = stored_read_options(
            _default_workdir(config, sources.input_type_of(config.dataset), [], given)
        )
    else:  # The folder's name depends on the data, so load the data with the options of a candidate folder.
        candidates = map(stored_read_options, Path(RUNS_FOLDER).glob(f"*-seed{config.seed}-*/"))
        if candidate := next(filter(None, candidates), None):
            splits = load_splits(config, dataset, candidate)
            marks = _python_marks(splits, given)
            options = stored_read_options(_default_workdir(config, type(splits.input_type), marks, given))
    if jax.process_count() > 1:
        options = LeadProcess.elect(bool(options)).call(dict, options)
    return load_splits(config, dataset, options)


def train_on(asked: Config, splits: Splits, given: Given = Given(), claimed: bool = False) -> Run:
    """`train`, on data that is loaded and split. `claimed` says that the caller holds the folder's claim."""
    config = resolve(asked, type(splits.input_type), given.network is not None, len(splits.train.y))
    devices = Devices.of(jax.devices())
    check_run(config, splits, given, devices)
    check_shift(config, splits)
    warn_about_run(asked, config, splits)
    warn_of_idle_accelerator(devices)
    if config.compile_cache is not None:
        _use_compile_cache(Path(config.compile_cache).expanduser())
    network = given.network or network_for(config, devices.platform, given.variables)
    model, weights = first_model(config, splits, network, Keys.of(config.seed).init)
    how = descent(config, splits, weights, given.optimizer)
    if config.workdir is None:
        marks = _python_marks(splits, given)
        marks += (
            [network.weights_fingerprint] if network.weights_fingerprint and config.pretrained is None else []
        )
        marks += [f"{size:.3g}" for size in how.signature or ()]
        config = dataclasses.replace(config, workdir=str(Path(RUNS_FOLDER, folder_name(config, *marks))))
    path = Path(str(config.workdir)).expanduser().absolute()
    description = describe_run(config, splits, network, weights, how.signature, devices)

    lead = LeadProcess.elect(progress_in(path))
    with RunFolder(path, config, description) as folder:
        if not lead.call(folder.open, claimed):
            inputs = splits
            if config.freeze:
                lead.call(frozen.save_frozen, path / files.FROZEN, weights)
                model, weights, inputs = frozen.on_features(
                    model, weights, splits, devices, config.batch_size
                )
            parts, snapshot = assemble(config, inputs, model, weights, how, devices)
            snapshot = _fit(parts, snapshot, config, folder, lead)
            lead.call(folder.finish, _predict(parts, snapshot, inputs, description), snapshot)
        elif config.progress and lead.is_current:
            say(f"The run in {config.workdir} is finished already.")
        if wants_shift(config):
            lead.call(
                lambda: add_shift(dataclasses.replace(opened(path), _network=given.network), splits, config)
            )
    return dataclasses.replace(lead.call(opened, path), _network=given.network)


def _fit(
    parts: Parts, snapshot: Snapshot, config: ResolvedConfig, folder: RunFolder, lead: LeadProcess
) -> Snapshot:
    """Resumes if there is a checkpoint, and goes through the epochs, saving each and showing progress."""
    if (arrays := lead.call(folder.resume)) is not None:
        snapshot = snapshot.restored(arrays)
    del arrays
    lead.call(folder.log, snapshot.history)
    shown = config.progress and lead.is_current
    done = len(snapshot.history)
    mesh = parts.devices.mesh
    if shown:
        start = f"Resuming after epoch {done}" if done else "Training"
        host = f" on {socket.gethostname()}" if jax.process_count() > 1 else ""
        say(f"{start} on {mesh.size} × {mesh.devices[0].device_kind}, in {config.workdir}{host}")
    steps_per_epoch = len(parts.train.y) // config.batch_size
    with contextlib.closing(Progress(config.epochs, steps_per_epoch, done, shown)) as progress:
        try:
            for latest in run_epochs(parts, snapshot, progress.steps):
                lead.call(folder.save, latest)
                progress.epoch(latest.history[-1])
                snapshot = latest
        except UserError:  # Such as an image that broke since the start. It must cost no finished epoch.
            if lead.is_current:
                folder.keep(snapshot)
            raise
    return snapshot


def _predict(parts: Parts, snapshot: Snapshot, splits: Splits, description: Description) -> Predictions:
    weights = parts.devices.put(snapshot.state.weights)
    test = Rows(
        parts.predictor.logits(weights, splits.test.x),
        splits.test.y,
        *splits.test.notes._replace(segments=dict(splits.test.notes.segments)),
    )
    return run_predictions(description, test, parts.validation.rows(parts.validation.logits(weights)))


def _use_compile_cache(folder: Path) -> None:
    if jax.config.jax_compilation_cache_dir != str(folder):  # type: ignore[attr-defined]
        make_folder(folder, "compile_cache")
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache.
        compilation_cache.set_cache_dir(str(folder))
