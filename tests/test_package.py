import ast
import re
from pathlib import Path

from tiny import python

import adacal_jax

ROOT = Path(__file__).parents[1]
LAYERS = [
    "_io",
    "errors",
    "compat",
    "metrics",
    "tasks",
    "losses",
    "mixing",
    "averaging",
    "controller",
    "posthoc",
    "conformal",
    "methods",
    "inputs",
    "models",
    "devices",
    "data",
    "run_format",
    "predictions",
    "analysis",
    "reporting",
    "evaluation",
    "training",
    "runs",
    "serving",
    "sweeps",
    "_cli",
    "main",
    "evaluate",
    "predict",
    "sweep",
]


def test_a_module_imports_only_from_those_above_it():
    package = ROOT / "adacal_jax"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = LAYERS.index(path.relative_to(package).parts[0].removesuffix(".py"))
        # Released names that load on first use.
        text = re.sub(r"if TYPE_CHECKING:\n( .*\n)+", "", path.read_text())
        for node in ast.walk(ast.parse(text)):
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
adacal_jax.Config()
print([name for name in ("orbax", "tensorflow_datasets", "matplotlib") if name in sys.modules])
""")
    assert found.split() == ["[]", "True", "False", "False", "[]"]


def test_any_is_rare():
    lines = [line for path in (ROOT / "adacal_jax").rglob("*.py") for line in path.read_text().splitlines()]
    assert sum(bool(re.search(r"\bAny\b", line)) for line in lines) < 0.01 * len(lines)


def test_every_exported_name_exists():
    for name in adacal_jax.__all__:
        module = getattr(adacal_jax, name)
        assert all(hasattr(module, export) for export in getattr(module, "__all__", ()))


def test_a_command_can_still_choose_how_cpu_steps_run():
    """JAX reads the setting once, so an import that touched a device would undo it in silence."""
    found = python("""
import jax
from adacal_jax import evaluate, main, predict, sweep
from adacal_jax._cli import process as cli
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
from adacal_jax._cli import process as cli
cli.run(lambda _: print(os.environ["TF_CPP_MIN_LOG_LEVEL"]))
""")
    assert found.split() == ["2"]
