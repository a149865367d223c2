"""Trains one classifier: python -m adacal_jax.main --dataset=cifar100 --method=adaptive_ls"""

import shlex
from collections.abc import Sequence

from adacal_jax._cli import flags, process


def main(argv: Sequence[str]) -> int:
    """Trains the run that the flags describe, prints its summary, and returns the exit status."""
    from adacal_jax._cli.hosts import Hosts
    from adacal_jax.runs import Config, train  # Slow, so only once Ctrl-C is being handled.

    settings, hosts = flags.parse(argv, __doc__, Config, Hosts)
    config = Config(**settings)
    is_lead = Hosts(**hosts).connect()
    run = train(config)
    if is_lead:
        print(f"\n{run}")
        flag = shlex.quote(f"--workdir={run.workdir}")
        print(f"To predict: python -m adacal_jax.predict {flag} --input=NEW --output=OUT.csv")
    return 0


if __name__ == "__main__":
    process.run(main, afterwards="The same command resumes the run.")
