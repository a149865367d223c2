"""The released keys of `results.json`, which name a variant by a suffix: `test_scaled`, `binary_calibrated`.

Both functions work on `Results` in JSON's own types.
"""

from adacal_jax._io.files import Json

FORMAT_VERSION = 1
_METRIC_KEYS = {"test": "values", "intervals": "intervals", "floors": "floors"}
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
    """Maps each suffix to its variant, for the top-label keys and for the `binary` keys."""
    shared = {"": tested, "_calibrated": "calibrated"} | ({} if tested == "raw" else {"_unscaled": "raw"})
    return shared | {"_scaled": "temperature"}, shared | {"_scaled": "platt", "_tempered": "temperature"}


def to_released_keys(results: Json) -> Json:
    variants = results["variants"]
    saved = {"format_version": FORMAT_VERSION, **{key: results[key] for key in _SAME_KEYS}}
    saved |= dict.fromkeys(("temperature", "calibrator", "test_scaled", "test_calibrated"))
    top_label, binary = _suffixes(results["tested"])
    for suffix, name in top_label.items():
        if name in variants:
            saved |= {key + suffix: variants[name]["top_label"][part] for key, part in _METRIC_KEYS.items()}
    for suffix, name in binary.items():
        if name in variants and variants[name]["binary"]:
            saved |= {
                f"binary{suffix}": variants[name]["binary"],
                "positive_label": results["positive_label"],
            }
    for name in _FIT_KEYS.keys() & variants.keys():
        fit = variants[name]["fit"]
        own = ("method", "candidates", "segment_columns") if name == "calibrated" else ("converged",)
        saved[_FIT_KEYS[name]] = {key: fit[key] for key in (*own, "fitted_on", "helped", "text")}
        (saved if name == "temperature" else saved[_FIT_KEYS[name]]).update(fit["parameters"])
    return saved | {"conformal": results["guarantees"]}


def from_released_keys(saved: Json) -> Json:
    tested = "temperature" if "test_unscaled" in saved else "raw"
    top_label, binary = _suffixes(tested)
    variants: Json = {}
    for suffix, name in top_label.items():
        if saved.get(f"test{suffix}"):
            variants[name] = {
                "top_label": {part: saved.get(key + suffix) for key, part in _METRIC_KEYS.items()}
            }
    for suffix, name in binary.items():
        if saved.get(f"binary{suffix}"):
            variants.setdefault(name, {})["binary"] = saved[f"binary{suffix}"]
    for name, key in _FIT_KEYS.items():
        if name in variants and (fit := saved.get(key)):
            parameters = {key: fit[key] for key in ("slope", "intercept") if key in fit}
            parameters |= {"temperature": saved["temperature"]} if name == "temperature" else {}
            variants[name]["fit"] = {"method": name, "converged": True, "parameters": parameters} | fit
    task = "binary" if "binary" in saved else "multiclass" if "nll" in saved["test"] else "top_label"
    return (
        {"task": task}
        | saved
        | {
            "variants": variants,
            "tested": tested,
            "guarantees": saved.get("conformal"),
        }
    )
