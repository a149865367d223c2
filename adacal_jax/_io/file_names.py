"""The names of the files in a run folder or a report folder."""

from pathlib import Path

CONFIG = "config.json"
HISTORY = "history.jsonl"
RESULTS = "results.json"
PREDICTIONS = "predictions.npz"
CALIBRATOR = "calibrator.json"
LEARNED_EPOCHS = "learned_epochs.npy"
FROZEN = "frozen_backbone.npz"
TOKENIZER = "text_tokenizer.json"
FAMILIAR = "familiar_inputs.npz"
FEATURES = "frozen_features"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
MEMBERS = "members"
MONITOR = "monitor.json"
RUNS = "runs.csv"
FAILURE = "failure.json"
ALL = (
    CONFIG,
    HISTORY,
    RESULTS,
    PREDICTIONS,
    CALIBRATOR,
    LEARNED_EPOCHS,
    FROZEN,
    TOKENIZER,
    FAMILIAR,
    FEATURES,
    REPORT,
    CHECKPOINTS,
    TENSORBOARD,
    MEMBERS,
)


def is_run_folder(folder: Path) -> bool:
    # Other programs write a config.json too. Ours has this key.
    return (folder / CONFIG).is_file() and b'"format_version"' in (folder / CONFIG).read_bytes()


def member_folder(run: Path, member: int) -> Path:
    """Returns where an ensemble's member keeps its history and checkpoints. The first uses the run's own."""
    return run / MEMBERS / str(member) if member else run
