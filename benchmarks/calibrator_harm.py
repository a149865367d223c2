"""How often `auto` harms a model that is calibrated already, and how often the report raises a false alarm.

    python benchmarks/calibrator_harm.py [--trials=200]

Harm is a rise in expected NLL of more than 0.02 on new rows. Every data set is simulated and calibrated.
"""

import argparse
import itertools
import warnings

import numpy as np
from scipy import special
from sklearn.calibration import _sigmoid_calibration
from sklearn.metrics import log_loss

from adacal_jax import posthoc
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.tasks import task_for
from adacal_jax.reporting.analysis.scored import score
from adacal_jax.reporting.analysis.segments import flagged, segment_table

# The classes' mean logits.
PROBLEMS = {
    "balanced": [0, 0],
    "rare positives": [0, -4],
    "3 classes": [0, 0, 0],
    "10 classes, some rare": -np.arange(10) / 2,
}
WEIGHT_SPREADS = (0, 1, 2.5)  # The deviation of the weights' logarithm.


def is_harmed(seed: int, count: int, problem: str, spread: float) -> bool:
    rng, means = np.random.default_rng(seed), np.asarray(PROBLEMS[problem])
    logits = means + rng.uniform(0.5, 2.5) * rng.normal(size=(count + 2000, len(means)))
    probs, labels = special.softmax(logits, 1), (logits + rng.gumbel(size=logits.shape)).argmax(1)
    weights = rng.lognormal(0, spread, count) if spread else None
    with warnings.catch_warnings(action="ignore"):
        calibrator = posthoc.calibrate(probs[:count], labels[:count], weights=weights)
    return special.rel_entr(probs[count:], calibrator.predict(probs[count:])).sum(1).mean() > 0.02


def beside_sigmoid(positives: int, rate: float, separation: float, trials: int) -> float:
    """Our mean NLL over that of scikit-learn's sigmoid, for a model trained with balanced class weights."""
    losses = []
    for seed in range(trials):
        rng, count = np.random.default_rng(seed), max(50, round(positives / rate))
        labels = np.append(np.arange(count) < positives, rng.random(10_000) < rate)
        odds = separation * (rng.normal(size=len(labels)) + separation * (labels - 0.5))
        ours = posthoc.calibrate(odds[:count], labels[:count], from_logits=True).predict(odds[count:])
        slope, intercept = _sigmoid_calibration(odds[:count], 1 * labels[:count])
        theirs = special.expit(-slope * odds[count:] - intercept)
        losses.append([log_loss(labels[count:], probs) for probs in (ours, theirs)])
    return np.divide(*np.mean(losses, 0))


def false_alarms(seed: int, spread: float, dependence: float) -> tuple[bool, bool]:
    """Whether the verdict, and any of five segments, flags 1,000 rows in 200 groups of lognormal sizes.

    `dependence` is the correlation, within a group, of the rows' latent noise. At 1 the rows are copies.
    """
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(0, spread, 200)
    groups = rng.choice(200, 1000, p=sizes / sizes.sum())
    probs = rng.uniform(0.02, 0.98, 200)[groups] if dependence == 1 else rng.uniform(0.02, 0.98, 1000)
    noise = dependence**0.5 * rng.normal(size=200)[groups] + (1 - dependence) ** 0.5 * rng.normal(size=1000)
    rows = Rows(
        np.column_stack([1 - probs, probs]), np.int32(special.ndtr(noise) < probs), groups=groups
    ).with_clean_weights()
    scored = score(Predictions("", task_for("01"), rows), 15, Resampler(1000, rows.groups))
    segments = segment_table({"site": groups % 5}, scored.outcomes, None)
    return scored.verdict().kind != "undetected", bool(flagged(segments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    print("| Rows | Fits | Harmed |\n|---|---|---|")
    for count in (50, 100, 200, 500, 2000):
        cases = itertools.cycle(itertools.product(PROBLEMS, WEIGHT_SPREADS))
        harmed = [is_harmed(seed, count, *next(cases)) for seed in range(3 * trials)]
        print(f"| {count:,} | {len(harmed)} | {np.mean(harmed):.1%} |", flush=True)
    print("\n| Positives | Worst NLL over scikit-learn's |\n|---|---|")
    for positives in (3, 5, 10):
        settings = itertools.product((0.01, 0.04, 0.1), (1, 2.5))
        print(
            f"| {positives} | {max(beside_sigmoid(positives, *x, trials // 4) for x in settings):.3f} |",
            flush=True,
        )
    print("\n| Spread of group sizes | Dependence | Verdict | Any segment |\n|---|---|---|---|")
    for spread, dependence in itertools.product((1.5, 2), (0.5, 0.9, 1)):
        verdict, segment = np.mean([false_alarms(seed, spread, dependence) for seed in range(trials)], 0)
        print(f"| {spread} | {dependence} | {verdict:.1%} | {segment:.1%} |", flush=True)


if __name__ == "__main__":
    main()
