import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import adacal_jax

ROOT = Path(__file__).parents[1]
LAYERS = [
    "errors",
    "files",
    "arrays",
    "memory",
    "claim",
    "metrics",
    "signals",
    "controller",
    "losses",
    "posthoc",
]
LAYERS += ["methods", "models", "data", "reporting", "training", "runs", "cli", "main", "evaluate", "sweep"]


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def test_a_module_imports_only_from_those_above_it():
    package = ROOT / "adacal_jax"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = LAYERS.index(path.relative_to(package).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (
                    f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names
                ):
                    if name.startswith("adacal_jax."):
                        assert LAYERS.index(name.split(".")[1]) <= layer, f"{path} imports {name}"


def test_importing_the_metrics_is_light():
    found = python("""
import sys, jax
before = dict(jax.config.values)
import adacal_jax.metrics, adacal_jax.controller
from absl import flags
print([name for name in ("flax", "orbax", "tensorflow_datasets", "matplotlib") if name in sys.modules])
print(before == dict(jax.config.values), jax._src.xla_bridge.backends_are_initialized())
print("dataset" in flags.FLAGS)
""")
    assert found.split() == ["[]", "True", "False", "False"]


def test_every_exported_name_exists():
    for name in adacal_jax.__all__:
        module = getattr(adacal_jax, name)
        assert all(hasattr(module, export) for export in getattr(module, "__all__", ()))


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
    assert list(tmp_path.glob("adacal_runs/fashion_mnist_mini-small_cnn-adaptive_ls-seed0-*/report.html"))


def test_a_command_can_still_choose_how_cpu_steps_run():
    """JAX reads the setting once, so an import that touched a device would undo it in silence."""
    found = python("""
import jax
from adacal_jax import cli, evaluate, main, sweep
def command(arguments):
    print(jax._src.xla_bridge.backends_are_initialized(), flush=True)
    print(jax.config.values["jax_cpu_enable_async_dispatch"], flush=True)
    return 0
cli.run(command)
""")
    assert found.split() == ["False", "False"]


def test_a_command_quiets_xla_before_jax_sets_its_own_level(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    found = python("""
import os
from adacal_jax import cli
cli.run(lambda _: print(os.environ["TF_CPP_MIN_LOG_LEVEL"]))
""")
    assert found.split() == ["2"]
