"""Tables as other programs save them, and tables past the limits."""

import gzip
import subprocess
import sys
import uuid
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from adacal_jax import Config, predict
from adacal_jax._io.tables import workbook
from adacal_jax._io.tables.opening import open_table
from adacal_jax._io.tables.table import Dialect
from adacal_jax._io.tables.typed import open_frame
from adacal_jax._io.tables.writing import write_table
from adacal_jax.data.tables import loader as tabular
from adacal_jax.predictions import columns
from adacal_jax.predictions.files import read_file
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.tables import from_table
from adacal_jax.runs.datasets import load_splits

SCORES, LABELS = tiny.scores(0, 120)
FRAME = pd.DataFrame({"label": LABELS, "score": SCORES})


def assert_read(predictions):
    order = np.argsort(predictions.test.values[:, 1])
    np.testing.assert_allclose(predictions.test.values[order, 1], np.sort(SCORES))
    np.testing.assert_array_equal(predictions.test.labels[order], LABELS[np.argsort(SCORES)])


def test_uuids_and_intervals_are_read(tmp_path):
    keys = [uuid.UUID(int=k << 100 | 255) for k in range(120)]
    pq.write_table(
        pa.table({"label": LABELS, "score": SCORES, "id": pa.array([x.bytes for x in keys], pa.uuid())}),
        tmp_path / "t.parquet",
    )
    assert read_file(tmp_path / "t.parquet", ReadOptions()).test.ids[1] == str(keys[1])
    frame = FRAME.assign(id=keys, band=pd.cut(SCORES, [0, 0.3, 1]))
    found = from_table(open_frame(frame, "frame"), "frame", ReadOptions(segment_columns=["band"]))
    assert_read(found)
    assert set(found.test.segments["band"]) == {"(0.0, 0.3]", "(0.3, 1.0]"}


def test_parquet_by_other_names_and_in_parts(tmp_path, evaluate):
    FRAME.to_parquet(tmp_path / "t.parquet.gzip", compression="gzip")
    FRAME.assign(day=np.arange(120) % 3).to_parquet(tmp_path / "parts", partition_cols=["day"])
    (tmp_path / "parts/_SUCCESS").touch()
    assert_read(read_file(tmp_path / "t.parquet.gzip", ReadOptions()))
    results = evaluate(tmp_path / "parts", "--segment_columns=day", page=False)
    assert [row["count"] for row in results["segments"]["day"].values()] == [40, 40, 40]
    assert len(load_splits(Config(dataset=tmp_path / "parts")).test.y) == 24


def test_a_column_of_lists_is_a_column_per_class(tmp_path, evaluate):
    path = tmp_path / "t.parquet"
    pd.DataFrame({"label": LABELS, "probs": list(np.column_stack([1 - SCORES, SCORES]))}).to_parquet(path)
    assert_read(read_file(path, ReadOptions()))
    evaluate(path, "--calibrator=identity", page=False)
    predict.main(
        [f"--calibrator={tmp_path}/out/calibrator.json", f"--input={path}", f"--output={tmp_path}/p.npy"]
    )
    np.testing.assert_allclose(np.load(tmp_path / "p.npy")[:, 1], SCORES)


def test_a_csv_with_another_extension_trains(tmp_path):
    FRAME.to_csv(tmp_path / "adult.data", index=False)
    assert load_splits(Config(dataset=tmp_path / "adult.data")).input_type.shape == (1,)


def sheet(path, third_column, merge=()):
    book = openpyxl.Workbook()
    for row in [
        ("label", "score", "extra"),
        *zip(LABELS.tolist(), SCORES.tolist(), third_column, strict=True),
    ]:
        book.active.append(row)
    for cells in merge:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_a_merged_cell_fills_its_range(tmp_path):
    path = sheet(tmp_path / "t.xlsx", ["north"] * 50 + ["south"] * 70, ["C2:C51", "C52:C121"])
    found = read_file(path, ReadOptions(segment_columns=["extra"])).test.segments["extra"]
    assert found.tolist() == ["north"] * 50 + ["south"] * 70


@pytest.mark.parametrize(("cell", "cause"), [("#DIV/0!", "the error #DIV/0!"), ("=B2*2", "never computed")])
def test_a_formula_without_a_value_is_named_if_its_column_is_used(tmp_path, cell, cause):
    path = sheet(tmp_path / "t.xlsx", [1.5] * 3 + [cell] * 117)
    with pytest.raises(ValueError, match=f"row 5, column 'extra' .*{cause}"):
        load_splits(Config(dataset=path))
    assert load_splits(Config(dataset=path, ignore_columns="extra")).input_type.shape == (1,)
    assert_read(read_file(path, ReadOptions()))


