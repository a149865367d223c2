"""Evaluating a finished run on corrupted images, extra test sets and out-of-distribution inputs."""

import copy
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adacal_jax._io import file_names
from adacal_jax._io.arrays import mapped_array, stored_arrays
from adacal_jax._io.console import say
from adacal_jax._io.files import Json, json_text, jsonable, local_path
from adacal_jax._io.tables.table import Dialect, as_strings
from adacal_jax._io.tables.typed import is_parquet_folder
from adacal_jax.data import sources
from adacal_jax.data.dataset import Splits
from adacal_jax.data.images.corruptions import CORRUPTIONS, corrupted
from adacal_jax.data.images.encoder import Images
from adacal_jax.data.images.streamed import in_batches
from adacal_jax.data.splitting import stratified
from adacal_jax.data.tables.loader import label_column
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.labels import Labels
from adacal_jax.predictions.tasks import task_for
from adacal_jax.reporting.analysis import shift
from adacal_jax.reporting.analysis.analysis import Options, analyse
from adacal_jax.reporting.rendering.report_files import drawn_files
from adacal_jax.runs.config import Config
from adacal_jax.runs.folder import report_folder
from adacal_jax.runs.run import Run
from adacal_jax.runs.saved_predictions import read_run_predictions
from adacal_jax.runs.stored import stored_facts

_PUBLISHED = {"cifar10": "CIFAR-10-C", "cifar100": "CIFAR-100-C"}
# CIFAR-C ships these four for tuning. The benchmark averages the other 15.
_TUNING_CORRUPTIONS = ("gaussian_blur", "saturate", "spatter", "speckle_noise")
_BLOCK_VALUES, _MIN_BLOCK_ROWS = 2_000_000, 256

CorruptedRows = Iterator[tuple[str, int, Rows]]  # A corruption, its severity, and the logits under it.


def wants_shift(config: Config) -> bool:
    """Returns whether the config asks for corruptions, extra test sets or out-of-distribution inputs."""
    return bool(config.shift or config.test_sets or config.ood)


def _named_paths(listed: str | None, flag: str) -> dict[str, Path]:
    """Parses a comma-separated list of `[NAME=]PATH` into existing paths by name."""
    paths: dict[str, Path] = {}
    for item in filter(None, map(str.strip, (listed or "").split(","))):
        name, _, path_text = item.rpartition("=")
        if not (path := local_path(path_text, flag)).exists():
            raise UserError(f"{flag} names {path}, which does not exist.")
        name = name or path.stem
        if paths.setdefault(name, path) != path:  # Another path has taken the name.
            raise UserError(f"Two paths in {flag} are named {name!r}. Write NAME=PATH.")
    return paths


def check_shift(config: Config, splits: Splits) -> None:
    """Raises before training if a listed path is missing, or if the inputs cannot be corrupted."""
    # These are called only for the errors that they raise.
    _named_paths(config.test_sets, "test_sets")
    _named_paths(config.ood, "ood")
    if config.shift:
        _checked_white_level(splits)  # Raises unless the inputs are grey or colour images.


def _checked_white_level(splits: Splits) -> float:
    """Returns the pixel value of white, such as 255. Raises unless the inputs are grey or colour images."""
    images = splits.input_type
    if not isinstance(images, Images) or images.channels not in (1, 3):
        raise UserError(
            "shift corrupts grey or colour images. For other data, pass a shifted test set with --test_sets."
        )
    return images.white_level(splits.train.x)


