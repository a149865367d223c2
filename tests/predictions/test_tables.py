import gzip
import pickle
import zipfile

import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
import tiny

from adacal_jax.predictions.arrays import from_arrays
from adacal_jax.predictions.checked import checked_rows
from adacal_jax.predictions.files import read_file
from adacal_jax.predictions.reading import ReadOptions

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
        return read_file(tmp_path / "t.csv", ReadOptions(**flags))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.encode("utf-32"),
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
        "# model=x, seed=3, lr=0.1\n# date,2024,run,7\n" + CLEAN,
        "# " + CLEAN.replace(",", "   "),
        CLEAN.replace("\n", "\r"),
        prefixed("genres", "a|b", "c|d", "e|f"),
        prefixed("text", '"two\nlines, 3"', '5" disk', "x;y"),
        CLEAN.replace("p2\n", "p2,comment\n").replace("0.5\n", "0.5,fine\n"),
        CLEAN.replace("0.5\n", "0.5,,\n"),
        'label,p0,p1,p2\n"r1",0,0.7,0.2,0.1\n"r2",2,0.25,0.25,0.5\n"r3",1,0.065,0.935,0\n',
        NAMED.replace("Label,café,thé,eau", 'Label, "café", "thé", "eau"'),
        NAMED.replace("Label,café,thé,eau", "truth,.pred_café,.pred_thé,.pred_eau"),
        prefixed("y_pred", 0, 2, 1).replace("label,p0,p1,p2", "y_true,proba_0,proba_1,proba_2"),
        prefixed("weight", 1, 1, 1),
        prefixed("target", 0, 2, 1),
    ],
)
def test_tables_as_people_save_them(read, content):
    rows = read(content).test
    np.testing.assert_allclose(rows.values, PROBS, atol=1e-7)
    assert rows.labels.tolist() == LABELS


def test_flags_settle_what_cannot_be_told(read):
    assert read(FROM_ONE, first_label=1).test.labels.tolist() == LABELS
    assert read(CLEAN.replace("label", "answer"), label_column="answer").test.labels.tolist() == LABELS
    assert (
        read(
            NAMED.replace("café,thé,eau", "p0,p1,p2"), class_names=["café", "thé", "eau"]
        ).test.labels.tolist()
        == LABELS
    )
    assert read("y,a,b\n0,2.5,-inf\n", from_logits=True).test.values.tolist() == [[0, -np.inf]]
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
    assert (found.test.labels.tolist(), found.task.positive) == ([0, 1], 0)
    with pytest.raises(ValueError, match="another order"):
        read(NAMED, class_names=["eau", "thé", "café"])


