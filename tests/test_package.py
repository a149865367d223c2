import ast
import configparser
import re
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tiny import python

import adacal_jax

ROOT = Path(__file__).parents[1]
LAYERS = """errors _io metrics losses photo_ops mixing averaging controller methods predictions decisions
conformal posthoc sklearn models devices data training reporting serving runs _cli main evaluate predict
export monitor sweep __main__""".split()  # noqa: SIM905


def imported_modules(path):
    """Every module of ours that a file imports: also under TYPE_CHECKING, in functions, and by string."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name != "adacal_jax")
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
    if re.search(r"import importlib\b(?!\.)", path.read_text()):
        strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        modules = (str(text).removeprefix("adacal_jax.") for text in strings)
        yield from (f"adacal_jax.{name}" for name in modules if name.split(".")[0] in LAYERS)


def test_a_module_imports_only_from_the_layers_before_it():
    package, upwards = ROOT / "adacal_jax", set()
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = LAYERS.index(path.relative_to(package).parts[0].removesuffix(".py"))
        ours = [name for name in imported_modules(path) if name.startswith("adacal_jax.")]
        upwards |= {(path.name, name) for name in ours if LAYERS.index(name.split(".")[1]) > layer}
    # A calibrator's `decide` and `monitor` are shortcuts to the serving layer, imported when they are called.
    assert {(file, name.split(".")[1]) for file, name in upwards} == {("calibrator.py", "serving")}


def test_the_layering_test_sees_imports_by_string_and_for_type_checking(tmp_path):
    (tmp_path / "module.py").write_text(
        "import importlib\nif TYPE_CHECKING:\n    from adacal_jax.runs import run\n"
        "importlib.import_module('adacal_jax.runs.sweeps.grid')"
    )
    assert {"adacal_jax.runs.run", "adacal_jax.runs.sweeps.grid"} <= set(
        imported_modules(tmp_path / "module.py")
    )


def test_importing_the_metrics_is_light():
    found = python("""
import sys, jax
before = dict(jax.config.values)
import adacal_jax.metrics, adacal_jax.controller
from absl import flags
print(list({"flax", "orbax", "tensorflow_datasets", "matplotlib", "pandas"} & sys.modules.keys()))
print(before == dict(jax.config.values), jax._src.xla_bridge.backends_are_initialized())
print("dataset" in flags.FLAGS)
adacal_jax.Config()
print([name for name in ("orbax", "tensorflow_datasets", "matplotlib") if name in sys.modules])
""")
    assert found.split() == ["[]", "True", "False", "False", "[]"]


def test_reports_and_the_monitor_load_no_training_library():
    found = python("""
import sys
import adacal_jax.reporting.pipeline, adacal_jax.reporting.gate, adacal_jax.serving.monitor.plots
print(list({"flax", "optax", "orbax"} & sys.modules.keys()))
""")
    assert found.split() == ["[]"]


def test_evaluating_a_file_loads_no_training_library(tmp_path):
    (tmp_path / "p.csv").write_text("label,score\n" + "0,0.2\n1,0.7\n1,0.4\n0,0.6\n" * 30)
    found = python(f"""
import sys
from adacal_jax import evaluate
evaluate.main(["--predictions={tmp_path}/p.csv", "--output={tmp_path}/report"])
print([name for name in ("flax", "optax", "orbax") if name in sys.modules])
""")
    assert found.split()[-1] == "[]"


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


def requirements():
    """What we require, and what the extras for users add."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = [setup["options.extras_require"][name] for name in ("sklearn", "sql", "onnx")]
    lines = "\n".join([(ROOT / "requirements.txt").read_text(), *extras]).splitlines()
    parsed = [Requirement(text) for line in lines if (text := line.partition("#")[0].strip())]
    return {canonicalize_name(x.name): x.specifier for x in parsed}


def test_all_that_we_import_is_declared():
    imported = {
        name.split(".")[0] for path in ROOT.glob("adacal_jax/**/*.py") for name in imported_modules(path)
    }
    providers = metadata.packages_distributions()
    for name in imported - sys.stdlib_module_names - {"adacal_jax"}:
        assert set(map(canonicalize_name, providers[name])) & requirements().keys(), name


def test_colabs_packages_meet_our_requirements():
    colab = """jax=0.7.2 flax=0.11.2 orbax-checkpoint=0.12.4 optax=0.2.8 chex=0.1.90 absl-py=1.4.0 numpy=2.1.3
    pandas=2.2.2 filelock=3.32.0 pyarrow=18.1.0 sqlglot=25.20.2"""
    for name, version in (pin.split("=") for pin in colab.split()):
        assert version in requirements()[name], name
