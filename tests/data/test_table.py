"""A value means the same in every format, in training and in prediction."""

import datetime
import warnings

import numpy as np
import pandas as pd
import pytest
import tiny

import adacal_jax
from adacal_jax import Config, predict
from adacal_jax.data.input_type import EncodeOptions
from adacal_jax.runs.datasets import load_splits

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


def random_table(seed, count=150):
    """A column of each type, each with some missing cells or none."""
    rng = np.random.default_rng(seed)
    start = pd.Timestamp("2023-01-01")
    columns = {
        "amount": rng.lognormal(8, 1, count).round(2),
        "visits": rng.integers(-3, 9, count),
        "zip": rng.choice(["02139", "10001", "00501"], count),
        "region": rng.choice(["NA", "EU", "None", "São Paulo"], count),
        "owner": rng.random(count) < 0.5,
        "day": start + pd.to_timedelta(rng.integers(700, size=count), "D"),
        "moment": start + pd.to_timedelta(rng.integers(2000, size=count) * 6, "h"),
    }
    frame = pd.DataFrame(columns).astype({"owner": "boolean"})
    frame = frame.mask(rng.random(frame.shape) < rng.choice([0, 0.15], frame.shape[1]))
    return frame.assign(label=rng.choice(["a", "b"], count))


def fitted(frame, **settings):
    return load_splits(Config(**settings), frame).input_type


def encoded(input_type, source, **options):
    return np.concatenate([x for _, x in input_type.encode(source, EncodeOptions({}, **options)).blocks])


def from_csv(tmp_path, input_type, text):
    (tmp_path / "new.csv").write_text(text)
    return encoded(input_type, tmp_path / "new.csv")


@pytest.mark.filterwarnings("ignore:.*values are")
@pytest.mark.parametrize("seed", range(4))
def test_any_table_gives_the_same_features_in_every_format(seed, tmp_path):
    train, new = random_table(seed), random_table(seed + 100, 20).drop(columns="label")
    new = new.mask(np.tile(np.arange(20)[:, None] == 7, new.shape[1]))  # A row whose every cell is missing.
    reference = load_splits(Config(), train)
    assert [f.kind for f in reference.input_type.features] == ["number"] * 2 + ["category"] * 3 + ["date"] * 2
    expected = encoded(reference.input_type, new)
    assert len(expected) == 20
    for ending, write in WRITERS.items():
        write(train, tmp_path / f"train.{ending}")
        write(new, tmp_path / f"new.{ending}")
        splits = load_splits(Config(dataset=tmp_path / f"train.{ending}"))
        np.testing.assert_array_equal(splits.train.x, reference.train.x, ending)
        np.testing.assert_array_equal(
            encoded(reference.input_type, tmp_path / f"new.{ending}"), expected, ending
        )


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    columns = {
        "balance": rng.integers(1000, 9000, 300),
        "branch": rng.choice(["007", "012"], 300),
        "overdue": rng.choice(["True", "False"], 300),
        "day": rng.choice(["2024-01-02", "2024-02-01", "2024-03-15"], 300),
    }
    return fitted(columns | {"label": rng.integers(2, size=300)})


HEADER = "balance,branch,overdue,day\n"


@pytest.mark.parametrize(
    "row",
    ["7200.0,7,1,2024-03-15 00:00:00", "7200,7.0,yes,15/03/2024", "7200, 007 ,TRUE,2024-03-15T01:00+01:00"],
)
def test_other_spellings_of_a_value_give_its_features(table, tmp_path, row):
    with warnings.catch_warnings(action="error"):
        found = from_csv(tmp_path, table, HEADER + row)
    np.testing.assert_array_equal(found, from_csv(tmp_path, table, HEADER + "7200,007,True,2024-03-15"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + '"7,200",007,True,2024-03-15', "row 2, column 'balance': '7,200' may hold a decimal mark"),
        (HEADER.replace(",", ";") + "48.250;007;True;2024-03-15", "thousands separator"),
        (HEADER + "45%,007,True,2024-03-15", "has a % sign"),
        (HEADER + "7200,007,True,01/02/2024", "day-first or month-first"),
        (HEADER + "7200,007,True,1710460800000", "is not a date"),
        (HEADER + "720000,007,True,2024-03-15\n" * 3, "3 of 3 values are far outside.*--allow_unusual"),
        (HEADER + "7.2,007,True,2024-03-15\n" * 3, "far outside"),
        (
            HEADER + "7200,x,True,2024-03-15\n" * 3,
            "'branch': 3 of 3 values are unseen categories, such as 'x'",
        ),
        (HEADER + ",007,True,2024-03-15\n" * 3, "'balance': 3 of 3 values are missing"),
    ],
)
def test_doubtful_new_rows_are_asked_about(table, tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        from_csv(tmp_path, table, text)


def test_a_few_unusual_values_are_counted_by_column(table, tmp_path):
    rows = "7200,007,True,2024-03-15\n" * 8 + "\n999999,x,,2024-03-15\n,,,\n,,,\n"
    with pytest.warns(UserWarning) as caught:
        assert len(from_csv(tmp_path, table, HEADER + rows)) == 9
    messages = "\n".join(str(warning.message) for warning in caught)
    for finding in (
        "'balance': 1 of 9 values are far",
        "'branch': 1 of 9 values are unseen",
        "'overdue': 1 of 9",
        "2 blank row",
    ):
        assert finding in messages


def test_a_category_named_na_is_not_a_missing_cell():
    table = fitted({"region": ["NA", "", "EU"] * 20, "label": [0, 1] * 30})
    assert sorted(table.features[0].categories) == ["(missing)", "eu", "na"]
    np.testing.assert_array_equal(*(encoded(table, {"region": [cell, "EU"]}) for cell in ("null", None)))


def test_dates_become_a_trend_and_calendar_features():
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(k) for k in range(400)]
    table = fitted({"day": days, "label": [0, 1] * 200})
    x = encoded(table, {"day": ["2024-01-06", "2024-07-06", "2024-07-07", "2026-07-04"]})
    saturday = 1 + table.features[0].parts.index("weekday_5")
    assert x[:, saturday].tolist() == [1, 1, 0, 1] and x[0, 0] < x[1, 0] < x[3, 0] == 1.5


