"""`calibrator.json` of format 1."""

from adacal_jax._io.files import Json


def upgrade_calibrator(content: Json) -> Json:
    """Returns a calibrator of any format as the current format has it."""
    return {"multilabel": False, "rule": None} | content if content["format_version"] == 1 else content
