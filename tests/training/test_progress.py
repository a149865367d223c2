import contextlib
import io
import re

import tqdm

from adacal_jax.training import progress

RECORD = {"train_loss": 1.0, "val": {"accuracy": 0.5, "ece": 0.02, "noise_floor": 0.01}, "strength": 0.0125}
LINE = "epoch 5/12, val ECE 2.00% (floor 1.00%), strength 0.0125, val accuracy 50.0%, loss 1.000"


def one_epoch(shown=True):
    with contextlib.closing(progress.Progress(12, 5, 4, shown)) as bar:
        bar.steps(5)
        bar.epoch(RECORD | {"epoch": 5})


def test_a_log_gets_a_line_an_epoch_with_the_time_left(capsys):
    one_epoch(shown=False)
    one_epoch()
    assert re.fullmatch(re.escape(LINE) + r", \d\d:\d\d left\n", capsys.readouterr().err)


def test_the_time_left_leaves_out_compilation(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    with contextlib.closing(progress.Progress(2, 100, 0, True)) as bar:
        for seconds in [600] + [1] * 19:
            clock[0] += seconds
            bar.steps(1)
        bar.epoch(RECORD | {"epoch": 1})
    minutes, seconds = map(int, re.search(r"(\d+):(\d+) left", capsys.readouterr().err).groups())
    assert 160 <= 60 * minutes + seconds <= 180  # 180 steps of a second remain.


def test_the_time_left_counts_validation_from_the_second_epoch(capsys):
    with contextlib.closing(progress.Progress(12, 5, 4, True)) as bar:
        for epoch, seconds in ((5, 600), (6, 30)):
            bar.steps(5)
            bar.epoch(RECORD | {"epoch": epoch, "seconds": seconds})
    assert capsys.readouterr().err.endswith(", 03:00 left\n")  # Six epochs of 30 seconds remain.


def test_a_fit_without_steps_has_no_time_left(capsys):
    with contextlib.closing(progress.Progress(12, 1, 4, True)) as bar:
        bar.epoch(RECORD | {"epoch": 5})
    assert capsys.readouterr().err == LINE + "\n"


def test_a_long_epoch_is_not_silent(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    one_epoch()
    assert capsys.readouterr().err.startswith("step 25/60")


def test_a_terminal_gets_whole_figures_above_a_bar():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with contextlib.redirect_stderr(Terminal()) as screen:
        one_epoch()
    assert LINE + "\n" in screen.getvalue() and "25/60" in screen.getvalue()
