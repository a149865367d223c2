"""Trains every combination of the listed settings, and writes tables with significance tests.

adacal sweep --method=standard,adacal --seed=0,1,2 --workdir=sweep
"""

import dataclasses
from collections.abc import Sequence

from adacal_jax._cli import flags, process, sections
from adacal_jax._io.settings import setting

_HELP_SECTIONS = {
    "Most used": "dataset model method seed epochs workdir baseline",
    "Modes": "dry_run tables_only",
    **sections.TRAINING,
}

_AXES = {  # The flags that take a list, each with its argument of `run_sweep`.
    "dataset": "datasets",
    "model": "models",
    "method": "methods",
    "learning_rate": "learning_rates",
    "seed": "seeds",
    "strength": "strengths",
}


@dataclasses.dataclass
class _Modes:
    baseline: str | None = setting(None, "The method that the others are compared with. Default: standard.")
    dry_run: bool = setting(False, "List the runs and their status, without training.")
    tables_only: bool = setting(False, "Train nothing, and report on the runs already in --workdir.")


def main(argv: Sequence[str]) -> int:
    """Runs the sweep that the flags describe. Returns 1 if a run failed, except in a dry run, else 0."""
    from adacal_jax.runs import Config, run_sweep  # Slow, so only once Ctrl-C is being handled.

    settings, modes = flags.parse(argv, __doc__, _HELP_SECTIONS, Config, _Modes, lists=_AXES)
    # The flags that take a list become `run_sweep`'s arguments: --seed=0,1 gives `seeds=[0, 1]`. Popping them
    # leaves the settings that all the runs share.
    axes = {plural: settings.pop(name) for name, plural in _AXES.items() if name in settings}
    sweep = run_sweep(Config(**settings), **axes, **modes)
    print(sweep)
    return 1 if sweep.failed and not modes.get("dry_run") else 0


if __name__ == "__main__":
    process.run(main, afterwards="The same command resumes the sweep.")
