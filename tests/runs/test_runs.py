import errno
import functools
import gc
import json
import os
import resource
import shutil
import struct

import flax.linen as nn
import jax
import numpy as np
import oracle
import pytest
import tiny
from pytest import approx
from tensorboardX.proto.event_pb2 import Event

import adacal_jax
from adacal_jax import Config
from adacal_jax.runs import callbacks, folder
from adacal_jax.runs.checkpoints import Checkpoints
from adacal_jax.runs.tensorboard_log import ScalarLog


def train(workdir, dataset=None, model=None, **changes):
    return adacal_jax.train(tiny.config(workdir=workdir, **changes), dataset or tiny.dataset(), model)


def logits(run):
    return np.load(run.workdir / "predictions.npz")["logits"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), learned_epochs=True, report=True)


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.workdir, tmp_path / "moved")


def test_the_folder_holds_what_it_should(run):
    names = {path.name for path in run.workdir.iterdir()}
    assert names >= {
        "config.json",
        "history.jsonl",
        "results.json",
        "report.html",
        "reliability.png",
        "strength.png",
    }
    assert sorted(path.name for path in (run.workdir / "checkpoints").iterdir()) == ["3", "4"]
    assert [record["epoch"] for record in run.history] == [1, 2, 3, 4]
    assert run.results["strength"] == run.history[-1]["strength"]
    labels = tiny.splits()["test"][1]
    for figures, temperature in ((run.test, 1), (run.test_scaled, run.temperature)):
        expected = oracle.figures(oracle.softmax(logits(run) / temperature), labels)
        assert {name: figures[name] for name in expected} == approx(expected, abs=2e-5)


def test_predict_gives_the_runs_test_probabilities(run):
    x = tiny.splits()["test"][0]
    np.testing.assert_allclose(
        adacal_jax.load(run.workdir).predict(x, calibrated=False), oracle.softmax(logits(run)), atol=1e-6
    )
    with pytest.raises(ValueError, match="shape"):
        run.predict(x[0])


def test_learned_epochs_agree_with_the_final_model(run):
    (x, y), learned = tiny.splits()["train"], np.load(run.workdir / "learned_epochs.npy")
    np.testing.assert_array_equal(learned == -1, run.logits(x).argmax(1) != y)
    assert set(learned) <= {-1, 1, 2, 3, 4} and len(set(learned)) > 2
    assert "stayed correctly classified" in (run.workdir / "report.html").read_text()


def test_tensorboard_has_every_epoch(run):
    data, found = next((run.workdir / "tensorboard").iterdir()).read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found.update((event.step, v.simple_value) for v in event.summary.value if v.tag == "val/ece")
    assert found == approx({record["epoch"]: record["val"]["ece"] for record in run.history})


def test_tensorboard_closes_a_file_that_it_could_not_write(run, tmp_path, recwarn):
    """One left open fails again when it is collected, and Python 3.13 prints that after our one line."""
    log, limits = ScalarLog(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            log.catch_up(run.history)
        log.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    del log
    gc.collect()
    assert not [str(w.message) for w in recwarn if "tfevents" in str(w.message)]


def test_test_labels_cannot_affect_training(run, tmp_path):
    x, y = tiny.splits()["test"]
    other = train(tmp_path, tiny.dataset(test=(x, np.zeros_like(y))))
    np.testing.assert_array_equal(logits(other), logits(run))
    assert (other.temperature, other.results["strength"]) == (run.temperature, run.results["strength"])
    assert other.test["accuracy"] != run.test["accuracy"]


def test_temperature_scaling_tests_and_predicts_at_its_temperature(tmp_path):
    scaled = train(tmp_path, method="temperature_scaling")
    assert scaled.test == scaled.test_scaled != scaled.results["test_unscaled"]
    expected = oracle.softmax(logits(scaled) / scaled.temperature)
    np.testing.assert_allclose(scaled.predict(tiny.splits()["test"][0], scaled=True), expected, atol=1e-6)


@pytest.mark.parametrize("damage", ["truncate", "flip"])
def test_a_damaged_checkpoint_falls_back_to_the_older(run, copy, damage):
    largest = max(
        (p for p in (copy / "checkpoints/4").rglob("*") if p.is_file() and p.parent.name == "d"),
        key=lambda p: p.stat().st_size,
    )
    for path in [largest] if damage == "truncate" else (p for p in (copy / "checkpoints/4").rglob("d/*")):
        data = path.read_bytes()
        path.write_bytes(data[:10] if damage == "truncate" else data[:99] + bytes(b ^ 1 for b in data[99:]))
    with pytest.raises(ValueError, match="damaged"):
        adacal_jax.load(copy).predict(np.zeros((1, 8, 8, 1)))
    (copy / "results.json").unlink()
    resumed = train(copy, learned_epochs=True)
    np.testing.assert_array_equal(logits(resumed), logits(run))
    assert resumed.history[:3] == run.history[:3] and len(resumed.history) == 4


def test_a_finished_run_is_left_alone_and_another_is_refused(run, copy):
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    assert train(copy, learned_epochs=True, data_dir="elsewhere").test == run.test
    with pytest.raises(ValueError, match="seed is 0 there and 1 here"):
        train(copy, learned_epochs=True, seed=1)
    with pytest.raises(ValueError, match="data differs"):
        train(copy, tiny.dataset(test=tiny.splits()["val"]), learned_epochs=True)
    assert before == {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["results.json", "report.html", "reliability.png", "failure.json", "calibrator.json"]
)
def test_somebody_elses_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"{name}.* would be lost"):
        train(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-40],
        lambda text: text + "\n",
        lambda text: text.partition("\n")[0],
    ],
)
def test_a_damaged_history_is_mended_from_the_checkpoint(run, copy, damage):
    (copy / "history.jsonl").write_text(damage((copy / "history.jsonl").read_text()))
    assert adacal_jax.load(copy).history == run.history