def test_a_parquet_file_with_a_garbled_name_is_called_damaged(tmp_path):
    pq.write_table(pa.Table.from_pandas(FRAME), path := tmp_path / "t.parquet", store_schema=False)
    path.write_bytes(path.read_bytes().replace(b"label", b"la\xffel"))
    with pytest.raises(ValueError, match="is damaged"):
        read_file(path, ReadOptions())


@pytest.mark.parametrize(("rows", "cause"), [(20_000, "too much text"), (3000, "too long for a name")])
def test_a_repeated_long_cell_is_refused(tmp_path, rows, cause):
    site = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["x" * 100_000])
    table = pa.table({"label": np.arange(rows) % 2, "score": np.full(rows, 0.4), "site": site})
    pq.write_table(table, tmp_path / "t.parquet", store_schema=False)
    with pytest.raises(ValueError, match=cause):
        read_file(tmp_path / "t.parquet", ReadOptions(segment_columns=["site"]))


def test_a_compressed_table_past_the_limit_is_refused_before_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(tabular, "_MAX_ROWS", 1000)
    (tmp_path / "t.csv.gz").write_bytes(
        gzip.compress(b"x,label\n" + b"1,0\n2,1\n" * 2_000_000 + b"1,2,3,4\n")
    )
    with pytest.raises(ValueError, match="too large to train on"):
        load_splits(Config(dataset=tmp_path / "t.csv.gz"))


def test_a_workbook_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "_MAX_UNPACKED_BYTES", 1_000_000)
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", "<row/>" * 200_000)
    with pytest.raises(ValueError, match="unpacks to 1 MB"):
        read_file(tmp_path / "t.xlsx", ReadOptions())


def test_finding_the_columns_takes_work_in_proportion_to_their_number(tmp_path, monkeypatch):
    calls, named = [], columns._Finder.named_like
    monkeypatch.setattr(
        columns._Finder, "named_like", lambda *args, **kw: calls.append(1) or named(*args, **kw)
    )
    tiny.write_csv(
        tmp_path / "t.csv", {"label": np.arange(20)} | {f"c{k}": [0.001] * 20 for k in range(1000)}
    )
    assert read_file(tmp_path / "t.csv", ReadOptions()).test.values.shape == (20, 1000)
    assert len(calls) < 20


def test_a_line_of_spaces_is_not_a_row_but_a_line_of_empty_cells_is(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n   \n,\n3,4\n")
    blocks = open_table(tmp_path / "rows.csv", Dialect()).blocks_with_blanks()
    assert [cell for block in blocks for cell in block.columns[0].to_pylist()] == ["1", "", "3"]


@pytest.mark.parametrize(("name", "start"), [("T.JSONL.GZ", b'{"p": 0.5'), ("T.TSV.GZ", b"p\tq")])
def test_an_upper_case_extension_names_the_same_format(tmp_path, name, start):
    write_table(tmp_path / name, ["p", "q"], [[pa.array([0.5, 0.25]), pa.array(["a", "b"])]])
    assert gzip.decompress((tmp_path / name).read_bytes()).startswith(start)
    assert open_table(tmp_path / name, Dialect()).sample == [["0.5", "a"], ["0.25", "b"]]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_rows_keep_their_line_numbers_below_empty_lines_and_multi_line_cells(tmp_path, newline):
    lines = ["a,b", "1,x", "", '2,"y', "", 'z"', "  ", ",", "", "3,w", ",", ""]
    (tmp_path / "rows.csv").write_text(newline.join(lines) + newline, newline="")
    table = open_table(tmp_path / "rows.csv", Dialect())
    blocks = list(table.blocks_with_blanks())
    assert np.concatenate([block.line_numbers for block in blocks]).tolist() == [2, 4, 8, 10]
    assert [cell for block in blocks for cell in block.columns[0].to_pylist()] == ["1", "2", "", "3"]
    assert table.num_blank_rows == 1


def test_a_row_with_too_many_cells_is_named_by_its_line_below_a_multi_line_cell(tmp_path):
    lines = ["a,b", *["1,x"] * 300, '2,"y', 'z"', "3,w,surplus"]
    (tmp_path / "rows.csv").write_text("\n".join(lines) + "\n")
    with pytest.raises(ValueError, match=f"row {len(lines)} has 3 cells"):
        list(open_table(tmp_path / "rows.csv", Dialect()).blocks())


READ_AND_EXIT = """
import os, pathlib, sys
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
from adacal_jax._io.tables.opening import open_table
from adacal_jax._io.tables.table import Dialect
table = open_table(pathlib.Path(sys.argv[1]), Dialect())
sys.setswitchinterval(10)  # Keeps Arrow's threads waiting for the GIL until Python exits.
next(table.blocks())
sum(range(300_000))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It pins the process to one core.")
def test_a_program_that_exits_right_after_reading_a_csv_does_not_abort(tmp_path):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    for _ in range(6):  # It is a race.
        assert subprocess.run([sys.executable, "-c", READ_AND_EXIT, tmp_path / "t.csv"]).returncode == 0
