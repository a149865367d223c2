"""Times ECE beside torchmetrics and netcal, and classwise ECE beside uncertainty-calibration.

    pip install -e ".[peers]" && python benchmarks/metrics_speed.py

Input checks are on in every library. Each gets its own kind of array, and ours NumPy's too. The libraries
take turns, and the median counts.
"""

import statistics
import time
from collections.abc import Callable

import calibration
import jax
import jax.numpy as jnp
import netcal.metrics
import numpy as np
import torch
from torchmetrics.functional.classification import multiclass_calibration_error

from adacal_jax import metrics

ROUNDS = 9


def sample(count: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    logits = 3 * np.random.default_rng(0).standard_normal((count, classes), np.float32)
    return np.array(jax.nn.softmax(logits)), (
        logits + np.random.default_rng(1).gumbel(size=logits.shape)
    ).argmax(1)


def milliseconds(call: Callable) -> float:
    started = time.perf_counter()
    float(call())
    return 1000 * (time.perf_counter() - started)


def race(
    title: str, ours: Callable, probs: np.ndarray, labels: np.ndarray, peers: dict[str, Callable]
) -> None:
    on_device = jax.block_until_ready((jnp.asarray(probs), jnp.asarray(labels)))
    calls = {"ours": lambda: ours(*on_device), "ours from NumPy": lambda: ours(probs, labels), **peers}
    first = milliseconds(calls["ours"])
    np.testing.assert_allclose([float(call()) for call in calls.values()], float(calls["ours"]()), rtol=0.01)
    rounds = []
    for _ in range(ROUNDS):
        # The pause lets the last library's threads stop spinning, and the untimed call wakes this one's.
        rounds.append([(time.sleep(0.05), float(call()), milliseconds(call))[2] for call in calls.values()])
    times = dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    extra = jax.jit(ours).lower(*on_device).compile().memory_analysis().temp_size_in_bytes / probs.nbytes
    best = min(times[name] for name in peers)
    print(
        f"{title}, {probs.shape[0]:,} × {probs.shape[1]:,}: "
        + ", ".join(f"{n} {t:.2f} ms" for n, t in times.items())
    )
    print(
        f"  {best / times['ours']:.1f} times the fastest peer ({best / times['ours from NumPy']:.1f} from "
        f"NumPy); first call {first:.0f} ms; extra memory {extra:.2f} of the input",
        flush=True,
    )


def race_ece(count: int, classes: int) -> None:
    probs, labels = sample(count, classes)
    tensors = torch.from_numpy(probs), torch.from_numpy(labels)
    peers = {
        "torchmetrics": lambda: multiclass_calibration_error(*tensors, classes, 15),
        "netcal": lambda: netcal.metrics.ECE(15).measure(probs, labels),
    }
    race("ECE", metrics.ece, probs, labels, peers)


def main() -> None:
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, torch {torch.__version__}")
    for size in ((10_000, 100), (50_000, 1000), (1_000_000, 10)):
        race_ece(*size)
    probs, labels = sample(10_000, 100)
    peer = {
        "uncertainty-calibration": lambda: calibration.get_ece(probs, labels, num_bins=100, mode="marginal")
    }
    race("Classwise ECE", metrics.classwise_ece, probs, labels, peer)


if __name__ == "__main__":
    main()
