"""The launch scripts, against stand-ins for gcloud and for a host's Python."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

LAUNCH = Path(__file__).parents[2] / "launch"
GCLOUD = """#!/usr/bin/env bash
case "$4" in
  describe) echo 1 ;;
  scp) cp "${5/#pod:/$HOST/}" "${6/#pod:/$HOST/}" ;;
  ssh) cd "$HOST" && bash -c "${8#--command=}" ;;
esac
"""
TRAINING = """#!/usr/bin/env bash
printf '%s\\n' "$@" >>"$HOST/calls"
until [ -e "$HOST/go" ]; do sleep 0.05; done
mkdir -p adacal_runs/run/checkpoints; echo done >adacal_runs/run/results.json; exit "$(cat "$HOST/go")"
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The scripts are for Linux hosts.")


@pytest.mark.parametrize("status", [0, 7])
def test_a_tpu_run_outlives_its_connection_starts_once_and_is_copied_back(tmp_path, status):
    checkout, host = tmp_path / "checkout", tmp_path / "host"
    shutil.copytree(LAUNCH, checkout / "launch")
    host.mkdir()
    (checkout / "launch/environment.sh").write_text(f"environment() {{ python={tmp_path}/training; }}")
    for name, text in {"gcloud": GCLOUD, "training": TRAINING}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    subprocess.run(
        "git init -q; git add .; git -c user.name=t -c user.email=t@t commit -qm t",
        shell=True,
        cwd=checkout,
        check=True,
    )
    command = ["launch/tpu.sh", "pod", "zone", "--dataset=a b$(touch x)"]
    options = {
        "cwd": checkout,
        "env": os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOST": str(host)},
    }
    first = subprocess.Popen(command, start_new_session=True, **options)
    try:
        tiny.wait_for((host / "calls").exists, first)
        os.killpg(first.pid, signal.SIGHUP)
        (host / "adacal_jax/train.log").write_text("going\n")
        second = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        assert second.stdout.readline() == "going\n"
    finally:
        (host / "go").write_text(str(status))
    assert (
        second.wait(60) == min(status, 1)
        and (host / "calls").read_text().count("--dataset=a b$(touch x)\n") == 1
    )
    assert [path.name for path in (checkout / "adacal_runs/pod/worker0/adacal_runs/run").iterdir()] == [
        "results.json"
    ]


def test_the_accelerator_check_refuses_a_cpu():
    environment = os.environ | {"PYTHON": sys.executable, "JAX_PLATFORMS": "cpu"}
    found = subprocess.run([LAUNCH / "check_accelerator.sh"], env=environment, capture_output=True, text=True)
    assert found.returncode == 1 and "no accelerator" in found.stderr


def test_a_stack_that_cannot_be_tested_fails(tmp_path):
    shutil.copytree(LAUNCH, tmp_path / "launch")
    for tool in ("bash", "dirname"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    found = subprocess.run(
        [tmp_path / "launch/test_stack.sh", "newest"],
        env={"PATH": str(tmp_path), "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert found.returncode == 1 and "NOT TESTED" in found.stderr


@pytest.mark.parametrize("name", ["slurm_train", "slurm_sweep"])
def test_a_slurm_job_asks_for_its_resources_and_insists_on_the_gpu(name, tmp_path):
    (tmp_path / "bin").mkdir()
    for tool, text in {"python": 'echo "$JAX_PLATFORMS"', "srun": 'shift; exec "$@"'}.items():
        (tmp_path / "bin" / tool).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / "bin" / tool).chmod(0o755)
    script = LAUNCH / f"{name}.sbatch"
    environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "ADACAL_VENV": str(tmp_path)}
    assert subprocess.check_output(["bash", script], env=environment, text=True).startswith("cuda")
    assert all(
        f"#SBATCH --{option}" in script.read_text() for option in ("cpus-per-task", "mem-per-cpu", "time")
    )
