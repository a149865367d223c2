import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# One compile cache for the session and its subprocesses, which repeat the same few tiny programs.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(prefix="adacal-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _CACHE.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ["MPLBACKEND"] = "Agg"
os.environ["no_proxy"] = "127.0.0.1,localhost"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    resolve = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost", "::1", None), f"A test tried to reach {host}."
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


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
    """Starts one of the three commands as a process."""
    started = []

    def popen(name, *flags, env=None, **options):
        command = [sys.executable, "-m", f"adacal_jax.{name}", *map(str, flags)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=os.environ | (env or {}), **pipes, **options))
        return started[-1]

    yield popen
    for process in started:
        process.kill()
