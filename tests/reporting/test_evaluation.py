import json
import re
import shutil

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny
from pytest import approx
from scipy import special

from adacal_jax import Config, metrics, posthoc, predict, reporting
from adacal_jax._cli.flags import parse
from adacal_jax._io.claim import lock_folder


def test_published_cifar100_figures(shared, evaluate):
    results = evaluate(
        shared / "predictions/ferrer_cifar100_resnet20.npz", "--calibrator=temperature", page=False
    )
    assert results["test"]["ece"] == approx(0.10339, abs=5e-6)
    assert results["test"]["nll"] / np.log(100) == approx(0.2661, abs=5e-5)
    assert (results["verdict"]["kind"], results["scaling"]["fitted_on"]) == ("overconfident", "cross-fitted")


def test_published_cifar10_figures(shared, evaluate):
    path = shared / "predictions/gupta_cifar10_resnet50.npz"
    results, page = evaluate(path, "--calibrator=temperature")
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
def test_published_top_label_figures(shared, evaluate, name, bins, ece, mce):
    path = shared / f"predictions/{name}.csv"
    results = evaluate(path, f"--num_bins={bins}", page=False)
    assert (results["test"]["ece"], results["test"]["mce"]) == approx((ece, mce), abs=1e-6)
    assert results["temperature"] is None and "nll" not in results["test"]
    if name.startswith("markus"):
        assert (np.loadtxt(path, delimiter=",", skiprows=1)[:, 2] == 1).sum() == 2885


def test_the_page_is_self_contained_and_names_stay_text(tmp_path, evaluate):
    probs, labels = oracle.sample(0, count=501, classes=3)
    names = ["<script>alert(1)</script>", "$\\bad{$", "=1+1"]
    np.savez(tmp_path / "<i>.npz", logits=np.log(probs), labels=labels, class_names=names)
    results, page = evaluate(tmp_path / "<i>.npz", f"--export={tmp_path / 'out.csv'}")
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;" in page
    assert {source[:10] for source in re.findall('(?:src|href)="(.*?)"', page)} == {"data:image"}
    exported = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1, usecols=(1, 2, 3))
    saved = np.load(tmp_path / "<i>.npz")
    values = saved["logits" if "logits" in saved else "probs"]
    assert exported == approx(posthoc.load(tmp_path / "out/calibrator.json").predict(values), abs=1e-6)
    assert not re.search("(^|,)=", (tmp_path / "out.csv").read_text(), re.MULTILINE)
    again = evaluate(tmp_path / "out.csv", page=False)  # What we write, we read.
    assert [row["name"] for row in again["classes"]] == names and again["test"]["ece"] == approx(
        float(metrics.ece(exported, labels)), abs=1e-6
    )
    with pytest.raises(ValueError, match="overwrite"):
        evaluate(tmp_path / "<i>.npz", f"--export={tmp_path / '<i>.npz'}")


def test_a_run_folder_gives_its_own_figures(evaluate):
    folder = tiny.FIXTURES / "format1"
    results, page = evaluate(folder)
    assert results["test"]["ece"] == approx(
        json.loads((folder / "results.json").read_text())["test"]["ece"], abs=1e-6
    )
    assert "The strength in each epoch" in page
    with pytest.raises(ValueError, match="run folder"):
        evaluate(folder, f"--output={folder}")


def test_the_report_says_when_scaling_did_not_help(tmp_path):
    (probs, labels) = oracle.sample(0, 501, 3, sharpen=1)
    (val, val_labels) = oracle.sample(1, 501, 3, sharpen=3)
    results = reporting.write_report(
        tmp_path, np.log(probs), labels, from_logits=True, val_probs=np.log(val), val_labels=val_labels
    )
    assert (
        not results["scaling"]["helped"]
        and "makes the predictions worse" in (tmp_path / "report.html").read_text()
    )


def test_rare_positives_predicted_twice_too_often(tmp_path, evaluate, capsys):
    rng = np.random.default_rng(0)
    rate = np.sort(np.exp(rng.normal(np.log(0.0034) - 0.32, 0.8, 100_000)))
    positive = np.diff(np.round(rate.cumsum()), prepend=0)  # Just as many as expected, in every range.
    table = rng.permutation(np.column_stack([positive, 2 * rate]))
    np.savetxt(tmp_path / "ads.csv", table, delimiter=",", header="label,score")
    results, page = evaluate(tmp_path / "ads.csv", f"--export={tmp_path / 'p.npy'}")
    assert "predicts the positive class about twice too often" in page
    assert "underconfiden" not in (page + capsys.readouterr().out).lower()
    for name, truth in {"predicted_over_observed": 2, "slope": 1, "intercept": -np.log(2)}.items():
        assert results["binary"][name]["low"] < truth < results["binary"][name]["high"]
    assert np.load(tmp_path / "p.npy")[:, 1].mean() == approx(table[:, 0].mean(), rel=0.02)
    assert reporting.plot_binary_reliability(table[:, 1], table[:, 0]).get_xscale() == "log"


