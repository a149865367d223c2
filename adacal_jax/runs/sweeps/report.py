"""Writing a sweep's tables, plots and HTML report, using only its run folders.

A `Column` holds the runs that share a dataset, a model and other settings (a setup). It maps the label of
each row, a method, to a `Record` for each of its seeds.
"""

from collections.abc import Iterator
from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.claim import lock_folder
from adacal_jax._io.outputs import OutputFolder
from adacal_jax.errors import unknown
from adacal_jax.reporting.rendering.page import Picture, render
from adacal_jax.runs import metadata
from adacal_jax.runs.sweeps import figures
from adacal_jax.runs.sweeps.across_seeds import ensemble
from adacal_jax.runs.sweeps.layout import Column, arrange, row_order
from adacal_jax.runs.sweeps.records import read_record, records_to_csv
from adacal_jax.runs.sweeps.table import SweepTable
from adacal_jax.runs.sweeps.tables import all_tables, difference_table, is_thesis


def sweep_folder(workdir: Path) -> OutputFolder:
    """Returns the files of a sweep's report and tables, which are replaced together."""
    return OutputFolder(workdir, "sweep", "workdir")


def _ensemble_rows(column: Column, workdir: Path) -> Column:
    """Returns a row for the ensemble of each method that has two or more seeds."""
    return {
        record.row_label: [record] for records in column.values() if (record := ensemble(workdir, records))
    }


def _pictures(columns: dict[str, Column], workdir: Path) -> Iterator[Picture]:
    """Yields each column's plots.

    Files are numbered as the thesis's figures are. So are captions, if the runs follow the thesis's protocol.
    """
    for column_number, (title, column) in enumerate(columns.items(), 1):
        for figure_number, caption, figure in (
            ("5_1", "Reliability on test, lowest seed", figures.reliability_grid(column, workdir)),
            ("1_2", "The smoothing factor, means over seeds", figures.smoothing_curve(column)),
        ):
            if figure is not None:
                prefix = f"Figure {figure_number.replace('_', '.')}: " if is_thesis(column) else ""
                yield Picture.of(
                    f"figure_{figure_number}_column{column_number}", f"{prefix}{caption}. {title}.", figure
                )


def _titled_markdown(table: SweepTable) -> str:
    return f"{table.title}\n\n{table.markdown()}"


def _table_files(tables: list[SweepTable], pictures: list[Picture]) -> dict[str, str | bytes]:
    files: dict[str, str | bytes] = {f"tables/{picture.name}.png": picture.png for picture in pictures}
    for table in tables:
        texts = {"md": _titled_markdown(table), "csv": table.csv(), "tex": table.latex()}
        files |= {f"tables/{table.name}.{extension}": text for extension, text in texts.items()}
    return files


def write_sweep_report(workdir: Path, baseline: str | None = None) -> dict[str, str]:
    """Writes `report.html`, `runs.csv` and `tables/`, and returns each table as Markdown, by name."""
    # Take a lock, so that processes write in turn and the last one sees every finished run.
    with lock_folder(workdir, name=".tables", wait=True):
        folders = metadata.run_folders(workdir)
        records = list(map(read_record, folders))
        columns = arrange(records)
        if baseline and baseline not in (rows := row_order(columns)):
            raise unknown("baseline", baseline, rows)
        with_ensembles = {
            title: column | _ensemble_rows(column, workdir) for title, column in columns.items()
        }
        tables = [*all_tables(with_ensembles), difference_table(columns, workdir, baseline)]
        tables = [table for table in tables if table.rows]
        pictures = list(_pictures(columns, workdir))
        first_rows = {title: next(iter(column.values())) for title, column in columns.items()}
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
            setups={title: runs[0].setup for title, runs in first_rows.items()},  # A column's runs share it.
            # Whether any column follows the protocol of Pearce's thesis, whose results are then quoted.
            has_thesis=any(map(is_thesis, columns.values())),
        )
        files = {file_names.RUNS: records_to_csv(records), file_names.REPORT: page}
        sweep_folder(workdir).replace(_table_files(tables, pictures) | files)
    return {table.name: _titled_markdown(table) for table in tables}
