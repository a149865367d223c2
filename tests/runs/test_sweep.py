import dataclasses
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tiny
from scipy import stats

import adacal_jax
from adacal_jax import sweep
from adacal_jax.runs.sweeps.across_seeds import paired_difference
from adacal_jax.runs.sweeps.layout import arrange, strength_grid
from adacal_jax.runs.sweeps.records import Record, records_from_csv, records_to_csv
from adacal_jax.runs.sweeps.table import Change, SweepTable
from adacal_jax.runs.sweeps.tables import all_tables

LAUNCH = Path(__file__).parents[2] / "launch"
PROTOCOL = {"dataset": "cifar100", "model": "vgg11", "width": 64, "epochs": 150, "batch_size": 128}
PROTOCOL |= {
    "precision": "float32",
    "learning_rate": 0.1,
    "weight_decay": 5e-4,
    "augment": "crop_flip",
    "num_bins": 15,
}


def record(method="ls", seed=0, ece=0.02, val_ece=0.03, strength=None, setup=PROTOCOL, fingerprint="a"):
    figures = {
        "ece": ece,
        "noise_floor": 0.01,
        "val_ece": val_ece,
        "val_floor": 0.01,
        "first_strength": strength or 0.05,
    }
    return Record(
        "run",
        setup,
        fingerprint,
        method,
        {"strength": strength} if strength else {},
        False,
        seed,
        "done",
        figures,
    )


def tables(*records):
    return {table.name: table for table in all_tables(arrange(records_from_csv(records_to_csv(records))))}


def test_a_cell_differs_by_seed_alone_and_the_thesis_stands_beside_its_protocol():
    shorter = PROTOCOL | {"epochs": 30}
    table = tables(record(), record(), record(seed=1, ece=0.04), record(strength=0.1), record(setup=shorter))[
        "table_5_2"
    ]
    assert table.headings == ["cifar100 vgg11 (epochs 150)", "cifar100 vgg11 (epochs 30)"]
    assert {row: [cell.text for cell in cells] for row, cells in table.texts().items()} == {
        "ls": ["3.00 ± 1.41 (n=2, thesis 3.27)", "2.00"],
        "ls (strength 0.1)": ["2.00", ""],
    }
    assert table.details == "One seed, unless a cell gives its own number n. The noise floor of ECE is 1.00."
    assert len(tables(record(), record(seed=1, fingerprint="b"))["table_5_2"].headings) == 2


def test_a_grids_winner_is_picked_on_validation():
    rows = tables(record(strength=0.1, ece=0.05, val_ece=0.01), record(strength=0.2, ece=0.01, val_ece=0.05))[
        "grid"
    ].rows
    assert list(rows) == ["best of 2 for ls: ls (strength 0.1)"]


def test_names_stay_text():
    table = tables(dataclasses.replace(record(), method="=a|b_<i>&\\input{x}%"))["table_5_2"]
    assert (
        r"=a\textbar{}b\_\allowbreak{}\textless{}i\textgreater{}\&\textbackslash{}input\{x\}\%"
        in table.latex()
    )
    assert r"=a\|b\_&lt;i>&amp;\\input{x}%" in table.markdown()
    assert table.csv().splitlines()[1].startswith("'=a")


def test_a_failure_makes_the_exit_status_non_zero(tmp_path):
    assert sweep.main(["--train_size=10", f"--workdir={tmp_path}"]) == 1
    assert "fewer than one batch" in json.loads(next(tmp_path.glob("*/failure.json")).read_text())["error"]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("thesis", 32),
        ("embedded", 135),
        ("cifar100_small", 11),
        ("adacal_cifar100", 6),
    ],
)
def test_the_flag_files_list_their_runs_and_a_dry_run_writes_nothing(tmp_path, capsys, name, count):
    assert sweep.main([f"--flagfile={LAUNCH / name}.flags", f"--workdir={tmp_path / 'x'}", "--dry_run"]) == 0
    assert capsys.readouterr().out.count("to do") == count and not list(tmp_path.iterdir())


def test_the_thesis_stands_beside_no_other_recipe():
    assert tables(record())["table_5_2"].title == "Table 5.2: ECE (%)"
    for change in ({"optimizer": "adamw"}, {"average": True}, {"schedule": "cosine"}, {"val_size": 0.2}):
        table = tables(record(setup=PROTOCOL | change))["table_5_2"]
        assert table.title == "ECE (%)" and "thesis" not in table.markdown()


@pytest.mark.parametrize("name", ["report.html", "runs.csv", "tables"])
def test_a_users_files_are_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="not ours"):
        adacal_jax.run_sweep(tiny.config(workdir=tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_learning_rate_can_be_swept(tmp_path, capsys):
    assert (
        sweep.main(["--learning_rate=0.1,0.01", "--optimizer=adamw", f"--workdir={tmp_path}", "--dry_run"])
        == 0
    )
    assert len(set(re.findall("to do.*", capsys.readouterr().out))) == 2


@pytest.mark.parametrize(("over_seeds", "over_rows"), [(1, 0.1), (1, 1), (0.1, 1)])
def test_a_difference_by_chance_is_seldom_called_significant(over_seeds, over_rows):
    rng = np.random.default_rng(0)
    trials = (
        paired_difference(
            rng.normal(rng.normal(0, over_rows), over_seeds, 3), rng.normal(0, over_rows, 200), "nll"
        )
        for _ in range(1000)
    )
    assert 0.002 < np.mean([found.real for found in trials]) < 0.06


@pytest.mark.parametrize("over_rows", [0, 0.3, 1])
def test_a_difference_is_no_more_significant_than_its_seeds_show(over_rows):
    by_seed = np.array([8.4, 10.8])
    found = paired_difference(by_seed, np.random.default_rng(0).normal(0, over_rows, 200), "nll")
    expected = stats.ttest_1samp(by_seed, 0).pvalue
    assert not found.real and expected - 1e-6 < found.p_value < expected + 0.01


def test_the_main_table_marks_the_best_and_names_the_fair_baseline():
    table = tables(record("ls", ece=0.03), record("adacal", ece=0.02))["main"]
    assert "| adacal |  |  |  | **2.00** |  |" in table.markdown() and r"\textbf{2.00}" in table.latex()
    assert "adacal_fixed, which this sweep has not run" in table.details
    assert "has not run" not in tables(record("adacal_fixed"), record("adacal"))["main"].details


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_every_table_of_the_published_results_fits_an_article(tmp_path):
    columns = arrange(records_from_csv((LAUNCH.parent / "docs/results.csv").read_text()))
    changes = [
        Change(-10.25, 12.5, 2, False, 2, 0.081),
        Change(0.125, None, 1, False, 3),
        Change(5, 1, 3, True, 2, 1e-5),
    ]
    differences = SweepTable(
        "d",
        "Differences",
        ["A", "B", "C"],
        {"class_adaptive_dropout \N{MINUS SIGN} temperature_scaling": changes},
    )
    body = "\\clearpage\n".join(table.latex() for table in (differences, *all_tables(columns)) if table.rows)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    log = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert not re.findall("Overfull.*|Float too large.*", log) and "Output written" in log


def test_a_grid_of_strengths_leaves_out_a_run_that_differs_in_another_setting():
    ensemble = dataclasses.replace(record(), non_default_settings={"members": 3})
    (column,) = arrange([record(), record(strength=0.2), ensemble]).values()
    rows = {strength: runs[0].row_label for strength, runs in strength_grid(column, "ls").items()}
    assert rows == {0.05: "ls", 0.2: "ls (strength 0.2)"}
