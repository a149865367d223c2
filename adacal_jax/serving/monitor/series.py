"""From the new rows to the results of each period."""

import dataclasses

import numpy as np

from adacal_jax._io.files import Json, jsonable
from adacal_jax._io.threads import on_one_thread
from adacal_jax.metrics import Interval
from adacal_jax.posthoc import Calibrator
from adacal_jax.posthoc.priors import contradicts_label_shift, new_priors, reweighted
from adacal_jax.posthoc.reference import positive_or_top_prob
from adacal_jax.serving.monitor import alarms, performance
from adacal_jax.serving.monitor.reading import Baseline, NewData
from adacal_jax.serving.rows import NewRows

LEVEL = 0.05  # The chance of any false alarm in a whole series.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Period:
    """The results of one period.

    Attributes:
      changes: the drift test of each distribution.
      estimated: the metrics from the scores alone, assuming that they are still calibrated.
      mean_probabilities: by class or label, the mean calibrated probability.
      priors: by class or label, the share that label shift implies.
      contradicts_label_shift: whether the scores rule out that only the priors have changed.
      under_label_shift: the metrics assuming label shift instead. Empty unless the scores suggest it.
      labelled_rows: the number of rows behind `observed`, `observed_priors` and `miscalibrated`.
    """

    name: str
    rows: int
    changes: list[alarms.Drift]
    estimated: dict[str, Interval]
    mean_probabilities: dict[str, float]
    priors: dict[str, float]
    contradicts_label_shift: bool
    under_label_shift: dict[str, float]
    labelled_rows: int = 0
    observed: dict[str, float] = dataclasses.field(default_factory=dict)
    observed_priors: dict[str, float] = dataclasses.field(default_factory=dict)
    miscalibrated: bool = False

    @property
    def drifted(self) -> list[str]:
        """The names of the distributions that raised an alarm."""
        return [change.name for change in self.changes if change.alarm]

    def to_json(self) -> Json:
        """Returns this period's entry in `monitor.json`."""
        entry = {
            "name": self.name,
            "rows": self.rows,
            "drift": bool(self.drifted),
            "changes": self.changes,
            "estimated": {name: estimate.value for name, estimate in self.estimated.items()}
            | {"priors": self.priors},
            "intervals": {name: [estimate.low, estimate.high] for name, estimate in self.estimated.items()},
            "mean_probabilities": self.mean_probabilities,
            "contradicts_label_shift": self.contradicts_label_shift,
            "under_label_shift": self.under_label_shift,
        }
        if self.labelled_rows:
            observed = {"rows": self.labelled_rows, **self.observed, "priors": self.observed_priors}
            entry |= {"observed": observed, "miscalibrated": self.miscalibrated}
        return jsonable(entry)

    def gate_metrics(self) -> dict[str, float | None]:
        """Returns the metrics that a `--fail_if` condition can test, by names like "estimated.accuracy"."""
        metrics: dict[str, float | None] = {"rows": self.rows, "drift": int(bool(self.drifted))}
        metrics |= {f"estimated.{name}": estimate.value for name, estimate in self.estimated.items()}
        metrics |= {f"observed.{name}": value for name, value in self.observed.items()}
        return metrics | ({"miscalibrated": int(self.miscalibrated)} if self.labelled_rows else {})


def shares_by_name(shares: np.ndarray, calibrator: Calibrator) -> dict[str, float]:
    """Turns `[L, K]` shares into each class's share by name, or for multi-label scores each label's rate."""
    values = shares[:, 1] if calibrator.multilabel else shares[0]
    return dict(zip(calibrator.class_names, values.tolist(), strict=True))


def _period(name: str, rows: NewRows, calibrator: Calibrator, baseline: Baseline, level: float) -> Period:
    """Tests one period for drift and estimates its metrics. With labels, it also tests the calibration.

    `level` is the significance level of each kind of test.
    """
    reference, rule, positive = baseline.reference, calibrator.rule, calibrator.positive
    # The estimated class shares `shift.priors`, `[L, K]` with L = 1 unless multi-label, and their p-values.
    shift = new_priors(reference, rows.probs, rows.weights, rows.groups)
    histogram_drifts, prior_drifts = alarms.drift(rows, calibrator, baseline, shift, level)

    # If the priors moved, and label shift alone can explain the scores, estimate the metrics under it too.
    is_contradicted = contradicts_label_shift(
        reference,
        positive_or_top_prob(rows.probs, positive),
        shift.priors,
        rows.weights,
        rows.effective_sample_size,
        level,
    )
    under_label_shift = {}
    if not is_contradicted and any(drift.alarm for drift in prior_drifts):
        under_label_shift = performance.expected_metrics(
            true_probs=reweighted(rows.probs, reference, shift.priors), rows=rows, rule=rule
        )
    period = Period(
        name=name,
        rows=len(rows),
        changes=histogram_drifts + prior_drifts,
        estimated=performance.estimated(rows, rule, positive, reference_size=reference.rows),
        mean_probabilities=shares_by_name(rows.mean_probabilities(), calibrator),
        priors=shares_by_name(shift.priors, calibrator),
        contradicts_label_shift=is_contradicted,
        under_label_shift=under_label_shift,
    )

    if (labelled := rows.labelled()) is None or labelled.labels is None:
        return period
    ece, miscalibrated = alarms.calibration(labelled, positive, reference_size=reference.rows, level=level)
    class_counts = np.array(  # `[L, K]` the weight of the rows of each true class.
        [
            np.bincount(column, labelled.weights, minlength=rows.probs.shape[-1])
            for column in labelled.labels.T
        ]
    )
    return dataclasses.replace(
        period,
        labelled_rows=len(labelled),
        observed=performance.observed(labelled, rule, positive) | {"ece": ece},
        observed_priors=shares_by_name(class_counts / class_counts.sum(1, keepdims=True), calibrator),
        miscalibrated=miscalibrated,
    )


@on_one_thread
def series(data: NewData, calibrator: Calibrator, baseline: Baseline) -> list[Period]:
    """Computes the results of every period that has rows."""
    non_empty = np.flatnonzero(np.bincount(data.periods)).tolist()  # The period indices that occur.
    # Bonferroni: the level is split among the periods, and with labels between drift and calibration.
    level = LEVEL / len(non_empty) / (1 if data.rows.labels is None else 2)
    return [
        _period(data.period_names[index], data.rows.take(data.periods == index), calibrator, baseline, level)
        for index in non_empty
    ]
