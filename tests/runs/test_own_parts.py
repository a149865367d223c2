"""A user's own weights, optimiser, NNX module, table and folder."""

import flax.linen as nn
import jax
import numpy as np
import optax
import oracle
import pandas as pd
import pytest
import tiny
from flax import nnx
from pytest import approx

import adacal_jax
from adacal_jax import predict
from adacal_jax.runs import callbacks

DATA = tiny.dataset((6,))
X = DATA.test[0]


def train(workdir, dataset=DATA, model=None, optimizer=None, variables=None, **changes):
    settings = tiny.config(workdir=workdir, **{"width": None if model else 4} | changes)
    return adacal_jax.train(settings, dataset, model, optimizer, variables)


def saved(run, name="logits"):
    return np.load(run.workdir / "predictions.npz")[name]


def assert_exports_itself(run, x, path):
    run.export(path)
    loaded, inputs = jax.export.deserialize(bytearray(path.read_bytes())), run.inputs(x)
    for count in (1, 7):
        np.testing.assert_allclose(
            loaded.call(inputs[:count]), run.predict(x, calibrated=True)[:count], atol=1e-5
        )


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(6)(x)


GIVEN = {"params": {"Dense_0": {"kernel": 3 * np.eye(6, dtype="f")[::-1], "bias": np.ones(6, "f")}}}


@pytest.mark.filterwarnings("ignore:Your own optimizer")
def test_given_weights_and_an_own_optimizer_are_used_and_are_part_of_the_identity(tmp_path):
    head_only = optax.multi_transform(
        {"backbone": optax.set_to_zero(), "head": optax.adam(0.05)}, {"backbone": "backbone", "head": "head"}
    )
    run = train(tmp_path, model=Linear().bind(GIVEN), optimizer=head_only, method="auto")
    np.testing.assert_array_equal(
        run._model.members[0].params["backbone"]["Dense_0"]["kernel"], GIVEN["params"]["Dense_0"]["kernel"]
    )
    assert run.test["accuracy"] > 0.7 and run.history[0]["strength"] != run.history[-1]["strength"]
    assert (
        train(tmp_path, model=Linear(), optimizer=head_only, variables=GIVEN, method="auto").test == run.test
    )
    for changes, cause in (
        ({"variables": jax.tree.map(np.negative, GIVEN)}, "initial weights differ"),
        ({"optimizer": optax.adam(0.05)}, "optimiser differs"),
        (
            {"variables": {"params": {"Dense_0": {"kernel": np.eye(5), "bias": np.ones(6)}}}},
            r"kernel of shape \(6, 6\)",
        ),
    ):
        with pytest.raises(ValueError, match=cause):
            train(
                tmp_path,
                model=Linear(),
                method="auto",
                **{"optimizer": head_only, "variables": GIVEN} | changes,
            )


