"""From `Results` to the pictures and the page."""

from adacal_jax._io import file_names
from adacal_jax.reporting.rendering import sections, summary
from adacal_jax.reporting.rendering.by_task import metric_tables
from adacal_jax.reporting.rendering.decision_sections import decision_sections, decision_table
from adacal_jax.reporting.results import Analysis


def drawn_files(results: Analysis) -> dict[str, str | bytes]:
    """Returns the content of `report.html` and of its plots, by their file names."""
    # Imported late, so that a process that draws nothing does not wait for matplotlib.
    from adacal_jax.reporting.rendering.page import render
    from adacal_jax.reporting.rendering.pictures import all_pictures

    pictures = {picture.name: picture for picture in all_pictures(results)}
    is_run = results.run is not None
    predictions = results.scored["raw"].predictions
    # The title names the column of scores, if there is only one.
    column = f"{predictions.columns[0]} in " if len(predictions.columns) == 1 else ""
    page = render(
        "report.html",
        title=f"Calibration of {column}{predictions.name}",
        results=results,
        findings=summary.findings(results),
        outcomes=decision_table(results),
        details=summary.details(results),
        instructions=summary.instructions(results, is_run),
        decisions=decision_sections(results),
        summaries=metric_tables(results, is_run),
        sections=sections.all_sections(results),
        pictures=pictures,
        settings=results.run.settings if results.run else {},
    )
    return {file_names.REPORT: page, **{f"{name}.png": picture.png for name, picture in pictures.items()}}
