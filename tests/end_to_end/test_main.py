"""`python -m adacal_jax.main` as a process: signals, a full disk, several devices and several hosts."""

import json
import os
import resource
import shlex
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import tiny

import adacal_jax
from adacal_jax import main, predict

METHOD = "class_auto_ls+adaptive_mixup+dropout"
EPOCHS = 16


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("data") / "tiny.npz")


@pytest.fixture(scope="module")
def launch(start, data):
    flags = (
        *tiny.FLAGS,
        f"--dataset={data}",
        f"--method={METHOD}",
        "--augment=crop_flip",
        f"--epochs={EPOCHS}",
    )
    return lambda workdir, *more, **options: start("main", *flags, f"--workdir={workdir}", *more, **options)


@pytest.fixture(scope="module")
def finish(data):
    """Trains to the end in this process, and returns the test logits."""

    def train(workdir):
        run = adacal_jax.train(
            tiny.config(dataset=data, method=METHOD, augment="crop_flip", epochs=EPOCHS, workdir=workdir)
        )
        assert [record["epoch"] for record in run.history] == list(range(1, EPOCHS + 1))
        return np.load(workdir / "predictions.npz")["logits"]

    return train


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tmp_path_factory.mktemp("whole")


@pytest.fixture(scope="module")
def expected(finish, whole):
    return finish(whole)


def assert_same_but_for_rounding(*workdirs):
    """Rounding grows once it has switched a ReLU, so the early epochs are held closer than the end."""
    early = [
        [(record["train_loss"], record["val"]["nll"]) for record in adacal_jax.load(workdir).history[:3]]
        for workdir in workdirs
    ]
    np.testing.assert_allclose(*early, atol=5e-5)
    np.testing.assert_allclose(*(np.load(w / "predictions.npz")["logits"] for w in workdirs), atol=0.1)


def coordinator():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"


def saved(workdir):
    return lambda: any(path.name.isdigit() and int(path.name) >= 2 for path in workdir.glob("checkpoints/*"))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stopped_run_resumes_bit_for_bit(expected, launch, finish, tmp_path, stop):
    process = launch(tmp_path)
    tiny.wait_for(saved(tmp_path), process)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(ValueError, match="Another process"):
        finish(tmp_path)
    process.send_signal(stop)
    process.send_signal(signal.SIGCONT)
    lines = [
        line for line in process.communicate()[1].splitlines() if not line.startswith(("epoch", "Training"))
    ]
    assert process.returncode != 0 and not (tmp_path / "results.json").exists()
    assert lines == [f"Stopped by {stop.name}. The same command resumes the run."] * (stop != signal.SIGKILL)
    first = (tmp_path / "history.jsonl").read_text().splitlines()[0]
    np.testing.assert_array_equal(finish(tmp_path), expected)
    # Its seconds show that it was not redone.
    assert (tmp_path / "history.jsonl").read_text().startswith(first)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="Limiting another process needs Linux.")
def test_a_failing_disk_gives_one_line_and_the_run_resumes(expected, launch, finish, tmp_path):
    process = launch(tmp_path, "--noprogress")
    tiny.wait_for(saved(tmp_path), process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    line, *more = process.communicate()[1].splitlines()
    assert not more, "\n".join([line, *more])
    assert process.returncode == 1 and "File too large" in line and "resumes" in line
    np.testing.assert_array_equal(finish(tmp_path), expected)


def test_eight_devices_match_one_and_resume_on_one(expected, whole, launch, finish, tmp_path):
    process = launch(tmp_path, env={"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"})
    assert "501 test rows" in process.communicate()[0]
    assert json.loads((tmp_path / "config.json").read_text())["devices"]["count"] == 8
    assert_same_but_for_rounding(tmp_path, whole)
    on_eight = np.load(tmp_path / "predictions.npz")["logits"]
    (tmp_path / "results.json").unlink()
    (tmp_path / "checkpoints" / str(EPOCHS)).rename(tmp_path / "aside")
    np.testing.assert_allclose(finish(tmp_path), on_eight, atol=1e-3)


def test_two_processes_match_one_and_the_host_that_has_the_run_goes_on_with_it(
    expected, whole, launch, tmp_path
):
    stopped = launch(tmp_path / "1")
    tiny.wait_for(saved(tmp_path / "1"), stopped)
    stopped.terminate()
    stopped.wait()
    flags = (coordinator(), "--num_processes=2")
    processes = [
        launch(tmp_path / str(i), *flags, f"--process_id={i}", env={"JAX_PLATFORMS": "cpu"}) for i in (0, 1)
    ]
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert "ECE" in outputs[0][0] and "Resuming" in outputs[1][1] and "ECE" not in outputs[1][0]
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
    assert_same_but_for_rounding(tmp_path / "1", whole)


def test_sigterm_stops_a_distributed_run_too(launch, tmp_path):
    process = launch(tmp_path, coordinator(), "--num_processes=1", "--process_id=0")
    tiny.wait_for(lambda: (tmp_path / "config.json").exists(), process)
    process.terminate()
    assert "Stopped by SIGTERM" in process.communicate()[1]


@pytest.mark.parametrize(("flag", "cause"), [("--method=nope", "class_adaptive_ls"), ("--epoch=3", "epochs")])
def test_a_mistake_is_one_line(start, flag, cause):
    process = start("main", flag)
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1 and cause in line


def test_a_run_outlives_its_stderr(expected, launch, tmp_path):
    process = launch(tmp_path)
    process.stderr.close()
    assert "ECE" in process.stdout.read() and process.wait() == 0
    np.testing.assert_array_equal(np.load(tmp_path / "predictions.npz")["logits"], expected)


def test_a_plugins_error_is_not_silenced(tmp_path, data):
    """A stand-in plugin fails as CUDA's does without its libraries."""
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/broken.py").write_text("def initialize(): raise RuntimeError('no libcudnn')")
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    environment |= {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    flags = [f"--dataset={data}", "--batch_size=32", "--width=4", f"--workdir={tmp_path}", "--freeze"]
    found = subprocess.run(
        [sys.executable, "-m", "adacal_jax.main", *flags], env=environment, capture_output=True, text=True
    )
    assert "no libcudnn" in found.stderr


def test_the_printed_predict_command_runs(data, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main.main([*tiny.FLAGS, f"--dataset={data}", "--epochs=2", "--workdir=my run"]) == 0
    command = capsys.readouterr().out.partition("To predict: ")[2]
    np.save("new.npy", np.load(data)["x_test"][:5])
    assert predict.main(shlex.split(command.replace("=NEW", "=new.npy"))[2:]) == 0
    assert len((tmp_path / "OUT.csv").read_text().splitlines()) == 1 + 5