def test_an_array_of_numbers_indexes_the_classes_whatever_their_names(tmp_path):
    np.savez(tmp_path / "p.npz", probs=PROBS, labels=LABELS, class_names=["2", "0", "1"])
    assert read_file(tmp_path / "p.npz", ReadOptions()).test.labels.tolist() == LABELS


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
        rows = read(text).test
        assert rows.values == pytest.approx([0.9, 0.5]) and rows.labels.tolist() == [1, 0]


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
        ("label,pred,score\n0,0,0.8\n1,1,0.7\n", "--confidence_column.*--score_column"),
        ("label,pred,confidence\n1,1,0.7\n0,0,0.2\n", "row 3.*--score_column.*--confidence_column"),
        ("label,logit_0,logit_1\n" + "0,0.9,0.1\n1,0.3,0.7\n" * 10, "are probabilities.*given as logits"),
        ("true_label,pred_label,confidence\n1,0,0.9\n2,1,0.9\n", "one above"),
        ("true_label,pred_label,confidence\ncat,0,0.9\n", "class number"),
        (pickle.dumps([1]), "not text"),
        (CLEAN.encode("utf-16-le"), "--encoding=utf-16-le"),
        ("label,개,갂\n개,0.5,0.5\n".encode("cp949"), "--encoding"),
        (
            "true_label,pred_label,confidence\ncat,cat,\nemu,cat,0.5\n",
            "row 2, column 'confidence': the cell is empty",
        ),
        (
            'text,label,score\n"a\nb\nc",0,0.1\n\nd,1,oops\ne,1,0.3\nf,1,0.3\n',
            "row 6, column 'score': 'oops'",
        ),
        ("label,score\n" + "0,0.1\n" * 300 + "1,0.2,x\n", "row 302 has 3 cells"),
        pytest.param("label,score\n" + "0" * 5_000_000, "millions of characters", id="long line"),
    ],
)
def test_what_is_wrong_is_named_with_its_place(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_arrays(tmp_path):
    def read(name, labels=None):
        return read_file(tmp_path / name, ReadOptions(), labels)

    np.save(tmp_path / "p.npy", PROBS)
    np.save(tmp_path / "y.npy", np.float64(LABELS))
    assert read("p.npy", labels=tmp_path / "y.npy").test.labels.tolist() == LABELS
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
        "same": "same rows",
        "cut": "damaged",
        "huge": "too large",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            read(f"{name}.npz")
    with pytest.raises(ValueError, match="--labels"):
        read("p.npy")


SCORES, OUTCOMES = tiny.scores(0, 400)
GUESSES, CONFIDENCES = np.int32(SCORES > 0.5), np.maximum(SCORES, 1 - SCORES)
THREE, TRUTH = oracle.sample(0, 400, 3)
ANIMALS = np.array(["cat", "dog", "emu"])
BINARY_ACCURACY, ACCURACY = np.mean(GUESSES == OUTCOMES), np.mean(THREE.argmax(1) == TRUTH)


def accuracy(found):
    rows = found.test
    return rows.labels.mean() if rows.values.ndim == 1 else np.mean(rows.values.argmax(1) == rows.labels)


def top1(true, predicted):
    return {"true_label": true, "pred_label": predicted, "confidence": THREE.max(1)}


@pytest.mark.parametrize(
    ("columns", "cure", "expected"),
    [
        (
            {"target": OUTCOMES, "Label": GUESSES, "Score": CONFIDENCES},
            {"label_column": "target", "confidence_column": "Score"},
            BINARY_ACCURACY,
        ),
        (
            {"label": OUTCOMES, "y_hat": GUESSES, "prob": CONFIDENCES},
            {"confidence_column": "prob"},
            BINARY_ACCURACY,
        ),
        (
            {"label": OUTCOMES, "output": GUESSES, "prob": CONFIDENCES},
            {"confidence_column": "prob", "prediction_column": "output"},
            BINARY_ACCURACY,
        ),
        (
            {"label": OUTCOMES, "p_fraud": SCORES, "p_legit": 1 - SCORES},
            {"class_columns": ["p_legit", "p_fraud"]},
            BINARY_ACCURACY,
        ),
        (
            {"label": TRUTH, "b": THREE[:, 1], "c": THREE[:, 2], "a": THREE[:, 0]},
            {"class_columns": ["a", "b", "c"]},
            ACCURACY,
        ),
        (
            {"label": OUTCOMES, "score": SCORES, "sample_weight": 1 + 9 * OUTCOMES},
            {"weight_column": "sample_weight"},
            BINARY_ACCURACY,
        ),
        (
            {"share": 100 * SCORES, "chance": SCORES, "label": OUTCOMES, "year": 2000 + TRUTH},
            {"score_column": "chance"},
            BINARY_ACCURACY,
        ),
        (
            {"label": OUTCOMES, "y": np.append(OUTCOMES[:-1], 1 - OUTCOMES[-1]), "score": SCORES},
            {"label_column": "label"},
            BINARY_ACCURACY,
        ),
        (top1(TRUTH + 1, THREE.argmax(1)), {"first_label": 1}, ACCURACY),
        (top1(ANIMALS[TRUTH], THREE.argmax(1)), {"class_names": list(ANIMALS)}, ACCURACY),
        (
            top1(ANIMALS[TRUTH], np.array(["cat", "dog", "emus"])[THREE.argmax(1)]),
            {"rename_labels": ["emus=emu"]},
            ACCURACY,
        ),
        (
            top1(np.where(np.arange(400) < 100, -100, TRUTH), THREE.argmax(1)),
            {"ignore_label": ["-100"]},
            np.mean((THREE.argmax(1) == TRUTH)[100:]),
        ),
        (
            {"label": np.where(np.arange(400) < 9, 0.5, OUTCOMES), "score": SCORES},
            {"ignore_label": ["0.5"]},
            np.mean((GUESSES == OUTCOMES)[9:]),
        ),
        (
            {"label": np.where(np.arange(400) < 9, np.nan, OUTCOMES), "score": SCORES},
            {"ignore_label": ["nan"]},
            np.mean((GUESSES == OUTCOMES)[9:]),
        ),
        (
            {
                "label": 1 * (TRUTH == 0),
                "tie": 1 * (TRUTH == 1),
                "lost": 1 * (TRUTH == 2),
                **{f"p{k}": THREE[:, k] for k in range(3)},
            },
            {"label_columns": ["label", "tie", "lost"]},
            ACCURACY,
        ),
    ],
)
def test_a_doubt_names_the_flag_that_then_gives_the_right_figure(tmp_path, columns, cure, expected):
    path = tiny.write_csv(tmp_path / "t.csv", columns)
    with pytest.raises(ValueError, match=f"--{next(iter(cure))}"):
        read_file(path, ReadOptions())
    found = read_file(path, ReadOptions(**cure))
    assert accuracy(found) == expected
    assert ("left out" in "".join(found.notes)) == ("ignore_label" in cure)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (top1(np.char.title(ANIMALS)[TRUTH], np.char.upper(ANIMALS)[THREE.argmax(1)]), ACCURACY),
        (
            {
                "label": np.array(["neg", "pos"])[OUTCOMES],
                "pred": np.array(["NEGATIVE", "POSITIVE"])[GUESSES],
                "conf": CONFIDENCES,
            },
            BINARY_ACCURACY,
        ),
        ({"y_true": OUTCOMES, "y_pred": GUESSES, "y_score": SCORES}, BINARY_ACCURACY),
        (
            {"y_true": ANIMALS[1 - OUTCOMES], "y_pred": ANIMALS[1 - GUESSES], "y_prob": SCORES},
            BINARY_ACCURACY,
        ),
        ({"label": ANIMALS[TRUTH], "prediction": ANIMALS[THREE.argmax(1)], "score": THREE.max(1)}, ACCURACY),
        (
            {
                "pred": ANIMALS[GUESSES],
                "obs": ANIMALS[OUTCOMES],
                "cat": 1 - SCORES,
                "dog": SCORES,
                "rowIndex": range(400),
                "C": [0.25] * 400,
            },
            BINARY_ACCURACY,
        ),
        (
            {
                "truth": ANIMALS[TRUTH],
                ".pred_class": ANIMALS[THREE.argmax(1)],
                **{f".pred_{a}": THREE[:, k] for k, a in enumerate(ANIMALS)},
            },
            ACCURACY,
        ),
    ],
)
def test_other_tools_exports_need_no_flag(tmp_path, columns, expected):
    assert accuracy(read_file(tiny.write_csv(tmp_path / "t.csv", columns), ReadOptions())) == expected


