"""A sweep's tables, figures and page, from its run folders alone."""

import json
from pathlib import Path

from adacal_jax.claim import claim
from adacal_jax.files import atomic, write_text
from adacal_jax.reporting import run_files
from adacal_jax.reporting.page import Picture, render
from adacal_jax.reporting.sweeps import figures
from adacal_jax.reporting.sweeps.layout import arrange
from adacal_jax.reporting.sweeps.records import read_record, records_to_csv
from adacal_jax.reporting.sweeps.tables import all_tables


def write_sweep_report(workdir: Path) -> str:
    """Writes `report.html`, `runs.csv` and `tables/`, and returns the table of ECE as Markdown."""
    run_files.run_folders(workdir)
    with claim(workdir, ".tables", wait=True):  # The last to write has then seen every finished run.
        records = [read_record(folder) for folder in run_files.run_folders(workdir)]
        tables, columns, output = list(all_tables(records)), arrange(records), workdir / "tables"
        output.mkdir(exist_ok=True)
        for table in tables:
            for ending, text in (
                ("md", f"{table.title}\n\n{table.markdown()}"),
                ("csv", table.csv()),
                ("tex", table.latex()),
            ):
                write_text(output / f"{table.name}.{ending}", text)
        pictures = []
        for number, (title, column) in enumerate(columns.items(), 1):
            for name, caption, figure in (
                (
                    "figure_5_1",
                    "Figure 5.1: reliability on test, lowest seed",
                    figures.reliability_grid(column, workdir),
                ),
                (
                    "figure_1_2",
                    "Figure 1.2: the smoothing factor, means over seeds",
                    figures.smoothing_curve(column),
                ),
            ):
                if figure is not None:
                    pictures.append(Picture.of(f"{name}_column{number}", f"{caption}. {title}.", figure))
        for stale in output.glob("figure_*_column*.png"):
            stale.unlink()
        for picture in pictures:
            with atomic(output / f"{picture.name}.png") as file:
                file.write(picture.png)
        failures = {
            path.parent.name: json.loads(path.read_bytes())["error"]
            for path in sorted(workdir.glob(f"*/{run_files.FAILURE}"))
        }
        setups = {title: next(iter(column.values()))[0].setup for title, column in columns.items()}
        page = render(
            "sweep.html",
            title=f"Sweep {workdir.resolve().name}",
            tables=tables,
            pictures=pictures,
            failures=failures,
            setups=setups,
        )
        write_text(workdir / "runs.csv", records_to_csv(records))
        write_text(workdir / run_files.REPORT, page)
    return next(f"{table.title}\n\n{table.markdown()}" for table in tables if table.name == "table_5_2")
