import pickle
import zipfile

import numpy as np
import pytest

from adacal_jax.reporting.reading.files import read_predictions
from adacal_jax.reporting.reading.request import Request

CLEAN = "label,p0,p1,p2\n0,0.7,0.2,0.1\n2,0.25,0.25,0.5\n1,0.065,0.935,0\n"
PROBS, LABELS = np.float32([[0.7, 0.2, 0.1], [0.25, 0.25, 0.5], [0.065, 0.935, 0]]), [0, 2, 1]
NAMED = "Label,café,thé,eau\ncafé,0.7,0.2,0.1\nEAU,0.25,0.25,0.5\n thé ,0.065,0.935,0\n"
FROM_ONE = "label,a,b,c\n1,0.7,0.2,0.1\n3,0.25,0.25,0.5\n2,0.065,0.935,0\n"


def prefixed(*cells):
    return "".join(f"{cell},{line}\n" for cell, line in zip(cells, CLEAN.splitlines(), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_predictions(Request(predictions=str(tmp_path / "t.csv"), **flags))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.upper(),
        CLEAN.replace("\n", "\n,,,\n\n"),
        "Results, run 3\n\n" + CLEAN,
        "Model:,resnet,,\n" + CLEAN,
        CLEAN.replace("\n0,", "\n0.0,").replace("\n2,", "\n2.0,"),
        CLEAN.replace("0.935", "93.5%"),
        CLEAN.replace("p", ""),
        prefixed("", 0, 1, 2),
        prefixed("Patient ID", 17, 5, 9),
        prefixed("photo", "a.png", "b.png", "c.png"),
        prefixed("pred", 0, 2, 1),
        prefixed("age", 30, 41, 52),
        NAMED,
        "label,LABEL_0,LABEL_1,LABEL_2" + CLEAN[14:].replace("\n", "\nLABEL_", 3),
        NAMED.encode("cp1252"),
        NAMED.replace("\ncafé", "\ncafe\u0301"),
        FROM_ONE.replace("a,b,c", "p1,p2,p3"),
    ],
)
def test_tables_as_people_save_them(read, content):
    values, labels = read(content).test
    np.testing.assert_allclose(values, PROBS, atol=1e-7)
    assert labels.tolist() == LABELS


def test_flags_settle_what_cannot_be_told(read):
    assert read(FROM_ONE, first_label=1).test.labels.tolist() == LABELS
    assert read(CLEAN.replace("label", "answer"), label_column="answer").test.labels.tolist() == LABELS
    assert (
        read(
            NAMED.replace("café,thé,eau", "p0,p1,p2"), class_names=["café", "thé", "eau"]
        ).test.labels.tolist()
        == LABELS
    )
    assert read("y,a,b\n0,2.5,-inf\n", from_logits=True).test.values.tolist() == [[2.5, -np.inf]]
    assert read("y,logit_0,logit_1\n0,2.5,-1.5\n").from_logits
    assert read(NAMED.encode("cp1252")).class_names == ("café", "thé", "eau")


def test_utf8_is_not_taken_for_a_code_page(read):
    table = "label,cat,dog,emu\n" + ("绸玲逗钉,0.7,0.2,0.1\n" + "emu,0.1,0.2,0.7\n" * 3) * 5
    assert read(table, class_names=["绸玲逗钉", "dog", "emu"]).test.labels.tolist() == [0, 2, 2, 2] * 5


def test_columns_out_of_order_or_named_like_an_id_keep_their_class(read):
    found = read("label,p2,p0,p1\n0,0.1,0.7,0.2\n")
    assert found.test.values.argmax(1) == found.test.labels
    assert read("label,file,id,saw\n2,0.001,0.001,0.998\n").class_names == ("file", "id", "saw")


def test_yes_is_the_positive_class_in_any_column(read):
    found = read("label,yes,no\n1,0.9,0.1\n0,0.2,0.8\n")
    assert (found.test.labels.tolist(), found.positive) == ([0, 1], 0)
    with pytest.raises(ValueError, match="another order"):
        read(NAMED, class_names=["eau", "thé", "café"])


def test_an_array_of_numbers_indexes_the_classes_whatever_their_names(tmp_path):
    np.savez(tmp_path / "p.npz", probs=PROBS, labels=LABELS, class_names=["2", "0", "1"])
    assert read_predictions(Request(predictions=str(tmp_path / "p.npz"))).test.labels.tolist() == LABELS


def test_rounded_rows_are_taken(read):
    assert read("label,a,b,c\n0,0.333,0.333,0.333\n").notes == ()
    assert "rescaled" in read("label,a,b,c,d,e,f\n0" + ",0.17" * 6 + "\n").notes[0]


@pytest.mark.parametrize(
    ("labels", "flags"),
    [
        ("0 1", {}),
        ("FALSE TRUE", {}),
        ("no Yes", {}),
        ("-1 1", {}),
        ("well ill", {"positive_label": "ILL"}),
        ("1 0", {"positive_label": "0"}),
    ],
)
def test_binary_scores(read, labels, flags):
    no, yes = labels.split()
    found = read(f"id,label,score\n1,{no},0.25\n2,{yes},0.5\n", **flags)
    assert found.test.values[:, 1].tolist() == [0.25, 0.5] and found.test.labels.tolist() == [0, 1]