@pytest.mark.parametrize("rows", [[21], [21, 40], [390]])
def test_a_stray_quote_is_named_and_swallows_no_row(read, rows):
    texts = ['"Best ever' if i in rows else "fine" for i in range(1, 401)]
    table = "label\tscore\ttext\n" + "".join(
        f"{y}\t{s}\t{t}\n" for y, s, t in zip(OUTCOMES, SCORES, texts, strict=True)
    )
    with pytest.raises(ValueError, match=f"row {rows[0] + 1}: a quote.*--noquoted"):
        read(table)
    assert len(read(table, quoted=False).test) == 400


def test_every_line_is_scored_or_accounted_for(read):
    found = read("Run 3\nid,label,score,note\n1,0,0.2,x\n\n,,,\n2,-100,,\n3,1,0.7\n", ignore_label=["-100"])
    assert found.read_summary == "truth: 'label'; P('1'): 'score'; 2 rows; not used: 'id', 'note'"
    assert [note.split(" ")[:2] for note in found.notes] == [["1", "line(s)"], ["2", "blank"], ["1", "rows"]]


def test_ragged_rows_keep_their_place_across_blocks(read):
    scores = np.arange(300_000) / 300_000
    table = "label,score,note\n" + "".join(
        f"{i % 2},{s}{',x' if i % 1000 else ''}\n" for i, s in enumerate(scores)
    )
    np.testing.assert_array_equal(read(table).test.values[:, 1], scores)


def test_code_pages_and_delimiters(read):
    table = "label,Ä,Ö,Ü\n" + "Ä,0.7,0.2,0.1\nÜ,0.1,0.2,0.7\n" * 30
    assert read(table.encode("cp1252")).class_names == ("Ä", "Ö", "Ü")
    assert (
        read(
            table.replace("Ä", "고").replace("Ö", "양").replace("Ü", "이").encode("cp949"), encoding="cp949"
        ).class_names[0]
        == "고"
    )
    assert read(CLEAN.replace(",", "^"), delimiter="^").test.labels.tolist() == LABELS


def test_probabilities_given_as_log_odds_get_a_warning(tmp_path):
    found = read_file(
        tiny.write_csv(tmp_path / "t.csv", {"label": OUTCOMES, "score": SCORES}),
        ReadOptions(from_logits=True),
    )
    assert "drop --from_logits" in found.notes[0]


