"""Times whole `evaluate` processes, and `predict` with its memory, with no compile cache.

    python benchmarks/report_speed.py [--peer=PYTHON]

The unit is a process that imports JAX and matplotlib and sums one array. `--peer` is the Python of another
environment, such as one with the first release installed, whose `evaluate` then takes turns with ours.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import special

UNIT = ["-c", "import jax.numpy, matplotlib.pyplot; jax.numpy.ones(1000).sum().item()"]


def run(python: str, arguments: list[str], folder: Path) -> tuple[float, float]:
    """The seconds and the peak gigabytes of one process."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMP")}
    started = time.perf_counter()
    process = subprocess.Popen([python, *arguments], cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - started, usage.ru_maxrss / 1e6


def write_inputs(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for count in (5000, 1_000_000, 5_000_000):
        odds = rng.normal(-2, 1.5, count)
        rows = zip(
            (rng.random(count) < special.expit(odds)).tolist(),
            special.expit(1.3 * odds).tolist(),
            strict=True,
        )
        (folder / f"{count}.csv").write_text("label,score\n" + "".join(f"{y:d},{p:.6f}\n" for y, p in rows))
    logits = 3 * rng.standard_normal((50_000, 1000), np.float32)
    np.savez(
        folder / "logits.npz", logits=1.5 * logits, labels=(logits + rng.gumbel(size=logits.shape)).argmax(1)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", type=Path, help="Only write the inputs into this folder.")
    args = parser.parse_args()
    if args.write:
        write_inputs(args.write)
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A child's peak starts at ours.
        subprocess.run([sys.executable, __file__, f"--write={folder}"], check=True)
        for source in ("5000.csv", "1000000.csv", "logits.npz"):
            command = ["-m", "adacal_jax.evaluate", f"--predictions={source}"]
            rounds = [
                (run(sys.executable, UNIT, folder)[0], *run(sys.executable, command, folder))
                for _ in range(args.rounds)
            ]
            unit, seconds, memory = map(statistics.median, zip(*rounds, strict=True))
            line = (
                f"evaluate {source}: {seconds:.1f} s, {seconds / unit:.1f} units of {unit:.2f} s, "
                f"{memory:.1f} GB"
            )
            if args.peer:
                line += "; the peer {:.1f} s, {:.1f} GB".format(
                    *run(args.peer, [*command, "--output=peer"], folder)
                )
            print(line, flush=True)
        run(sys.executable, ["-m", "adacal_jax.evaluate", "--predictions=5000.csv", "--noreport"], folder)
        for source in ("1000000.csv", "5000000.csv"):
            flags = [
                "--calibrator=adacal_report/calibrator.json",
                f"--input={source}",
                f"--output=new{source}",
            ]
            print(
                "predict {}: {:.1f} s, {:.2f} GB".format(
                    source, *run(sys.executable, ["-m", "adacal_jax.predict", *flags], folder)
                )
            )


if __name__ == "__main__":
    main()
