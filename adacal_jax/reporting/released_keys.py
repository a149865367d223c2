"""Converts between `Results`, as a dict of JSON types, and the flat keys of the released `results.json`.

A variant is a version of the predictions: "raw", "temperature", "platt" or "calibrated". `Results` nests
them under `variants`, and the file names them by a suffix, as in `test_scaled` or `binary_calibrated`.
"""

from adacal_jax._io.files import Json

FORMAT_VERSION = 1
# For each variant, the released key of its `FitSummary`.
_FIT_KEY_BY_VARIANT = {"temperature": "scaling", "platt": "platt", "calibrated": "calibrator"}
# For each variant, the fields of its `FitSummary` that are saved.
_FIT_FIELDS = {
    "temperature": ("converged", "fitted_on", "helped", "text"),
    "platt": ("converged", "fitted_on", "helped", "text"),
    "calibrated": ("method", "candidates", "segment_columns", "fitted_on", "helped", "text"),
}
_UNCHANGED_KEYS = (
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
# The variant that each suffix stands for. It depends on the main variant ("tested" in `Results`), which is
# the model's own output and has no suffix. "_scaled" means Platt scaling only in the `binary` keys.
_TOP_LABEL_VARIANT_BY_SUFFIX = {
    "raw": {"": "raw", "_calibrated": "calibrated", "_scaled": "temperature"},
    "temperature": {
        "": "temperature",
        "_calibrated": "calibrated",
        "_unscaled": "raw",
        "_scaled": "temperature",
    },
}
_BINARY_VARIANT_BY_SUFFIX = {
    "raw": {"": "raw", "_calibrated": "calibrated", "_scaled": "platt", "_tempered": "temperature"},
    "temperature": {
        "": "temperature",
        "_calibrated": "calibrated",
        "_unscaled": "raw",
        "_scaled": "platt",
        "_tempered": "temperature",
    },
}


def to_released_keys(results: Json) -> Json:
    """Flattens `results["variants"]` into the keys of `results.json`, which earlier releases also wrote.

    For example, `variants["calibrated"]` becomes "test_calibrated", "intervals_calibrated",
    "floors_calibrated", "binary_calibrated" (for a binary task) and "calibrator".
    """
    variants = results["variants"]
    saved = {
        "format_version": FORMAT_VERSION,
        **{key: results[key] for key in _UNCHANGED_KEYS},
        # These keys are always present, and null if nothing was fitted.
        **dict.fromkeys(("temperature", "calibrator", "test_scaled", "test_calibrated")),
    }
    # `results["tested"]` names the model's own output, "raw" or "temperature", whose keys get no suffix.
    for suffix, variant in _TOP_LABEL_VARIANT_BY_SUFFIX[results["tested"]].items():
        if variant in variants:
            saved |= {
                f"test{suffix}": variants[variant]["top_label"]["values"],
                f"intervals{suffix}": variants[variant]["top_label"]["intervals"],
                f"floors{suffix}": variants[variant]["top_label"]["floors"],
            }
    for suffix, variant in _BINARY_VARIANT_BY_SUFFIX[results["tested"]].items():
        if variant in variants and variants[variant]["binary"]:
            saved |= {
                f"binary{suffix}": variants[variant]["binary"],
                "positive_label": results["positive_label"],
            }
    # The fit of "temperature" goes under "scaling", "platt" under "platt", "calibrated" under "calibrator".
    for variant, fit_key in _FIT_KEY_BY_VARIANT.items():
        if variant in variants:
            fit = variants[variant]["fit"]
            saved[fit_key] = {field: fit[field] for field in _FIT_FIELDS[variant]}
            if variant == "temperature":  # Its one parameter, the temperature, is a top-level key.
                saved.update(fit["parameters"])
            else:
                saved[fit_key].update(fit["parameters"])
    return saved | {"conformal": results["guarantees"]}


def from_released_keys(saved: Json) -> Json:
    """The inverse of `to_released_keys`: nests the flat keys of `results.json` under "variants".

    For example, "test_calibrated" becomes `variants["calibrated"]["top_label"]["values"]`. The results of
    Platt scaling are not restored, as nothing reads them.
    """
    # The keys with no suffix hold the model's own output. If that is temperature-scaled, the file also has
    # the raw predictions, under "_unscaled".
    main_variant = "temperature" if "test_unscaled" in saved else "raw"
    variants: Json = {
        variant: {
            "top_label": {
                "values": saved[f"test{suffix}"],
                "intervals": saved.get(f"intervals{suffix}"),
                "floors": saved.get(f"floors{suffix}"),
            }
        }
        for suffix, variant in _TOP_LABEL_VARIANT_BY_SUFFIX[main_variant].items()
        if saved.get(f"test{suffix}")
    }
    for suffix, variant in _BINARY_VARIANT_BY_SUFFIX[main_variant].items():
        if variant in variants and saved.get(f"binary{suffix}"):
            variants[variant]["binary"] = saved[f"binary{suffix}"]
    for variant, fit_key in _FIT_KEY_BY_VARIANT.items():  # Such as "temperature" and "scaling".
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
        "tested": main_variant,
        "guarantees": saved.get("conformal"),
    }
