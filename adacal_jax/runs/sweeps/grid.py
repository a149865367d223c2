"""Running a grid of configs in one folder. Several processes may share it: each takes unlocked runs."""

import contextlib
import dataclasses
import functools
import itertools
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.claim import BusyError, lock_folder
from adacal_jax._io.console import say
from adacal_jax._io.files import make_folder, write_json
from adacal_jax.data import sources
from adacal_jax.data.dataset import Splits
from adacal_jax.errors import UserError, unknown
from adacal_jax.methods import Method, get
from adacal_jax.runs import metadata
from adacal_jax.runs.config import Config
from adacal_jax.runs.datasets import load_splits, stored_read_options
from adacal_jax.runs.defaults import ResolvedConfig, resolve
from adacal_jax.runs.folder import refuse_foreign_files
from adacal_jax.runs.identity import as_dict, describe_method, folder_name
from adacal_jax.runs.records import FORMAT_VERSION, Failure
from adacal_jax.runs.shift import wants_shift
from adacal_jax.runs.sweeps.report import sweep_folder, write_sweep_report
from adacal_jax.runs.train_run import RUNS_FOLDER, train_on


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """The result of `run_sweep`.

    Attributes:
      workdir: the sweep's folder.
      runs: the status of each run, by folder: "done", "failed", "unfinished" or "to do".
      summary: the table of ECE as Markdown; empty for a dry run.
      main_tables: for each setup, the table of accuracy, NLL and ECE as Markdown.
    """

    workdir: Path
    runs: dict[Path, str]
    summary: str = ""
    main_tables: tuple[str, ...] = ()

    @property
    def failed(self) -> list[Path]:
        """The folders of the runs that failed."""
        return [folder for folder, status in self.runs.items() if status == "failed"]

    def __repr__(self) -> str:
        is_dry_run = not self.summary
        lines = [
            f"{status:<11}{folder}" for folder, status in self.runs.items() if is_dry_run or status != "done"
        ]
        lines.append(f"{list(self.runs.values()).count('done')} of {len(self.runs)} runs are done.")
        if not is_dry_run:
            lines += [
                f"Tables in LaTeX, Markdown and CSV (start with main): {self.workdir / 'tables'}",
                f"Report: {self.workdir / file_names.REPORT}",
            ]
        return "\n".join([*self.main_tables, *lines])


def _has_fixed_strength(method: str | Method | None) -> bool:
    return method is not None and get(method).steering is None and "strength" in get(method).settings


def _configs(
    base: Config, axes: dict[str, Sequence], strengths: Sequence[float] | None
) -> Iterator[ResolvedConfig]:
    """Yields the resolved config of each point of the grid. `axes` has the values of each swept setting."""
    for dataset, model, learning_rate, seed, method in itertools.product(
        axes["dataset"], axes["model"], axes["learning_rate"], axes["seed"], axes["method"]
    ):
        sources.check_exists(dataset)
        # Temperature scaling trains as standard does, so the tables derive its row from that run.
        method = "standard" if method == "temperature_scaling" else method
        method_strengths = strengths if strengths and _has_fixed_strength(method) else [base.strength]
        for strength in method_strengths:
            config = dataclasses.replace(
                base,
                dataset=dataset,
                model=model,
                method=method,
                learning_rate=learning_rate,
                seed=seed,
                strength=strength,
            )
            yield resolve(config, sources.input_type_of(dataset, config.text_column))


def _slurm_job_id() -> str | None:
    return os.environ.get("SLURM_ARRAY_JOB_ID")


def _failed_in_this_sweep(folder: Path, started: float) -> bool:
    """Returns whether the run failed since `started`, or in this Slurm array job.

    Older failures are retried, but not one that another process of the same sweep has just recorded.
    """
    if (failure := metadata.read_failure(folder)) is None:
        return False
    return failure["time"] >= started or (_slurm_job_id() is not None and failure["job"] == _slurm_job_id())


def _record_failure(config: ResolvedConfig, folder: Path, message: str) -> None:
    """Writes `failure.json`, with the traceback of the exception that is being handled."""
    failure = Failure(
        error=message,
        traceback=traceback.format_exc(),
        format_version=FORMAT_VERSION,
        time=time.time(),
        job=_slurm_job_id(),
        config=as_dict(config),
        method=describe_method(config),
    )
    write_json(folder / file_names.FAILURE, failure)


def _try_to_train(
    config: ResolvedConfig, folder: Path, splits_of: Callable[[str], Splits], label: str
) -> bool:
    """Trains one run unless it is done. Returns False if it fails, or if a finished run's data changed.

    Args:
      config: the run's settings.
      folder: the run's folder, which the caller has locked.
      splits_of: loads a dataset by name.
      label: starts the line that announces the run, such as "Run 2 of 6:".
    """
    refuse_foreign_files(folder)
    is_done = metadata.status(folder) == "done"
    try:
        # On a finished run, `train_on` adds shift metrics, and checks that a user's method is unchanged.
        if not is_done or wants_shift(config) or isinstance(config.method, Method):
            say(f"{label} {folder.name}")
            train_on(
                dataclasses.replace(config, workdir=str(folder)), splits_of(config.dataset), claimed=True
            )
        elif sources.is_path(config.dataset):
            stored_fingerprint = metadata.read_description(folder)["data"]["fingerprint"]
            if stored_fingerprint != splits_of(config.dataset).fingerprint:
                raise UserError(f"{config.dataset} has changed since this run. Choose another workdir.")
    except Exception as error:  # One run's failure, whatever it is, must not stop the rest.
        message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        say(f"Failed: {folder.name}: {message.splitlines()[0]}")
        if not is_done:  # A finished run keeps its results.
            _record_failure(config, folder, message)
        return False
    return True


