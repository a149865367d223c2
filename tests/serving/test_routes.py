"""The command, Python, the report's counts, the monitor, SQL and ONNX give the same answers."""

import dataclasses
import io
import json
import sqlite3

import duckdb
import flax.linen as nn
import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tiny
import tokenizers
from PIL import Image
from pytest import approx
from scipy import special

import adacal_jax
from adacal_jax import Config, export, methods, predict, reporting
from adacal_jax.errors import UserError

SEGMENTS = [
    np.array(["New  York", " Le Mans", "İzmir", "Cafe\u0301"]),
    np.array(["007", "7", "12", ""]),
    np.float32([0.1, 0.2, 0.3, np.nan]),
    np.array([1, 2, 3, 4]),
    np.array(["2026-01-01", "2026-02-01", "2026-03-01", "2026-04-01"], "datetime64[us]"),
    None,  # A quantity with gaps.
]
RULES = [{"max_error": 0.3}, {"cost_false_negative": 3, "cost_false_positive": 1, "cost_referral": 0.6}]


@pytest.mark.parametrize("seed", range(12))
def test_every_route_agrees_on_the_rows_that_fitted_it(seed, tmp_path):
    rng, is_binary, count = np.random.default_rng(seed), seed % 4 < 2, 900
    kinds = rng.integers(4, size=count)
    segment = (
        np.where(kinds == 3, np.nan, kinds + rng.random(count))
        if seed % 6 == 5
        else SEGMENTS[seed % 6][kinds]
    )
    logits = 2 * rng.normal(size=(count, 2 if is_binary else 4))
    labels = (
        logits / 1.5 + np.eye(logits.shape[1])[0] * (kinds[:, None] - 1.5) + rng.gumbel(size=logits.shape)
    ).argmax(1)
    probs = special.softmax(logits, 1).round(rng.choice([2, 9]))
    scores = {"score": probs[:, 1]} if is_binary else {f"prob_{k}": x for k, x in enumerate(probs.T)}
    rows = pd.DataFrame({**scores, "label": labels, "site": segment})
    method = rng.choice(["auto", "beta", "isotonic"] if is_binary else ["auto", "matrix", "isotonic_ovr"])
    calibrator = reporting.analyze(
        rows, calibrate_by="site", calibrator=method, **RULES[seed % 2 * is_binary]
    ).calibrator
    assert calibrator.cuts
    expected = calibrator.decide(rows)
    columns = list(expected.columns[:-2])

    (
        calibrator.save(tmp_path / "c.json"),
        rows.to_parquet(tmp_path / "t.parquet"),
        calibrator.export(tmp_path / "c.onnx"),
    )
    predict.main(
        [f"--calibrator={tmp_path}/c.json", f"--input={tmp_path}/t.parquet", f"--output={tmp_path}/o.parquet"]
    )
    rows.to_sql("scores", database := sqlite3.connect(":memory:"))
    site = segment if seed % 6 == 5 else np.array(["" if pd.isna(x) else str(x) for x in rows.site], object)
    inputs = {"scores": probs[:, 1] if is_binary else probs, "site": site}
    values, decision, refer = onnxruntime.InferenceSession(tmp_path / "c.onnx").run(None, inputs)
    for found in (
        pd.read_parquet(tmp_path / "o.parquet"),
        duckdb.connect().register("scores", rows).execute(calibrator.to_sql()).df(),
        pd.read_sql(calibrator.to_sql("sqlite"), database),
        pd.DataFrame(values, columns=columns).assign(decision=decision, refer=refer),
    ):
        np.testing.assert_allclose(found[columns], expected[columns], atol=1e-8)
        assert list(found.decision) == list(expected.decision) and list(found.refer) == list(expected.refer)
    assert calibrator.predict(rows).ravel() == approx(expected[columns].to_numpy().ravel())
    assert calibrator.monitor(rows).periods["estimated.referred"].item() == approx(
        expected.refer.mean(), abs=1e-6
    )


def assert_onnx_matches(run, x, path):
    export.main([f"--workdir={run.workdir}", f"--output={path}"]) if run._network is None else run.export(
        path
    )
    session, expected = onnxruntime.InferenceSession(path), run.decide(x)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == run.class_names
    for rows in (slice(None), slice(1)):
        inputs = np.asarray(run.inputs(x))[rows]
        inputs = inputs[:, : (inputs >= 0).sum(1).max()] if inputs.dtype == np.int32 else inputs
        found = dict(
            zip((x.name for x in session.get_outputs()), session.run(None, {"inputs": inputs}), strict=True)
        )
        np.testing.assert_allclose(found.pop("probabilities"), expected.filter(like="p_")[rows], atol=2e-4)
        assert {name: list(x) for name, x in found.items()} == expected.iloc[
            rows, len(run.class_names) :
        ].to_dict("list")


