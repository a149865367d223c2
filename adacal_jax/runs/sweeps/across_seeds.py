"""Analyses of a sweep's saved predictions: ensembles over seeds, and paired comparisons of methods.

A `Column` holds the runs that share a dataset, a model and other settings (a setup). It maps the label of
each row, a method, to a `Record` for each of its seeds.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import optimize, special

from adacal_jax._io import file_names
from adacal_jax._io.threads import on_one_thread
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.metrics.offline.row_scores import score_rows
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.offline.summary import compute_metrics
from adacal_jax.reporting.analysis.calibration import Fits
from adacal_jax.runs.saved_predictions import read_run_predictions
from adacal_jax.runs.sweeps.layout import Column, finished
from adacal_jax.runs.sweeps.records import Record, table_metrics
from adacal_jax.runs.sweeps.table import Change, unit_and_digits
from adacal_jax.training.predictor import ensemble_logits

METRICS = {"accuracy": "Accuracy (%)", "nll": "NLL", "ece": "ECE (%)"}
_SMALLEST_P = 1e-6
_BASELINES = ("standard", "temperature_scaling", "averaged", "adacal_fixed")


def reported_test_logits(workdir: Path, record: Record) -> Rows:
    """Returns a run's test logits and labels, temperature-scaled if its method reports them so."""
    rows = read_run_predictions(workdir / record.folder).test.with_clean_weights()  # Drops rows of weight 0.
    return rows.with_values(
        rows.values / np.float32(record.metrics["temperature"] if record.is_scaled else 1)
    )


def with_predictions(workdir: Path, records: Sequence[Record]) -> list[Record]:
    """Returns the finished runs whose `predictions.npz` exists."""
    return [
        record for record in finished(records) if (workdir / record.folder / file_names.PREDICTIONS).exists()
    ]


@on_one_thread
def ensemble(workdir: Path, records: Sequence[Record]) -> Record | None:
    """Scores the ensemble of `records`, runs that differ only by seed. Returns None with under two runs.

    The runs' probabilities are averaged, and then a temperature is fitted. The result has each metric twice:
    "scaled_ece", say, is after temperature scaling, and "ece" is scaled only if the members' own "ece" is.
    """
    if len(members := with_predictions(workdir, records)) < 2:
        return None
    runs = [read_run_predictions(workdir / member.folder) for member in members]

    def ensembled(split: str) -> Rows:
        by_member = [getattr(run, split) for run in runs]
        logits = ensemble_logits([rows.values for rows in by_member])
        return by_member[0].with_values(np.asarray(logits)).with_clean_weights()

    test, val = ensembled("test"), ensembled("val")
    # `Fits` needs the name of a calibrator, but `temperature()` ignores it, and fits a temperature on `val`.
    scaling, _ = Fits(dataclasses.replace(runs[0], test=test, val=val), method="identity").temperature()
    temperature = scaling.parameters["temperature"]

    def metrics_at(temperature: float, prefix: str) -> dict[str, float]:
        scores = score_rows(
            test.with_values(test.values / temperature),
            from_logits=True,
            num_bins=members[0].setup["num_bins"],
        )
        return table_metrics(compute_metrics(scores, Resampler(len(test), test.groups)), prefix)

    plain_metrics = metrics_at(temperature if members[0].is_scaled else 1, prefix="")
    return dataclasses.replace(
        members[0],
        folder="",
        steered=False,  # An ensemble is not trained, so it adapts no regularisation strength.
        metrics=plain_metrics | metrics_at(temperature, prefix="scaled_"),
        ensemble_size=len(members),
    )


def _bootstrap_metrics(test: Rows, num_bins: int, resampler: Resampler) -> dict[str, np.ndarray]:
    """Returns each of `METRICS` on every bootstrap resample of the test rows, as a `[draws]` array."""
    scored = score_rows(test, from_logits=True, num_bins=num_bins)
    top_label = scored.top_label  # Each row's confidence, whether it was right, and its sample weight.
    return {
        "accuracy": resampler.bootstrap_means(top_label, top_label.hits),
        "nll": resampler.bootstrap_means(top_label, scored.losses["nll"]),  # `top_label` gives the weights.
        # A gap is a bin's (confidence - accuracy) times its share of the rows. They are `[draws, bins]`.
        "ece": np.abs(resampler.bootstrap_bin_gaps(top_label, top_label.equal_width_bins)).sum(1),
    }


