"""Measures what a run with averaged weights loses by never lowering its learning rate.

    python benchmarks/cooldown.py RUN_FOLDER

It trains the finished run for a few more epochs, twice, on the same batches and at the run's last strength:
once at the same learning rate, as a control, and once with a linear decay to zero (a cooldown). It scores the
validation split and 5,000 training examples, never the test split. The run folder is only read.
"""

import argparse
import dataclasses
from pathlib import Path

import jax
import numpy as np

import adacal_jax
from adacal_jax import metrics, posthoc
from adacal_jax._cli.process import disable_cpu_async_dispatch, keep_freed_memory
from adacal_jax._io import file_names
from adacal_jax.data.splitting import capped
from adacal_jax.devices import Devices
from adacal_jax.models.network import network_for
from adacal_jax.runs.checkpoint_arrays import snapshot_from_arrays
from adacal_jax.runs.checkpoints import Checkpoints
from adacal_jax.runs.datasets import load_splits, stored_read_options
from adacal_jax.runs.defaults import resolve, training_settings
from adacal_jax.training.fit import assemble, set_up
from adacal_jax.training.loop import Parts
from adacal_jax.training.optimizer import build_optimizer
from adacal_jax.training.setup import Setup
from adacal_jax.training.state import TrainState, Weights


def setup_of(folder: Path) -> Setup:
    """Rebuilds the data, model and optimiser of a finished run."""
    config = resolve(adacal_jax.Config(**adacal_jax.load(folder).description["config"]))
    splits, devices = load_splits(config, None, stored_read_options(folder)), Devices.of(jax.devices())
    return set_up(training_settings(config), splits, network_for(vars(config), devices.platform), devices)


def resumed(setup: Setup, folder: Path, factors: np.ndarray) -> tuple[Parts, TrainState]:
    """Loads the last checkpoint, to train on at `factors` `[epochs, steps]` times the last learning rate."""
    chosen, rates = setup.settings.optimizer, np.concatenate([setup.rates, setup.rates[-1, -1] * factors])
    optimizer = build_optimizer(chosen.name, rates, chosen.weight_decay, chosen.clip_norm)
    parts, initial = assemble(setup._replace(optimizer=optimizer))
    arrays = Checkpoints(folder / file_names.CHECKPOINTS).read(parts.epochs)
    assert arrays is not None, f"The last checkpoint of {folder} is missing."
    return parts, parts.devices.put(snapshot_from_arrays(arrays, initial).state)


def print_row(name: str, parts: Parts, weights: Weights) -> None:
    train, labels = capped(parts.train, 5000), parts.validation.labels
    logits = parts.validation.logits(weights)
    train_logits = parts.predictor.logits(weights, train.x)
    scaled = logits / posthoc.fit_temperature(logits, labels).temperature
    print(
        f"{name:<36} training accuracy {metrics.accuracy(train_logits, train.y, from_logits=True):.2%}, "
        f"validation accuracy {metrics.accuracy(logits, labels, from_logits=True):.2%}, "
        f"NLL after TS {metrics.nll(scaled, labels, from_logits=True):.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="A finished run of `adacal` or `averaged`.")
    parser.add_argument("--epochs", type=int, default=3, help="The number of further epochs.")
    options = parser.parse_args()
    keep_freed_memory()
    disable_cpu_async_dispatch()

    folder = options.folder.absolute()
    setup = setup_of(folder)
    shape = (options.epochs, setup.rates.shape[1])
    schedules = {
        "Cooldown": np.linspace(1, 0, np.prod(shape), endpoint=False).reshape(shape),
        "Constant rate": np.ones(shape),
    }
    parts, state = resumed(setup, folder, schedules["Constant rate"])
    print(f"Strength: {state.strength}")
    print_row("The finished run, averaged weights", parts, state.weights)
    for name, factors in schedules.items():
        parts, state = resumed(setup, folder, factors)
        for epoch in range(parts.epochs + 1, parts.epochs + options.epochs + 1):
            state, _ = parts.dispatcher.run(state, parts.batches.epoch(epoch), lambda steps: None)
        # Both sets of weights get fresh batch-norm statistics, from training examples that are not mixed.
        latest = dataclasses.replace(state, average=state.average._replace(params=state.params))
        for kind, own in (("averaged", state), ("latest", latest)):
            print_row(f"{name}, {kind} weights", parts, parts.averager.refreshed(own, epoch).weights)


if __name__ == "__main__":
    main()
