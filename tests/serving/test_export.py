"""Exported calibrators, run on real engines and compared with `predict`."""

import dataclasses
import glob
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile

import duckdb
import numpy as np
import onnxruntime
import pandas as pd
import pg8000.native
import pytest
import sqlglot
import tiny
from pytest import approx
from scipy import special

from adacal_jax import decisions, export, posthoc, predict
from adacal_jax.errors import UserError
from adacal_jax.posthoc.table import MAPS

ENGINES = ("duckdb", "sqlite", "postgres", "onnx")
NASTY = ["O'Brien\"; DROP TABLE scores; --", "a\\b {0} /* %s", "Zürich"]


@pytest.fixture(scope="module")
def postgres():
    """A server on loopback, in a temporary folder."""
    found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
    if found[-1] is None:
        pytest.skip("PostgreSQL's initdb is not installed")
    programs, user = os.path.dirname(found[-1]), "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        if user:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, user)

        def run(program, *flags):
            command = [f"{programs}/{program}", "-D", f"{folder}/data", *flags]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "start", "-o", f"-p {port} -h 127.0.0.1 -k {folder} -c fsync=off")
        try:
            with pg8000.native.Connection("test", "127.0.0.1", "postgres", port) as connection:
                yield connection
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def query(engine, request):
    """Runs a query on a table named scores, and returns its result."""

    def run(sql, frame):
        if engine == "duckdb":
            with duckdb.connect() as connection:
                return connection.register("scores", frame).sql(sql).df()
        if engine == "sqlite":
            frame.to_sql("scores", connection := sqlite3.connect(":memory:"))
            return pd.read_sql(sql, connection).drop(columns="index", errors="ignore")
        server, types = request.getfixturevalue("postgres"), {"f": "float8", "i": "int8", "b": "bool"}
        columns = (
            '"{}" {}'.format(x.replace('"', '""'), types.get(frame[x].dtype.kind, "text")) for x in frame
        )
        server.run(f"DROP TABLE IF EXISTS scores; CREATE TABLE scores ({', '.join(columns)})")
        server.run(
            "COPY scores FROM STDIN (FORMAT csv, NULL 'null')",
            stream=[frame.to_csv(header=False, index=False, na_rep="null")],
        )
        return pd.DataFrame(server.run(sql), columns=[column["name"] for column in server.columns])

    return run


@pytest.fixture
def exported(engine, query, tmp_path):
    """Returns the exported calibrator's probabilities, decisions and referrals."""

    def run(calibrator, values, segments=None):
        segments = segments or {}
        if engine == "onnx":
            calibrator.export(tmp_path / "c.onnx")
            feed = {
                k: x if x.dtype.kind == "f" else pd.Series(x).fillna("").astype(str).to_numpy(object)
                for k, x in segments.items()
            }
            found = onnxruntime.InferenceSession(tmp_path / "c.onnx").run(None, {"scores": values, **feed})
            if calibrator.multilabel and calibrator.rule:
                found[1] = ["|".join(np.array(calibrator.class_names)[row]) for row in found[1]]
            return found
        frame = pd.DataFrame(values).add_prefix('x "')
        calibrator.export(tmp_path / "c.sql", dialect=engine, columns=list(frame))
        frame = frame.assign(**segments)
        found = query((tmp_path / "c.sql").read_text(), frame)
        added = calibrator.output_columns(values[0].size)
        assert list(found) == [*frame, *added, *(["decision", "refer"] if calibrator.rule else [])]
        probs = found[added].to_numpy(float).reshape(values.shape)
        return (
            [probs, found["decision"].fillna(""), found["refer"].astype(bool)] if calibrator.rule else [probs]
        )

    return run


def assert_as_predict(exported, calibrator, values, segments=None):
    probs, *decided = exported(calibrator, values, segments)
    expected = calibrator.predict(values, segments)
    assert probs == approx(expected, abs=1e-9)
    if calibrator.rule:
        classes, refer = calibrator.rule.choose(expected)
        names = np.array(calibrator.class_names)
        if calibrator.multilabel:
            assert list(decided[0]) == ["|".join(names[row == 1]) for row in classes]
        else:
            assert list(decided[0]) == list(names[classes])
        assert list(decided[1]) == list(refer.reshape(len(values), -1).any(1))


