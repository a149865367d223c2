"""Converts between `Results`, as a dict of JSON types, and the flat keys of the released `results.json`.

A variant is a version of the predictions: "raw", "temperature", "platt" or "calibrated". `Results` nests
them under `variants`, and the file names them by a suffix, as in `test_scaled` or `binary_calibrated`.
"""

from adacal_jax._io.files import Json

FORMAT_VERSION = 1
# The released key of each field of `MetricSet`.
_METRIC_KEYS = {"test": "values", "intervals": "intervals", "floors": "floors"}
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
    top_label_suffixes, binary_suffixes = _suffixes(results["tested"])
    # For example, `variants["calibrated"]["top_label"]["values"]` becomes the key "test_calibrated".
    for suffix, name in top_label_suffixes.items():
        if name in variants:
            saved |= {key + suffix: variants[name]["top_label"][field] for key, field in _METRIC_KEYS.items()}
    for suffix, name in binary_suffixes.items():
        if name in variants and variants[name]["binary"]:
            saved |= {
                f"binary{suffix}": variants[name]["binary"],
                "positive_label": results["positive_label"],
            }
    # Each variant's fit gets a key of its own: "scaling", "platt" or "calibrator".
    for name in [name for name in _FIT_KEYS if name in variants]:
        fit = variants[name]["fit"]
        fields = ("method", "candidates", "segment_columns") if name == "calibrated" else ("converged",)
        saved[_FIT_KEYS[name]] = {key: fit[key] for key in (*fields, "fitted_on", "helped", "text")}
        if name == "temperature":  # The temperature itself is a top-level key.
            saved.update(fit["parameters"])
        else:
            saved[_FIT_KEYS[name]].update(fit["parameters"])
    return saved | {"conformal": results["guarantees"]}


def from_released_keys(saved: Json) -> Json:
    """Gathers the flat keys of `results.json` into `variants`, apart from "platt", which nothing reads."""
    # The keys without a suffix hold the raw predictions, unless those are under "_unscaled".
    tested = "temperature" if "test_unscaled" in saved else "raw"
    top_label_suffixes, binary_suffixes = _suffixes(tested)
    variants: Json = {}
    # For example, the key "test_calibrated" becomes `variants["calibrated"]["top_label"]["values"]`.
    for suffix, name in top_label_suffixes.items():
        if saved.get(f"test{suffix}"):
            variants[name] = {
                "top_label": {field: saved.get(key + suffix) for key, field in _METRIC_KEYS.items()}
            }
    for suffix, name in binary_suffixes.items():
        if name in variants and saved.get(f"binary{suffix}"):
            variants[name]["binary"] = saved[f"binary{suffix}"]
    for name, fit_key in _FIT_KEYS.items():
        if name in variants and (fit := saved.get(fit_key)):
            parameters = {"temperature": saved["temperature"]} if name == "temperature" else {}
            # "method" is a default, for a saved fit that lacks it.
            variants[name]["fit"] = {"method": name, "parameters": parameters} | fit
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
