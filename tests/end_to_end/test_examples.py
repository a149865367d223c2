"""The examples and the notebooks, run as users run them."""

import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest

from adacal_jax import controller

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["linen_loop", "nnx_loop"])
def test_the_controller_calibrates_somebodys_loop(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    steered = runpy.run_path(f"{ROOT}/examples/{name}.py")
    still = controller.adaptive(rate=0)
    monkeypatch.setattr(controller, "adaptive", lambda **_: still)
    assert steered["ece"] < runpy.run_path(f"{ROOT}/examples/{name}.py")["ece"] / 2


def test_the_recipe_calibrates_somebodys_loop(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    steered = runpy.run_path(f"{ROOT}/examples/averaged_mix_loop.py")
    monkeypatch.setattr(controller, "forecast", lambda *_, **__: controller.adaptive(rate=0))
    assert steered["ece"] < runpy.run_path(f"{ROOT}/examples/averaged_mix_loop.py")["ece"] / 2


@pytest.mark.parametrize(
    ("name", "expected"), [("train", "is finished already"), ("check_your_model", "With the rule")]
)
def test_a_notebook_runs_with_every_cell_twice(name, expected, tmp_path, monkeypatch, optimised):
    monkeypatch.delenv("MPLBACKEND")
    text = (ROOT / f"notebooks/{name}.ipynb").read_text().replace("EPOCHS = 30", "EPOCHS = 2")
    notebook = nbformat.reads(text, 4)
    notebook.cells = [
        nbformat.v4.new_code_cell(c.source) for c in notebook.cells if c.cell_type == "code" for _ in (1, 2)
    ]
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert expected in "".join(output.get("text", "") for output in outputs)
    assert name == "train" or not list(tmp_path.iterdir())
