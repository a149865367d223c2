"""The `adacal` command, which is also `python -m adacal_jax`."""

import runpy
import sys

_COMMANDS = {  # Each command's module, and its line of help.
    "train": ("main", "Train a calibrated classifier on images, text or a table"),
    "evaluate": ("evaluate", "Check any model's saved predictions, and fit a calibrator and a decision rule"),
    "predict": ("predict", "Add calibrated probabilities and decisions to new rows"),
    "export": ("export", "Write a calibrator as SQL or ONNX"),
    "monitor": ("monitor", "Check a deployed model for drift, with or without labels"),
    "sweep": ("sweep", "Train several methods and seeds, and write tables for a paper"),
}
_USAGE = """Usage: adacal COMMAND [--flag=value ...]

{commands}

Have a model's predictions?   adacal evaluate --predictions=scores.csv
Have labelled data?           adacal train --dataset=photos/
Just trying it?               adacal train

adacal COMMAND --help lists a command's flags."""


def run() -> None:
    """Runs the command that the first argument names, or says which there are."""
    usage = _USAGE.format(commands="\n".join(f"  {name:<10}{text}" for name, (_, text) in _COMMANDS.items()))
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "help"  # Popped, so the command sees only its flags.
    if name in ("help", "--help", "-h"):
        print(usage)
    elif name not in _COMMANDS:
        sys.exit(f"Error: {name!r} is not a command.\n\n{usage}")
    else:
        module, _ = _COMMANDS[name]
        runpy.run_module(f"adacal_jax.{module}", run_name="__main__")  # As `python -m` would.


if __name__ == "__main__":
    run()