@pytest.mark.parametrize("key", ["data", "method", "config"])
def test_a_config_that_lacks_a_key_is_one_line(run, copy, key):
    (copy / "config.json").write_text(
        json.dumps({name: x for name, x in run.description.items() if name != key})
    )
    with pytest.raises(ValueError, match=f"damaged: it lacks '{key}'"):
        adacal_jax.load(copy)


@pytest.mark.parametrize("failures", [1, 9])
def test_a_read_error_destroys_nothing(run, copy, monkeypatch, failures):
    restore, left = Checkpoints._restore, iter(range(failures))

    def flaky(self, epoch):
        if next(left, None) is not None:
            raise OSError(errno.EIO, "Input/output error")
        return restore(self, epoch)

    monkeypatch.setattr(Checkpoints, "_restore", flaky)
    (copy / "results.json").unlink()
    if failures == 1:
        assert train(copy, learned_epochs=True).history == run.history
    else:
        with pytest.raises(OSError, match="Input/output"):
            train(copy, learned_epochs=True)
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["3", "4"]


@pytest.mark.parametrize(("minutes", "epochs"), [(5, [4]), (0, [1, 2, 3, 4])])
def test_a_large_model_is_saved_by_the_clock(tmp_path, monkeypatch, minutes, epochs):
    saved, save = [], Checkpoints.save
    monkeypatch.setattr(callbacks, "CHECKPOINT_BUDGET", 100)
    monkeypatch.setattr(
        Checkpoints, "save", lambda self, epoch, arrays: (saved.append(epoch), save(self, epoch, arrays))
    )
    train(tmp_path, tiny.dataset((6,)), checkpoint_minutes=minutes)
    assert saved == epochs


def test_a_failed_plot_leaves_a_finished_run(run, copy, monkeypatch):
    monkeypatch.setattr(folder, "drawn_files", lambda *_: 1 / 0)
    (copy / "results.json").unlink()
    with pytest.warns(UserWarning, match="could not be drawn"):
        assert train(copy, learned_epochs=True, report=True).test == run.test


def test_an_idle_gpu_gets_a_warning(run, copy, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("This machine's accelerator is in use.")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    with pytest.warns(UserWarning, match="has a GPU, but training runs on the CPU"):
        train(copy, learned_epochs=True)


def test_a_two_class_run_serves_what_its_report_shows(tmp_path):
    data = adacal_jax.Dataset(**{name: (x, y == 0) for name, (x, y) in tiny.splits((6,)).items()})
    found, (x, y) = train(tmp_path, data, method="ls", strength=0.6), data.test
    for key, options in {
        "binary": {"calibrated": False},
        "binary_tempered": {"scaled": True},
        "binary_calibrated": {"calibrated": True},
    }.items():
        nll = -np.log(found.predict(x, **options)[np.arange(len(y)), 1 * y]).mean()
        assert nll == approx(found.results[key]["nll"], abs=1e-5) and f"{nll:.4f}" in repr(found)
    assert found.calibrator.method != "identity" and "After Platt" not in repr(found)


def test_another_pixel_scale_is_refused(run):
    with pytest.raises(ValueError, match="Scale them as the training inputs"):
        run.predict(np.uint8(np.random.default_rng(0).integers(256, size=(5, 8, 8, 1))))


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    from adacal_jax import controller, losses, methods

    # The strength goes from 0 to -1 after epoch 2, and its root is then NaN.
    rule = controller.Controller(lambda _: 0, lambda _, epoch, strength: (-1.0 * (epoch >= 1), epoch + 1))
    regularizer = methods.Regularizer("root", 0.0, loss=lambda z, y, s: losses.cross_entropy(z, y) + s**0.5)
    method = methods.Method("poison", regularizer, methods.Steering(lambda *_: (lambda *_: None, rule)))
    with pytest.raises(ValueError, match="NaN or infinite in epoch 3"):
        train(tmp_path, tiny.dataset((6,)), method=method)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["1", "2"]
    assert not (tmp_path / "results.json").exists()


class Backbone(nn.Module):
    rate: float = 0.1

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.8)(nn.Dense(16)(x))
        return nn.Dropout(self.rate, deterministic=not train)(nn.relu(x))