@pytest.mark.parametrize("header", ["label,score", "label,p0,p1,p2"])
def test_ten_rows_of_one_class_say_what_cannot_be_computed(tmp_path, evaluate, header):
    (tmp_path / "t.csv").write_text(header + ("\n0,0.1" if "score" in header else "\n0,0.9,0.1,0") * 10)
    results, page = evaluate(tmp_path / "t.csv")
    assert results["test_scaled"] is None and "Scaling cannot be computed" in page and "one class" in page


@pytest.fixture
def table(tmp_path):
    scores, labels = tiny.scores(0, 2000)
    return tiny.write_csv(tmp_path / "t.csv", {"id": range(2000), "label": labels, "score": scores**0.6})


@pytest.mark.parametrize("name", ["report.html", "results.json", "reliability.png", "calibrator.json"])
def test_a_users_file_in_the_output_is_not_replaced(table, evaluate, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"format_version": 1}')
    with pytest.raises(ValueError, match=f"{name} is not ours"):
        evaluate(table)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [name]


def test_a_report_of_the_first_release_may_be_replaced(table, evaluate, tmp_path):
    (tmp_path / "out").mkdir()
    for path in (tiny.FIXTURES / "format1").iterdir():
        if path.suffix in (".png", ".html") or path.name == "results.json":
            shutil.copy(path, tmp_path / "out")
    assert "t.csv" in evaluate(table)[1] and not (tmp_path / "out/strength.png").exists()


def test_an_export_replaces_only_its_own_file(table, evaluate, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = shutil.copytree(tiny.FIXTURES / "format1", tmp_path / "run")
    (tmp_path / "v.csv").write_text("label,score\n" + "0,0.3\n1,0.2\n1,0.9\n0,0.1\n" * 9)
    for flags, cause in (
        (["--val_predictions=~/v.csv", "--export=~/v.csv", "--overwrite"], "overwrite the input"),
        ([f"--export={run}/predictions.npz", "--overwrite"], "part of a run"),
        (["--export=~/v.csv"], "--overwrite"),
        (["--output=gs://bucket/report"], "not a URL"),
    ):
        with pytest.raises(ValueError, match=cause):
            evaluate(table, *flags)
    for method in ("beta", "isotonic"):
        results = evaluate(table, "--export=~/p.npy", f"--calibrator={method}", page=False)
        assert np.load(tmp_path / "p.npy")[:, 1].mean() == approx(
            results["binary"]["observed_rate"]["value"], abs=1e-3
        )


def test_rounded_scores_get_the_verdict_of_exact_ones_and_a_harmless_export(tmp_path, evaluate):
    scores = np.sort(tiny.scores(3, 20_000, mean=-5)[0])
    labels = tiny.as_expected(scores)
    assert ((scores < 0.005) & (labels == 1)).sum() > 10
    found = {}
    for digits in (6, 2):
        path = tiny.write_csv(tmp_path / "t.csv", {"label": labels, "score": scores.round(digits)})
        found[digits] = evaluate(path, f"--export={tmp_path / 'p.npy'}", page=False)
    assert found[2]["verdict"]["kind"] == found[6]["verdict"]["kind"] == "undetected"
    assert found[2]["binary"]["slope"]["value"] == approx(found[6]["binary"]["slope"]["value"], abs=0.2)
    top = scores > 0.1
    assert np.load(tmp_path / "p.npy")[top, 1].mean() == approx(scores[top].mean(), rel=0.3)


def test_extreme_scores_keep_their_digits(tmp_path):
    scores, labels = tiny.scores(0, 400)
    odds = special.logit(scores)

    def binary(values, **options):
        return reporting.write_report(tmp_path, values, labels, report=False, calibrator="platt", **options)[
            "binary"
        ]

    slope, nll = binary(scores)["slope"]["value"], np.logaddexp(0, (1 - 2 * labels) * 9 * odds).mean()
    assert binary(5e4 * odds, from_logits=True)["slope"]["value"] == approx(slope / 5e4, rel=1e-5)
    probs = special.expit(np.outer(9 * odds, [-1, 1]))
    for found in (
        binary(probs),
        binary(probs, positive_label=0),
        binary(np.outer(9 * odds, [0, 1]) + 1e9, from_logits=True),
    ):
        assert (found["slope"]["value"], found["nll"]) == approx((slope / 9, nll), rel=1e-5)


def test_a_page_lists_few_of_many_classes(tmp_path):
    rng = np.random.default_rng(0)
    results = reporting.write_report(
        tmp_path, np.float32(rng.normal(size=(40, 50_000))), rng.integers(50_000, size=40), from_logits=True
    )
    page = (tmp_path / "report.html").read_text()
    assert len(results["classes"]) == 50_000 and page.count("<tr>") < 250 and len(page) < 500_000


@pytest.mark.parametrize(
    ("condition", "status"),
    [("ece>2%", 3), ("ece>0.5,auroc<0.6", 0), ("calibrated.ece>0.05", 0), ("slope>=1.2", 3)],
)
def test_fail_if_gives_a_status_of_its_own(table, evaluate, capsys, condition, status):
    evaluate(table, f"--fail_if={condition}", page=False, status=status)
    assert ("Failed: " in capsys.readouterr().out) == (status == 3)


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("ece", "in quotes"),
        ("ece>2", "2%"),
        ("eec>0.1", "does not have"),
        ("flagged_segments>0", "does not have"),
    ],
)
def test_a_condition_that_cannot_be_judged_never_passes(table, evaluate, condition, cause):
    with pytest.raises(ValueError, match=cause):
        evaluate(table, f"--fail_if={condition}", page=False)


