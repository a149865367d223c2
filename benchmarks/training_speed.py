"""Times whole epochs (input, augmentation, steps, validation, checkpoint) on whichever device is there.

    pip install -e ".[torch]" && python benchmarks/training_speed.py

The contenders live in a process each, for their peak memory, and take turns epoch by epoch. All get the
same allocator settings. Images are random, of CIFAR-100's shape, with a validation image for nine trained on.
`finetune` reads JPEG files from a folder at 224 pixels, and downloads the pretrained network.
`recipe` also scales each epoch to CIFAR-100's 45,000 images, and by the epochs of a run that passed 66%.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from adacal_jax._cli.process import disable_cpu_async_dispatch, keep_freed_memory

PRETRAINED = "timm/resnet18.a1_in1k"
EPOCHS_TO_66 = {"adacal": 10, "torch.adacal": 10, "standard": 30, "torch": 30}  # From docs/results.csv.


class Contender(NamedTuple):
    name: str  # One of our methods, "torch", "torch.compile" or "torch.adacal".
    model: str
    steps: int
    batch: int = 128
    width: int = 64


def our_epochs(contender: Contender, data: dict, precision: str, folder: Path) -> Callable[[], None]:
    """The product's own loop and checkpoints, an epoch a call."""
    import jax

    from adacal_jax import Config, Dataset
    from adacal_jax.devices import Devices
    from adacal_jax.models.network import network_for
    from adacal_jax.runs.checkpoint_arrays import snapshot_to_arrays
    from adacal_jax.runs.checkpoints import Checkpoints
    from adacal_jax.runs.datasets import load_splits
    from adacal_jax.runs.defaults import resolve, training_settings
    from adacal_jax.training.loop import Trainer
    from adacal_jax.training.setup import set_up

    disable_cpu_async_dispatch()
    shared = {
        "method": contender.name,
        "precision": precision,
        "batch_size": contender.batch,
        "adapt_start": 1,
        "learning_rate": 0.001,
    }
    if contender.model == PRETRAINED:
        config = Config(dataset=data["folder"], pretrained=PRETRAINED, epochs=99, stream=True, **shared)
        dataset = None
    else:
        config = Config(dataset="cifar100", model=contender.model, width=contender.width, **shared)
        images, labels = data["val"]  # Inverted for the test split, since copies of it are dropped.
        dataset = Dataset(**data, test=(255 - images, labels), class_names=[str(k) for k in range(100)])
    config, devices = resolve(config), Devices.of(jax.devices()[:1])
    network = network_for(vars(config), devices.platform)
    splits = load_splits(config, dataset)
    trainer = Trainer(set_up(training_settings(config, len(splits.train.y)), splits, network, devices))
    checkpoints = Checkpoints(folder)
    snapshots = trainer.epochs(trainer.first_snapshot())

    def epoch() -> None:
        snapshot = next(snapshots)
        checkpoints.save(len(snapshot.history), snapshot_to_arrays(snapshot))
        checkpoints.close()  # A run overlaps this with its next epoch; here it would run into a rival's turn.

    return epoch


def write_photos(folder: Path, sizes: dict[str, int]) -> dict:
    """JPEG files of ImageNet's usual size, with ten classes."""
    rng = np.random.default_rng(0)
    for split, count in (sizes | {"test": 10}).items():
        for i in range(count):
            (folder / split / str(i % 10)).mkdir(parents=True, exist_ok=True)
            coarse = Image.fromarray(rng.integers(256, size=(47, 63, 3), dtype=np.uint8))
            coarse.resize((500, 375), Image.Resampling.BICUBIC).save(
                folder / split / str(i % 10) / f"{i}.jpg", quality=90
            )
    return {"folder": folder}