def test_own_backbone_on_a_table_with_named_labels(tmp_path):
    names = np.array(["<b>cat</b>", "dog", "emu"])
    data = adacal_jax.Dataset(**{name: (x, names[y]) for name, (x, y) in tiny.splits((6,)).items()})
    run = train(tmp_path, data, Backbone(), width=None, report=True)
    assert run.test["accuracy"] > 0.55 and run.class_names == names.tolist()
    assert "&lt;b&gt;cat" in (tmp_path / "report.html").read_text()
    np.testing.assert_allclose(
        adacal_jax.load(tmp_path, Backbone()).predict(data.test[0], calibrated=False),
        oracle.softmax(logits(run)),
        atol=1e-6,
    )
    with pytest.raises(ValueError, match="your own backbone"):
        adacal_jax.load(tmp_path).predict(data.test[0])
    with pytest.raises(ValueError, match="model differs"):
        train(tmp_path, data, Backbone(0.5), width=None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"method": "smooth"}, "adaptive_ls"),
        ({"method": "ls+adaptive_ls"}, "different regularisers"),
        ({"model": "vgg"}, "resnet50"),
        ({"dataset": "imagenet"}, "cifar100"),
        ({"strength": 2.0}, "out of bounds"),
        ({"method": "dropout@1"}, "out of bounds"),
        ({"strength": float("nan")}, "finite"),
        ({"epochs": 0}, "at least 1"),
        ({"epochs": "3"}, "type int"),
        ({"train_size": 100, "batch_size": 128}, "fewer than one batch"),
        ({"train_size": 5000}, "has 3000"),
        ({"workdir": "gs://bucket/run"}, "not a URL.*[Mm]ount"),
        ({"data_dir": "s3://bucket/data"}, "not a URL"),
        ({"compile_cache": "gs://bucket/cache"}, "not a URL"),
        ({"freeze": True}, "needs a backbone with weights"),
        ({"label_column": "y"}, "only for a table"),
        ({"ood": "nowhere"}, "does not exist"),
        ({"workdir": "/dev/null/run"}, "Cannot write"),
    ],
)
def test_mistakes_are_named_before_training(tmp_path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        adacal_jax.train(Config(**{"workdir": tmp_path} | changes))
    assert not list(tmp_path.iterdir())


def test_a_backbones_nested_settings_count():
    from adacal_jax.models.outline import outline

    for wrap in (np.float32, lambda x: {"rate": x}, Backbone, lambda x: functools.partial(nn.Dropout, x)):
        assert outline(Backbone(wrap(0.1))) == outline(Backbone(wrap(0.1))) != outline(Backbone(wrap(0.5)))


def test_a_small_validation_set_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="too small to steer by"), pytest.raises(ValueError, match="NaN"):
        train(tmp_path, tiny.dataset((6,)), eval_size=40, learning_rate=1e30)


def test_the_report_says_when_steering_had_nothing_left_to_take(run, copy, evaluate):
    saved = dict(np.load(copy / "predictions.npz"))
    timid = np.eye(saved["logits"].shape[1], dtype=np.float32)[saved["labels"]]
    np.savez(copy / "predictions.npz", **saved | {"logits": timid / 2})
    for strength in (0.1, 0.0):
        lines = [json.dumps(record | {"strength": strength}) for record in run.history]
        (copy / "history.jsonl").write_text("\n".join(lines))
        notes = evaluate(copy, page=False)["notes"]
        assert any("ended at 0" in note for note in notes) == (strength == 0)


def test_cifars_defaults_are_the_thesis_protocol():
    from adacal_jax.runs.defaults import resolve

    config = resolve(Config(dataset="cifar100", method="adaptive_ls"))
    assert (config.model, config.width, config.epochs, config.augment) == ("vgg11", 64, 150, "crop_flip")
    assert (config.strength, config.adapt_rate, config.adapt_start, config.batch_size) == (0.05, 0.5, 30, 128)


def test_a_refused_rename_names_gcsfuses_option(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr("orbax.checkpoint.CheckpointManager.save", refuse)
    with pytest.raises(OSError, match="--rename-dir-limit"):
        Checkpoints(tmp_path).save(1, {"x": np.zeros(1)})
