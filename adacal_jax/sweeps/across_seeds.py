"""What needs the runs' predictions: the ensemble of a method's seeds, and which differences are real."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special

from adacal_jax._io import file_names
from adacal_jax._io.threads import on_one_thread
from adacal_jax.metrics.log_space import probabilities
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.metrics.offline.row_scores import RowScores, score_rows
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.offline.summary import compute_metrics
from adacal_jax.runs.saved_predictions import read_run_predictions
from adacal_jax.sweeps.layout import Column, finished
from adacal_jax.sweeps.records import Record

METRICS = {"accuracy": "Accuracy (%)", "nll": "NLL", "ece": "ECE (%)"}
_BASELINES = ("standard", "temperature_scaling")


class SeedDifference(NamedTuple):
    """A method's figure less the baseline's, with its 95% interval. `margin` is None with one seed."""

    mean: float
    margin: float | None
    seeds: int

    @property
    def is_real(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin


def tested_rows(workdir: Path, record: Record) -> Rows:
    """A run's test logits, at its temperature if its row of the tables is."""
    rows = read_run_predictions(workdir / record.folder).test.normalised()
    is_scaled = record.figures["nll"] == record.figures["scaled_nll"]
    return rows.with_values(rows.values / np.float32(record.figures["temperature"] if is_scaled else 1))


def with_predictions(workdir: Path, records: Sequence[Record]) -> list[Record]:
    return [
        record for record in finished(records) if (workdir / record.folder / file_names.PREDICTIONS).exists()
    ]


@on_one_thread
def ensemble(workdir: Path, records: Sequence[Record]) -> Record | None:
    """The mean of the seeds' probabilities, as a record of its own."""
    if len(members := with_predictions(workdir, records)) < 2:
        return None
    found = [tested_rows(workdir, member) for member in members]
    rows = found[0].with_values(np.mean([probabilities(own.values) for own in found], 0))
    scored = compute_metrics(
        score_rows(rows, False, members[0].setup["num_bins"]), Resampler(len(rows), rows.groups)
    )
    figures = (
        scored.values | {"classwise_floor": floor.mean}
        if (floor := scored.floors.get("classwise_ece"))
        else scored.values
    )
    return dataclasses.replace(members[0], folder="", steered=False, figures=figures, members=len(members))


def _redrawn(scored: RowScores, resampler: Resampler) -> dict[str, np.ndarray]:
    top = scored.top
    return {
        "accuracy": resampler.means(top, top.hits),
        "nll": resampler.means(top, scored.losses["nll"]),
        "ece": np.abs(resampler.gaps(top, top.equal_width)).sum(1),
    }


def paired_difference(by_seed: np.ndarray, by_draw: np.ndarray) -> SeedDifference:
    """The variances over seeds and over test rows add up, with Satterthwaite's degrees of freedom."""
    count, over_rows = len(by_seed), by_draw.var()
    if count < 2:
        return SeedDifference(float(by_seed.mean()), None, count)
    over_seeds = by_seed.var(ddof=1) / count
    freedom = (count - 1) * (1 + over_rows / max(over_seeds, 1e-30)) ** 2
    return SeedDifference(
        float(by_seed.mean()),
        float(special.stdtrit(min(freedom, 1e6), 0.975) * np.sqrt(over_seeds + over_rows)),
        count,
    )


@on_one_thread
def differences(workdir: Path, column: Column) -> dict[tuple[str, str], dict[str, SeedDifference]]:
    """By method and baseline: `standard`, before and after temperature scaling, or else the first row."""
    runs = {
        row: {r.seed: r for r in found}
        for row, records in column.items()
        if (found := with_predictions(workdir, records))
    }
    if len(runs) < 2:
        return {}
    resampler, redrawn = None, {}
    for row, seeds in runs.items():
        for seed, record in seeds.items():
            rows = tested_rows(workdir, record)
            resampler = resampler or Resampler(len(rows), rows.groups)
            redrawn[row, seed] = _redrawn(score_rows(rows, True, record.setup["num_bins"]), resampler)

    def difference(row: str, baseline: str, metric: str, seeds: list[int]) -> SeedDifference:
        by_seed = [runs[row][seed].figures[metric] - runs[baseline][seed].figures[metric] for seed in seeds]
        by_draw = np.mean([redrawn[row, seed][metric] - redrawn[baseline, seed][metric] for seed in seeds], 0)
        return paired_difference(np.array(by_seed), by_draw)

    baselines = [row for row in _BASELINES if row in runs] or list(runs)[:1]
    compared = {}
    for place, baseline in enumerate(baselines):
        for row in runs:
            shared = sorted(runs[row].keys() & runs[baseline].keys())
            if shared and row not in baselines[: place + 1]:
                compared[row, baseline] = {
                    metric: difference(row, baseline, metric, shared) for metric in METRICS
                }
    return compared
