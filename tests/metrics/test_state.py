import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from pytest import approx

from adacal_jax.metrics import CalibrationState

pytestmark = pytest.mark.usefixtures("strict_ranks")
EMPTY = CalibrationState.empty(7, classwise=True)


def test_any_batching_gives_the_oracles_figures():
    probs, labels = oracle.sample(0)
    expected = oracle.figures(probs, labels) | {"count": 500}
    batches = probs.reshape(5, 100, 7), labels.reshape(5, 100)
    whole = EMPTY.update(probs, labels)
    scanned = jax.lax.scan(lambda state, batch: (state.update(*batch), None), EMPTY, batches)[0]
    merged = functools.reduce(CalibrationState.merge, map(EMPTY.update, *batches))
    summed = jax.vmap(lambda p, y: EMPTY.update(p, y).psum("batch"), axis_name="batch", out_axes=None)(
        *batches
    )
    for state in (whole, scanned, merged, summed):
        results = state.compute()
        assert len(results) == 11
        assert results == approx({name: expected[name] for name in results}, abs=2e-6)


def test_batches_are_not_averaged():
    empty = CalibrationState.empty(2)
    assert (
        empty.update([[0.75, 0.25]] * 3, [0] * 3).merge(empty.update([[0.75, 0.25]], [1])).compute()["ece"]
        == 0
    )


def test_a_hundred_million_examples_then_past_two_to_the_31():
    confidence, correct = jnp.full(100_000, 0.9), jnp.ones(100_000, bool)
    state = jax.lax.fori_loop(
        0, 1000, lambda _, s: s.update(confidence, correct), CalibrationState.empty(None)
    )
    assert 1 - state.compute()["underconfidence_error"] == approx(0.9, abs=1e-6)
    for _ in range(6):
        state = state.merge(state)
    results = state.update([0.9], [1]).compute()
    assert results["count"] == 6_400_000_001
    assert (results["ece"], results["top_label_brier"]) == approx((0.1, 0.01), abs=1e-6)


def test_a_masked_batch_changes_nothing():
    state = EMPTY.update(*oracle.sample(0))
    after = state.update(np.full((4, 7), np.nan), np.full(4, -100), mask=np.zeros(4, bool))
    assert after.compute() == state.compute()


def test_a_large_vocabulary():
    probs, labels = oracle.sample(0, count=8, classes=50_000, sharpen=1)
    state = CalibrationState.empty(50_000, classwise=True).update(np.log(probs), labels, from_logits=True)
    bins = np.maximum(np.ceil(np.float64(probs) * 100).astype(int) - 1, 0)
    excess = np.zeros((50_000, 100))
    np.add.at(excess, (np.arange(50_000)[None], bins), probs - (labels[:, None] == np.arange(50_000)))
    assert state.compute()["classwise_ece"] == approx(abs(excess).sum() / 8 / 50_000, rel=1e-4)


def test_an_infinite_nll_stays_infinite():
    state = CalibrationState.empty(2).update([[0, -np.inf]], [1], from_logits=True).update([[0.5, 0.5]], [0])
    assert (state.compute()["nll"], state.compute()["accuracy"]) == (np.inf, 0.5)


def test_an_invalid_row_is_never_forgotten():
    probs, labels = oracle.sample(0)
    with pytest.raises(ValueError, match="out of range"):
        EMPTY.update(probs, labels + 1)
    state = jax.jit(CalibrationState.update)(EMPTY, probs, labels + 1).update(probs, labels)
    assert np.isnan(jax.jit(CalibrationState.compute)(state)["ece"])
    with pytest.raises(ValueError, match="invalid rows"):
        state.compute()


def test_mismatches_are_refused():
    with pytest.raises(ValueError, match="no examples"):
        EMPTY.compute()
    with pytest.raises(ValueError, match="7 classes"):
        EMPTY.update([[0.5, 0.5]], [0])
    with pytest.raises(ValueError, match="merged"):
        EMPTY.merge(CalibrationState.empty(7))


def test_classwise_totals_work_inside_shard_map():
    probs, labels = oracle.sample(0, count=1200)
    mesh, spec = jax.make_mesh((1,), ("batch",)), jax.sharding.PartitionSpec
    rows = jax.device_put((probs, labels), jax.NamedSharding(mesh, spec("batch")))
    gather = jax.shard_map(
        lambda p, y: EMPTY.update(p, y).psum("batch"), mesh=mesh, in_specs=spec("batch"), out_specs=spec()
    )
    found = jax.jit(gather)(*rows).compute()["classwise_ece"]
    assert found == approx(oracle.figures(probs, labels)["classwise_ece"], abs=2e-6)
