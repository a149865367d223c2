"""Logits that are read in blocks must give the results of the same logits in memory."""

import numpy as np
import pytest
from pytest import approx

from adacal_jax.errors import UserError
from adacal_jax.reporting import tokens


@pytest.fixture
def save(tmp_path):
    def write(name, seed, shape=(20, 100), change=lambda logits, labels: None):
        rng = np.random.default_rng(seed)
        logits = 3 * rng.normal(size=(*shape, 300))
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(-1)
        labels[..., -7:], logits[..., 299] = -100, -np.inf
        labels[labels == 299] = 0
        change(logits, labels)
        np.save(tmp_path / f"{name}.npy", np.float16(1.6 * logits))
        np.save(tmp_path / f"{name}_labels.npy", labels)
        return tmp_path / f"{name}.npy", tmp_path / f"{name}_labels.npy"

    return write


@pytest.mark.parametrize("has_validation", [False, True])
def test_blocks_give_the_metrics_of_the_whole(save, evaluate, monkeypatch, has_validation, tmp_path):
    source, labels = save("test", 0)
    flags = [f"--labels={labels}", "--from_logits", "--ignore_label=-100"]
    if has_validation:
        flags += "--val_predictions={} --val_labels={}".format(*save("val", 1)).split()
    whole = evaluate(source, *flags, "--calibrator=identity", page=False)
    for name, value in (("MAX_VALUES", 1000), ("_BLOCK_VALUES", 10_000), ("_SAMPLE_VALUES", 3000)):
        monkeypatch.setattr(tokens, name, value)
    (tmp_path / "out/calibrator.json").unlink()
    blocks, page = evaluate(source, *flags, "--fail_if=perplexity>2", status=3)
    assert "in blocks" in blocks["reading"] and "Perplexity" in page
    assert blocks["temperature"] == approx(whole["temperature"], rel=3e-3) == approx(1.6, rel=0.06)
    for key, tolerance in (("test", 1e-5), ("test_scaled", 2e-3)):
        for name in ("count", "accuracy", "nll", "ece", "aurc"):
            assert blocks[key][name] == approx(whole[key][name], abs=tolerance)
        assert blocks[key]["perplexity"] == approx(np.exp(blocks[key]["nll"]))


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda x, y: None, ["--from_logits"], "-100 is not one of the 300 classes"),
        (lambda x, y: None, ["--ignore_label=-100"], "pass --from_logits"),
        (
            lambda x, y: x[3, 5].fill(np.nan),
            ["--from_logits", "--ignore_label=-100"],
            "row 305 .* not a number",
        ),
        (
            lambda x, y: np.copyto(y, np.roll(y, 1, -1)),
            ["--from_logits", "--ignore_label=-100"],
            "token t \\+ 1",
        ),
    ],
)
def test_what_is_wrong_is_named(save, evaluate, monkeypatch, change, flags, message):
    monkeypatch.setattr(tokens, "MAX_VALUES", 1000)
    source, labels = save("test", 0, (40, 100), change)
    with pytest.raises(UserError, match=message):
        evaluate(source, f"--labels={labels}", *flags)


def test_a_temperature_fit_that_oscillates_has_not_converged():
    class Oscillating:
        def first_guess(self):
            return 1.0

        def derivatives(self, inverse):
            return np.array([[-1 if inverse < 1.5 else 1], [1e-6]])

    _, converged = tokens._fitted_inverses(Oscillating(), np.ones((1, 1)))
    assert not converged
