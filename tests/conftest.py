import gc
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import compiling
import pytest

os.environ.setdefault("XLA_FLAGS", compiling.QUICK_FLAGS)
# The tests and their subprocesses repeat the same few tiny programs, and so do later runs of the tests.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.02"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each worker has one core.
os.environ["MPLBACKEND"] = "Agg"
os.environ["no_proxy"] = "127.0.0.1,localhost"
gc.set_threshold(100_000)  # Tracing makes many small objects, and JAX runs a callback at each collection.


def pytest_configure(config):
    """Gives each worker, and the processes that it starts, a core. XLA's threads then do not fight."""
    worker = getattr(config, "workerinput", None)
    if worker and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        number = int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number % len(cores) :: worker["workercount"]])


@pytest.fixture(autouse=True)
def only_loopback(request, monkeypatch):
    if "hub" in request.fixturenames:
        return
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost", "::1", None), f"A test tried to reach {host}."
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def optimised(monkeypatch):
    """Processes that the test starts compile as users' do. It suits those that train for a while."""
    monkeypatch.setenv("XLA_FLAGS", "")


@pytest.fixture
def hub():
    """The name of a pretrained model, for the tests that may download it."""
    return "timm/resnet18.a1_in1k"


@pytest.fixture
def evaluate(tmp_path):
    """Runs the command in this process, and returns its results and its page."""
    from adacal_jax import evaluate as command

    def run(source, *flags, page=True, status=0):
        output = tmp_path / "out"
        assert (
            command.main([f"--predictions={source}", f"--output={output}", f"--report={page}", *flags])
            == status
        )
        results = json.loads((output / "results.json").read_text(), parse_constant=pytest.fail)
        return (results, (output / "report.html").read_text()) if page else results

    return run


@pytest.fixture
def strict_ranks():
    import jax

    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("ADACAL_TEST_DATA"):
        pytest.skip("ADACAL_TEST_DATA does not name the folder of published predictions and CIFAR-100.")
    return Path(os.environ["ADACAL_TEST_DATA"])


@pytest.fixture(scope="session")
def start():
    """Starts one of the commands as a process."""
    started = []

    def popen(name, *flags, env=None, **options):
        command = [sys.executable, "-m", f"adacal_jax.{name}", *map(str, flags)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=os.environ | (env or {}), **pipes, **options))
        return started[-1]

    yield popen
    for process in started:
        process.kill()
