"""Messages on stderr. A closed stderr must not crash a long job."""

import contextlib
import sys

from tqdm import tqdm


def say(text: str) -> None:
    """Prints a line, above the progress bar if there is one."""
    with contextlib.suppress(OSError):
        tqdm.write(text, file=sys.stderr)
        sys.stderr.flush()