def _generated_corruptions(run: Run, splits: Splits) -> CorruptedRows:
    """Corrupts the test images with fixed seeds. Yields (corruption, severity, logits with their labels)."""
    test, white = splits.test, _checked_white_level(splits)
    block_rows = max(1, _BLOCK_VALUES // int(np.prod(test.x.shape[1:])))  # Images corrupted at a time.
    for corruption_index, name in enumerate(CORRUPTIONS):
        for severity in shift.SEVERITIES:
            rng = np.random.default_rng([corruption_index, severity])
            logits = [
                run.network_logits(corrupted(images, white, name, severity, rng))
                for images in in_batches(test.x, block_rows)
            ]
            yield (
                name,
                severity,
                Rows(np.concatenate(logits), test.y, test.annotations.weights, test.annotations.groups),
            )


def _published_corruptions(run: Run, folder: Path, splits: Splits) -> CorruptedRows:
    """Yields (corruption, severity, logits with their labels) for the published CIFAR-C files in `folder`.

    Each file holds the test images at severity 1, then at severity 2, and so on.
    """
    labels = np.asarray(mapped_array(folder / "labels.npy")).astype(np.int32)
    per_severity = len(labels) // len(shift.SEVERITIES)
    # The run may test on a subset. `stratified` is deterministic, so it picks the same row indices again.
    test_rows, _ = stratified(labels[:per_severity], size=len(splits.test.y))
    if not np.array_equal(labels[test_rows], splits.test.y):
        raise UserError(f"The labels of {folder} are not those of this run's test split.")
    skipped = ("labels", *_TUNING_CORRUPTIONS)  # The benchmark leaves out its corruptions for tuning.
    for path in sorted(path for path in folder.glob("*.npy") if path.stem not in skipped):
        if len(images := mapped_array(path)) != len(labels):
            raise UserError(f"{path} has {len(images):,} images, and labels.npy {len(labels):,} labels.")
        for severity in shift.SEVERITIES:
            logits = run.logits(np.array(images[(severity - 1) * per_severity + test_rows]))
            yield path.stem, severity, Rows(logits, splits.test.y)


def _corruption_metrics(run: Run, splits: Splits, config: Config, stored: Json) -> Json:
    """Returns the metrics under corruption, or an empty dict if the results `stored` are up to date.

    The images are the published CIFAR-C files if those are on disk, and are generated otherwise.
    """
    folder = sources.data_root(config.data_dir) / _PUBLISHED.get(config.dataset, "")
    is_published = config.dataset in _PUBLISHED and (folder / "labels.npy").is_file()
    source = folder.name if is_published else "made anew"
    # CIFAR-C has four extra corruptions for tuning, which its benchmark leaves out. An earlier release scored
    # those too, so results that include them are computed again.
    is_stale = is_published and any(name in _TUNING_CORRUPTIONS for name in stored.get("corruptions", {}))
    if stored.get("source") == source and not is_stale:
        return {}
    corruptions = (
        _published_corruptions(run, folder, splits) if is_published else _generated_corruptions(run, splits)
    )
    metrics: dict[str, list[Json]] = {}  # By corruption, with an entry for each severity.
    for name, severity, rows in corruptions:
        if config.progress and severity == 1:
            say(f"Scoring under {name}")
        metrics.setdefault(name, []).append(shift.shifted_metrics(rows, run.temperature, config.num_bins))
    return {"source": source, "corruptions": metrics, "by_severity": shift.by_severity(metrics)}


def _true_labels(run: Run, path: Path, dialect: Dialect) -> np.ndarray:
    """Returns a test set's class indices, from subfolder names, a label column, or an .npz file's `y`."""
    if path.suffix.lower() == ".npz":
        stored = stored_arrays(path)
        if not (keys := [key for key in ("y", "labels") if key in stored]):
            raise UserError(f"{path} needs its labels in y, to be a test set.")
        raw_labels = stored[keys[0]].read().ravel()
    else:
        table, blocks = run._model.encode(path, dialect, allow_unusual=True)
        is_images = path.is_dir() and not is_parquet_folder(path)
        # For an image folder, column 0 is each file's relative path: "cat/001.png" has the label "cat".
        label_name = run.description["config"].get("label_column")
        column = 0 if is_images else label_column(table, label_name)
        cells = [cell for block, _ in blocks for cell in as_strings(block.columns[column]).to_pylist()]
        raw_labels = np.array([Path(cell).parts[0] for cell in cells] if is_images else cells)
    # `place` names a row in error messages.
    labels = Labels.of_array(raw_labels, place=lambda row: f"The test set {path}, label {row}")
    # Integers from 0 to K - 1 are class indices. Any other labels are class names.
    is_indices = raw_labels.dtype.kind in "iu" and np.isin(raw_labels, range(len(run.class_names))).all()
    return task_for(run.class_names).encode_labels(labels._replace(are_class_indices=bool(is_indices)))


def _test_set_metrics(run: Run, path: Path, dialect: Dialect, num_bins: int) -> Json:
    logits, labels = run._model.outputs_of(path, dialect).logits, _true_labels(run, path, dialect)
    if len(logits) != len(labels):
        raise UserError(f"{path} has {len(logits):,} inputs and {len(labels):,} labels.")
    return shift.shifted_metrics(Rows(logits, labels), run.temperature, num_bins)


def _ood_metrics(run: Run, path: Path, dialect: Dialect, splits: Splits, test_logits: np.ndarray) -> Json:
    """Scores how well the run tells the out-of-distribution inputs at `path` from its own test split."""
    model = run._model
    ood_logits, ood_features = model.outputs_of(path, dialect)
    metrics = shift.ood_metrics(test_logits, ood_logits, run.temperature)
    # A second detector, by the distance to the training set's features. Runs of older releases lack it.
    if (familiarity := model.familiarity) is None:
        return metrics
    block_rows = max(_MIN_BLOCK_ROWS, _BLOCK_VALUES // int(np.prod(splits.test.x.shape[1:])))
    test_features = np.concatenate(
        [model.outputs(block).features for block in in_batches(splits.test.x, block_rows)]
    )
    return metrics | {
        "unfamiliarity_auroc": shift.detection_auroc(
            familiarity.distances(test_features), familiarity.distances(ood_features)
        ),
        # The shares of the out-of-distribution inputs, and of the test inputs, that it flags.
        "unfamiliar": float(familiarity.is_unfamiliar(ood_features).mean()),
        "test_unfamiliar": float(familiarity.is_unfamiliar(test_features).mean()),
    }


def add_shift(run: Run, splits: Splits, config: Config) -> None:
    """Runs the requested evaluations, and stores them under `shift` in `results.json`.

    The other results are unchanged. The report is rendered again if anything is new.
    """
    shift_results = copy.deepcopy(run.results.get("shift") or {})  # The original is compared with it below.
    predictions = read_run_predictions(run.workdir)
    dialect = Dialect(config.encoding, config.delimiter, config.quoted)
    if config.shift:
        shift_results |= _corruption_metrics(run, splits, config, stored=shift_results)
    shift_results["clean"] = shift.shifted_metrics(predictions.test, run.temperature, config.num_bins)
    for name, path in _named_paths(config.test_sets, "test_sets").items():
        metrics = _test_set_metrics(run, path, dialect, config.num_bins)
        shift_results.setdefault("test_sets", {})[name] = metrics
    for name, path in _named_paths(config.ood, "ood").items():
        metrics = _ood_metrics(run, path, dialect, splits, test_logits=predictions.test.values)
        shift_results.setdefault("ood", {})[name] = metrics
    if jsonable(shift_results) == run.results.get("shift"):
        return
    files: dict[str, str | bytes] = {
        file_names.RESULTS: json_text(run.results | {"shift": shift_results}),
        file_names.CALIBRATOR: run.calibrator.to_json(),
    }
    if config.report:
        facts = stored_facts(run.workdir)._replace(shift=jsonable(shift_results))
        files |= drawn_files(analyse(predictions, Options(num_bins=config.num_bins), run=facts))
    report_folder(run.workdir).replace(files)
