"""Peak memory of a whole run on a folder of JPEG files and on ten times as many, streamed and in memory.

python benchmarks/streaming_memory.py
"""

import os
import sys
import tempfile
from pathlib import Path

from report_speed import run
from training_speed import write_photos

FLAGS = ["--image_size=224", "--method=standard", "--width=2", "--epochs=1", "--batch_size=32", "--noreport"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write_photos(root / "1", {"train": 500})
        for photo in (root / "1").glob("train/*/*.jpg"):
            folder = root / "10" / "train" / photo.parent.name
            folder.mkdir(parents=True, exist_ok=True)
            for copy in range(10):
                os.link(photo, folder / f"{copy}_{photo.name}")
        for times, mode in ((1, "stream"), (10, "stream"), (10, "nostream")):
            flags = [f"--dataset={times}/train", f"--{mode}", f"--workdir={mode}{times}", "--noprogress"]
            seconds, memory = run(sys.executable, ["-m", "adacal_jax.main", *FLAGS, *flags], root)
            print(f"{500 * times:,} images, --{mode}: {memory:.2f} GB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
