"""The table of calibrators. A new one is a pair of functions and a row here."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from adacal_jax.errors import UserError, unknown
from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.log_space import as_logits
from adacal_jax.posthoc import binary, multiclass, multilabel, nonlinear
from adacal_jax.posthoc.binary import Parameters
from adacal_jax.posthoc.sample import Sample


class Fit(Protocol):
    def __call__(self, sample: Sample, /) -> Parameters:
        """Returns the fitted parameters as named NumPy arrays: the only state that a method saves."""


class Apply(Protocol):
    def __call__(self, parameters: Parameters, logs: Array, /) -> Array:
        """Returns calibrated log-odds `[N, 1]` or logits `[N, K]`. Accepts NumPy and JAX arrays."""


class Map(NamedTuple):
    title: str
    fit: Fit
    apply: Apply
    binary_only: bool = False
    keeps_order: bool = True  # Preserves the ranking of a row's classes or, for two classes, of the rows.
    base: str | None = None  # The linear method that a nonlinear one starts from.


def _fit_stage(base: str, parameters: Parameters, sample: Sample) -> Parameters:
    sample = nonlinear.stage_sample(sample)
    logits = np.asarray(as_logits(MAPS[base].apply(parameters, sample.logs)))
    return parameters | {"bend": nonlinear.fit_bend(logits, sample)}


def _with_stage(base: str, title: str, keeps_order: bool) -> Map:
    def apply(parameters: Parameters, logs: Array) -> Array:
        logits = nonlinear.bend(parameters["bend"], as_logits(MAPS[base].apply(parameters, logs)))
        return logits[..., 1:] - logits[..., :1] if logs.shape[-1] == 1 else logits

    def fit(sample: Sample) -> Parameters:
        return _fit_stage(base, MAPS[base].fit(sample), sample)

    return Map(f"{title} with a nonlinear stage", fit, apply, keeps_order=keeps_order, base=base)


# From the simplest to the most flexible, which is the order in which `auto` prefers them.
MAPS = {
    "identity": Map("No change", lambda sample: {}, lambda parameters, logs: logs),
    "temperature": Map("Temperature scaling", multiclass.fit_temperature, multiclass.temperature),
    "platt": Map("Platt scaling", binary.fit_platt, binary.platt, binary_only=True),
    "beta": Map("Beta calibration", binary.fit_beta, binary.beta, binary_only=True),
    "quadratic": Map(
        "Quadratic scaling", binary.fit_quadratic, binary.quadratic, binary_only=True, keeps_order=False
    ),
    "isotonic": Map("Isotonic regression", binary.fit_isotonic, binary.isotonic, binary_only=True),
    "temperature_nonlinear": _with_stage("temperature", "Temperature scaling", keeps_order=True),
    "vector": Map("Vector scaling", multiclass.fit_vector, multiclass.vector, keeps_order=False),
    "matrix": Map("Matrix scaling", multiclass.fit_matrix, multiclass.matrix, keeps_order=False),
    "vector_nonlinear": _with_stage("vector", "Vector scaling", keeps_order=False),
    "matrix_nonlinear": _with_stage("matrix", "Matrix scaling", keeps_order=False),
}
MULTILABEL_MAPS = {
    "identity": MAPS["identity"],
    "platt": Map("Per-label Platt scaling", multilabel.fit_platt, multilabel.platt),
    "beta": Map("Per-label beta calibration", multilabel.fit_beta, multilabel.beta, keeps_order=False),
}
METHODS = ("auto", *MAPS)


def maps_for(is_multilabel: bool) -> dict[str, Map]:
    return MULTILABEL_MAPS if is_multilabel else MAPS


def candidates(method: str, is_binary: bool, is_multilabel: bool = False) -> list[str]:
    """Returns the names of the methods to try: several for "auto", and otherwise just `method`."""
    if is_multilabel:
        if method not in ("auto", *MULTILABEL_MAPS):
            raise unknown("multi-label calibrator", method, ("auto", *MULTILABEL_MAPS))
        return list(MULTILABEL_MAPS) if method == "auto" else [method]
    if method == "auto":  # For two classes, the multi-class methods add nothing to the binary ones.
        if is_binary:
            return [name for name, row in MAPS.items() if name not in ("vector", "matrix") and not row.base]
        return [name for name, row in MAPS.items() if not row.binary_only]
    if method not in MAPS:
        raise unknown("calibrator", method, METHODS)
    if MAPS[method].binary_only and not is_binary:
        others = ", ".join(candidates("auto", False))
        raise UserError(f"The {method} calibrator is for two classes. For more, choose from: auto, {others}.")
    return [method]


def fit_each(names: Sequence[str], sample: Sample) -> dict[str, Parameters]:
    """Fits several methods. A nonlinear one reuses the fit of its linear stage, if that is among them."""
    fits: dict[str, Parameters] = {}
    for name in names:
        method = maps_for(sample.is_multilabel)[name]
        base = method.base
        fits[name] = _fit_stage(base, fits[base], sample) if base and base in fits else method.fit(sample)
    return fits
