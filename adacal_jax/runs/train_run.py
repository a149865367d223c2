"""`train`: wraps `training.fit` with a run folder, so that a run is checkpointed, resumed and reported."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.experimental.compilation_cache import compilation_cache

from adacal_jax._io import file_names
from adacal_jax._io.console import say
from adacal_jax._io.files import Json, make_folder
from adacal_jax.data import Dataset, sources
from adacal_jax.data.dataset import Splits
from adacal_jax.devices import Devices, warn_of_idle_accelerator
from adacal_jax.methods import Method
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.models.network import Network, Variables, network_for, own_network
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.runs import metadata
from adacal_jax.runs.callbacks import FolderCallbacks
from adacal_jax.runs.checks import UserObjects, check_given, check_run, warn_about_run
from adacal_jax.runs.config import Config, decision_flags
from adacal_jax.runs.datasets import load_splits, stored_read_options
from adacal_jax.runs.defaults import ResolvedConfig, resolve, training_settings
from adacal_jax.runs.description import describe_run
from adacal_jax.runs.folder import RunFolder, progress_in
from adacal_jax.runs.identity import as_dict, describe_method, folder_name
from adacal_jax.runs.migrations import renamed_method, stored_method
from adacal_jax.runs.records import Description
from adacal_jax.runs.run import Run, open_run
from adacal_jax.runs.saved_predictions import read_run_predictions, run_predictions
from adacal_jax.runs.shift import add_shift, check_shift, wants_shift
from adacal_jax.runs.stored import stored_facts
from adacal_jax.training.fit import fit
from adacal_jax.training.hosts import LeadProcess
from adacal_jax.training.predictor import ensemble_logits
from adacal_jax.training.setup import FittedModel, Setup, set_up

if TYPE_CHECKING:
    from flax import nnx

RUNS_FOLDER = "adacal_runs"
_DEFAULT_FOR = {"adacal": "training a network", "linear_probe": "text and pretrained models"}


def train(
    config: Config | None = None,
    dataset: Dataset | None = None,
    model: "nn.Module | nnx.Module | None" = None,
    optimizer: optax.GradientTransformation | None = None,
    variables: Variables | None = None,
) -> Run:
    """Trains one run, or resumes it, or opens it if it is finished.

    Args:
      config: the settings; by default `adacal` on the embedded data.
      dataset: your own arrays, or a DataFrame, in place of `config.dataset`.
      model: your own backbone, in place of `config.model`. It returns features, and the last layer is added
        here. A Linen module is called as `model(x, train=...)`. An NNX module or a bound one starts from the
        weights that it has.
      optimizer: any optax transformation, replacing the config's optimiser, learning rate, schedule and
        decay.
      variables: the backbone's initial `params` and `batch_stats`, as its `init` returns them.

    Returns:
      The finished run.
    """
    config = config or Config()
    user_objects = UserObjects(
        network=None if model is None else own_network(model, variables),
        optimizer=optimizer,
        variables=variables,
        own_data=dataset is not None,
    )
    check_given(config, user_objects)
    if dataset is None:
        sources.check_exists(config.dataset)
    else:  # A DataFrame has no name of its own, so it is recorded as "table".
        config = dataclasses.replace(
            config, dataset=dataset.name if isinstance(dataset, Dataset) else "table"
        )
    # Fail before a long download. With several hosts, the one that writes has not been elected yet.
    if jax.process_count() == 1:
        make_folder(Path(config.workdir or RUNS_FOLDER).expanduser(), "workdir")
    config = dataclasses.replace(config, method=_method_to_train(config, optimizer is not None))
    # A run of an earlier release must be read with that release's options, which only one host may have.
    local_read_options = _legacy_read_options(config, dataset, user_objects)
    host_with_options = LeadProcess.elect(bool(local_read_options))
    read_options = host_with_options.call_and_broadcast(lambda: local_read_options)
    return train_on(config, load_splits(config, dataset, read_options), user_objects)


def _method_to_train(config: Config, has_own_optimizer: bool) -> str | Method | None:
    """Returns the method of the run that is being resumed, or else the config's. None means the default."""
    if config.workdir is not None:
        folder = Path(config.workdir).expanduser()
        lead = LeadProcess.elect(progress_in(folder))  # The host with the most of the run on disk.
        if resumed_method := lead.call_and_broadcast(_method_to_resume, folder, config):
            return resumed_method
    # For text or a pretrained model the default would be `linear_probe`, which takes no optimiser.
    return "adacal" if config.method is None and has_own_optimizer else config.method


