"""What was released keeps working: all that its manual shows, and the folders that it wrote."""

import ast
import inspect
import json
import pkgutil
import re
import shutil
import tarfile
import typing
from pathlib import Path

import numpy as np
import oracle
import pytest
import tiny
from PIL import Image

import adacal_jax
from adacal_jax import Config, methods, posthoc
from adacal_jax.runs.defaults import resolve
from adacal_jax.runs.identity import folder_name

FIXTURES = Path(__file__).parent / "fixtures"
MANUAL = json.loads((FIXTURES / "manual.json").read_text())  # What the manual of 7a84165 shows.


@pytest.mark.parametrize("name", MANUAL["names"])
def test_a_name_in_the_manual_takes_the_arguments_that_it_shows(name):
    value = pkgutil.resolve_name(name)
    if MANUAL["names"][name] is None:
        return
    shown = ast.parse(f"def f{MANUAL['names'][name]}: pass").body[0].args
    parameters = {k: x for k, x in inspect.signature(value).parameters.items() if k != "self"}
    keywords = set(parameters)
    if value is adacal_jax.reporting.write_report:  # It passes its keywords on.
        keywords |= inspect.signature(adacal_jax.reporting.analyze).parameters.keys()
    for parameter in parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            keywords |= typing.get_args(parameter.annotation)[0].__annotations__.keys()
    assert list(parameters)[: len(shown.args)] == [argument.arg for argument in shown.args]
    assert {argument.arg for argument in shown.kwonlyargs} <= keywords


@pytest.mark.parametrize("command", MANUAL["flags"])
def test_every_flag_in_the_manual_is_there(command, capsys):
    with pytest.raises(SystemExit):
        pkgutil.resolve_name(f"adacal_jax.{command}:main")(["--help"])
    listed = re.findall(r"^  --(?:\[no\])?(\w+):", capsys.readouterr().out, re.MULTILINE)
    assert set(MANUAL["flags"][command].split()) <= set(listed)


def test_every_setting_and_method_in_the_manual_is_there():
    assert set(MANUAL["settings"].split()) <= vars(Config()).keys()
    assert set(MANUAL["methods"].split()) <= set(methods.METHODS)


def test_a_command_finds_the_folder_that_the_release_gave_it(hub):
    for name, settings in MANUAL["folder_names"].items():
        found = folder_name(resolve(Config(**{"method": "adaptive_ls"} | settings)))
        assert (found == name) == (settings.get("method") != "adacal")  # Its new recipe gets a new folder.


def resume(folder, dataset=FIXTURES / "format1.npz"):
    settings = json.loads((folder / "config.json").read_text())["config"]
    run = adacal_jax.train(Config(**settings | {"workdir": folder, "report": False, "dataset": dataset}))
    return np.load(run.workdir / "predictions.npz")["logits"]


def test_a_finished_format_1_folder_opens_whole_predicts_and_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "format1", tmp_path / "run")
    run, expected = adacal_jax.load(folder), np.load(folder / "predictions.npz")["logits"]
    assert run.results == json.loads((folder / "results.json").read_text())
    assert run.description == json.loads((folder / "config.json").read_text())
    assert run.history == list(map(json.loads, (folder / "history.jsonl").read_text().splitlines()))
    assert run.results["verdict"]["headline"] in repr(run)
    x = np.load(FIXTURES / "format1.npz")["x_test"]
    np.testing.assert_allclose(run.predict(x, calibrated=False), oracle.softmax(expected), atol=1e-5)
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


def old_images(root):
    """A folder that is read and split otherwise today: it is small, and has a link and a 12-bit scan."""
    tiny.image_folder(root, (30, 30, 30))
    (root / "a" / "more").symlink_to(root / "b")
    Image.fromarray(np.arange(0, 4096, 64, np.uint16).reshape(8, 8)).save(root / "c" / "deep.png")
    return root


