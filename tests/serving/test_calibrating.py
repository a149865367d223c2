import dataclasses
import json

import numpy as np
import oracle
import pandas as pd
import pytest
import tiny

from adacal_jax import posthoc, predict

PROBS, LABELS = oracle.sample(0, 300, 3, sharpen=2)
NAMES = ["cat", "dog", "emu"]
FITTED = posthoc.calibrate(PROBS, LABELS, "matrix", class_names=NAMES)
IDS = [f"{i:05}" for i in range(300)]


@pytest.fixture
def apply(tmp_path):
    FITTED.save(tmp_path / "c.json")

    def run(source, output="out.csv", *flags):
        assert (
            predict.main(
                [
                    f"--calibrator={tmp_path / 'c.json'}",
                    f"--input={source}",
                    f"--output={tmp_path / output}",
                    *flags,
                ]
            )
            == 0
        )
        return tmp_path / output

    return run


def test_columns_are_matched_by_name_and_all_else_is_kept(apply, tmp_path):
    notes = ["=1+1", "-1e-5", 'a,"b"\nc'] * 100
    columns = {"id": IDS, "emu": PROBS[:, 2], "note": notes, "Cat": PROBS[:, 0], "dog": PROBS[:, 1]}
    found = tiny.read_csv(apply(tiny.write_csv(tmp_path / "new.csv", columns)))
    assert list(found) == [*columns, "p_cat", "p_dog", "p_emu"] and found["id"] == IDS
    assert found["note"][:3] == ["'=1+1", *notes[1:3]]
    np.testing.assert_allclose(
        np.float64([found[f"p_{name}"] for name in NAMES]).T, FITTED.predict(PROBS), atol=1e-7
    )


@pytest.mark.parametrize(
    ("source", "output"), [("t.parquet", "o.parquet"), ("t.jsonl", "o.jsonl"), ("t.xlsx", "o.tsv.gz")]
)
def test_other_formats_keep_ids_and_columns_of_the_new_names(apply, tmp_path, source, output):
    frame = pd.DataFrame(
        {"id": IDS, **{f"p_{name}": np.float64(PROBS[:, k]) for k, name in enumerate(NAMES)}}
    )
    path = tmp_path / source
    if "jsonl" in source:
        frame.to_json(path, orient="records", lines=True)
        found = pd.DataFrame(map(json.loads, apply(path, output).read_text().splitlines()))
    elif "xlsx" in source:
        frame.to_excel(path, index=False)
        found = pd.read_csv(apply(path, output), sep="\t", dtype={"id": str})
    else:
        frame.to_parquet(path)
        found = pd.read_parquet(apply(path, output))
    assert found["id"].tolist() == IDS
    np.testing.assert_allclose(
        found[["input_p_cat", "p_cat"]].T, [PROBS[:, 0], FITTED.predict(PROBS)[:, 0]], atol=1e-6
    )


def test_arrays(apply, tmp_path):
    np.save(tmp_path / "p.npy", np.tile(PROBS, (700, 1)))
    np.testing.assert_allclose(np.load(apply(tmp_path / "p.npy", "o.npy"))[-300:], FITTED.predict(PROBS))
    np.savez(tmp_path / "p.npz", logits=np.log(PROBS[:, ::-1]), class_names=NAMES[::-1])
    np.testing.assert_allclose(
        np.load(apply(tmp_path / "p.npz", "o.npy", "--overwrite")), FITTED.predict(PROBS), atol=1e-6
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cat,dog,fox\n0.2,0.3,0.5\n", "for the classes 'cat', 'dog', 'emu'"),
        ("p_cat,p_dog,p_emu,p_fox\n0.2,0.3,0.5,0\n", "more classes"),
        ("cat,dog,emu\n0.2,0.3,0.5\n0.2,,0.5\n", "row 3, column 'dog': the cell is empty"),
        ("cat,dog,emu\n0.2,0.3,0.5\n0.2,0.1,0.5\n", "row 3: the probabilities sum to 0.8"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_is_written(apply, tmp_path, text, cause):
    (tmp_path / "new.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        apply(tmp_path / "new.csv")
    assert {path.name for path in tmp_path.iterdir()} == {"c.json", "new.csv"}


def test_no_file_is_replaced_unasked_and_never_the_input(apply, tmp_path):
    path = tiny.write_csv(tmp_path / "new.csv", dict(zip(NAMES, PROBS.T, strict=True)))
    apply(path)
    for arguments, cause in (((), "--overwrite"), (("new.csv", "--overwrite"), "overwrite the input")):
        with pytest.raises(ValueError, match=cause):
            apply(path, *arguments)


def test_a_lone_score_is_of_the_class_that_was_positive():
    scores, labels = tiny.scores(0, 500)
    both = np.column_stack([scores**2, 1 - scores**2])
    fitted = posthoc.calibrate(both, 1 - labels, "platt")
    first = type(fitted)(**vars(fitted) | {"positive": 0})
    np.testing.assert_allclose(first.predict(both[:, 0]), fitted.predict(both)[:, 0])


def test_logits_of_a_further_class_are_not_dropped(apply, tmp_path):
    columns = tuple(f"logit_{k}" for k in range(3))
    dataclasses.replace(FITTED, columns=columns, from_logits=True).save(tmp_path / "c.json")
    (tmp_path / "new.csv").write_text("logit_0,logit_1,logit_2,logit_3\n1,-2,0.5,9\n")
    with pytest.raises(ValueError, match="more classes.*--class_columns"):
        apply(tmp_path / "new.csv")
    assert "p_emu" in tiny.read_csv(
        apply(tmp_path / "new.csv", "o.csv", f"--class_columns={','.join(columns)}")
    )


def test_a_flag_cannot_swap_classes_that_the_columns_name(apply, tmp_path):
    scores, labels = tiny.scores(0, 300)
    fitted = posthoc.calibrate(scores**2, labels, "platt", class_names=["cat", "dog"])
    fitted.save(tmp_path / "c.json")
    path = tiny.write_csv(tmp_path / "new.csv", {"prob_cat": 1 - scores, "prob_dog": scores})
    found = tiny.read_csv(apply(path, "o.csv", "--class_columns=prob_dog,prob_cat"))
    np.testing.assert_allclose(np.float64(found["p_dog"]), fitted.predict(scores))
    with pytest.raises(ValueError, match="named for the other class"):
        apply(path, "p.csv", "--score_column=prob_cat")


def test_scores_that_may_be_probabilities_are_not_taken_for_log_odds(apply, tmp_path):
    scores, labels = tiny.scores(0, 300)
    fitted = posthoc.calibrate(2 * np.log(scores / (1 - scores)), labels, "platt", from_logits=True)
    fitted.save(tmp_path / "c.json")
    path = tiny.write_csv(tmp_path / "new.csv", {"score": scores[:3]})
    with pytest.raises(ValueError, match="--nofrom_logits"):
        apply(path)
    found = tiny.read_csv(apply(path, "o.csv", "--nofrom_logits"))
    np.testing.assert_allclose(np.float64(found["calibrated"]), fitted.predict(scores[:3], from_logits=False))
