"""Measures the monitor and prior adaptation: python benchmarks/monitoring.py WHAT [DATA_FOLDER]

accuracy: estimated against observed accuracy on drift/, in chunks of 5,000 rows, beside assuming no change.
priors: NLL under Dirichlet(1) priors and with no shift, on the files of predictions/.
alarms: the share of simulated series without drift that raise any alarm.
speed: ten million rows, beside pandas reading the same file.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv
from scipy import special

from adacal_jax import decisions, monitor, posthoc
from adacal_jax.serving.monitor.reading import Baseline, NewData
from adacal_jax.serving.monitor.series import series
from adacal_jax.serving.rows import NewRows

FILES = (
    "ferrer_agnews_gpt2",
    "ferrer_pathmnist_resnet50",
    "ferrer_cifar10_vgg19",
    "ferrer_cifar100_resnet20",
)


def accuracy(scratch: Path, data: Path) -> None:
    old = pd.read_parquet(data / "drift/employment_reference.parquet")
    calibrator = posthoc.calibrate(old[["predicted_probability"]], old["employed"])
    calibrator.save(scratch / "c.json")
    files = [
        f"--calibrator={scratch}/c.json",
        f"--input={data}/drift/employment_later.parquet",
        f"--output={scratch}",
    ]
    monitor.main([*files, "--label_column=employed", "--period_rows=5000"])
    periods = json.loads((scratch / "monitor.json").read_text())["periods"]
    observed = np.array([period["observed"]["accuracy"] for period in periods])
    before = np.mean((calibrator.predict(old["predicted_probability"]) > 0.5) == old["employed"])
    for name, estimate in (("monitor", [x["estimated"]["accuracy"] for x in periods]), ("no change", before)):
        errors = 100 * np.abs(observed - estimate)
        print(f"{name}: {errors.mean():.2f} points on average, {errors.max():.2f} at worst")


def priors(_: Path, data: Path) -> None:
    print("| File | Unadapted | Adapted | True priors | Gain recovered | Cost with no shift |")
    for name in FILES:
        arrays, rng = np.load(data / f"predictions/{name}.npz"), np.random.default_rng(0)
        key = "logits" if "logits" in arrays else "probs"
        values, labels = arrays[key], arrays["labels"].astype(int)
        calibrator = posthoc.calibrate(values[::2], labels[::2], from_logits=key == "logits")
        values, labels, old = values[1::2], labels[1::2], np.array(calibrator.reference.priors[0])
        shares, losses = np.bincount(labels) / len(labels), []
        for trial in range(40):
            true = rng.dirichlet(np.ones(len(old))) if trial % 2 else shares
            rows = rng.choice(len(labels), 2000, p=(true / shares)[labels] / len(labels))
            probs, estimated = (
                calibrator.predict(values[rows]),
                posthoc.estimate_priors(calibrator, values[rows]),
            )
            adapted = (
                special.softmax(np.log(probs * new / old + 1e-300), 1) for new in (old, estimated, true)
            )
            losses.append([-np.log(p[np.arange(2000), labels[rows]]).mean() for p in adapted])
        (plain, ours, oracle), same = np.mean(losses[1::2], 0), np.mean(losses[::2], 0)
        recovered = (plain - ours) / (plain - oracle)
        cost = same[1] / same[0] - 1
        print(f"| {name} | {plain:.3f} | {ours:.3f} | {oracle:.3f} | {recovered:.0%} | {cost:.2%} |")


def alarms(_: Path) -> None:
    warnings.simplefilter("ignore")
    for classes, skew, old, size, count in (
        (2, 1, 300, 5000, 6),
        (2, 6, 5000, 100, 100),
        (2, 1, 1000, 30, 100),
        (10, 0.3, 2000, 1000, 12),
    ):
        raised = 0
        for rng in map(np.random.default_rng, range(200)):
            logits = 1.5 * rng.normal(size=(old + size * count, classes)) - skew * np.arange(classes)
            labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
            calibrator = posthoc.calibrate(2 * logits[:old], labels[:old], "temperature", True)
            rows = NewRows(
                calibrator.distributions(calibrator.predict(2 * logits[old:])), labels=labels[old:, None]
            )
            new = NewData(rows, list(map(str, range(count))), np.arange(size * count) // size, [], [])
            raised += any(
                x.drifted or x.miscalibrated
                for x in series(new, calibrator, Baseline(calibrator.reference, {}))
            )
        print(
            f"{classes} classes, {old} reference rows, {count} periods of {size}: {raised} of 200 series",
            flush=True,
        )


def _timed(name: str, *arguments: str) -> None:
    start, process = (
        time.perf_counter(),
        subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL),
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(f"{name}: {time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB", flush=True)


def write_rows(_: Path, folder: Path) -> None:
    rng = np.random.default_rng(0)
    chances = special.expit(rng.normal(-1, 1.5, 10**7))
    scores, labels = chances**0.5, 1 * (rng.random(10**7) < chances)
    times = np.datetime64("2026-01-01T00:00:00") + rng.integers(365 * 86_400, size=10**7).astype("m8[s]")
    csv.write_csv(pa.table({"time": times, "score": scores, "label": labels}), folder / "rows.csv")
    rule = decisions.from_costs(false_negative=5, false_positive=1)
    dataclasses.replace(posthoc.calibrate(scores[:20_000], labels[:20_000]), rule=rule).save(
        folder / "c.json"
    )


def speed(scratch: Path) -> None:
    subprocess.run(
        [sys.executable, __file__, "write_rows", scratch], check=True
    )  # A child inherits peak memory.
    command = [
        "-m",
        "adacal_jax.monitor",
        f"--calibrator={scratch}/c.json",
        f"--input={scratch}/rows.csv",
        f"--output={scratch}",
    ]
    _timed(
        "pandas.read_csv alone",
        "-c",
        "import sys, pandas; pandas.read_csv(sys.argv[1])",
        f"{scratch}/rows.csv",
    )
    _timed("monitor, one period", *command)
    _timed("monitor, 365 days", *command, "--time_column=time", "--period=day")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure = {f.__name__: f for f in (accuracy, priors, alarms, speed, write_rows)}[sys.argv[1]]
        measure(Path(folder), *map(Path, sys.argv[2:]))
