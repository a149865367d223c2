import json

import numpy as np
import pandas as pd
import pytest
import tiny
from pytest import approx
from scipy import special

from adacal_jax import posthoc, predict
from adacal_jax.errors import UserError


def gaussian_classes(priors, count, seed=0):
    """Labels, and logits that are calibrated for uniform priors."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(priors), count, p=priors)
    return 1.5 * (1.5 * np.eye(len(priors))[labels] + rng.normal(size=(count, len(priors)))), labels


def predicted(folder, values, *flags):
    np.save(folder / "new.npy", values)
    files = [f"--calibrator={folder}/c.json", f"--input={folder}/new.npy", f"--output={folder}/out.npy"]
    predict.main([*files, "--overwrite", *flags])
    return np.load(folder / "out.npy")


@pytest.mark.parametrize("priors", [[0.85, 0.15], [0.1, 0.6, 0.3, 0.0]])
def test_adapting_gives_the_posterior_under_the_new_priors(priors, tmp_path):
    logits, labels = gaussian_classes(np.full(len(priors), 1 / len(priors)), 20_000)
    calibrator = posthoc.calibrate(2 * logits, labels, "temperature", from_logits=True)
    calibrator.save(tmp_path / "c.json")
    new = gaussian_classes(priors, 10_000, seed=1)[0]
    assert posthoc.estimate_priors(calibrator, 2 * new) == approx(priors, abs=0.02)
    posterior = special.softmax(new + np.log(np.maximum(priors, 1e-9)), 1)
    assert np.abs(predicted(tmp_path, 2 * new, "--adapt_priors") - posterior).mean() < 0.01


def test_unchanged_priors_of_many_classes_are_left_nearly_alone():
    uniform = np.full(50, 0.02)
    calibrator = posthoc.calibrate(*gaussian_classes(uniform, 5000), "temperature", from_logits=True)
    assert posthoc.estimate_priors(calibrator, gaussian_classes(uniform, 500, 1)[0]) == approx(
        uniform, abs=0.012
    )


@pytest.mark.parametrize("positive", ["yes", "no"])
def test_a_known_base_rate_shifts_the_odds(evaluate, tmp_path, positive):
    chances, outcomes = tiny.scores(0, 4000)
    labels = np.where(outcomes, positive, {"yes": "no", "no": "yes"}[positive])
    pd.DataFrame({"score": chances, "label": labels}).to_csv(tmp_path / "scores.csv", index=False)
    evaluate(
        tmp_path / "scores.csv", f"--positive_label={positive}", "--calibrator=identity", "--min_recall=0.8"
    )
    (tmp_path / "out/calibrator.json").rename(tmp_path / "c.json")
    shift = special.logit(0.03) - special.logit(chances.mean())
    assert predicted(tmp_path, chances, "--base_rate=0.03", "--norule") == approx(
        special.expit(special.logit(chances) + shift)
    )
    for flags, message in [
        (["--base_rate=3"], "between 0 and 1"),
        (["--base_rate=0.1", "--adapt_priors"], "not both"),
    ]:
        with pytest.raises(UserError, match=message):
            predicted(tmp_path, chances, "--norule", *flags)


def test_multilabel_rates_are_estimated_label_by_label():
    def draw(rates, seed):
        columns = [gaussian_classes([1 - rate, rate], 8000, seed + k) for k, rate in enumerate(rates)]
        return np.column_stack([x[:, 1] - x[:, 0] for x, _ in columns]), np.column_stack(
            [y for _, y in columns]
        )

    calibrator = posthoc.calibrate(*draw([0.5, 0.2], 0), from_logits=True, multilabel=True)
    assert posthoc.estimate_priors(calibrator, draw([0.3, 0.4], 5)[0]) == approx([0.3, 0.4], abs=0.025)


def test_an_older_calibrator_asks_for_its_reference(tmp_path):
    source = next(
        path
        for path in sorted(tiny.FIXTURES.glob("calibrator*.json"))
        if not json.loads(path.read_text())["cuts"]
    )
    (tmp_path / "c.json").write_bytes(source.read_bytes())
    calibrator = posthoc.load(source)
    logits = gaussian_classes(np.full(len(calibrator.class_names), 1 / len(calibrator.class_names)), 500)[0]
    values = logits if calibrator.from_logits else special.softmax(logits, 1)
    with pytest.raises(UserError, match="--reference"):
        predicted(tmp_path, values, "--norule", "--adapt_priors")
    found = predicted(tmp_path, values, "--norule", "--adapt_priors", f"--reference={tmp_path}/new.npy")
    assert found == approx(calibrator.predict(values))


@pytest.mark.parametrize("weight, delimiter", [("1,200", ","), ("1.200", ";")])
def test_adapting_asks_about_a_weight_that_may_have_a_thousands_separator(
    evaluate, tmp_path, weight, delimiter
):
    scores, labels = tiny.scores(0, 1000)
    rows = pd.DataFrame({"score": scores, "label": labels, "w": 1 + labels})
    rows.to_csv(tmp_path / "old.csv", index=False)
    evaluate(tmp_path / "old.csv", "--weight_column=w", page=False)
    rows.assign(w=np.where(labels, weight, "600")).to_csv(tmp_path / "new.csv", sep=delimiter, index=False)
    files = [f"--calibrator={tmp_path}/out/calibrator.json", f"--input={tmp_path}/new.csv"]
    with pytest.raises(UserError, match=f"column 'w': '{weight}' may hold a decimal mark"):
        predict.main([*files, f"--output={tmp_path}/out.csv", "--adapt_priors"])


def test_adapting_counts_a_group_as_one_row_on_every_route(evaluate, tmp_path):
    def patients(rate, count, seed):
        logits, labels = gaussian_classes([1 - rate, rate], count, seed)
        return pd.DataFrame({"score": special.softmax(logits, 1)[:, 1], "label": labels, "who": range(count)})

    patients(0.5, 3000, seed=0).to_csv(tmp_path / "old.csv", index=False)
    evaluate(tmp_path / "old.csv", "--group_column=who", "--calibrator=identity", page=False)
    calibrator, once = posthoc.load(tmp_path / "out/calibrator.json"), patients(0.3, 60, seed=1)
    expected = posthoc.estimate_priors(calibrator, once.score)
    copies = pd.concat([once] * 100)
    assert posthoc.estimate_priors(calibrator, copies.score, groups=copies.who) == approx(expected, abs=1e-4)

    copies.to_csv(tmp_path / "new.csv", index=False)
    files = [f"--calibrator={tmp_path}/out/calibrator.json", f"--input={tmp_path}/new.csv"]
    predict.main([*files, f"--output={tmp_path}/out.npy", "--adapt_priors"])
    shift = special.logit(expected[1]) - special.logit(calibrator.reference.priors[0][1])
    assert np.load(tmp_path / "out.npy") == approx(
        special.expit(special.logit(copies.score.values) + shift), abs=1e-4
    )
