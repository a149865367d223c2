"""What was released keeps working: its names, arguments and flags, and the folders that it wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import oracle
import pytest
import released

import adacal_jax
from adacal_jax import Config, methods, models
from adacal_jax.runs.defaults import resolve
from adacal_jax.runs.identity import folder_name

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "released.json").read_text())


def test_every_released_name_takes_its_released_arguments():
    now = released.interface()
    assert [name for name in RELEASED["interface"] if name not in now] == []
    for name, before in RELEASED["interface"].items():
        if before is None:
            continue
        before = [p for p in before if not p[0].startswith("_")]
        needed = {p[0] for p in before if p[2] == "required"}  # These may gain a default.
        now[name] = [[p[0], p[1], "required" if p[0] in needed else p[2]] for p in now[name]]
        assert [parameter for parameter in before if parameter not in now[name]] == [], name
        positional = [parameter for parameter in before if parameter[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(positional)] == positional, name
        added = [p for p in now[name] if p not in before and p[1] != "VAR_KEYWORD"]
        assert [p for p in added if p[2] == "required"] == [], name


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_there(command, capsys):
    assert set(RELEASED["flags"][command]) <= set(released.flags(command, capsys))


def test_every_released_method_and_model_is_there():
    assert set(RELEASED["methods"]) <= set(methods.METHODS)
    assert set(RELEASED["models"]) <= set(models.MODELS)


def test_a_command_finds_the_folder_that_the_release_gave_it():
    for name, settings in RELEASED["folder_names"].items():
        assert folder_name(resolve(Config(**settings))) == name


def resume(folder):
    settings = json.loads((folder / "config.json").read_text())["config"]
    run = adacal_jax.train(
        Config(**settings | {"workdir": folder, "report": False, "dataset": FIXTURES / "format1.npz"})
    )
    return np.load(run.workdir / "predictions.npz")["logits"]


def test_a_finished_format_1_folder_opens_whole_predicts_and_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "format1", tmp_path / "run")
    run, expected = adacal_jax.load(folder), np.load(folder / "predictions.npz")["logits"]
    assert run.results == json.loads((folder / "results.json").read_text())
    assert run.description == json.loads((folder / "config.json").read_text())
    assert run.history == list(map(json.loads, (folder / "history.jsonl").read_text().splitlines()))
    assert run.results["verdict"]["headline"] in repr(run)
    x = np.load(FIXTURES / "format1.npz")["x_test"]
    np.testing.assert_allclose(run.predict(x), oracle.softmax(expected), atol=1e-5)
    scaled = oracle.softmax(expected / run.temperature)
    np.testing.assert_allclose(run.predict(x, scaled=True), scaled, atol=1e-5)
    shutil.rmtree(folder / "checkpoints" / "4")
    (folder / "results.json").unlink()
    np.testing.assert_allclose(resume(folder), expected, atol=1e-3)


def test_a_half_done_format_1_folder_ends_where_the_release_ended(tmp_path):
    folder = shutil.copytree(FIXTURES / "format1_half", tmp_path / "run")
    before = (folder / "history.jsonl").read_text()
    np.testing.assert_allclose(resume(folder), np.load(FIXTURES / "format1_half_logits.npy"), atol=1e-5)
    assert (folder / "history.jsonl").read_text().startswith(before)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["3", "4"]
