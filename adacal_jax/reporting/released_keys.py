"""Converts between `Results`, as a dict of JSON types, and the flat keys of the released `results.json`.

A variant is a version of the predictions: "raw", "temperature", "platt" or "calibrated". `Results` nests
them under `variants`, and the file names them by a suffix, as in `test_scaled` or `binary_calibrated`.
"""

from adacal_jax._io.files import Json

FORMAT_VERSION = 1
# For each variant, the released key of its `Fit`.
_FIT_KEYS = {"temperature": "scaling", "platt": "platt", "calibrated": "calibrator"}
_SAME_KEYS = (
    "task",
    "num_bins",
    "reading",
    "verdict",
    "strength",
    "base_rate",
    "segments",
    "comparison",
    "shift",
    "notes",
    "classes",
    "calibrated_verdict",
    "calibrated_classes",
    "confusion",
    "decision",
)


def _suffixes(tested: str) -> tuple[dict[str, str], dict[str, str]]:
    """Returns two maps from suffix to variant: for the top-label keys, and for the `binary` keys.

    `tested` is the variant that the verdict is about, whose keys have no suffix.
    """
    shared = {"": tested, "_calibrated": "calibrated"}
    if tested != "raw":
        shared["_unscaled"] = "raw"
    return shared | {"_scaled": "temperature"}, shared | {"_scaled": "platt", "_tempered": "temperature"}


def to_released_keys(results: Json) -> Json:
    """Returns the content of `results.json`, in which the nested `variants` become flat keys."""
    variants = results["variants"]
    saved = {"format_version": FORMAT_VERSION, **{key: results[key] for key in _SAME_KEYS}}
    # These keys are always present, and null if nothing was fitted.
    saved |= dict.fromkeys(("temperature", "calibrator", "test_scaled", "test_calibrated"))
    # Each variant's keys get a suffix. Those of the variant that the verdict is about, "tested", get none.
    top_label_suffixes, binary_suffixes = _suffixes(results["tested"])
    for suffix, variant in top_label_suffixes.items():
        if variant in variants:
            saved |= {  # For example, "test_calibrated".
                f"test{suffix}": variants[variant]["top_label"]["values"],
                f"intervals{suffix}": variants[variant]["top_label"]["intervals"],
                f"floors{suffix}": variants[variant]["top_label"]["floors"],
            }
    for suffix, variant in binary_suffixes.items():
        if variant in variants and variants[variant]["binary"]:
            saved |= {
                f"binary{suffix}": variants[variant]["binary"],
                "positive_label": results["positive_label"],
            }
    # The fit of "temperature" goes under "scaling", "platt" under "platt", "calibrated" under "calibrator".
    for variant, fit_key in _FIT_KEYS.items():
        if variant in variants:
            fit = variants[variant]["fit"]
            fields = (
                ("method", "candidates", "segment_columns") if variant == "calibrated" else ("converged",)
            )
            saved[fit_key] = {field: fit[field] for field in (*fields, "fitted_on", "helped", "text")}
            if variant == "temperature":  # Its one parameter, the temperature, is a top-level key.
                saved.update(fit["parameters"])
            else:
                saved[fit_key].update(fit["parameters"])
    return saved | {"conformal": results["guarantees"]}


def from_released_keys(saved: Json) -> Json:
    """Gathers the flat keys of `results.json` into `variants`, apart from "platt", which nothing reads."""
    # `tested` is the variant that the verdict is about, whose keys have no suffix. It is the raw predictions,
    # unless the file has those under "_unscaled".
    tested = "temperature" if "test_unscaled" in saved else "raw"
    # There are two maps because "_scaled" means temperature scaling in "test_scaled", but Platt scaling in
    # "binary_scaled".
    top_label_suffixes, binary_suffixes = _suffixes(tested)
    variants: Json = {}
    for suffix, variant in top_label_suffixes.items():
        if saved.get(f"test{suffix}"):  # For example, "test_calibrated".
            variants[variant] = {
                "top_label": {
                    "values": saved[f"test{suffix}"],
                    "intervals": saved.get(f"intervals{suffix}"),
                    "floors": saved.get(f"floors{suffix}"),
                }
            }
    for suffix, variant in binary_suffixes.items():
        if variant in variants and saved.get(f"binary{suffix}"):
            variants[variant]["binary"] = saved[f"binary{suffix}"]
    for variant, fit_key in _FIT_KEYS.items():  # For example, the fit of "temperature" is under "scaling".
        if variant in variants and (saved_fit := saved.get(fit_key)):
            parameters = {"temperature": saved["temperature"]} if variant == "temperature" else {}
            # Only a calibrator's fit records a "method", which then overrides this one.
            variants[variant]["fit"] = {"method": variant, "parameters": parameters, **saved_fit}
    # Infer the task. If the file records one, `**saved` below overrides this.
    if "binary" in saved:
        task = "binary"
    elif "nll" in saved["test"]:
        task = "multiclass"
    else:
        task = "top_label"
    return {
        "task": task,
        **saved,
        "variants": variants,
        "tested": tested,
        "guarantees": saved.get("conformal"),
    }