@pytest.mark.filterwarnings("ignore:The validation set")
def test_a_format_1_run_on_images_keeps_its_reading_and_its_splits(tmp_path):
    folder = shutil.copytree(FIXTURES / "format1_images", tmp_path / "run")
    found = resume(folder, old_images(tmp_path / "images"))
    np.testing.assert_allclose(found, np.load(FIXTURES / "format1_images_logits.npy"), atol=1e-4)
    assert adacal_jax.load(folder).predict(tmp_path / "images" / "c").shape == (31, 3)


@pytest.mark.filterwarnings("ignore:The validation set", "ignore:These columns")
def test_a_format_2_folder_opens_whole_predicts_and_resumes(tmp_path):
    folder, table = shutil.copytree(FIXTURES / "format2", tmp_path / "run"), FIXTURES / "format2.csv"
    run, saved = adacal_jax.load(folder), dict(np.load(folder / "predictions.npz"))
    assert run.results == json.loads((folder / "results.json").read_text())
    assert run.description == json.loads((folder / "config.json").read_text()) and len(run.history) == 4
    tested = np.isin(run.ids(table), saved["ids"])
    np.testing.assert_allclose(run.logits(table)[tested], saved["logits"], atol=1e-5)
    own = run.predict(table, calibrated=True)[tested, saved["labels"]]
    assert -np.log(own).mean() == pytest.approx(run.results["test_calibrated"]["nll"], rel=1e-4)
    shutil.rmtree(folder / "checkpoints" / "4")
    (folder / "results.json").unlink()
    np.testing.assert_allclose(resume(folder, table), saved["logits"], atol=1e-4)


def test_a_format_1_calibrator_gives_what_its_numbers_say():
    path = FIXTURES / "calibrator1.json"
    stored, odds = json.loads(path.read_text()), np.array([-2.0, 0.5, 1.0])
    assert (stored["method"], stored["cuts"][0]["names"]) == ("platt", ["branch", "web"])
    pooled = stored["parameters"]["slope"] * odds + stored["parameters"]["intercept"]
    log_scales, biases = np.array(stored["corrections"][0]).T
    found = posthoc.load(path).predict(
        1 / (1 + np.exp(-odds)), segments={"channel": ["branch", "web", "new"]}
    )
    np.testing.assert_allclose(np.log(found / (1 - found)), np.exp(log_scales) * pooled + biases, atol=1e-9)


def test_a_format_3_calibrator_divides_its_logits_first():
    path = FIXTURES / "calibrator3.json"
    stored, margins = json.loads(path.read_text()), np.array([-2e4, 5e3])
    assert (stored["format_version"], stored["logit_scale"]) == (3, 1e4)
    odds = stored["parameters"]["slope"] * margins / 1e4 + stored["parameters"]["intercept"]
    np.testing.assert_allclose(posthoc.load(path).predict(margins), 1 / (1 + np.exp(-odds)), atol=1e-12)


def unpacked(name, folder, monkeypatch):
    """A stored run, its inputs, and what the commit that wrote it predicted for them."""
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    monkeypatch.chdir(folder)
    return adacal_jax.load("run"), np.load("expected.npy")


@pytest.mark.filterwarnings("ignore:The validation set", "ignore:These columns")
@pytest.mark.parametrize(
    ("name", "dataset", "new"),
    [
        ("format2_table", "train.csv", "new.csv"),
        ("format2_frozen", "images", "images"),
        ("format3_table", "train.csv", "new.csv"),
    ],
)
def test_a_stored_run_predicts_as_it_did_and_resumes(name, dataset, new, tmp_path, monkeypatch):
    run, expected = unpacked(name, tmp_path, monkeypatch)
    assert run.results == json.loads((run.workdir / "results.json").read_text())
    assert run.results["verdict"]["headline"] in repr(run)
    np.testing.assert_allclose(run.predict(new, calibrated=True), expected, atol=1e-4)
    logits = np.load(run.workdir / "predictions.npz")["logits"]
    shutil.rmtree(run.workdir / "checkpoints" / "4")
    (run.workdir / "results.json").unlink()
    np.testing.assert_allclose(resume(run.workdir, dataset), logits, atol=1e-3)


