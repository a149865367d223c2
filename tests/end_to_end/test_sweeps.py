"""Whole sweeps, from their runs to their tables."""

import csv
import re

import numpy as np
import oracle
import tiny
from pytest import approx

import adacal_jax
from adacal_jax import losses, methods


def test_a_sweep_survives_a_failure_and_then_does_only_what_is_missing(tmp_path):
    def own(loss):
        return methods.Method("<b>mine</b> $", methods.Regularizer("mine", loss=loss))

    config = tiny.config(dataset=tiny.save(tmp_path / "t.npz", (6,)), workdir=tmp_path / "sweep", epochs=2)
    options = {
        "strengths": [0.05, 0.2],
        "methods": [own(lambda *_: 1 / 0), "temperature_scaling", "ls", "adaptive_ls"],
    }
    first = adacal_jax.run_sweep(config, **options)
    assert list(first.runs.values()) == ["failed"] + ["done"] * 4 and "1 failed" in first.summary
    main_table = (first.workdir / "tables/main.md").read_text()
    assert main_table in str(first) and str(first.workdir / "tables") in str(first)
    page = (first.workdir / "report.html").read_text()
    assert "ZeroDivisionError" in page and "<b>mine" not in page and page.count("data:image/png") == 2

    standard = adacal_jax.load(list(first.runs)[1])
    rows = {
        row["method"]: row
        for row in csv.DictReader((first.workdir / "tables/table_5_2.csv").read_text().splitlines())
    }
    assert float(rows["temperature_scaling"]["mean"]) == approx(100 * standard.test_scaled["ece"], rel=1e-5)
    # None a class.
    assert len(list(first.workdir.glob("tables/table_5_?.*"))) == 21 and "Table 5" not in page

    done = {path: path.stat().st_mtime_ns for path in first.workdir.glob("*/results.json")}
    options["methods"][0] = own(lambda z, y, _: losses.cross_entropy(z, y))
    assert not adacal_jax.run_sweep(config, **options).failed
    assert done == {path: path.stat().st_mtime_ns for path in done}

    x, y = tiny.splits((6,))["train"]
    np.savez(tmp_path / "t.npz", x=x, y=y)
    assert len(adacal_jax.run_sweep(config, **options).failed) == 5  # The data is no longer that of the runs.
    assert not adacal_jax.run_sweep(config, tables_only=True).failed


def test_concurrent_tasks_share_the_runs_and_a_killed_one_resumes(tmp_path, start):
    workdir, data = tmp_path / "sweep", tiny.save(tmp_path / "t.npz", (6,))
    flags = (*tiny.FLAGS, f"--dataset={data}", "--method=ls", "--seed=0,1,2,3", f"--workdir={workdir}")
    victim = start("sweep", *flags)
    tiny.wait_for(lambda: list(workdir.glob("*/checkpoints/1")), victim)
    victim.kill()
    victim.wait()
    tasks = [start("sweep", *flags) for _ in range(2)]
    log = "".join(task.communicate()[1] for task in tasks)
    assert [task.returncode for task in tasks] == [0, 0], log
    assert sorted(re.findall(r"Run (\d) of 4", log)) == list("1234") and log.count("Resuming") == 1
    assert "over 4 seeds" in (workdir / "tables/table_5_2.md").read_text()


def test_ensembles_and_significant_differences(tmp_path):
    config = tiny.config(
        dataset=tiny.save(tmp_path / "t.npz", (6,)), workdir=tmp_path / "sweep", width=32, epochs=12
    )
    done = adacal_jax.run_sweep(config, methods=["standard", "ls"], strengths=[0.0, 0.95], seeds=[0, 1, 2])

    def table(name):
        return list(csv.DictReader((done.workdir / f"tables/{name}.csv").read_text().splitlines()))

    members = [np.load(path) for path in done.workdir.glob("*standard*/predictions.npz")]
    mean = np.mean([oracle.softmax(member["logits"]) for member in members], 0)
    found = {row["method"]: float(row["mean"]) for row in table("table_5_5")}
    assert found["standard (ensemble of 3)"] == approx(
        oracle.figures(mean, members[0]["labels"])["nll"], rel=1e-4
    )
    real = {row["method"]: row["real"] for row in table("differences") if row["column"] == "NLL"}
    assert (
        real["ls (strength 0.95) \N{MINUS SIGN} standard"],
        real["ls (strength 0.0) \N{MINUS SIGN} standard"],
    ) == (
        "True",
        "False",
    )