def paired_difference(by_seed: np.ndarray, by_draw: np.ndarray, metric: str) -> Change:
    """Estimates a mean difference and its 95% confidence interval.

    The interval covers noise from both the seeds (a paired t-test) and the test rows (a bootstrap):
    `margin = sqrt(seed_margin**2 + row_margin**2)` (Banerjee, 1961). So a difference is never significant
    unless the seeds alone show it.

    Args:
      by_seed: the difference for each seed, on the whole test set.
      by_draw: the difference for each bootstrap resample of the test rows, averaged over seeds.
      metric: the metric's name, which decides the unit of the result.
    """
    seeds, mean = len(by_seed), float(by_seed.mean())
    unit, digits = unit_and_digits(metric)
    if seeds < 2:
        return Change(unit * mean, margin=None, seeds=seeds, real=False, digits=digits)
    # The variance of the mean difference, from each source.
    seed_variance, row_variance = by_seed.var(ddof=1) / seeds, by_draw.var()

    def margin(log_alpha: float) -> float:
        """Returns the interval's half-width at the two-sided significance level `exp(log_alpha)`."""
        tail = np.exp(log_alpha) / 2
        # The inverse CDFs of Student's t and of the normal. Both are negative here, but are squared.
        t_quantile, normal_quantile = special.stdtrit(seeds - 1, tail), special.ndtri(tail)
        return float(np.sqrt(t_quantile**2 * seed_variance + normal_quantile**2 * row_variance))

    # The p-value is the alpha at which margin = |mean|. It has no closed form, so it is found numerically.
    log_p = np.log(_SMALLEST_P) if mean else 0.0  # The lowest p to report, or p = 1 for no difference.
    if margin(log_p) > abs(mean) > 0:  # The root is between that lowest p and 1.
        log_p = optimize.brentq(lambda log_alpha: margin(log_alpha) - abs(mean), log_p, 0)
    margin_95 = margin(np.log(0.05))
    return Change(
        difference=unit * mean,
        margin=unit * margin_95,
        seeds=seeds,
        real=abs(mean) > margin_95,
        digits=digits,
        p_value=float(np.exp(log_p)),
    )


def _pairs(rows: list[str], chosen_baseline: str | None) -> Iterator[tuple[str, str]]:
    """Yields each pair of table rows to compare, such as ("ls", "standard"): a method, and then a baseline.

    Without a `chosen_baseline`, the baselines are those of `_BASELINES` that were run, or else the first row.
    """
    if chosen_baseline:
        baselines = [chosen_baseline] if chosen_baseline in rows else []
    else:
        baselines = [row for row in _BASELINES if row in rows] or rows[:1]
    for baseline in baselines:
        # Each baseline leaves `rows` for good, so that two baselines are compared only once.
        rows = [row for row in rows if row != baseline]
        yield from ((row, baseline) for row in rows)


@on_one_thread
def differences(
    workdir: Path, column: Column, chosen_baseline: str | None
) -> dict[tuple[str, str], list[Change]]:
    """Compares each method with the baselines, or with `chosen_baseline`, paired by seed and by test example.

    Returns:
      The difference in each of `METRICS`, keyed by (method's label, baseline's label).
    """
    runs = {  # `runs[method][seed]`
        method: {record.seed: record for record in usable}
        for method, records in column.items()
        if (usable := with_predictions(workdir, records))
    }
    if len(runs) < 2:
        return {}
    resampler = None  # All runs share one, so that they are scored on the same bootstrap resamples.
    draws: dict[str, dict] = {method: {} for method in runs}  # `draws[method][seed][metric]`
    for method, runs_by_seed in runs.items():
        for seed, record in runs_by_seed.items():
            test = reported_test_logits(workdir, record)
            resampler = resampler or Resampler(len(test), test.groups)
            draws[method][seed] = _bootstrap_metrics(test, record.setup["num_bins"], resampler)

    def difference(method: str, baseline: str, metric: str, seeds: list[int]) -> Change:
        by_seed = [
            runs[method][seed].metrics[metric] - runs[baseline][seed].metrics[metric] for seed in seeds
        ]
        by_draw = [draws[method][seed][metric] - draws[baseline][seed][metric] for seed in seeds]
        return paired_difference(np.array(by_seed), np.mean(by_draw, axis=0), metric)

    compared = {}
    for method, baseline in _pairs(list(runs), chosen_baseline):
        if seeds := sorted(runs[method].keys() & runs[baseline].keys()):
            compared[method, baseline] = [difference(method, baseline, metric, seeds) for metric in METRICS]
    return compared