def test_a_baseline_is_compared_on_the_same_rows_only(table, evaluate, tmp_path):
    scores, labels = tiny.scores(0, 2000)
    better = {"id": range(2000), "label": labels, "score": scores}
    flag = f"--baseline={tmp_path / 'b.csv'}"
    tiny.write_csv(tmp_path / "b.csv", better)
    results, page = evaluate(table, flag, "--fail_if=difference.nll.low>0", status=3)
    found = results["comparison"]["differences"]
    assert (
        "The baseline, b.csv, is better" in page
        and found["auroc"]["difference"] == approx(0)
        and not found["auroc"]["better"]
    )
    assert found["squared_error"]["difference"] == approx(
        np.mean((scores**0.6 - labels) ** 2 - (scores - labels) ** 2)
    )
    for change, cause in (({"label": labels[::-1]}, "true labels"), ({"id": range(1, 2001)}, "IDs")):
        tiny.write_csv(tmp_path / "b.csv", better | change)
        with pytest.raises(ValueError, match=f"{cause} of b.csv and t.csv differ"):
            evaluate(table, flag)


def test_a_dataframe_is_read_as_a_file_is(tmp_path):
    scores, labels, weights = tiny.downsampled(0, 10_000)
    frame = pd.DataFrame(
        {"label": labels, "score": scores, "weight": weights, "age": np.arange(len(labels)) % 70}
    )
    with pytest.raises(ValueError, match="--weight_column"):
        reporting.write_report(tmp_path, frame)
    results = reporting.write_report(
        tmp_path, frame, weight_column="weight", segment_columns="age", report=False
    )
    assert results["binary"]["predicted_over_observed"]["value"] == approx(
        weights @ scores / (weights @ labels)
    )
    assert list(results["segments"]["age"])[::4] == ["up to 13", "over 55"]
    assert (
        results["binary"]
        == reporting.write_report(tmp_path, scores, labels, weights=weights, report=False)["binary"]
    )
    assert (
        posthoc.load(tmp_path / "calibrator.json").method
        == json.loads((tmp_path / "results.json").read_text())["calibrator"]["method"]
    )


def test_a_repeated_list_flag_adds_to_the_list(table, evaluate):
    evaluate(table, "--fail_if=ece>0.001", "--fail_if=accuracy<1%", page=False, status=3)
    evaluate(table, "--fail_if=ece>0.001", "--fail_if=", page=False, status=0)
    assert parse(["--ignore_columns=a", "--ignore_columns=b,c"], "", {}, Config) == [
        {"ignore_columns": "a,b,c"}
    ]


def test_predict_refuses_an_output_in_use_and_removes_a_killed_writers_file(table, tmp_path):
    posthoc.calibrate(*tiny.scores(0, 200)).save(tmp_path / "c.json")
    arguments = [f"--calibrator={tmp_path}/c.json", f"--input={table}", f"--output={tmp_path}/p.csv"]
    with lock_folder(tmp_path, ".p.csv"), pytest.raises(ValueError, match="Another process is working"):
        predict.main(arguments)
    for name in ("p.csv", "other.csv"):
        (tmp_path / f".{name}.0123abcd.partial").touch()
    predict.main(arguments)
    assert [path.name for path in tmp_path.glob(".*")] == [".other.csv.0123abcd.partial"]
