"""Measures how often the 95% interval of ECE covers the truth, beside a plain percentile bootstrap.

    python benchmarks/interval_coverage.py

Confidence is 1 - 0.9 * Beta(0.5, 2), and the chance of being right is a known function of it.
"""

import jax
import numpy as np

from adacal_jax import metrics

TRIALS, DRAWS, BINS = 400, 200, 15
MODELS = {
    "calibrated": lambda c: c,
    "1 point over": lambda c: c - 0.01,
    "3 points over": lambda c: c - 0.03,
    "over in the top bin only": lambda c: np.where(c > 14 / 15, c - 0.03, c),
    "over and under": lambda c: c + 0.5 * (0.75 - c) * (c > 0.5),
    "far over": lambda c: c**3,
}


def gaps(confidence: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`[N, M]`: each row's share of its bin's gap."""
    return (
        np.eye(BINS)[np.ceil(confidence * BINS).astype(int) - 1]
        * ((confidence - right) / len(right))[:, None]
    )


def main() -> None:
    rng = np.random.default_rng(0)
    population = 1 - 0.9 * rng.beta(0.5, 2, 2_000_000)
    for count in (300, 5000):
        resamples = rng.multinomial(count, np.full(count, 1 / count), DRAWS).astype(float)
        for name, chance in MODELS.items():
            truth = abs(gaps(population, chance(population)).sum(0)).sum()
            ours = 0
            plain = 0
            for trial in range(TRIALS):
                confidence = rng.choice(population, count)
                right = rng.random(count) < chance(confidence)
                found = metrics.bootstrap_interval(
                    jax.random.key(trial), confidence, right, top_label=True, num_draws=DRAWS
                )
                low, high = np.quantile(abs(resamples @ gaps(confidence, right)).sum(1), [0.025, 0.975])
                ours = ours + bool(found.low <= truth <= found.high)
                plain = plain + (low <= truth <= high)
            print(
                f"{count} rows, {name} (ECE {truth:.1%}): ours {ours / TRIALS:.1%}, plain "
                f"{plain / TRIALS:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
