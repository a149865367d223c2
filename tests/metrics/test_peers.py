"""Agreement with other libraries where the definitions coincide. Needs the `peers` extra."""

import numpy as np
import oracle
import pytest
from pytest import approx

from adacal_jax import metrics


@pytest.fixture(params=[0.6, 1.5])
def data(request):
    return oracle.sample(0, count=3000, sharpen=request.param)


def test_torchmetrics(data):
    torch, peer = pytest.importorskip("torch"), pytest.importorskip("torchmetrics.functional.classification")
    for norm, ours in (("l1", metrics.ece), ("max", metrics.mce)):
        assert ours(*data) == approx(
            float(peer.multiclass_calibration_error(*map(torch.tensor, data), 7, 15, norm)), abs=1e-5
        )


def test_netcal(data):
    peer = pytest.importorskip("netcal.metrics")
    assert metrics.ece(*data) == approx(peer.ECE(15).measure(*data), abs=1e-6)
    assert metrics.mce(*data) == approx(peer.MCE(15).measure(*data), abs=1e-6)


def test_uncertainty_calibration(data):
    peer = pytest.importorskip("calibration")
    assert metrics.ece(*data) == approx(peer.get_ece(*data), abs=1e-6)
    assert metrics.equal_mass_ece(*data) == approx(peer.get_ece_em(*data), abs=1e-6)
    assert metrics.classwise_ece(*data) == approx(
        peer.get_ece(*data, num_bins=100, mode="marginal"), abs=1e-6
    )
    debiased = peer.lower_bound_scaling_ce(*data, p=2, debias=True, num_bins=15, mode="top-label")
    assert metrics.debiased_ece(*data) == approx(debiased, abs=1e-6)


def test_relplot(data):
    peer, (probs, labels) = pytest.importorskip("relplot"), data
    assert metrics.smooth_ece(*data) == approx(
        peer.smECE(np.float64(probs.max(1)), probs.argmax(1) == labels), abs=1e-3
    )
