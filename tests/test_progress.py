import contextlib
import os
import pty
import termios
import types

import pytest

from adacal_jax.training import progress

RECORD = {"train_loss": 1.0, "val": {"accuracy": 0.5, "ece": 0.02, "noise_floor": 0.01}, "strength": 0.0125}


@pytest.fixture
def three_epochs(monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)

    def show(done=0):
        with contextlib.closing(progress.Progress(done + 12, 5, done, shown=True)) as shown:
            for epoch, seconds in enumerate([30, 2, 4], done + 1):
                clock.now += seconds
                shown.steps(5)
                shown.epoch(RECORD | {"epoch": epoch})

    return show


@pytest.mark.parametrize("done", [0, 4])
def test_the_time_left_forgets_the_epoch_that_compiled(three_epochs, capsys, done):
    three_epochs(done)
    left = [line.split(", ")[-1] for line in capsys.readouterr().err.splitlines()]
    assert left == ["05:30 left", "00:20 left", "00:27 left"]


@pytest.mark.parametrize(
    ("size", "ending"),
    [
        ((24, 80), "00:27 left, epoch 3/12, val ECE 2.00% (floor 1.00%)"),
        ((24, 90), "(floor 1.00%), strength 0.0125"),
        ((0, 0), "loss 1.000, 00:27 left"),
    ],
)
def test_a_terminal_of_any_size_shows_whole_figures(three_epochs, size, ending):
    screen, line = pty.openpty()
    termios.tcsetwinsize(line, size)
    with open(screen, "rb") as shown:
        with open(line, "w") as terminal, contextlib.redirect_stderr(terminal):
            three_epochs()
        text = b""
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while more := os.read(shown.fileno(), 4096):
                text += more
    assert text.decode().rstrip().endswith(ending)