def _method_to_resume(folder: Path, config: Config) -> str | None:
    """Returns the method with which to resume the run in `folder`, or None to keep the config's.

    If the config names no method, it is the run's. A method may also have been renamed: an early release's
    `adacal` is now `averaged_mix`. Resuming such a run with "adacal@0.1" gives "averaged_mix@0.1".
    """
    if not file_names.is_run_folder(folder) or isinstance(config.method, Method):
        return None
    description = metadata.read_description(folder)
    # The name in the run's files, and what that same method is called today.
    name_on_disk, name_today = description["config"]["method"], stored_method(description)
    if config.method is None:
        return name_today
    names_the_stored_method = re.match(rf"{re.escape(name_on_disk)}\b", config.method.replace(" ", ""))
    if name_on_disk != name_today and names_the_stored_method:
        say(
            f"{folder} holds an earlier release's {name_on_disk}, and keeps that recipe. "
            f"It is now named {name_today}."
        )
        return renamed_method(config.method)  # Renames it, and keeps a suffix such as "@0.1".
    return None


def _fingerprints(splits: Splits, user_objects: UserObjects) -> list[str]:
    """Returns fingerprints of the data and model passed from Python, for the default folder name."""
    if not user_objects.own_data and user_objects.network is None:
        return []
    return [splits.fingerprint, "None" if user_objects.network is None else user_objects.network.name]


def _legacy_read_options(config: Config, dataset: object, user_objects: UserObjects) -> Json:
    """Returns the `DataOptions` overrides needed to resume a run of an earlier release, or usually `{}`.

    They are stored in the run's folder. Without a `workdir`, that folder's name must be worked out first.
    """
    if config.workdir is not None:
        return stored_read_options(Path(config.workdir).expanduser())
    if not user_objects.own_data and user_objects.network is None:  # The config alone names the folder.
        input_type, fingerprints = sources.input_type_of(config.dataset, config.text_column), []
    else:
        # The name also hashes the loaded data, and loading needs the options. So try those of any run with
        # this seed. If they are wrong, the name is of no existing folder, and the result is `{}`.
        options_by_run = map(stored_read_options, Path(RUNS_FOLDER).glob(f"*-seed{config.seed}-*/"))
        if not (trial_options := next((options for options in options_by_run if options), None)):
            return {}  # No run of this seed has any options, so neither has this one.
        splits = load_splits(config, dataset, trial_options)
        input_type, fingerprints = type(splits.input_type), _fingerprints(splits, user_objects)
    resolved = resolve(config, input_type, own_model=user_objects.network is not None)
    return stored_read_options(Path(RUNS_FOLDER, folder_name(resolved, *fingerprints)))


def train_on(
    requested: Config, splits: Splits, user_objects: UserObjects = UserObjects(), claimed: bool = False
) -> Run:
    """Does the work of `train`, on data that is already loaded and split.

    Args:
      requested: the settings, whose defaults are resolved here.
      splits: the data.
      user_objects: the network, optimiser and initial weights passed from Python, if any.
      claimed: whether the caller holds the folder's lock already.

    Returns:
      The finished run.
    """
    has_own_backbone = user_objects.network is not None
    resolved = resolve(requested, type(splits.input_type), has_own_backbone)
    loop_settings = training_settings(resolved, len(splits.train.y), type(splits.input_type))
    devices = Devices.of(jax.devices())
    check_run(resolved, loop_settings, splits, user_objects, devices)
    check_shift(resolved, splits)  # Fails early if a requested test under distribution shift cannot run.
    if resolved.progress and splits.summary:
        say("\n".join(splits.summary))
    if resolved.progress and requested.method is None:
        say(f"Method: {resolved.method}, the default for {_DEFAULT_FOR[str(resolved.method)]}.")
    warn_about_run(requested, resolved, splits)
    warn_of_idle_accelerator(devices)
    if resolved.compile_cache is not None:
        _use_compile_cache(Path(resolved.compile_cache).expanduser())

    network = user_objects.network or network_for(as_dict(resolved), devices.platform, user_objects.variables)
    setups = (  # One network, or one for each member of an ensemble. Each is set up only when it is needed.
        set_up(
            dataclasses.replace(loop_settings, seed=seed), splits, network, devices, user_objects.optimizer
        )
        for seed in _member_seeds(resolved)
    )
    first_setup = next(setups)  # It describes the run, so it is needed before the folder is opened.
    # The folder's config also has the defaults that depend on the data's size, such as Muon's batch size.
    saved_config = _config_to_save(resolved, first_setup, network, user_objects)
    # `describe_method` takes `resolved`, because it records whether the batch size and so on were unset.
    description = describe_run(
        saved_config, describe_method(resolved), network, first_setup, has_own_backbone
    )
    with RunFolder(saved_config, description) as folder:
        return _train_and_report(
            folder, itertools.chain([first_setup], setups), splits, user_objects.network, claimed
        )