def test_a_frozen_backbone_runs_once_and_is_served_with_its_head(tmp_path):
    modes = []

    class Watched(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            modes.append(train)
            return nn.Dense(6)(x)

    run = train(tmp_path / "run", model=Watched(), variables=GIVEN, freeze=True, method="adacal")
    assert not any(modes) and run.test["accuracy"] > 0.7
    np.testing.assert_allclose(adacal_jax.load(run.workdir, Watched()).logits(X), saved(run), atol=1e-4)


class Net(nnx.Module):
    def __init__(self, seed, rate=0.3):
        rngs = nnx.Rngs(seed)
        self.linear = nnx.Linear(6, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.relu(self.norm(self.linear(x))))


def test_an_nnx_backbone_is_taken_as_it_is(tmp_path):
    model = Net(0)
    run = train(tmp_path / "run", model=model, learning_rate=1e-9, average=True)
    np.testing.assert_allclose(
        run._model.members[0].params["backbone"]["linear.kernel"], model.linear.kernel[...], atol=1e-6
    )
    assert (
        np.abs(run._model.members[0].batch_stats["backbone"]["norm.var"] - 1).max() > 0.1
        and (model.norm.var[...] == 1).all()
    )
    np.testing.assert_allclose(adacal_jax.load(run.workdir, Net(1)).logits(X[:3]), saved(run)[:3], atol=1e-5)
    assert_exports_itself(run, X, tmp_path / "model.jax")
    with pytest.raises(ValueError, match="model differs"):
        train(run.workdir, model=Net(0, 0.5), learning_rate=1e-9, average=True)
    assert tiny.fit(Net(0), width=None).history[-1]["val"]["accuracy"] > 0.55


@pytest.mark.filterwarnings("ignore:These columns", "ignore:The validation set")
def test_a_table_is_encoded_weighed_and_served_by_its_columns(tmp_path):
    frame = pd.DataFrame(tiny.loans(1500))
    options = {"group_column": "customer", "weight_column": "w", "segment_columns": "region", "width": 16}
    run = train(tmp_path / "run", frame, method="adacal", **options)
    assert run.results["binary"]["auroc"]["value"] > 0.83 and set(run.results["segments"]["region"]) == {
        "north",
        "south",
        "007",
    }
    # It learned the weighted rate.
    assert run.results["binary"]["predicted_over_observed"]["value"] == approx(1, abs=0.1)
    assert not set(saved(run, "groups")) & set(saved(run, "val_groups"))
    tested = frame.set_index("loan_id").loc[saved(run, "ids")].reset_index()[["income", "loan_id", "region"]]
    np.testing.assert_allclose(run.logits(tested), saved(run), atol=1e-5)
    assert run.ids(tested) == saved(run, "ids").tolist()

    tested.assign(region=["west", *tested["region"][1:]]).to_csv(tmp_path / "new.csv", index=False)
    predict.main(
        [f"--workdir={run.workdir}", f"--input={tmp_path / 'new.csv'}", f"--output={tmp_path / 'out.csv'}"]
    )
    found = tiny.read_csv(tmp_path / "out.csv")
    assert found["loan_id"] == run.ids(tested)
    np.testing.assert_allclose(
        np.float64(found["p_yes"][1:]), run.predict(tested, calibrated=True)[1:, 1], atol=1e-5
    )
    for change, cause in (
        (tested.drop(columns="income"), "'income'"),
        (tested.assign(income="a lot"), "row 0, column 'income'"),
    ):
        with pytest.raises(ValueError, match=cause):
            run.predict(change)
    frame.to_parquet(tmp_path / "loans.parquet")
    again = adacal_jax.train(
        tiny.config(dataset=tmp_path / "loans.parquet", workdir=run.workdir, method="adacal", **options)
    )
    assert again.test == run.test


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tiny.image_folder(tmp_path_factory.mktemp("images"))


def train_folder(workdir, images, **changes):
    return adacal_jax.train(tiny.config(dataset=images, workdir=workdir, method="ls", **changes))


@pytest.fixture(scope="module")
def in_memory(images, tmp_path_factory):
    return train_folder(tmp_path_factory.mktemp("run"), images)


def test_a_run_takes_files_and_keeps_their_names(in_memory, images, tmp_path):
    names = saved(in_memory, "ids").tolist()
    np.testing.assert_allclose(
        in_memory.logits([images / name for name in names]), saved(in_memory), atol=1e-5
    )
    by_name = dict(zip(in_memory.ids(images), in_memory.predict(images, calibrated=False), strict=True))
    np.testing.assert_allclose([by_name[name] for name in names], oracle.softmax(saved(in_memory)), atol=1e-5)
    assert_exports_itself(in_memory, images, tmp_path / "model.jax")
    code = (
        "import jax.export, numpy; print(jax.export.deserialize(bytearray(open('model.jax', "
        "'rb').read())).call(numpy.zeros((3, 8, 8, 3), 'u1')).sum())"
    )
    assert float(tiny.python(code, cwd=tmp_path)) == approx(3)
    with pytest.raises(ValueError, match="not an exported run"):
        in_memory.export(images / names[0])


def test_streaming_gives_the_same_run_and_a_broken_image_costs_no_epoch(
    in_memory, images, tmp_path, monkeypatch
):
    victim = next(
        path
        for path in sorted(images.rglob("*.png"))
        if str(path.relative_to(images)) in saved(in_memory, "val_ids")
    )
    whole, log = victim.read_bytes(), callbacks.FolderCallbacks._write_history

    def log_and_break(self, history):
        log(self, history)
        victim.write_bytes(whole[:60] if len(history) == 2 else whole)

    with monkeypatch.context() as patch:
        patch.setattr(callbacks, "CHECKPOINT_BUDGET", 100)
        patch.setattr(callbacks.FolderCallbacks, "_write_history", log_and_break)
        with pytest.raises(ValueError, match=f"{victim.name} is not a readable image"):
            train_folder(tmp_path, images, stream=True)
    victim.write_bytes(whole)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]
    np.testing.assert_array_equal(saved(train_folder(tmp_path, images, stream=True)), saved(in_memory))


def test_a_finished_run_is_scored_under_shift_without_training_again(in_memory, images, tmp_path):
    np.save(
        tmp_path / "noise.npy", np.random.default_rng(0).integers(256, size=(50, 8, 8, 3), dtype=np.uint8)
    )
    run = train_folder(
        in_memory.workdir,
        images,
        shift=True,
        test_sets=f"all={images}",
        ood=str(tmp_path / "noise.npy"),
        report=True,
    )
    shift = run.results["shift"]
    assert (run.history, run.test) == (in_memory.history, in_memory.test) and shift["clean"]["ece"] == approx(
        run.test["ece"]
    )
    assert (
        shift["corruptions"]["contrast"][4]["nll"] != shift["clean"]["nll"]
        and len(shift["corruptions"]) == 10
    )
    assert shift["by_severity"][4]["ece"] == approx(
        np.mean([found[4]["ece"] for found in shift["corruptions"].values()])
    )
    assert shift["test_sets"]["all"]["accuracy"] == np.mean(
        run.logits(images).argmax(1) == np.repeat([0, 1, 2], 60)
    )
    own, foreign = (
        oracle.softmax(saved(run)).max(1),
        run.predict(tmp_path / "noise.npy", calibrated=False).max(1),
    )
    assert shift["ood"]["noise"]["auroc"] == approx(np.mean(own[:, None] > foreign), abs=1e-3)
    assert "Corrupted, severity 5" in repr(run) and (run.workdir / "shift.png").exists()


def test_the_published_corruptions_are_used_where_they_are(tmp_path):
    splits = {name: (np.uint8(128 + 20 * x), y) for name, (x, y) in tiny.splits().items()}
    (x, y), published = splits["test"], tmp_path / "CIFAR-10-C"
    published.mkdir()
    np.save(published / "labels.npy", np.tile(y, 5))
    np.save(published / "spatter.npy", np.concatenate([x] * 5))  # One of the four outside the benchmark.
    np.save(published / "fog.npy", np.concatenate([x, x, x, x, 0 * x]))
    run = train(
        tmp_path / "run",
        tiny.dataset(name="cifar10", **splits),
        data_dir=tmp_path,
        shift=True,
        model=None,
        augment="none",
        epochs=2,
    )
    assert list(run.results["shift"]["corruptions"]) == ["fog"]
    fog = run.results["shift"]["corruptions"]["fog"]
    assert (
        run.results["shift"]["source"] == "CIFAR-10-C"
        and fog[3]["nll"] == approx(run.test["nll"]) != fog[4]["nll"]
    )