def serve(pipe: Connection, contender: Contender, precision: str) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share the GPU.
    keep_freed_memory()
    rng = np.random.default_rng(0)
    count = contender.steps * contender.batch
    sizes = {"train": count, "val": max(1, round(contender.steps / 9)) * contender.batch}
    data = {
        name: (rng.integers(256, size=(n, 32, 32, 3), dtype=np.uint8), rng.integers(100, size=n))
        for name, n in sizes.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        if contender.model == PRETRAINED:
            data = write_photos(Path(folder, "photos"), sizes)
        if contender.name.startswith("torch"):
            import torch_peer
            import torch_recipe

            epochs = torch_peer.fine_tuning_epochs if contender.model == PRETRAINED else torch_peer.epochs
            epochs = torch_recipe.epochs if contender.name == "torch.adacal" else epochs
            epoch = epochs(
                contender.model,
                data,
                contender.batch,
                precision,
                contender.name == "torch.compile",
                Path(folder),
            )
        else:
            epoch = our_epochs(contender, data, precision, Path(folder))
        pipe.send(None)
        while pipe.recv():
            started = time.perf_counter()
            epoch()
            pipe.send(time.perf_counter() - started)
    pipe.send(
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    )


def race(contenders: list[Contender], rounds: int, precision: str) -> dict[str, float]:
    """Prints the result, and returns each contender's images per second."""
    context, pipes = multiprocessing.get_context("spawn"), []
    for contender in contenders:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, contender, precision)).start()
        theirs.close()
        ours.recv()
        pipes.append(ours)

    def ask(pipe: Connection, more: bool) -> float:
        pipe.send(more)
        return pipe.recv()

    times: list[list[float]] = [[] for _ in contenders]
    for turn in range(rounds + 1):
        for pipe, found in list(zip(pipes, times, strict=True))[:: -1 if turn % 2 else 1]:
            found.append(ask(pipe, True))
    speeds = {}
    for contender, pipe, (first, *rest) in zip(contenders, pipes, times, strict=True):
        median = statistics.median(rest)
        speeds[contender.name] = contender.steps * contender.batch / median
        ratios = sorted(mine / base for mine, base in zip(rest, times[0][1:], strict=True))
        print(
            f"{contender.model} width {contender.width}, {contender.steps} steps of {contender.batch}, "
            f"{contender.name}: {speeds[contender.name]:.1f} images/s; time "
            f"{statistics.median(ratios):.3f} of the first's ({ratios[0]:.2f} to {ratios[-1]:.2f}); first "
            f"epoch {first - median:+.0f} s; peak host memory {ask(pipe, False):.1f} GB",
            flush=True,
        )
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--races", default="vgg11,resnet50,finetune,adaptive,recipe,scaling")
    parser.add_argument("--peers", default="torch,torch.compile")
    parser.add_argument(
        "--scale", type=int, default=1, help="Multiplies the steps. Use 20 or so on an accelerator."
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    args = parser.parse_args()
    names = ["adaptive_ls", *filter(None, args.peers.split(","))]
    scale = args.scale
    races = {
        "vgg11": ([Contender(name, "vgg11", 18 * scale) for name in names], 1),
        "resnet50": ([Contender(name, "resnet50", 6 * scale, batch=64) for name in names], 1),
        "finetune": ([Contender(name, PRETRAINED, 6 * scale, batch=32) for name in names], 1),
        "recipe": (
            [Contender(name, "vgg11", 18 * scale, batch=512) for name in ("adacal", "torch.adacal")]
            + [Contender(name, "vgg11", 72 * scale) for name in ("standard", "torch")],
            1,
        ),
        "tiny": ([Contender("adaptive_ls", "vgg11", 2, width=4)], 1),
        "adaptive": ([Contender(name, "vgg11", 18 * scale, width=16) for name in ("ls", "adaptive_ls")], 10),
        "scaling": ([Contender("adaptive_ls", "vgg11", steps * scale, width=16) for steps in (18, 180)], 1),
    }
    for name in args.races.split(","):
        speeds = race(races[name][0], races[name][1] * args.rounds, args.precision)
        if name == "recipe":
            for contender, epochs in EPOCHS_TO_66.items():
                minutes = epochs * 45_000 / speeds[contender] / 60
                print(f"{contender}: {epochs} epochs would take {minutes:.0f} min")


if __name__ == "__main__":
    main()