def _member_seeds(config: Config) -> list[int]:
    """Returns the seed of the network, or of each member. No two ensembles of a sweep share a member."""
    members = config.members or 1
    return [(config.seed * members + member) % 2**32 for member in range(members)]


def _config_to_save(
    config: ResolvedConfig, setup: Setup, network: Network, user_objects: UserObjects
) -> ResolvedConfig:
    """Returns the config to save, with the batch size, learning rate, weight decay and workdir filled in."""
    config = dataclasses.replace(
        config,
        batch_size=setup.settings.batch_size,
        learning_rate=setup.settings.optimizer.learning_rate,
        weight_decay=setup.settings.optimizer.weight_decay,
    )
    if config.workdir is not None:
        return config
    # Name the folder after the settings and whatever was passed from Python.
    fingerprints = _fingerprints(setup.splits, user_objects)
    # Initial weights count only if passed from Python, since the settings name a pretrained model already.
    if config.pretrained is None and network.weights_fingerprint:
        fingerprints.append(network.weights_fingerprint)
    # A user's own optimiser is identified by the sizes of the updates that it gives on dummy gradients.
    fingerprints += [f"{update_size:.3g}" for update_size in setup.optimizer_signature or ()]
    return dataclasses.replace(config, workdir=str(Path(RUNS_FOLDER, folder_name(config, *fingerprints))))


def _train_and_report(
    folder: RunFolder, setups: Iterator[Setup], splits: Splits, own_backbone: Network | None, holds_lock: bool
) -> Run:
    """Opens the folder, and does what its run still lacks: training, a new report, or scores under shift.

    `setups` has one network, or each member of an ensemble. Opening locks the folder, unless `holds_lock`.
    """
    config, path = folder.config, folder.path
    lead = LeadProcess.elect(progress_in(path))  # The host with the most of the run on disk writes it.
    is_finished = lead.call_and_broadcast(folder.open, holds_lock)
    if not is_finished:
        fits = [_fit_member(setup, folder, lead, member) for member, setup in enumerate(setups)]
        # The predictions are the whole ensemble's. The reported training history is the first member's.
        lead.call_and_broadcast(folder.finish, _predictions(fits, splits, folder.description), fits[0])
    else:
        if config.progress and lead.is_this_process:
            say(f"The run in {config.workdir} is finished already.")
        # A decision rule (from costs, say) or a positive label needs a new report, but no new training.
        if decision_flags(config).asks_for_rule or config.positive_label:
            lead.call_and_broadcast(
                lambda: folder.report(read_run_predictions(path, config.positive_label), stored_facts(path))
            )
    if wants_shift(config):
        lead.call_and_broadcast(lambda: add_shift(open_run(path, own_backbone), splits, config))
    # Each host adds its own copy of the backbone, which may not survive a broadcast.
    return dataclasses.replace(lead.call_and_broadcast(open_run, path), _network=own_backbone)


def _fit_member(setup: Setup, folder: RunFolder, lead: LeadProcess, member: int) -> FittedModel:
    """Trains or resumes one network. `member` is its index in the ensemble, or 0."""
    if member == 0:
        lead.call_and_broadcast(folder.start, setup)
    with FolderCallbacks(setup, folder, lead, member) as callbacks:
        fitted = fit(setup, callbacks)
        callbacks.finish()
    return fitted


def _predictions(fits: list[FittedModel], splits: Splits, description: Description) -> Predictions:
    """Wraps the test and validation logits as `Predictions`.

    `fits` has one network, or each member of an ensemble. Their probabilities are averaged, and the first
    supplies the validation labels and the flags for unfamiliar inputs.
    """
    test_annotations, val_annotations = splits.test.annotations, fits[0].val.annotations
    test_logits = np.asarray(ensemble_logits([fitted.test_logits for fitted in fits]))
    val_logits = np.asarray(ensemble_logits([fitted.val_logits for fitted in fits]))
    unfamiliar = fits[0].familiarity.is_unfamiliar(fits[0].test_features)
    return run_predictions(
        description,
        test=Rows(
            values=test_logits,
            labels=splits.test.y,
            weights=test_annotations.weights,
            groups=test_annotations.groups,
            segments=dict(test_annotations.segments),
            ids=test_annotations.ids,
            unfamiliar=unfamiliar,
        ),
        val=Rows(
            val_logits,
            fits[0].val.y,
            val_annotations.weights,
            val_annotations.groups,
            ids=val_annotations.ids,
        ),
    )


def _use_compile_cache(folder: Path) -> None:
    if jax.config.jax_compilation_cache_dir != str(folder):  # type: ignore[attr-defined]
        make_folder(folder, "compile_cache")
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache.
        compilation_cache.set_cache_dir(str(folder))