def test_a_flag_settles_what_a_low_confidence_of_two_classes_is(read):
    table = "label,pred,confidence\n1,1,0.75\n0,0,0.25\n"
    assert read(table, confidence_column="confidence").test.values.tolist() == [0.75, 0.25]
    assert read(table, score_column="confidence").test.values.tolist() == [[0.25, 0.75], [0.75, 0.25]]


def test_top_label_tables(read):
    for text in (
        "true_label,pred_label,confidence\n3.0,3,90%\n1,2,0.5\n",
        "confidence,correct\n0.9,TRUE\n0.5,FALSE\n",
    ):
        confidence, correct = read(text).test
        assert confidence == pytest.approx([0.9, 0.5]) and correct.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FROM_ONE, "row 3, column 'label'.*--first_label=1"),
        (FROM_ONE.replace("3,0.25,0.25,0.5\n", ""), "row 2, column 'label'.*--first_label=1"),
        (CLEAN.replace("0.7", "2.7"), "row 2, column 'p0'.*--from_logits"),
        (CLEAN.replace("0.7", "0.3"), "row 2: .*sum to 0.6.*--from_logits"),
        (CLEAN.replace("0.935", ""), "row 4, column 'p1': the cell is empty"),
        (CLEAN.replace("0.935", "NaN"), "row 4, column 'p1': 'NaN'"),
        (CLEAN.replace("\n2,", "\n,"), "row 3, column 'label'.*missing"),
        (CLEAN.replace("\n2,", "\n1.5,"), "row 3, column 'label'.*not a class"),
        (CLEAN + "1,0.5,0.5\n", "row 5, column 'p2'"),
        (CLEAN + "1,0,5,0,5,0\n", "row 5 has 6 cells"),
        (CLEAN.replace("label", "answer"), "--label_column"),
        (CLEAN.partition("\n")[2], "no header"),
        ("label,p0,p1\n", "no rows"),
        ("", "no rows"),
        ("label,prob_0\n0,0.9\n1,0.2\n", "negative class"),
        ("label,p1,p2,p3\n1,0.1,0.8,0.1\n2,0.1,0.1,0.8\n", "one below.*--first_label"),
        ("label,logit_0,logit_1,logit_norm\n0,1.5,0.5,9.5\n", "logit_norm.*not numbered"),
        ("label,logit_a,logit_b,logit_max\n" + "0,1.5,0.5,1.5\n1,0.5,1.5,1.5\n" * 50, "'logit_max'"),
        ("label,score\ncat,0.2\ndog,0.4\n", "--positive_label"),
        ("label,score\n1,0.2\n2,0.4\n", "--positive_label"),
        ("label,score\n0,0.2\n1,0.4\n2,0.4\n", "row 4.*third label"),
        ("label,pred,score\n0,0,0.2\n1,1,0.7\n", "--confidence_column.*--score_column"),
        ("label,pred,confidence\n1,1,0.7\n0,0,0.2\n", "row 3.*--score_column.*--confidence_column"),
        ("label,logit_0,logit_1\n" + "0,0.9,0.1\n1,0.3,0.7\n" * 10, "are probabilities.*given as logits"),
        ("true_label,pred_label,confidence\n1,0,0.9\n2,1,0.9\n", "one above"),
        ("true_label,pred_label,confidence\ncat,0,0.9\n", "class number"),
        (pickle.dumps([1]), "not text"),
    ],
)
def test_what_is_wrong_is_named_with_its_place(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_arrays(tmp_path):
    def read(name, **flags):
        return read_predictions(Request(predictions=str(tmp_path / name), **flags))

    np.save(tmp_path / "p.npy", PROBS)
    np.save(tmp_path / "y.npy", np.float64(LABELS))
    assert read("p.npy", labels=str(tmp_path / "y.npy")).test.labels.tolist() == LABELS
    np.savez(tmp_path / "pickled.npz", probs=PROBS, labels=np.array(LABELS, object))
    np.savez(tmp_path / "keys.npz", outputs=PROBS, labels=LABELS)
    np.savez(tmp_path / "half.npz", probs=PROBS, labels=LABELS, val_labels=LABELS)
    np.savez(tmp_path / "same.npz", probs=PROBS, labels=LABELS, val_probs=PROBS, val_labels=LABELS)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "same.npz").read_bytes()[:300])
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for name in ("logits.npy", "labels.npy"):
            with archive.open(name, "w") as file:
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 1000)}
                )
    causes = {
        "pickled": "never loaded",
        "keys": "holds outputs",
        "half": "val_probs",
        "same": "very rows",
        "cut": "damaged",
        "huge": "too large",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            read(f"{name}.npz")
    with pytest.raises(ValueError, match="--labels"):
        read("p.npy")
