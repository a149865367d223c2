"""From `Results` to the pictures and the page."""

from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.files import atomic, write_text
from adacal_jax.reporting.rendering import sections, summary
from adacal_jax.reporting.rendering.by_task import metric_tables
from adacal_jax.reporting.rendering.decision_sections import decision_sections
from adacal_jax.reporting.rendering.ownership import PICTURES, is_our_picture
from adacal_jax.reporting.results import Analysis


def render_report(output: Path, results: Analysis) -> None:
    """Writes the plots and `report.html` into `output`, and removes an earlier report's stale plots."""
    # Imported late, so that a process that draws nothing does not wait for matplotlib.
    from adacal_jax.reporting.rendering.page import render
    from adacal_jax.reporting.rendering.pictures import all_pictures

    pictures = {picture.name: picture for picture in all_pictures(results)}
    for name in PICTURES:
        path = output / f"{name}.png"
        if name in pictures:
            with atomic(path) as file:
                file.write(pictures[name].png)
        elif is_our_picture(path, output / file_names.REPORT):  # Left by an earlier report.
            path.unlink()
    is_run = results.run is not None
    page = render(
        "report.html",
        title=f"Calibration of {results.scored['raw'].predictions.name}",
        results=results,
        findings=summary.findings(results, is_run),
        instructions=summary.instructions(results, is_run),
        decisions=decision_sections(results),
        summaries=metric_tables(results, is_run),
        sections=sections.all_sections(results),
        pictures=pictures,
        settings=results.run.settings if results.run else {},
    )
    write_text(output / file_names.REPORT, page)
