import json
import re

import numpy as np
import oracle
import pytest
from matplotlib.figure import Figure
from pytest import approx
from scipy import special

from adacal_jax import evaluate, metrics, posthoc, reporting
from adacal_jax.reporting import analysis, scaling, verdict
from adacal_jax.reporting.binary import binary_figures
from adacal_jax.reporting.classes import class_table
from adacal_jax.reporting.figures import Figures, compute_figures
from adacal_jax.reporting.predictions import Predictions, Rows


@pytest.fixture
def command(tmp_path):
    def run(source, *flags):
        assert evaluate.main([f"--predictions={source}", f"--output={tmp_path / 'out'}", *flags]) == 0
        results = json.loads((tmp_path / "out/results.json").read_text(), parse_constant=pytest.fail)
        return results, (tmp_path / "out/report.html").read_text()

    return run


def test_published_cifar100_figures(shared, command):
    results, _ = command(shared / "predictions/ferrer_cifar100_resnet20.npz")
    assert results["test"]["ece"] == approx(0.10339, abs=5e-6)
    assert results["test"]["nll"] / np.log(100) == approx(0.2661, abs=5e-5)
    assert (results["verdict"]["kind"], results["scaling"]["fitted_on"]) == ("overconfident", "cross-fitted")


def test_published_cifar10_figures(shared, command):
    path = shared / "predictions/gupta_cifar10_resnet50.npz"
    results, page = command(path)
    assert (1 - results["test"]["accuracy"], results["test"]["ece"]) == approx((0.0498, 0.01552), abs=5e-6)
    assert results["temperature"] == approx(1.063, abs=5e-4) and "fitted on the validation data" in page
    assert results["test_scaled"]["ece"] == approx(0.00972, abs=5e-6)
    arrays = np.load(path)
    assert metrics.ece(arrays["logits"] / 1.1, arrays["labels"], from_logits=True) == approx(
        0.00953, abs=5e-6
    )


@pytest.mark.parametrize(
    ("name", "bins", "ece", "mce"),
    [
        ("markus_cifar10_resnet110", 15, 0.0475035, 0.295799),
        ("hollance_imagenet_resnext101", 20, 0.0807363, 0.1919471),
    ],
)
def test_published_top_label_figures(shared, command, name, bins, ece, mce):
    path = shared / f"predictions/{name}.csv"
    results, _ = command(path, f"--num_bins={bins}")
    assert (results["test"]["ece"], results["test"]["mce"]) == approx((ece, mce), abs=1e-6)
    assert results["temperature"] is None and "nll" not in results["test"]
    if name.startswith("markus"):
        assert (np.loadtxt(path, delimiter=",", skiprows=1)[:, 2] == 1).sum() == 2885


def test_the_page_is_self_contained_and_names_stay_text(tmp_path, command):
    probs, labels = oracle.sample(0, count=501, classes=3)
    names = ["<script>alert(1)</script>", "$\\bad{$", "=1+1"]
    np.savez(tmp_path / "<i>.npz", logits=np.log(probs), labels=labels, class_names=names)
    results, page = command(tmp_path / "<i>.npz", f"--export={tmp_path / 'out.csv'}")
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;" in page
    assert [source[:10] for source in re.findall('(?:src|href)="(.*?)"', page)] == ["data:image"] * 3
    exported = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1, usecols=(1, 2, 3))
    assert metrics.ece(exported, labels) == approx(results["test_scaled"]["ece"], abs=1e-6)
    assert not re.search("(^|,)=", (tmp_path / "out.csv").read_text(), re.MULTILINE)
    with pytest.raises(ValueError, match="overwrite"):
        command(tmp_path / "<i>.npz", f"--export={tmp_path / '<i>.npz'}")


def test_a_run_folder_gives_its_own_figures(command):
    from test_runs import FIXTURE

    results, page = command(FIXTURE)
    assert results["test"]["ece"] == approx(
        json.loads((FIXTURE / "results.json").read_text())["test"]["ece"], abs=1e-6
    )
    assert "The strength in each epoch" in page
    with pytest.raises(ValueError, match="run folder"):
        command(FIXTURE, f"--output={FIXTURE}")


def test_no_row_is_scaled_by_a_fit_that_saw_it():
    probs, labels = oracle.sample(0, count=501, classes=3)
    changed = labels.copy()
    changed[0] = probs[0].argmin()
    first, second = (
        scaling.rescale(posthoc.fit_temperature, Rows(np.log(probs), y), None, True).logits
        for y in (labels, changed)
    )
    assert (first[0] == second[0]).all() and (first != second).any(1).mean() == approx(0.8, abs=0.01)


def test_the_report_says_when_scaling_did_not_help(tmp_path):
    (probs, labels), (val, val_labels) = (
        oracle.sample(0, 501, 3, sharpen=1),
        oracle.sample(1, 501, 3, sharpen=3),
    )
    results = reporting.write_report(
        tmp_path, np.log(probs), labels, from_logits=True, val_probs=np.log(val), val_labels=val_labels
    )
    assert not results["scaling"]["helped"] and "did not help" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [
        (-0.2, -0.2, "overconfident"),
        (0.2, 0.1, "underconfident"),
        (0.25, -0.35, "both"),
        (0, 0, "undetected"),
    ],
)
def test_verdicts(low, high, kind):
    confidence, spread = np.repeat([0.6, 0.9], 150), np.tile(np.arange(150) + 0.5, 2) / 150
    found = verdict.top_label_verdict(
        compute_figures(Rows(confidence, spread < confidence + np.repeat([low, high], 150)), False, 15)
    )
    assert found["kind"] == kind
    assert bool(re.search(r"too little data to detect less than \d\.\d\d%", found["text"])) == (
        kind == "undetected"
    )