def test_a_format_1_calibrator_with_segments_predicts_as_it_did():
    stored = dict(np.load(FIXTURES / "calibrator1_segments.npz"))
    calibrator = posthoc.load(FIXTURES / "calibrator1_segments.json")
    assert [cut.column for cut in calibrator.cuts] == ["site", "age"]
    found = calibrator.predict(stored["probs"], {name: stored[name] for name in ("site", "age")})
    np.testing.assert_allclose(found, stored["expected"], atol=1e-12)


def test_a_format_2_run_gets_the_checks_on_new_rows(tmp_path, monkeypatch):
    run, expected = unpacked("format2_table", tmp_path, monkeypatch)
    new = tiny.read_csv("new.csv")
    respelled = new | {
        "zip": list(map(int, new["zip"])),
        "member": [cell == "True" for cell in new["member"]],
    }
    np.testing.assert_allclose(run.predict(respelled, calibrated=True), expected, atol=1e-4)
    with pytest.raises(ValueError, match="'age': 12 of 12 values are far outside"):
        run.predict(new | {"age": [9000] * 12})


@pytest.mark.parametrize("name", ["calibrator2", "calibrator2_multilabel"])
def test_a_format_2_calibrator_predicts_and_decides_as_it_did(name):
    stored, calibrator = np.load(FIXTURES / "calibrator2.npz"), posthoc.load(FIXTURES / f"{name}.json")
    probs = calibrator.predict(stored[f"{name}_scores"])
    np.testing.assert_allclose(probs, stored[f"{name}_probs"], atol=1e-12)
    assert calibrator.rule.decide(probs).tolist() == stored[f"{name}_decided"].tolist()


def test_a_text_run_with_its_unfamiliarity_and_reference_opens(tmp_path):
    shutil.unpack_archive(tiny.FIXTURES / "format3_text.tar.xz", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    run = adacal_jax.load(tmp_path / "run")
    np.testing.assert_allclose(run.predict(expected["texts"], calibrated=True), expected["probs"], atol=1e-4)
    assert run.unfamiliar(expected["texts"]).tolist() == [False, False, True]
    np.testing.assert_allclose(run.calibrator.reference.priors, [[1 / 3] * 3], atol=0.06)


@pytest.fixture
def old_adacal(tmp_path, monkeypatch):
    """Folders of the recipe that 7a84165 called `adacal`, and the settings that trained them."""
    shutil.unpack_archive(FIXTURES / "format3_adacal.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return {"dataset": "data.npz", "width": 2, "epochs": 6, "batch_size": 32, "report": False}


def test_a_finished_run_of_the_old_adacal_predicts_as_it_did(old_adacal):
    run, x = adacal_jax.load("adacal_done"), np.load("data.npz")["x_test"]
    np.testing.assert_allclose(run.logits(x), np.load("adacal_logits.npy"), atol=1e-5)
    np.testing.assert_allclose(run.predict(x, calibrated=True), np.load("adacal_probs.npy"), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "method"), [("adacal", "adacal"), ("adacal", None), ("combined", "adacal+ls@0.04")]
)
def test_a_half_finished_run_of_the_old_adacal_keeps_its_recipe(name, method, old_adacal):
    run = adacal_jax.train(Config(method=method, workdir=f"{name}_half", **old_adacal))
    found = np.load(run.workdir / "predictions.npz")["logits"]
    np.testing.assert_allclose(found, np.load(f"{name}_logits.npy"), atol=2e-3)


def test_a_longer_name_is_not_taken_for_the_old_adacal(old_adacal, capsys):
    with pytest.raises(ValueError, match="method"):
        adacal_jax.train(Config(method="adacal_fixed", workdir="adacal_half", **old_adacal))
    assert "keeps that recipe" not in "".join(capsys.readouterr())
