"""From `Results` to the pictures and the page."""

from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.files import atomic, write_text
from adacal_jax.analysis.results import Results
from adacal_jax.reporting import sections, summary
from adacal_jax.reporting.ownership import PICTURES, is_our_picture


def render_report(output: Path, results: Results) -> None:
    # Here, so that a process that draws nothing does not wait for matplotlib.
    from adacal_jax.reporting.page import render
    from adacal_jax.reporting.pictures import all_pictures

    pictures = {picture.name: picture for picture in all_pictures(results)}
    saved = results.to_json()
    for name in PICTURES:
        path = output / f"{name}.png"
        if name in pictures:
            with atomic(path) as file:
                file.write(pictures[name].png)
        elif is_our_picture(path, output / file_names.REPORT):  # Of an earlier report, on other data.
            path.unlink()
    is_run = results.run is not None
    page = render(
        "report.html",
        title=f"Calibration of {results.predictions.name}",
        results=saved,
        advice=summary.advice(saved, is_run),
        summaries=summary.summaries(saved, is_run),
        sections=sections.all_sections(saved),
        pictures=pictures,
        settings=results.run.settings if results.run else {},
    )
    write_text(output / file_names.REPORT, page)
