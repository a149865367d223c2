"""Test NLL, ECE and the time to fit, of `posthoc.calibrate` beside probmetrics, on published predictions.

    pip install probmetrics numba && python benchmarks/calibrators.py FILE.npz...

A file holds `logits` or `probs`, and `labels`. Fits are on its `val_*` arrays; without them on the even rows,
and scored on the odd ones. `--rows=300` fits on so many only. The peer is run once beforehand, so that it has
compiled.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from probmetrics.calibrators import get_calibrator
from scipy import special

from adacal_jax import metrics, posthoc

Pair = tuple[np.ndarray, np.ndarray]


def halves(path: Path) -> tuple[Pair, Pair]:
    arrays = np.load(path)

    def probabilities(prefix: str) -> np.ndarray:
        if f"{prefix}logits" in arrays:
            return special.softmax(arrays[f"{prefix}logits"].astype(float), 1)
        probs = arrays[f"{prefix}probs"].astype(float)
        return np.column_stack([1 - probs, probs]) if probs.ndim == 1 else probs

    x, y = probabilities(""), arrays["labels"].astype(int)
    if "val_labels" in arrays:
        return (probabilities("val_"), arrays["val_labels"].astype(int)), (x, y)
    return (x[::2], y[::2]), (x[1::2], y[1::2])


def timed(fit: Callable[..., Callable], fitting: Pair, scoring: Pair) -> tuple[float, float, float]:
    """Returns the test NLL, the test ECE over its noise floor, and the seconds that a fit takes."""
    fit(*fitting)
    started = time.perf_counter()
    predict = fit(*fitting)
    seconds, (x, y) = time.perf_counter() - started, scoring
    probs = np.asarray(predict(x), float)
    nll = -np.log(np.maximum(probs[np.arange(len(y)), y], 1e-12)).mean()
    return (
        float(nll),
        float(metrics.ece(probs, y) / metrics.noise_floor(jax.random.key(0), probs, y).mean),
        seconds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--rows", type=int)
    args, ratios = parser.parse_args(), []
    print(
        "| File | `auto` chose | Ours | `ts-mix` | `logistic` | Ours ÷ the better "
        "|\n|---|---|---|---|---|---|"
    )
    for path in args.files:
        fitting, scoring = halves(path)
        rows = np.sort(np.random.default_rng(0).permutation(len(fitting[1]))[: args.rows])
        fitting = fitting[0][rows], fitting[1][rows]
        found = [timed(lambda x, y: posthoc.calibrate(x, y).predict, fitting, scoring)]
        for name in ("ts-mix", "logistic"):
            found.append(
                timed(lambda x, y, name=name: get_calibrator(name).fit(x, y).predict_proba, fitting, scoring)
            )
        ratios.append(found[0][0] / min(nll for nll, _, _ in found[1:]))
        cells = [
            path.stem,
            posthoc.calibrate(*fitting).method,
            *(f"{nll:.4f} ({ece:.1f}; {seconds:.2f} s)" for nll, ece, seconds in found),
        ]
        print(f"| {' | '.join(cells)} | {ratios[-1]:.4f} |", flush=True)
    print(f"Mean ratio: {np.mean(ratios):.4f}")


if __name__ == "__main__":
    main()