def test_errors_that_cancel_within_one_bin_are_not_called_undetected():
    confidence, spread = np.repeat([0.61, 0.65], 150), np.tile(np.arange(150) + 0.5, 2) / 150
    figures = compute_figures(Rows(confidence, spread < np.repeat([0.83, 0.43], 150)), False, 15)
    assert figures.floors["ece"]["p_value"] > 0.5 and verdict.top_label_verdict(figures)["kind"] == "uneven"


def test_rare_positives_predicted_twice_too_often(tmp_path, command, capsys):
    rng = np.random.default_rng(0)
    rate = np.sort(np.exp(rng.normal(np.log(0.0034) - 0.32, 0.8, 100_000)))
    positive = np.diff(np.round(rate.cumsum()), prepend=0)  # Just as many as expected, in every range.
    table = rng.permutation(np.column_stack([positive, 2 * rate]))
    np.savetxt(tmp_path / "ads.csv", table, delimiter=",", header="label,score")
    results, page = command(tmp_path / "ads.csv", f"--export={tmp_path / 'p.npy'}")
    assert "predicts the positive class about twice too often" in page
    assert "underconfiden" not in (page + capsys.readouterr().out).lower()
    for name, truth in {"predicted_over_observed": 2, "slope": 1, "intercept": -np.log(2)}.items():
        assert results["binary"][name]["low"] < truth < results["binary"][name]["high"]
    assert np.load(tmp_path / "p.npy")[:, 1].mean() == approx(table[:, 0].mean(), rel=0.02)
    assert reporting.plot_binary_reliability(table[:, 1], table[:, 0]).get_xscale() == "log"


@pytest.mark.parametrize(
    ("slope", "shift", "kind"),
    [(1, 0, "undetected"), (2, 0, "too_extreme"), (0.5, 0, "too_flat"), (1, -1, "too_rarely")],
)
def test_binary_verdicts(slope, shift, kind):
    rng = np.random.default_rng(1)
    odds = rng.normal(0, 2, 2000)
    rows = Rows(slope * odds + shift, np.int32(rng.random(2000) < special.expit(odds)))
    assert verdict.binary_verdict(binary_figures(rows, 15))["kind"] == kind


@pytest.mark.parametrize(("slope", "inverted"), [(-0.02, False), (-1, True)])
def test_scores_are_called_inverted_only_beyond_noise(slope, inverted):
    odds, spread = np.repeat([-2.0, 2], 1000), np.tile(np.arange(1000) + 0.5, 2) / 1000
    figures = binary_figures(Rows(odds, np.int32(spread < special.expit(slope * odds))), 15)
    assert figures["slope"]["value"] < 0
    assert ("higher scores to negatives" in verdict.binary_verdict(figures)["headline"]) == inverted


@pytest.mark.parametrize(("p_value", "said"), [(1 / 201, True), (0.03, False)])
def test_a_clean_top_label_does_not_hide_a_classwise_error(p_value, said):
    floors = {"ece": {"p_value": 0.5}, "classwise_ece": {"mean": 0.01, "p_value": p_value}}
    text = verdict.beyond_top_label(Figures({"classwise_ece": 0.02}, {}, floors), [{"flag": None}])
    assert ("2.00% (floor 1.00%)" in text) == said


@pytest.mark.parametrize("header", ["label,score", "label,p0,p1,p2"])
def test_ten_rows_of_one_class_say_what_cannot_be_computed(tmp_path, command, header):
    (tmp_path / "t.csv").write_text(header + ("\n0,0.1" if "score" in header else "\n0,0.9,0.1,0") * 10)
    results, page = command(tmp_path / "t.csv")
    assert results["test_scaled"] is None and "Scaling cannot be computed" in page and "one class" in page


@pytest.mark.parametrize("count", [24, 500])
def test_a_small_validation_set_is_noted(count):
    test, val = Rows(*oracle.sample(0)), Rows(*oracle.sample(1, count))
    notes = analysis._limits(Predictions("", test, val=val))
    assert any(f"only {count} rows" in note for note in notes) == (count == 24)


def test_only_classes_beyond_noise_are_flagged():
    def flags(probs, labels):
        return [
            row["flag"]
            for row in class_table(Predictions("", Rows(probs, labels), False, tuple(map(str, range(50)))))
        ]

    assert sum(any(flags(*oracle.sample(seed, 300, 50, sharpen=1))) for seed in range(100)) <= 5
    probs, labels = oracle.sample(0, 5000, 50, sharpen=1)
    assert flags(probs, np.where(labels == 1, 0, labels)) == ["too rarely", "too often"] + [None] * 48


def test_plots_take_and_return_axes_and_draw_no_empty_bar():
    probs, labels = [[0.9, 0.1], [0.9, 0.1], [0.6, 0.4]], [0, 1, 0]
    for plot in (reporting.plot_reliability, reporting.plot_confidence_histogram):
        ax = Figure().add_subplot()
        assert plot(probs, labels, ax=ax) is ax and len(ax.patches) == 2
    curve = reporting.plot_risk_coverage(probs, labels, ax=Figure().add_subplot()).lines[0].get_xydata()
    np.testing.assert_allclose(curve, [[2 / 3, 1 / 2], [1, 1 / 3]])