def several_classes(count, rows=600):
    rng = np.random.default_rng(count)
    logits = 2 * rng.normal(size=(rows, count))
    return 2 * logits + rng.normal(size=count), (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("method", MAPS)
def test_binary_scores_at_0_1_ties_and_knots(exported, method):
    chances, outcomes = tiny.scores(0, 600)
    calibrator = posthoc.calibrate((chances**0.5).round(2), outcomes, method, class_names=NASTY[:2])
    knots = special.expit(calibrator.parameters.get("knots", []))
    values = np.concatenate([[0, 1, 0.5, 1e-300, 1 - 1e-16], np.arange(101) / 100, knots])
    rule = decisions.from_costs(false_negative=4, false_positive=1, referral=0.7)
    assert_as_predict(exported, dataclasses.replace(calibrator, rule=rule), values)


@pytest.mark.parametrize("method", [name for name in MAPS if not MAPS[name].binary_only])
@pytest.mark.parametrize(("count", "from_logits"), [(2, False), (3, False), (3, True)])
def test_columns_of_classes(exported, method, count, from_logits):
    logits, labels = several_classes(count)
    edge = np.array([[0, 0, 0], [1, 1, -2], [900, -900, 0], [-np.inf, 0, 1], [0, -np.inf, -np.inf]])[
        :, :count
    ]
    form = (lambda x: x) if from_logits else (lambda x: special.softmax(x, 1))
    calibrator = posthoc.calibrate(form(logits), labels, method, from_logits, class_names=NASTY[:count])
    rule = decisions.fit(calibrator.predict(form(logits)), labels, max_error=0.2)
    values = form(np.vstack([edge, logits[:100]]))
    assert_as_predict(exported, dataclasses.replace(calibrator, rule=rule), values)


def test_segments_with_nulls_and_unseen_values(exported):
    chances, outcomes = tiny.scores(0, 12_000)
    rng = np.random.default_rng(0)
    town, store = rng.integers(4, size=12_000), rng.integers(3, size=12_000)
    age = np.where(rng.random(12_000) < 0.2, np.nan, rng.uniform(20, 80, 12_000))
    scores = special.expit(special.logit(chances) + town / 2 - store + np.nan_to_num(age) / 40 - 1)
    segments = {NASTY[0]: np.array([*NASTY, None])[town], "store": store, "age": age}
    calibrator = posthoc.calibrate(scores, outcomes, "platt", segments=segments)
    assert len(calibrator.cuts) == 3
    rule = decisions.fit(calibrator.predict(scores, segments), outcomes, min_recall=0.8)
    new = {
        NASTY[0]: np.array([*NASTY, None, "new", "ZÜRICH", "NA"]),
        "store": np.array([0, 1, 2, 7, 0, 1, 2]),
        "age": np.array([*calibrator.cuts[2].edges, np.nan, -5, 500]),
    }
    assert_as_predict(exported, dataclasses.replace(calibrator, rule=rule), scores[:7], new)


@pytest.mark.parametrize("method", ["identity", "platt", "beta"])
def test_multilabel(exported, method):
    chances, outcomes = (x.reshape(-1, 3) for x in tiny.scores(0, 3000))
    calibrator = posthoc.calibrate(chances**0.5, outcomes, method, class_names=NASTY, multilabel=True)
    rule = decisions.from_costs(false_negative=2, false_positive=1, referral=0.6, multilabel=True)
    assert_as_predict(
        exported, dataclasses.replace(calibrator, rule=rule), np.vstack([[0, 1, 0], chances[:99]])
    )


def test_the_largest_number_of_classes(exported):
    logits, labels = several_classes(100, 1500)
    calibrator = posthoc.calibrate(logits, labels, "matrix_nonlinear", True)
    rule = decisions.fit(calibrator.predict(logits), labels, max_error=0.6)
    assert_as_predict(exported, dataclasses.replace(calibrator, rule=rule), logits[:5])


@pytest.mark.parametrize(
    ("from_logits", "invalid"),
    [
        (False, [np.nan, 1.5, -0.2, 80]),
        (False, [[0.5, np.nan, 0.5], [0.9, 0.9, 0]]),
        (True, [[1, np.nan, 0]]),
    ],
)
def test_an_invalid_row_gets_no_probability_and_is_referred(exported, from_logits, invalid):
    invalid = np.array(invalid, float)
    logits, labels = several_classes(max(invalid[0].size, 2))
    values = logits if from_logits else special.softmax(logits, 1)[:, 1 if invalid.ndim == 1 else ...]
    calibrator = posthoc.calibrate(values, labels, "temperature", from_logits)
    rule = decisions.from_costs(1 - np.eye(logits.shape[1]))
    probs, decided, refer = exported(
        dataclasses.replace(calibrator, rule=rule), np.concatenate([values[:1], invalid])
    )
    assert (
        np.isnan(probs[1:]).all()
        and set(decided[1:]) == {""}
        and list(refer) == [False] + [True] * len(invalid)
    )


@pytest.mark.parametrize("engine", ENGINES[:3])
@pytest.mark.parametrize("keep", [False, True])
def test_the_command_gives_predicts_table(engine, query, evaluate, tmp_path, keep, capsys):
    logits, labels = several_classes(3)
    frame = pd.DataFrame(special.softmax(logits, 1)).add_prefix("p_").assign(label=labels)
    frame.to_csv(source := tmp_path / "scores.csv", index=False)
    evaluate(source, "--max_error=0.2", page=False)
    saved = f"--calibrator={tmp_path}/out/calibrator.json"
    predict.main([saved, f"--input={source}", f"--output={tmp_path}/expected.csv"])
    flags = [saved, f"--output={tmp_path}/c.sql", f"--dialect={engine}"]
    export.main([*flags, *([f"--keep_columns={','.join(frame)}"] if keep else [])])
    expected, found = pd.read_csv(tmp_path / "expected.csv"), query((tmp_path / "c.sql").read_text(), frame)
    if engine != "duckdb" and not keep:
        assert "It adds 'calibrated_p_0'" in capsys.readouterr().out
        expected.columns = [*frame, *(f"calibrated_{name}" for name in expected.columns[4:])]
    assert (
        found[list(expected)].to_numpy(float) == approx(expected.to_numpy(float))
        and found.shape == expected.shape
    )
    with pytest.raises(UserError, match="--overwrite"):
        export.main(flags)


@pytest.mark.parametrize("dialect", ["spark", "databricks", "bigquery", "snowflake"])
def test_the_other_dialects_translate_back_to_the_same_result(dialect, tmp_path):
    chances, outcomes = tiny.scores(0, 600)
    calibrator = posthoc.calibrate(chances, outcomes, "isotonic", class_names=NASTY[:2])
    rule = decisions.from_costs(false_negative=4, false_positive=1)
    dataclasses.replace(calibrator, rule=rule).export(tmp_path / "c.sql", dialect=dialect)
    (sql,) = sqlglot.transpile((tmp_path / "c.sql").read_text(), dialect, "duckdb", comments=False)
    found = duckdb.connect().register("scores", pd.DataFrame({"score": chances})).sql(sql).df()
    assert found["calibrated"].to_numpy() == approx(calibrator.predict(chances))
    assert set(found["decision"]) == set(NASTY[:2])


def test_refusals(tmp_path, monkeypatch):
    many = posthoc.calibrate(*several_classes(101), "temperature", True)
    for name, options, message in [
        ("c.sql", {}, "limited to 100 classes"),
        ("c.txt", {}, "must end in .sql or .onnx"),
        ("c.sql", {"columns": ["score"]}, "for 101 classes"),
    ]:
        with pytest.raises(UserError, match=message):
            many.export(tmp_path / name, **options)
    monkeypatch.delitem(sys.modules, "adacal_jax.posthoc.export.onnx_model", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UserError, match="pip install onnx"):
        many.export(tmp_path / "c.onnx")
    assert not list(tmp_path.iterdir())