def test_numbers_are_codes_if_the_flag_or_the_type_says_so():
    frame = pd.DataFrame({"store": np.arange(600) % 20 + 101, "label": np.arange(600) // 300})
    assert fitted(frame).features[0].kind == "number"
    assert (
        fitted(frame, categorical_columns="store").shape
        == fitted(frame.astype({"store": "category"})).shape
        == (20,)
    )


@pytest.mark.parametrize(("name", "step"), [("counter", 1), ("PassengerId", 17)])
def test_a_row_counter_is_left_out_and_a_leak_is_named(name, step):
    labels, noise = np.arange(400) // 200, np.random.default_rng(0).normal(size=400)
    with pytest.warns(UserWarning) as caught:
        table = fitted({name: 5001 + step * np.arange(400), "x": noise, "copy": 3 * labels, "label": labels})
    assert [feature.column for feature in table.features] == ["x", "copy"]
    assert [str(w.message)[:24] for w in caught] == ["These columns are IDs, r", "The column 'copy' alone "]


def test_test_rows_that_copy_training_rows_are_counted():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(100, size=(100, 4)), columns=list("abcd")).assign(
        label=rng.integers(2, size=100)
    )
    with pytest.warns(UserWarning, match="700 inputs are copies"):
        fitted(pd.concat([frame] * 8))
    with warnings.catch_warnings(action="error"):  # Few possible rows repeat by chance.
        fitted(pd.DataFrame(rng.integers(3, size=(500, 4)), columns=["a", "b", "c", "label"]))


def test_a_doubtful_target_is_asked_about():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "survived": rng.integers(2, size=400),
            "age": rng.integers(18, 60, 400),
            "class": rng.integers(3, size=400),
        }
    )
    with pytest.raises(ValueError, match="'class', 'survived', with --label_column"):
        fitted(frame)
    with pytest.warns(UserWarning, match="'age' looks like a quantity"):
        fitted(frame, label_column="age")


@pytest.mark.filterwarnings("ignore:These columns", "ignore:The validation set")
def test_a_run_says_what_it_read_and_serves_only_what_it_can_check(tmp_path, capsys):
    frame = pd.DataFrame(tiny.loans(300)).drop(columns=["w", "customer"])
    run = adacal_jax.train(tiny.config(workdir=tmp_path / "run", progress=True, method="standard"), frame)
    said = capsys.readouterr().err
    assert "Target: 'outcome'" in said and "number: 'income'; category: 'region'" in said
    np.testing.assert_array_equal(run.predict(run.inputs(frame)[:5]), run.predict(frame)[:5])
    with pytest.raises(ValueError, match="Pass a DataFrame"):
        run.predict(np.ones((3, run.inputs(frame).shape[1])))

    new = frame[:4].assign(income=9e9, account=[123456789012, np.nan, 1, 2])
    new.to_parquet(tmp_path / "new.parquet")
    flags = [f"--workdir={run.workdir}", f"--input={tmp_path}/new.parquet", f"--output={tmp_path}/out.csv"]
    with pytest.raises(ValueError, match="--allow_unusual"):
        predict.main(flags)
    assert not (tmp_path / "out.csv").exists()
    with pytest.warns(UserWarning, match="4 of 4 values are far outside"):
        predict.main([*flags, "--allow_unusual"])
    assert tiny.read_csv(tmp_path / "out.csv")["account"] == ["123456789012", "", "1", "2"]
