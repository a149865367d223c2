"""Writing a sweep's tables, plots and HTML report, using only its run folders."""

import re
from collections.abc import Iterator
from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.claim import claim
from adacal_jax._io.files import atomic, refuse_to_replace, write_text
from adacal_jax.reporting.rendering.ownership import is_our_page
from adacal_jax.reporting.rendering.page import Picture, render
from adacal_jax.runs import metadata
from adacal_jax.runs.sweeps import figures
from adacal_jax.runs.sweeps.across_seeds import ensemble
from adacal_jax.runs.sweeps.layout import Column, arrange
from adacal_jax.runs.sweeps.records import read_record, records_to_csv
from adacal_jax.runs.sweeps.table import SweepTable
from adacal_jax.runs.sweeps.tables import all_tables, difference_table, is_thesis

_OUR_FILES = re.compile(
    r"(main(_\d+)?|table_5_\d|scaling|shift|grid|differences)\.(md|csv|tex)|figure_\d_\d_column\d+\.png"
)


def refuse_foreign_tables(workdir: Path) -> None:
    """Raises `UserError` if the report would overwrite files that a sweep did not write.

    A sweep writes `runs.csv` first, so that file marks the others as the sweep's.
    """
    runs, page = workdir / "runs.csv", workdir / file_names.REPORT
    if not (runs.is_file() and runs.read_bytes().startswith(b"method,variant,seed,status,")):
        refuse_to_replace([runs, page, workdir / "tables"], "workdir")
    elif not is_our_page(page):
        refuse_to_replace([page], "workdir")


def _with_ensembles(columns: dict[str, Column], workdir: Path) -> dict[str, Column]:
    def ensembles(column: Column) -> Column:
        return {record.row: [record] for records in column.values() if (record := ensemble(workdir, records))}

    return {title: column | ensembles(column) for title, column in columns.items()}


def _pictures(columns: dict[str, Column], workdir: Path) -> Iterator[Picture]:
    for number, (title, column) in enumerate(columns.items(), 1):
        for name, caption, figure in (
            ("5_1", "Reliability on test, lowest seed", figures.reliability_grid(column, workdir)),
            ("1_2", "The smoothing factor, means over seeds", figures.smoothing_curve(column)),
        ):
            if figure is not None:
                numbered = f"Figure {name.replace('_', '.')}: " if is_thesis(column) else ""
                yield Picture.of(f"figure_{name}_column{number}", f"{numbered}{caption}. {title}.", figure)


def _titled_markdown(table: SweepTable) -> str:
    return f"{table.title}\n\n{table.markdown()}"


def _write_files(output: Path, tables: list[SweepTable], pictures: list[Picture]) -> None:
    contents = {f"{picture.name}.png": picture.png for picture in pictures}
    for table in tables:
        texts = {"md": _titled_markdown(table), "csv": table.csv(), "tex": table.latex()}
        contents |= {f"{table.name}.{ending}": text.encode() for ending, text in texts.items()}
    output.mkdir(exist_ok=True)
    for path in output.iterdir():
        if _OUR_FILES.fullmatch(path.name) and path.name not in contents:  # Left over from removed runs.
            path.unlink()
    for name, content in contents.items():
        with atomic(output / name) as file:
            file.write(content)


def write_sweep_report(workdir: Path) -> dict[str, str]:
    """Writes `report.html`, `runs.csv` and `tables/`, and returns each table as Markdown, by name."""
    metadata.run_folders(workdir)
    with claim(workdir, ".tables", wait=True):  # So the last writer sees every finished run.
        folders = metadata.run_folders(workdir)
        records = list(map(read_record, folders))
        write_text(workdir / "runs.csv", records_to_csv(records))
        columns = arrange(records)
        tables = [*all_tables(_with_ensembles(columns, workdir)), difference_table(columns, workdir)]
        tables = [table for table in tables if table.rows]
        pictures = list(_pictures(columns, workdir))
        _write_files(workdir / "tables", tables, pictures)
        page = render(
            "sweep.html",
            title=f"Results of {workdir.resolve().name}",
            tables=tables,
            pictures=pictures,
            failures={
                folder.name: failure["error"]
                for folder in folders
                if (failure := metadata.read_failure(folder))
            },
            setups={title: next(iter(column.values()))[0].setup for title, column in columns.items()},
            has_thesis=any(map(is_thesis, columns.values())),
        )
        write_text(workdir / file_names.REPORT, page)
    return {table.name: _titled_markdown(table) for table in tables}