def _train_missing(
    base: Config, workdir: Path, runs: dict[Path, ResolvedConfig], started: float
) -> list[Path]:
    """Attempts each run that no other process has locked. Returns the folders of those that failed."""
    # If the sweep has a run of an earlier release, new runs read the data as it did, to be comparable.
    # `stored_read_options` is empty for other runs, so this takes the first that is not, or else None.
    read_options = next(filter(None, map(stored_read_options, workdir.glob("*/"))), None)

    @functools.lru_cache(maxsize=1)  # The runs are ordered by dataset, so each is loaded once.
    def splits_of(dataset: str) -> Splits:
        return load_splits(dataclasses.replace(base, dataset=dataset), read_options=read_options)

    failed = []
    for number, (folder, run) in enumerate(runs.items(), 1):
        label = f"Run {number} of {len(runs)}:"
        make_folder(folder, "workdir")
        with contextlib.suppress(BusyError), lock_folder(folder):  # Skips a run that is locked already.
            # A run that has just failed in another process counts as failed, without a second try.
            if _failed_in_this_sweep(folder, started) or not _try_to_train(run, folder, splits_of, label):
                failed.append(folder)
    return failed


def _check_grid(axes: dict[str, Sequence], strengths: Sequence[float] | None) -> None:
    """Raises `UserError` for an empty axis, strengths that no method takes, or two methods of one name."""
    for name, axis in axes.items():
        if isinstance(axis, str) or not len(axis):
            raise UserError(f"The {name}s must be a list of at least one, not {axis!r}.")
    if strengths and not any(map(_has_fixed_strength, axes["method"])):
        raise UserError(
            "A grid of strengths needs a method of fixed strength, such as ls. "
            "To set an adaptive method's initial strength, write adaptive_ls@0.1."
        )
    # Keyed by `id`, so that the same object may be listed twice.
    custom_names = {id(method): method.name for method in axes["method"] if isinstance(method, Method)}
    if len(set(custom_names.values())) < len(custom_names):
        raise UserError(f"Give each of your methods a unique name, not {', '.join(custom_names.values())}.")


def run_sweep(
    config: Config | None = None,
    *,
    datasets: Sequence[str] | None = None,
    models: Sequence[str] | None = None,
    methods: Sequence[str | Method] | None = None,
    seeds: Sequence[int] | None = None,
    strengths: Sequence[float] | None = None,
    learning_rates: Sequence[float] | None = None,
    baseline: str | None = None,
    dry_run: bool = False,
    tables_only: bool = False,
) -> Sweep:
    """Trains the missing runs of datasets × models × methods × seeds, then writes the tables and report.

    An axis that is left out takes its single value from `config`. A failed run does not stop the others.

    Args:
      config: the settings that the runs share. Its `workdir` is the sweep's folder.
      datasets: the dataset names or paths.
      models: the names of built-in models.
      methods: method names or `Method` objects.
      seeds: the seeds.
      strengths: the strengths to try for each fixed-strength method. Other methods ignore this axis.
      learning_rates: the peak learning rates.
      baseline: the row that the others are compared with. Default: standard, and the fair baselines.
      dry_run: only list the runs.
      tables_only: train nothing, and report on the runs that are already in the folder.

    Returns:
      A `Sweep` with each run's status and the ECE table.
    """
    base, started = config or Config(), time.time()
    workdir = Path(base.workdir or f"{RUNS_FOLDER}/sweep").expanduser()
    requested: dict[str, Sequence | None] = {
        "dataset": datasets,
        "model": models,
        "learning_rate": learning_rates,
        "seed": seeds,
        "method": methods,
    }
    axes = {name: [getattr(base, name)] if axis is None else axis for name, axis in requested.items()}
    _check_grid(axes, strengths)
    if (workdir / file_names.CONFIG).exists():
        raise UserError(f"{workdir} is the folder of a single run. Choose another workdir for a sweep.")

    runs = {workdir / folder_name(run): run for run in _configs(base, axes, strengths)}
    # Catch a mistyped baseline before training. A folder that exists may hold runs of other methods too.
    method_names = {get(run.method).name for run in runs.values()} | {"temperature_scaling"}
    if baseline and not workdir.exists() and not any(baseline.startswith(name) for name in method_names):
        raise unknown("baseline", baseline, sorted(method_names))
    folders = metadata.run_folders(workdir) if tables_only else list(runs)
    if dry_run:
        return Sweep(workdir, {folder: metadata.status(folder) for folder in folders})
    sweep_folder(workdir).check()
    failed = [] if tables_only else _train_missing(base, workdir, runs, started)
    tables = write_sweep_report(workdir, baseline)
    return Sweep(
        workdir,
        runs={folder: metadata.status(folder) for folder in folders} | dict.fromkeys(failed, "failed"),
        summary=tables["table_5_2"],  # ECE.
        main_tables=tuple(text for name, text in tables.items() if name.startswith("main")),
    )
