"""Text, the linear probe, your own test data and unfamiliar inputs, from training to `predict`."""

import dataclasses
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import tiny
from jax import export
from pytest import approx

import adacal_jax
from adacal_jax import Config, Dataset, predict
from adacal_jax.errors import UserError
from adacal_jax.training.predictor import Predictor

pytestmark = pytest.mark.filterwarnings("ignore:The validation set is too small")
QUIET = {"progress": False, "report": False, "tensorboard": False}


@pytest.fixture
def config(tmp_path):
    tiny.write_csv(tmp_path / "train.csv", tiny.tickets(600) | {"customer": np.arange(600) // 2})
    tiny.write_csv(tmp_path / "test.csv", tiny.tickets(1000, 1) | {"customer": 1000 + np.arange(1000)})
    files = {
        name: str(tmp_path / path)
        for name, path in (("dataset", "train.csv"), ("test_data", "test.csv"), ("workdir", "run"))
    }
    columns = {"text_column": "message", "label_column": "team", "group_column": "customer"}
    return Config(
        method="linear_probe", pretrained=str(tiny.text_encoder(tmp_path)), **files, **columns, **QUIET
    )


def test_from_tickets_to_decisions_without_the_checkpoint(config, tmp_path):
    new = pd.read_csv(tmp_path / "test.csv")
    pizza = pd.DataFrame({"message": [f"pizza{k} pizza{k // 2} pizza1" for k in range(8)]})
    pizza.to_csv(tmp_path / "pizza.csv", index=False)
    trained = adacal_jax.train(
        dataclasses.replace(config, max_error=0.2, ood=f"{tmp_path}/pizza.csv", report=True)
    )
    shutil.rmtree(config.pretrained)
    run = adacal_jax.load(config.workdir)
    saved = np.load(tmp_path / "run/predictions.npz")
    assert (len(saved["val_labels"]), run.test["count"]) == (600, 1000) and run.test["accuracy"] > 0.65
    assert run.logits(list(new.message)) == approx(saved["logits"], abs=1e-3)
    assert run.predict(new.message[5:6]) == approx(run.predict(new)[5:6], abs=1e-5)
    assert trained.results["shift"]["ood"]["pizza"]["unfamiliarity_auroc"] > 0.99

    odd = pd.DataFrame({"message": ["card1 " * 30, None], "team": "card"})
    pd.concat([new, pizza, odd]).to_parquet(tmp_path / "new.parquet")
    with pytest.warns(UserWarning, match="1 of 1,010 texts were truncated to 20 tokens, and 1 are empty"):
        predict.main(
            [f"--workdir={config.workdir}", f"--input={tmp_path}/new.parquet", f"--output={tmp_path}/out.csv"]
        )
    rows = pd.read_csv(tmp_path / "out.csv")
    assert list(rows)[-3:] == ["decision", "refer", "unfamiliar"] and rows.refer[rows.unfamiliar].all()
    assert rows.unfamiliar[1000:1008].all() and rows.unfamiliar[:1000].mean() == approx(0.03, abs=0.02)
    assert list(run.unfamiliar(new)) == list(rows.unfamiliar[:1000])
    run.export(tmp_path / "model.jax")
    exported = export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    assert np.asarray(exported.call(run.inputs(new[:4]))) == approx(
        run.predict(new[:4], calibrated=True), abs=1e-4
    )
    with pytest.raises(UserError, match="a list of strings"):
        run.predict("card1 card2")


def test_features_survive_an_interruption(config, monkeypatch, tmp_path):
    logits, sizes = Predictor.__call__, []

    def counted(self, weights, x):
        sizes.append(len(x))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return logits(self, weights, x)

    monkeypatch.setattr(Predictor, "__call__", counted)
    with pytest.raises(KeyboardInterrupt):
        adacal_jax.train(config)
    assert adacal_jax.train(config).test["accuracy"] > 0.65
    assert (
        sum(sizes[:2]) == 600
        and sizes[2:] == [1000, 1000]
        and not (tmp_path / "run/frozen_features").exists()
    )


@pytest.mark.parametrize("method", ["adaptive_mixup", "adacal"])
def test_fine_tuning_strings_starts_from_the_probe_and_changes_the_encoder(config, method):
    train, test = ((x["message"], x["team"]) for x in (tiny.tickets(600), tiny.tickets(1000, 1)))
    settings = Config(method=method, epochs=2, pretrained=config.pretrained, workdir=config.workdir, **QUIET)
    run = adacal_jax.train(settings, Dataset(train, test))
    assert run.description["config"]["learning_rate"] == 5e-5 and run.test["accuracy"] > 0.65
    assert np.abs(run._model.members[0].params["backbone"]["block0"]["mlp_input"]["bias"]).max() > 1e-5
    assert run.logits(test[0]) == approx(np.load(run.workdir / "predictions.npz")["logits"], abs=1e-3)


def test_fine_tuning_a_published_network_trains_even_its_first_layer(hub, tmp_path):
    from adacal_jax.models.pretrained import read_variables

    images = tiny.image_folder(tmp_path / "images", (40, 40, 40), size=32)
    settings = Config(
        dataset=str(images), pretrained=hub, image_size=32, epochs=6, batch_size=16, method="standard"
    )
    run = adacal_jax.train(dataclasses.replace(settings, workdir=f"{tmp_path}/run", **QUIET))
    before, after = read_variables(hub)["params"], run._model.members[0].params["backbone"]
    moved = jax.tree.map(lambda old, new: np.linalg.norm(new - old) / np.linalg.norm(old), before, after)
    assert 1e-4 < moved["stem"]["kernel"] < 0.5 and run.test["accuracy"] > 2 / 3


def test_a_probe_of_your_own_embeddings_from_ten_rows_a_class(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(1030) % 3
    x = np.float32(3 * np.eye(8)[labels] + rng.normal(size=(1030, 8)))
    np.savez(tmp_path / "train.npz", x=x[:30], y=labels[:30])
    np.savez(tmp_path / "test.npz", x=x[30:], y=labels[30:])
    files = {
        "dataset": f"{tmp_path}/train.npz",
        "test_data": f"{tmp_path}/test.npz",
        "workdir": f"{tmp_path}/run",
    }
    adacal_jax.train(Config(method="linear_probe", **files, **QUIET))
    run = adacal_jax.load(tmp_path / "run")
    assert (
        np.mean(run.predict(x[30:]).argmax(1) == labels[30:]) == approx(run.test["accuracy"])
        and run.test["accuracy"] > 0.85
    )


def test_your_own_test_folder_and_table(tmp_path):
    tiny.image_folder(tmp_path / "train")
    tiny.image_folder(tmp_path / "test", (7, 7), seed=1)
    for name, seed in (("train", 0), ("test", 1)):
        frame = pd.DataFrame(tiny.loans(300 + seed, seed))[["region", "income", "outcome"]]
        frame.iloc[:, :: -1 if seed else 1].to_csv(tmp_path / f"{name}.csv", index=False)
    for ending, count in (("", 14), (".csv", 301)):
        files = {"dataset": f"{tmp_path}/train{ending}", "test_data": f"{tmp_path}/test{ending}"}
        run = adacal_jax.train(tiny.config(**files, workdir=f"{tmp_path}/run{count}"))
        assert run.logits(files["test_data"]) == approx(
            np.load(run.workdir / "predictions.npz")["logits"], abs=1e-4
        )
        assert run.test["count"] == count


def test_refusals(config, tmp_path):
    tiny.write_csv(tmp_path / "other.csv", {"message": ["card1"], "team": ["legal"], "customer": [9999]})
    tiny.write_csv(tmp_path / "same.csv", {"message": ["card1"], "team": ["card"], "customer": [0]})
    images = {
        "dataset": str(tiny.image_folder(tmp_path / "images")),
        "test_data": None,
        "group_column": None,
        "label_column": None,
    }
    for changes, message in [
        ({"test_data": f"{tmp_path}/other.csv"}, "'legal' is not a class"),
        ({"test_data": f"{tmp_path}/same.csv"}, "is in both train and test"),
        ({"test_data": config.dataset}, "must not be the training data"),
        ({"text_column": "team"}, "both the text and the label"),
        ({"method": "cutmix"}, "needs images"),
        ({"method": "linear_probe+ls"}, "cannot be combined"),
        (images, "text_column is for a table"),
        (images | {"text_column": None}, "is a text model"),
        (images | {"text_column": None, "pretrained": None}, "needs a backbone"),
    ]:
        with pytest.raises(UserError, match=message):
            adacal_jax.train(dataclasses.replace(config, **changes))
