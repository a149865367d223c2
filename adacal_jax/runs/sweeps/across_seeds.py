"""Analyses of a sweep's saved predictions: ensembles over seeds, and paired comparisons of methods."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from adacal_jax._io import file_names
from adacal_jax._io.threads import on_one_thread
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.metrics.offline.row_scores import RowScores, score_rows
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.offline.summary import compute_metrics
from adacal_jax.reporting.analysis.calibration import Fits
from adacal_jax.runs.saved_predictions import read_run_predictions
from adacal_jax.runs.sweeps.layout import Column, finished
from adacal_jax.runs.sweeps.records import Record
from adacal_jax.training.predictor import ensemble_logits

METRICS = {"accuracy": "Accuracy (%)", "nll": "NLL", "ece": "ECE (%)"}
_SMALLEST_P = 1e-6
_BASELINES = ("standard", "temperature_scaling", "averaged", "adacal_fixed")


class SeedDifference(NamedTuple):
    """A method's metric minus the baseline's.

    Attributes:
      mean: the difference, averaged over seeds.
      margin: the half-width of its 95% confidence interval, or None with one seed.
      seeds: the number of seeds that both methods were run with.
      p_value: two-sided, or None with one seed.
    """

    mean: float
    margin: float | None
    seeds: int
    p_value: float | None = None

    @property
    def is_significant(self) -> bool:
        """Whether the 95% confidence interval excludes zero."""
        return self.margin is not None and abs(self.mean) > self.margin


def tested_rows(workdir: Path, record: Record) -> Rows:
    """Returns a run's test logits, temperature-scaled if the record's metrics are."""
    rows = read_run_predictions(workdir / record.folder).test.normalised()
    is_scaled = record.figures["nll"] == record.figures["scaled_nll"]
    return rows.with_values(rows.values / np.float32(record.figures["temperature"] if is_scaled else 1))


def with_predictions(workdir: Path, records: Sequence[Record]) -> list[Record]:
    """Returns the finished runs whose `predictions.npz` exists."""
    return [
        record for record in finished(records) if (workdir / record.folder / file_names.PREDICTIONS).exists()
    ]


@on_one_thread
def ensemble(workdir: Path, records: Sequence[Record]) -> Record | None:
    """Averages the seeds' probabilities, then fits a temperature. Returns None with under two runs."""
    if len(members := with_predictions(workdir, records)) < 2:
        return None
    runs = [read_run_predictions(workdir / member.folder) for member in members]
    test, val = (
        parts[0].with_values(np.asarray(ensemble_logits([x.values for x in parts]))).normalised()
        for parts in ([getattr(run, split) for run in runs] for split in ("test", "val"))
    )
    scaling, _ = Fits(dataclasses.replace(runs[0], test=test, val=val), "identity").temperature()
    temperature = scaling.parameters["temperature"]
    is_scaled = members[0].figures["nll"] == members[0].figures["scaled_nll"]
    figures: dict[str, float] = {}
    for prefix, divisor in (("", temperature if is_scaled else 1), ("scaled_", temperature)):
        scores = score_rows(test.with_values(test.values / divisor), True, members[0].setup["num_bins"])
        metrics = compute_metrics(scores, Resampler(len(test), test.groups))
        floor = metrics.floors.get("classwise_ece")
        values = metrics.values | ({"classwise_floor": floor.mean} if floor else {})
        figures |= {prefix + name: value for name, value in values.items()}
    return dataclasses.replace(members[0], folder="", steered=False, figures=figures, members=len(members))


def _bootstrap_metrics(scored: RowScores, resampler: Resampler) -> dict[str, np.ndarray]:
    """Returns each of `METRICS` on every bootstrap resample of the test rows."""
    top = scored.top
    return {
        "accuracy": resampler.means(top, top.hits),
        "nll": resampler.means(top, scored.losses["nll"]),
        "ece": np.abs(resampler.gaps(top, top.equal_width)).sum(1),
    }


def paired_difference(by_seed: np.ndarray, by_draw: np.ndarray) -> SeedDifference:
    """Estimates a mean difference and its 95% confidence interval.

    The margins of a paired t-test over seeds and of a bootstrap over test rows are added in quadrature
    (Banerjee, 1961). So a difference is never significant unless the seeds alone show it.

    Args:
      by_seed: the difference for each seed, on the whole test set.
      by_draw: the difference for each bootstrap resample of the test rows, averaged over seeds.
    """
    count, over_rows = len(by_seed), by_draw.var()
    if count < 2:
        return SeedDifference(float(by_seed.mean()), None, count)
    mean, over_seeds = float(by_seed.mean()), by_seed.var(ddof=1) / count

    def margin(log_level: float) -> float:
        tail = np.exp(log_level) / 2
        return float(
            np.sqrt(special.stdtrit(count - 1, tail) ** 2 * over_seeds + special.ndtri(tail) ** 2 * over_rows)
        )

    log_p = np.log(_SMALLEST_P) if mean else 0.0
    if margin(log_p) > abs(mean) > 0:
        log_p = optimize.brentq(lambda x: margin(x) - abs(mean), log_p, 0)
    return SeedDifference(mean, margin(np.log(0.05)), count, float(np.exp(log_p)))


@on_one_thread
def differences(
    workdir: Path, column: Column, named: str | None = None
) -> dict[tuple[str, str], dict[str, SeedDifference]]:
    """Compares each method with the baselines, paired by seed and by test row.

    The baseline is `named`. By default they are `_BASELINES`, or else the column's first row.

    Returns:
      The difference in each of `METRICS`, keyed by (method's row, baseline's row).
    """
    runs = {
        row: {r.seed: r for r in usable}
        for row, records in column.items()
        if (usable := with_predictions(workdir, records))
    }
    if len(runs) < 2:
        return {}
    resampler, resampled = None, {}
    for row, seeds in runs.items():
        for seed, record in seeds.items():
            rows = tested_rows(workdir, record)
            resampler = resampler or Resampler(len(rows), rows.groups)
            resampled[row, seed] = _bootstrap_metrics(
                score_rows(rows, True, record.setup["num_bins"]), resampler
            )

    def difference(row: str, baseline: str, metric: str, seeds: list[int]) -> SeedDifference:
        by_seed = [runs[row][seed].figures[metric] - runs[baseline][seed].figures[metric] for seed in seeds]
        by_draw = np.mean(
            [resampled[row, seed][metric] - resampled[baseline, seed][metric] for seed in seeds], 0
        )
        return paired_difference(np.array(by_seed), by_draw)

    baselines = [row for row in ((named,) if named else _BASELINES) if row in runs]
    baselines = baselines if baselines or named else list(runs)[:1]
    compared = {}
    for index, baseline in enumerate(baselines):
        for row in runs:
            shared = sorted(runs[row].keys() & runs[baseline].keys())
            if shared and row not in baselines[: index + 1]:
                compared[row, baseline] = {
                    metric: difference(row, baseline, metric, shared) for metric in METRICS
                }
    return compared
