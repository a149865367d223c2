"""The commands of the manual's jobs, as they stand there, each in a fresh process."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import tiny
from pytest import approx

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def follow(start, tmp_path, optimised):
    def run(page, block, *training_flags):
        commands = re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[block].splitlines()
        assert len(commands) <= 3
        for command in commands:
            _, name, *flags = shlex.split(command.replace("adacal train", "adacal main"))
            process = start(name, *flags, *(training_flags if name == "main" else ()), cwd=tmp_path)
            _, errors = process.communicate()
            assert process.returncode == 0, errors

    return run


def test_from_downsampled_scores_to_tomorrows(follow, tmp_path):
    def loans(chances):
        channel = np.resize(["web", "branch"], len(chances))
        odds = chances / (1 - chances) * np.where(channel == "web", 4, 1.5)
        ids = [f"{i:07}" for i in range(len(chances))]
        return {"application_id": ids, "channel": channel, "score": odds / (1 + odds)}

    chances, outcomes, weights = tiny.downsampled(0, 60_000)
    tiny.write_csv(tmp_path / "scores.csv", loans(chances) | {"label": outcomes, "weight": weights})
    chances, outcomes, weights = tiny.downsampled(2, 60_000)
    tiny.write_csv(tmp_path / "recent.csv", loans(chances) | {"label": outcomes, "weight": weights})
    truth = tiny.scores(1, 2000, mean=-3.5)[0]
    tiny.write_csv(tmp_path / "tomorrow.csv", loans(truth))
    follow("calibrating.md", 0)
    found = tiny.read_csv(tmp_path / "calibrated.csv")
    assert found["application_id"] == loans(truth)["application_id"]
    for channel in (0, 1):
        assert np.float64(found["calibrated"])[channel::2].mean() == approx(truth[channel::2].mean(), rel=0.1)


def test_from_scores_and_costs_to_tomorrows_decisions(follow, tmp_path):
    chances, outcomes = tiny.scores(0, 20_000, mean=-1.5)[:2]
    tiny.write_csv(tmp_path / "scores.csv", {"label": outcomes * 1, "score": chances**0.5})
    truth = tiny.scores(1, 2000, mean=-1.5)[0]
    tiny.write_csv(tmp_path / "tomorrow.csv", {"score": truth**0.5})
    follow("decisions.md", 0)
    found = pd.read_csv(tmp_path / "decisions.csv")
    assert np.mean(found["decision"] == (truth > 1 / 6)) > 0.97 and not found["refer"].any()


def test_from_a_folder_with_a_rare_class_to_new_images(follow, tmp_path, hub):
    scans = tiny.image_folder(tmp_path / "scans", (240, 48, 12))
    names = sorted(path.name for path in scans.rglob("*.png"))
    tiny.write_csv(scans / "metadata.csv", {"file_name": names, "patient": np.arange(300) // 2})
    tiny.image_folder(tmp_path / "new", (5, 5, 5), seed=1)
    follow("own_data.md", 1, "--image_size=14", "--noreport")
    found = pd.read_csv(tmp_path / "new_scans.csv", index_col=0).drop(columns="unfamiliar")
    assert list(found.idxmax(axis=1)) == [f"p_{name[0]}" for name in found.index] and len(found) == 15


def test_from_a_table_to_new_rows(follow, tmp_path):
    pd.DataFrame(tiny.loans(3000)).drop(columns="w").to_csv(tmp_path / "loans.csv", index=False)
    new = pd.DataFrame(tiny.loans(1000, seed=1))
    new.drop(columns=["w", "outcome"]).to_csv(tmp_path / "applications.csv", index=False)
    follow("own_data.md", 2)
    found, defaults = tiny.read_csv(tmp_path / "new_loans.csv"), new["outcome"] == "yes"
    assert found["loan_id"] == list(new["loan_id"])
    tested = json.loads((tmp_path / "loans_run/results.json").read_text())["binary"]["squared_error"]
    assert np.mean((np.float64(found["p_yes"]) - defaults) ** 2) == approx(tested, abs=0.03) and tested < 0.17


def test_from_scores_to_a_sql_view(follow, tmp_path):
    chances, outcomes = tiny.scores(0, 10_000)
    channel = np.resize(["web", "branch"], len(chances))
    odds = chances / (1 - chances) * np.where(channel == "web", 3, 0.5)
    frame = pd.DataFrame({"channel": channel, "score": odds / (1 + odds)})
    frame.assign(label=outcomes).to_csv(tmp_path / "scores.csv", index=False)
    follow("deploying.md", 0)
    database = duckdb.connect().register("scores", frame)
    database.sql(f"CREATE VIEW decided AS {(tmp_path / 'calibrator.sql').read_text()}")
    found = database.sql("FROM decided").df()
    assert np.abs(found["calibrated"] - chances).mean() < 0.02
    assert np.mean((found["decision"] == "1") == (chances > 1 / 6)) > 0.96


def test_three_months_of_monitoring(follow, tmp_path):
    def loans(seed, rate, **columns):
        rng = np.random.default_rng(seed)
        label = 1 * (rng.random(6000) < rate)
        score = 1 / (1 + np.exp(2 - 1.2 * label - rng.normal(size=6000)))
        return pd.DataFrame({"score": score, "label": label} | columns)

    loans(0, 0.2).to_csv(tmp_path / "last_year.csv", index=False)
    months = [
        loans(1, 0.2, date="2026-01-15"),
        loans(2, 0.37, date="2026-02-15"),
        loans(3, 0.37, date="2026-03-15", label=""),
    ]
    pd.concat(months).to_csv(tmp_path / "quarter.csv", index=False)
    loans(4, 0.37)[["score"]].to_csv(tmp_path / "april.csv", index=False)
    follow("monitoring.md", 0)
    periods = json.loads((tmp_path / "monitor/monitor.json").read_text())["periods"]
    assert [(x["drift"], x.get("miscalibrated")) for x in periods] == [
        (False, False),
        (True, True),
        (True, None),
    ]
    assert pd.read_csv(tmp_path / "decisions.csv")["calibrated"].mean() == approx(0.37, abs=0.04)


def test_from_tickets_to_routed_and_referred_tickets(follow, tmp_path, hub):
    subprocess.run([sys.executable, DOCS.parent / "examples/make_demo_data.py", tmp_path], check=True)
    follow("own_data.md", 0)
    routed = pd.read_csv(tmp_path / "routed.csv")
    is_clear = ~routed["text"].str.contains(" and ")
    about_login = routed["text"].str.contains("password|locked|code|sign in")
    assert ((routed["decision"] == "login") == about_login)[is_clear][:-1].all()
    assert routed.iloc[-1][["refer", "unfamiliar"]].all() and routed["refer"].mean() < 0.4
    subprocess.run(
        [sys.executable, "-m", "adacal_jax.export", "--workdir=tickets_run", "--output=model.onnx"],
        cwd=tmp_path,
        check=True,
    )
    service = re.findall(r"```py\n(.*?)```", (DOCS / "deploying.md").read_text(), re.DOTALL)[1]
    without_jax = "import sys; sys.modules.update(jax=None, adacal_jax=None, scipy=None, pandas=None)\n"
    assert tiny.python(f"{without_jax}{service}print(decision[0])", cwd=tmp_path).strip() == "login"


def test_the_readmes_commands_for_predictions(follow, tmp_path):
    subprocess.run([sys.executable, DOCS.parent / "examples/make_demo_data.py"], cwd=tmp_path, check=True)
    follow("../README.md", 3)
    follow("../README.md", 4)
    periods = json.loads((tmp_path / "demo/monitor/monitor.json").read_text())["periods"]
    assert [period["drift"] for period in periods] == [False, True, True]
    assert pd.read_csv(tmp_path / "demo/decisions.csv")["calibrated"].mean() == approx(0.2, abs=0.02)


def test_the_readmes_python_prints_what_it_says(capsys):
    code, output = re.search(
        r"```python\n(.*?)```\s+```text\n(.*?)```", (DOCS.parent / "README.md").read_text(), re.DOTALL
    ).groups()
    exec(code, {})
    assert capsys.readouterr().out == output


@pytest.mark.parametrize("page", ["evaluate.md", "decisions.md"])
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert (
        names["tags"].threshold.shape == (3,)
        if "tags" in names
        else (tmp_path / "report/report.html").exists()
    )