def test_a_weight_with_a_thousands_separator_is_not_guessed_at(read):
    with pytest.raises(ValueError, match="'1,200' may hold"):
        read('label,score,n_rows\n0,0.1,"1,200"\n1,0.3,800\n', weight_column="n_rows")
    assert read("label;score;w\n0;0,1;1,200\n1;0,3;0,5\n", weight_column="w").test.weights.tolist() == [
        1.2,
        0.5,
    ]


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.csv.gz", "t.tsv.bz2", "t.jsonl", "t.jsonl.gz"])
def test_everyday_formats(tmp_path, name):
    frame = pd.DataFrame(
        {"label": pd.Categorical(ANIMALS[TRUTH]), **dict(zip(ANIMALS, np.float64(THREE.T), strict=True))}
    )
    path = tmp_path / name
    if "sv" in name:
        frame.to_csv(path, sep="\t" if "tsv" in name else ",")
    elif "jsonl" in name:
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_excel(path, startrow=2) if "xlsx" in name else frame.to_parquet(path)
    found = read_file(path, ReadOptions())
    np.testing.assert_allclose(found.test.values, THREE, atol=1e-7)
    assert accuracy(found) == ACCURACY
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="damaged|row 400"):
        read_file(path, ReadOptions())


def test_a_sheet_of_notes_is_no_rival(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Notes": ["From", "Monday"]}).to_excel(book, sheet_name="Read me", index=False)
        pd.DataFrame({"label": OUTCOMES[:20], "score": SCORES[:20]}).to_excel(book, sheet_name="Scores")
    assert len(read_file(tmp_path / "t.xlsx", ReadOptions()).test) == 20


def test_a_workbook_of_several_sheets_is_asked_about(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for name, count in (("old", 10), ("new", 20)):
            pd.DataFrame({"label": OUTCOMES[:count], "score": SCORES[:count]}).to_excel(book, sheet_name=name)
    with pytest.raises(ValueError, match="--sheet"):
        read_file(tmp_path / "t.xlsx", ReadOptions())
    assert len(read_file(tmp_path / "t.xlsx", ReadOptions(sheet="new")).test) == 20


def test_too_many_rows_are_refused_as_they_are_counted(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(
        gzip.compress(b"label,score\n" + b"0,0.1\n" * 12_000_000 + b"never,read,at all\n", 1)
    )
    with pytest.raises(ValueError, match="too large"):
        read_file(tmp_path / "t.csv.gz", ReadOptions())


def test_a_column_of_logits_that_no_label_names_is_questioned(read):
    rows = [f"{'ab'[i % 2]},{i % 5},{i % 3},{i % 7}\n" for i in range(90)]
    header = "label,logit_a,logit_b,logit_c\n"
    with pytest.raises(ValueError, match="no row's label is the class of column 'logit_c'"):
        read(header + "".join(rows))
    assert len(read(header + "".join(rows[:89])).test.labels) == 89  # So few rows may lack a class by chance.


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("from_logits", [False, True])
def test_narrow_floats_are_held_exactly_as_float32(array, dtype, from_logits):
    values = array(np.log(THREE) if from_logits else THREE, dtype)
    held = from_arrays("model", values, TRUTH, ReadOptions(from_logits=from_logits)).test.values
    np.testing.assert_array_equal(held, np.asarray(values, np.float32), strict=True)


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("names", [["a", "b", "a"], ["a", "a"], ["a", "b", "c"]])
def test_each_class_needs_one_name_of_its_own(names, multilabel):
    probs, labels = [[0.9, 0.1]] * 3, [[1, 0]] * 3
    with pytest.raises(ValueError, match="2 classes .* distinct name"):
        checked_rows(probs, labels, class_names=names, multilabel=multilabel)
    with pytest.raises(ValueError, match="2 classes .* distinct name"):
        from_arrays("model", probs, labels, ReadOptions(class_names=names, multilabel=multilabel))


TAGGED = "id,score_cat,label_cat,score_dog,label_dog\n1,0.9,1,0.8,1\n2,0.2,0,0.3,0\n3,0.6,1,0.1,0\n"


@pytest.mark.parametrize(
    "flags", [{}, {"class_columns": ["score_cat", "score_dog"], "label_columns": ["label_cat", "label_dog"]}]
)
def test_tags_are_paired_by_name_or_by_flags(read, flags):
    found = read(TAGGED, multilabel=True, **flags)
    assert found.class_names == ("cat", "dog")
    assert found.test.values.tolist() == [[0.9, 0.8], [0.2, 0.3], [0.6, 0.1]]
    assert found.test.labels.tolist() == [[1, 1], [0, 0], [1, 0]]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"ignore_label": ["0"]}, "do not apply"),
        ({"class_names": ["dog", "cat"]}, "another order"),
        ({"class_columns": ["score_cat", "score_dog"], "label_columns": ["label_cat"]}, "as many"),
        ({"class_columns": ["score_cat", "score_dog"], "label_columns": ["label_cat", "id"]}, "row 3.*'id'"),
    ],
)
def test_what_is_wrong_with_tags_is_named(read, flags, cause):
    with pytest.raises(ValueError, match=cause):
        read(TAGGED, multilabel=True, **flags)
