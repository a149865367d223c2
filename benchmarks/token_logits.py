"""`evaluate` on 50,000 tokens of GPT-2's vocabulary, beside a plain pass that only computes the NLL.

    python benchmarks/token_logits.py

The logits are simulated, in float16, and take 5 GB of the temporary folder. Their true temperature is 1.3.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from report_speed import run

TOKENS, VOCABULARY, BLOCK = 50_000, 50_257, 500
PLAIN = """
import numpy as np
from scipy.special import logsumexp
for start in range(0, 50_000, 100):
    logsumexp(np.load("logits.npy", mmap_mode="r")[start : start + 100].astype(np.float32), axis=1)
"""


def write(folder: Path) -> None:
    """Repeats one block of logits, with fresh labels each time."""
    rng = np.random.default_rng(0)
    logits = 4 * rng.standard_normal((BLOCK, VOCABULARY), np.float32)
    totals = np.exp(logits, dtype=np.float64).cumsum(1)
    draws = rng.random((BLOCK, TOKENS // BLOCK)) * totals[:, -1:]
    np.save(folder / "labels.npy", np.array(list(map(np.searchsorted, totals, draws))).T.ravel())
    with open(folder / "logits.npy", "wb") as file:
        header = {"descr": "<f2", "fortran_order": False, "shape": (TOKENS, VOCABULARY)}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines([np.float16(1.3 * logits).tobytes()] * (TOKENS // BLOCK))


if __name__ == "__main__" and sys.argv[1:]:
    write(Path(sys.argv[1]))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        subprocess.run([sys.executable, __file__, name], check=True)  # A child's peak memory starts at ours.
        ours = [
            "-m",
            "adacal_jax.evaluate",
            "--predictions=logits.npy",
            "--labels=labels.npy",
            "--from_logits",
        ]
        for title, arguments in (("evaluate", ours), ("One pass of SciPy's logsumexp", ["-c", PLAIN])):
            print(
                "{}: {:.0f} s, {:.2f} GB".format(title, *run(sys.executable, arguments, Path(name))),
                flush=True,
            )
        print("Temperature:", json.loads(Path(name, "adacal_report/results.json").read_text())["temperature"])
