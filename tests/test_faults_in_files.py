"""Files, checkpoints and SQL engines that were once misread or refused."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sqlglot
import tiny
from safetensors import numpy as safetensors
from scipy import special

import adacal_jax
from adacal_jax import Config, posthoc, reporting
from adacal_jax.errors import UserError
from adacal_jax.models import pretrained


def test_times_that_change_their_form_are_named(tmp_path):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2025-01-01") + pd.to_timedelta(rng.integers(8000, size=300), "h")
    rows = pd.DataFrame({"when": times.astype(str), "label": 1 * (times.hour > 11)})
    run = adacal_jax.train(
        Config(method="linear_probe", workdir=tmp_path, progress=False, report=False), rows
    )
    assert run.decide({"when": "2025-06-01 20:00:00"}).p_1.item() > 0.5
    for changed, cause in (
        (rows.when.str[:10], "without a time of day"),
        (rows.when + "+09:00", "time zone"),
    ):
        with pytest.raises(UserError, match=cause):
            run.predict(rows.assign(when=changed))


def test_times_with_a_fixed_offset_keep_their_local_day(tmp_path):
    scores, labels = tiny.scores(0, 200)
    times = pd.to_datetime(["2026-01-31 23:00+05:30", "2026-02-01 01:00+05:30"] * 100)
    pd.DataFrame({"score": scores, "t": times}).to_parquet(tmp_path / "t.parquet")
    found = posthoc.calibrate(scores, labels).monitor(tmp_path / "t.parquet", time_column="t")
    assert found.periods.rows.to_dict() == {"2026-01": 100, "2026-02": 100}


def test_texts_that_the_encoder_cannot_read_are_refused(tmp_path):
    config = Config(pretrained=str(tiny.text_encoder(tmp_path)), workdir=tmp_path / "run", text_column="text")
    with pytest.raises(UserError, match="100 are mostly tokens that the encoder does not know.*multilingual"):
        adacal_jax.train(config, pd.DataFrame({"text": ["ሰላም ዋጋ"] * 100, "label": [0, 1] * 50}))


def test_a_checkpoint_in_shards_loads_and_what_is_missing_or_unsupported_is_named(tmp_path):
    folder = tiny.text_encoder(tmp_path)
    whole, tensors = (
        pretrained.read_variables(str(folder)),
        safetensors.load_file(folder / "model.safetensors"),
    )
    shards = {name: f"part{k % 2}.safetensors" for k, name in enumerate(tensors)}
    for shard in set(shards.values()):
        safetensors.save_file(
            {name: x for name, x in tensors.items() if shards[name] == shard}, folder / shard
        )
    (folder / "model.safetensors").unlink(), (folder / "tokenizer.json").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_equal(pretrained.read_variables(str(folder)), whole)
    with pytest.raises(UserError, match="no tokenizer.json. Save"):
        pretrained.read_tokenizer(str(folder))
    (folder / "sentence_bert_config.json").write_text('{"truncate_dim": 8}')
    with pytest.raises(UserError, match="truncate_dim"):
        pretrained.read_card(str(folder))


@pytest.mark.parametrize(("dialect", "pattern"), [("bigquery", r"\w+"), ("postgres", ".{1,63}")])
def test_class_names_become_valid_and_distinct_columns(dialect, pattern):
    names = ["a.b", "a/b", "x" * 70 + "1", "x" * 70 + "2"]
    calibrator = posthoc.calibrate(np.full((40, 4), 0.25), np.arange(40) % 4, class_names=names)
    query = calibrator.to_sql(dialect, columns=list("abcd"))
    added = pd.Series(sqlglot.parse_one(query, dialect).named_selects[1:])
    assert added.nunique() == 4 and added.str.fullmatch(pattern).all()


def test_sql_opens_with_its_rule_and_snowflakes_plain_names_are_unquoted():
    report = reporting.analyze(*tiny.scores(0, 300), cost_false_negative=3, cost_false_positive=1)
    query = report.calibrator.to_sql("snowflake", "my\nloans", keep_columns=["order"])
    assert "above 25%" in query.partition("WITH")[0] and ".score" in query and '"score"' not in query
    assert sqlglot.parse_one(query, "snowflake").named_selects[1:] == ["calibrated", "decision", "refer"]


def test_an_export_has_every_row_from_the_saved_calibrator(tmp_path):
    scores, labels = tiny.scores(0, 600)
    report = reporting.analyze(
        scores**2, labels, weights=np.arange(600) % 3, export=tmp_path / "p.npy", report=False
    )
    report.save(tmp_path / "r")
    np.testing.assert_allclose(np.load(tmp_path / "p.npy")[:, 1], report.calibrator.predict(scores**2))


def test_memory_is_in_proportion_or_the_size_is_refused():
    probs = special.softmax(np.random.default_rng(0).normal(size=(60, 4000)), 1)
    calibrator = posthoc.calibrate(probs, probs.argmax(1), "identity")
    tracemalloc.start()
    calibrator.monitor(probs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * probs.nbytes  # A table of all pairs of classes would take 67 times.
    with pytest.raises(UserError, match="image_size"):
        Config(image_size=20_000)


def test_a_sweep_has_its_baseline_and_calibrated_ensembles(tmp_path):
    config = tiny.config(dataset=str(tiny.save(tmp_path / "d.npz", (6,))), workdir=tmp_path / "sweep")
    sweep = adacal_jax.run_sweep(config, methods=["standard", "ls"], seeds=[0, 1], baseline="ls")
    assert "standard \N{MINUS SIGN} ls" in (sweep.workdir / "tables/differences.md").read_text()
    saved = [np.load(folder / "predictions.npz") for folder in sweep.runs if "standard" in folder.name]
    val, test = (np.mean([special.softmax(x[key], 1) for x in saved], 0) for key in ("val_logits", "logits"))
    scaled = posthoc.calibrate(val, saved[0]["val_labels"], "temperature").predict(test)
    row = next(
        line for line in sweep.main_tables[0].splitlines() if "standard" in line and "ensemble" in line
    )
    assert f"{adacal_jax.metrics.nll(scaled, saved[0]['labels']):.3f}" in row.split("|")[4]


def test_two_diagrams_share_axes_in_their_own_colours():
    scores, labels = tiny.scores(0, 500)
    ax = reporting.plot_binary_reliability(scores**2, labels, label="Before")
    reporting.plot_binary_reliability(scores, labels, ax=ax, label="After", color="green")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "Perfect calibration",
        "Before",
        "After",
    ]
    assert len({line.get_color() for line in ax.lines}) == 3