def test_a_text_run_gives_one_answer_and_never_opens_a_text_as_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tickets = pd.DataFrame(tiny.tickets(600)).rename(columns={"team": "label"})
    tickets[400:].to_csv("test.csv", index=False)
    settings = {"text_column": "message", "test_data": "test.csv", "max_error": 0.25, "unfamiliar_rate": 0.2}
    encoder = tiny.text_encoder(tmp_path)
    words = encoder / "tokenizer.json"
    words.write_text(words.read_text().replace(f'"{tiny.WORDS[-1]}"', '"[PAD]"'))
    config = Config(pretrained=str(encoder), progress=False, report=False, **settings)
    run = adacal_jax.train(config, tickets[:400])
    decided = run.decide(tickets[400:])
    predict.main([f"--workdir={run.workdir}", "--input=test.csv", "--output=o.parquet"])
    pd.testing.assert_frame_equal(
        pd.read_parquet("o.parquet")[decided.columns], decided.reset_index(drop=True), atol=1e-5
    )
    assert decided.refer[decided.unfamiliar].all() and decided.unfamiliar.any()
    assert run.results["decision"]["outcome"]["referred"] == approx(decided.refer.mean())
    assert run.predict(tickets[400:]) == approx(decided.filter(like="p_").to_numpy(), abs=1e-6)
    with pytest.warns(UserWarning, match="encoder does not know"):
        assert len(run.decide("test.csv")) == 1
    assert_onnx_matches(run, list(tickets.message[400:430]), tmp_path / "model.onnx")
    tokenizer, texts = tokenizers.Tokenizer.from_file("tokenizer.json"), list(tickets.message[400:430])
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id("[PAD]"))
    ids = np.array([encoding.ids for encoding in tokenizer.encode_batch(texts)], np.int32)
    found = onnxruntime.InferenceSession("model.onnx").run(["probabilities"], {"inputs": ids})[0]
    assert (ids == tokenizer.token_to_id("[PAD]")).any() and found == approx(run.predict(texts), abs=1e-4)
    with pytest.raises(UserError, match="not as .pt"):
        run.export("model.pt")


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "small_cnn", "method": "adacal", "augment": "flip", "members": 2},
        {"model": "resnet18"},
        {"model": "mlp"},
    ],
)
def test_an_image_run_takes_any_image_and_is_exported_whole(settings, tmp_path):
    folder = tiny.image_folder(tmp_path / "images", (30, 30, 30))
    run = adacal_jax.train(
        tiny.config(dataset=str(folder), workdir=tmp_path / "run", epochs=1, width=2, **settings)
    )
    pixels = np.random.default_rng(0).integers(256, size=(21, 13, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "new.png")
    content = (tmp_path / "new.png").read_bytes()
    for x in (pixels, pixels[None], content, [content], Image.open(io.BytesIO(content))):
        pd.testing.assert_frame_equal(run.decide(x), run.decide(tmp_path / "new.png"))
    assert_onnx_matches(run, folder / "a", tmp_path / "model.onnx")


def backbone(activation):
    class Backbone(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return activation(nn.LayerNorm()(nn.Dense(8)(x)))

    return Backbone()


def test_own_code_is_exported_or_its_operation_named_and_an_edit_is_refused(tmp_path):
    data, config = tiny.dataset((6,)), tiny.config(workdir=tmp_path / "run", width=None, epochs=1)
    run = adacal_jax.train(config, data, backbone(nn.gelu))
    assert_onnx_matches(run, data.test[0][:9], tmp_path / "model.onnx")
    with pytest.raises(UserError, match="operation sort"):
        adacal_jax.load(run.workdir, backbone(jax.numpy.sort)).export(tmp_path / "sorted.onnx")
    by_remainder = backbone(lambda x: x + jax.numpy.broadcast_to(x[:1], (x.shape[0] % 3, 8)).sum(0))
    with pytest.raises(UserError, match=r"operation mod\(rows, 3\)"):
        adacal_jax.load(run.workdir, by_remainder).export(tmp_path / "remainder.onnx")
    assert adacal_jax.train(config, data, backbone(nn.gelu)).test == run.test
    with pytest.raises(UserError, match="backbone computes something else"):
        adacal_jax.train(config, data, backbone(nn.relu))

    def train(scale):
        def loss(logits, labels, _):
            return adacal_jax.losses.cross_entropy(scale * logits, labels)

        method = methods.Method("mine", methods.Regularizer("mine", loss=loss))
        return adacal_jax.train(dataclasses.replace(config, method=method, workdir=tmp_path / "own"), data)

    assert train(1.0).test == train(1.0).test
    with pytest.raises(UserError, match="regulariser computes something else"):
        train(1.01)
