"""The package in a fresh process: on several devices, as a wheel, and with parts turned off."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tiny import python

ROOT = Path(__file__).parents[2]


def test_sharded_inputs_give_the_oracles_figures():
    code = """
import jax, numpy as np, oracle
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from adacal_jax import metrics, posthoc
host = oracle.sample(0, count=800)
expected = oracle.figures(*host)
mesh = Mesh(np.array(jax.devices()), ("batch",))
for kind in (mesh, jax.make_mesh((8,), ("batch",), (jax.sharding.AxisType.Explicit,))):
    sharded = jax.device_put(host, NamedSharding(kind, P("batch")))
    for name in ("ece", "classwise_ece", "equal_mass_ece", "brier"):
        np.testing.assert_allclose(getattr(metrics, name)(*sharded), expected[name], atol=2e-6)
    for f in (metrics.smooth_ece, lambda *a: metrics.noise_floor(jax.random.key(0), *a, num_draws=20).mean):
        np.testing.assert_allclose(f(*sharded), f(*host), atol=2e-6)
    empty = metrics.CalibrationState.empty(7, classwise=True)
    np.testing.assert_allclose(empty.update(*sharded).compute()["ece"], expected["ece"], atol=2e-6)
specs = {"mesh": mesh, "in_specs": P("batch"), "out_specs": P()}
gather = jax.shard_map(lambda p, y: empty.update(p, y).psum("batch"), **specs)
results = jax.jit(gather)(*host).compute()
np.testing.assert_allclose(results["classwise_ece"], expected["classwise_ece"], atol=2e-6)
print(results["count"], mesh.size)
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    assert python(code, env=environment, cwd=ROOT / "tests").split() == ["800", "8"]


def test_a_built_wheel_trains_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "adacal_jax", source / "adacal_jax", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source], check=True
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    code = "import adacal_jax as a; print(a.__file__, a.train(a.Config(epochs=2, width=4)).test['accuracy'])"
    where, accuracy = python(
        code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    ).split()
    assert Path(where).is_relative_to(tmp_path / "site") and float(accuracy) > 0.6
    assert list(tmp_path.glob("adacal_runs/fashion_mnist_mini-small_cnn-adacal-seed0-*/report.html"))


def test_a_run_loads_no_library_for_what_is_turned_off(tmp_path):
    found = python(f"""
import sys, adacal_jax
off = {{"report": False, "tensorboard": False}}
adacal_jax.train(adacal_jax.Config(model="mlp", epochs=1, train_size=256, workdir={str(tmp_path)!r}, **off))
unused = ("flax.nnx", "matplotlib", "tensorboardX", "tensorflow_datasets")
print([name for name in unused if name in sys.modules])
""")
    assert found.split() == ["[]"]
