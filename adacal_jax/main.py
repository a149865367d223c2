"""Trains one classifier, calibrates it, and writes its report. The same command resumes it.

adacal train   # On the embedded Fashion-MNIST sample.
adacal train --dataset=cifar100 --method=adaptive_ls
adacal train --dataset=tickets.csv --text_column=text
"""

import shlex
from collections.abc import Sequence

from adacal_jax._cli import flags, process, sections

_HELP_SECTIONS = {
    "Most used": "dataset method epochs workdir text_column label_column pretrained",
    **sections.TRAINING,
    "Several hosts": "distributed coordinator num_processes process_id",
}


def main(argv: Sequence[str]) -> int:
    from adacal_jax._cli.hosts import Hosts
    from adacal_jax.runs import Config, train  # Slow, so only once Ctrl-C is being handled.

    settings, host_settings = flags.parse(argv, __doc__, _HELP_SECTIONS, Config, Hosts)
    config = Config(**settings)
    is_lead_host = Hosts(**host_settings).connect()
    run = train(config)
    if is_lead_host:
        print(f"\n{run}")
        workdir_flag = shlex.quote(f"--workdir={run.workdir}")
        print(f"To predict: adacal predict {workdir_flag} --input=NEW --output=OUT.csv")
    return 0


if __name__ == "__main__":
    process.run(main, afterwards="The same command resumes the run.")
