"""Run folders of formats 1 to 3."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from adacal_jax._io.files import Json

# The `DataOptions` that reproduce how format 1 read and split its data, so that its runs can resume.
FORMAT_1_READ_OPTIONS: Json = {
    "largest_val_share": 0.1,
    "follow_links": False,
    "draft": False,
    "high_byte": True,
    "shrink_large": False,
    "upright_size": False,
}


def _upgrade_feature(feature: Json) -> Json:
    """Converts the record of one column of a table from format 2 to the current format.

    The current format adds statistics for flagging unusual inputs: the usual range, `low` to `high`, and
    `usual_shares`, the fractions of training rows that were missing, of an unseen category, or out of range
    ("far"). Format 2 stored none of these, so the constants below are lenient guesses.
    """
    if (categories := feature["categories"]) is not None:
        shares = {
            "missing": 0.5 if "(missing)" in categories else 0.0,
            "unseen": 0.5 if len(categories) == 100 else 0.0,  # Only the commonest 100 are kept.
        }
        return {
            "type": "category",
            "column": feature["column"],
            "categories": categories,
            "usual_shares": shares,
        }
    centre, spread = feature["centre"], feature["spread"]
    return {name: value for name, value in feature.items() if name != "categories"} | {
        "type": "number",
        "low": centre - 10 * spread,
        "high": centre + 10 * spread,
        "has_percent_signs": abs(centre) + spread <= 1.5,  # Values within about ±1 may have been "45%".
        "usual_shares": {"missing": 0.5 if feature["has_gaps"] else 0.0, "far": 0.02},
    }


def _with_input_type(data: Json) -> Json:
    """Upgrades a `data` record of format 1 or 2, whose input type must be inferred from its other fields."""
    old_preprocessing = data.get("preprocessing", {})
    if "features" in old_preprocessing:  # One for each column of a table.
        return data | {
            "input_type": "table",
            "preprocessing": {"features": list(map(_upgrade_feature, old_preprocessing["features"]))},
            "read_options": data["read_options"] | {"infer_types": False},
        }
    if "images" in old_preprocessing:
        images = dict(old_preprocessing["images"])
        uses_old_decoder = images.pop("first_release")  # This one flag has since become two options.
        decoder_options = {
            "draft": not uses_old_decoder,  # Decode large JPEGs at a reduced size.
            "high_byte": uses_old_decoder,  # Reduce 16-bit pixels to their high byte.
        }
        data = data | {"preprocessing": {"images": images | decoder_options}}
    return data | {"input_type": "images" if len(data["input_shape"]) in (2, 3) else "array"}


def upgrade_data(description: Mapping[str, Any]) -> Json:
    """Returns the `data` record of a `config.json` of any format, as the current format has it."""
    data, version = dict(description["data"]), description["format_version"]
    if version > 3:  # The current format.
        return data
    # A run of format 2 or 3 has the flag "first_release" if it read its data as format 1 did.
    reads_as_format_1 = version == 1 or data.pop("first_release", False)
    options = FORMAT_1_READ_OPTIONS if reads_as_format_1 else data.get("read_options", {})
    # These formats did not keep duplicate rows in the same split. Leave that off, to reproduce their splits.
    data["read_options"] = options | {"group_copies": False}
    records_input_type = version == 3
    return data if records_input_type else _with_input_type(data)


def renamed_method(name: str) -> str:
    """Up to format 3, `adacal` was the recipe that is now `averaged_mix`."""
    return re.sub(r"\badacal\b", "averaged_mix", name)


def stored_method(description: Mapping[str, Any]) -> str:
    """Returns today's name for the method that a run was trained with."""
    name = description["config"]["method"]
    return renamed_method(name) if description.get("format_version", 1) < 4 else name


def upgrade_checkpoint(
    arrays: dict[str, np.ndarray], initial: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Returns a checkpoint of any format under the current names.

    Up to format 3, names may contain the method "adacal", which is now "averaged_mix". Format 1 also lacks
    the random key, and stores SGD's momentum instead of an optax state.

    Args:
      arrays: the stored checkpoint.
      initial: the same run's state before its first step, which supplies the key and the current names.
    """
    # The checkpoint uses the old method name if some array is recognised only after renaming.
    if any(name not in initial and renamed_method(name) in initial for name in arrays):
        # Rename the method in the arrays' names, and in the history, which is JSON text stored as bytes.
        history = renamed_method(arrays["history"].tobytes().decode())
        arrays = {renamed_method(name): x for name, x in arrays.items()} | {
            "history": np.frombuffer(history.encode(), np.uint8)
        }
    if "state:key" in arrays:  # Format 2 or later.
        return arrays
    added = {"state:key": initial["state:key"]}
    for name in initial:
        if name.startswith("state:opt_state:"):
            if ":trace:" in name:  # optax names a parameter's momentum "...:trace:PARAMETER".
                added[name] = arrays["state:momentum:" + name.split(":trace:", maxsplit=1)[1]]
            else:  # The rest of SGD's state is a count of steps.
                added[name] = arrays["state:step"]
    return arrays | added
