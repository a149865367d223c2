import re
import sys

import pytest

from adacal_jax import __main__ as adacal
from adacal_jax._cli import flags, process

MODULES = {name: name for name in ("evaluate", "predict", "export", "monitor", "sweep")} | {"train": "main"}


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["adacal", *arguments])
    monkeypatch.setattr(process, "run", lambda command, **_: command(sys.argv[1:]))
    adacal.run()


def test_without_arguments_it_lists_the_commands(monkeypatch, capsys):
    run(monkeypatch)
    assert set(re.findall(r"^  (\w+)", capsys.readouterr().out, re.MULTILINE)) == set(MODULES)


def test_an_unknown_command_is_named(monkeypatch):
    with pytest.raises(SystemExit, match="'fit' is not a command"):
        run(monkeypatch, "fit")


@pytest.mark.parametrize("command", MODULES)
def test_help_opens_with_an_example_and_lists_every_flag_once(command, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, f"adacal_jax.{MODULES[command]}", raising=False)  # As in a new process.
    parsers, real = [], flags._help
    monkeypatch.setattr(flags, "_help", lambda parser, *rest: parsers.append(parser) or real(parser, *rest))
    with pytest.raises(SystemExit):
        run(monkeypatch, command, "--help")
    text = capsys.readouterr().out
    assert text.splitlines()[2].startswith(f"adacal {command}")
    assert sorted(re.findall(r"^  --(?:\[no\])?(\w+):", text, re.MULTILINE)) == sorted(
        [*parsers[0], "flagfile"]
    )
    assert text.split("Most used:")[1].split("\n\n")[0].count("\n  --") <= 8
