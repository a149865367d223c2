"""The table of calibrators. A new one is a pair of functions and a row here."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from adacal_jax.errors import UserError, unknown
from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.log_space import expand_log_odds, log_softmax, softplus
from adacal_jax.metrics.temperature import is_masked
from adacal_jax.posthoc import binary, evidence, multiclass, multilabel, nonlinear
from adacal_jax.posthoc.binary import Parameters
from adacal_jax.posthoc.sample import Sample

# Returns the fitted parameters as named NumPy arrays: the only state that a method saves.
Fit = Callable[[Sample], Parameters]
# Maps parameters and logs to calibrated log-odds `[N, 1]` or logits `[N, K]`. Accepts NumPy and JAX arrays.
Apply = Callable[[Parameters, Array], Array]


class Map(NamedTuple):
    title: str
    fit: Fit
    apply: Apply
    binary_only: bool = False
    keeps_order: bool = True  # Preserves the ranking of a row's classes or, for two classes, of the rows.
    base: str | None = None  # The linear method that a nonlinear one starts from.
    cautious_fit: Fit | None = None  # What `auto` uses in place of `fit`, if anything.


def _fit_nonlinear_stage(base: str, base_parameters: Parameters, sample: Sample) -> Parameters:
    """Returns the `base_parameters` of the linear method `base`, plus those of a nonlinear stage on top."""
    sample = nonlinear.subsample_for_speed(sample)
    # For two classes the base method returns `[N, 1]` log-odds, but the stage needs `[N, 2]` logits.
    logits = np.asarray(expand_log_odds(MAPS[base].apply(base_parameters, sample.log_scores)))
    return base_parameters | {"bend": nonlinear.fit_bend(logits, sample)}  # "bend" is the stage's weights.


def _with_stage(base: str, title: str, keeps_order: bool) -> Map:
    """Returns a calibration method with two stages: the linear method `base`, and then `nonlinear.bend`.

    `bend` is a learned increasing function of each row's logits, so it never reorders a row's classes.
    `keeps_order` says whether that is also true of `base`.
    """

    def apply(parameters: Parameters, log_scores: Array) -> Array:
        """Calibrates `[N, K]` log-probabilities or, for two classes, `[N, 1]` log-odds."""
        # `bend` needs a logit per class, so log-odds are expanded to `[N, 2]`, and converted back at the end.
        linear_logits = expand_log_odds(MAPS[base].apply(parameters, log_scores))
        bent_logits = nonlinear.bend(parameters["bend"], linear_logits)
        return multiclass.in_form_of(bent_logits, log_scores)

    def fit(sample: Sample) -> Parameters:
        return _fit_nonlinear_stage(base, MAPS[base].fit(sample), sample)

    return Map(f"{title} with a nonlinear stage", fit, apply, keeps_order=keeps_order, base=base)


def _one_vs_rest(title: str, fit_binary: Fit, apply_binary: Apply) -> Map:
    """Applies a binary method to each class against the rest, and normalises, as scikit-learn does."""

    def odds_by_class(logs: Array) -> Iterator[Array]:
        """Yields each class's `[N, 1]` log-odds against the rest: log(p) - log(1 - p)."""
        xp = logs.__array_namespace__()
        log_probs = log_softmax(expand_log_odds(logs))
        probs, num_classes = xp.exp(log_probs), log_probs.shape[-1]
        for k in range(num_classes):
            # Sum the other classes, since 1 - p would lose its digits where p is near 1.
            is_other = 1.0 * (np.arange(num_classes) != k)
            rest = (probs * is_other[None]).sum(-1, keepdims=True)
            yield log_probs[..., k : k + 1] - xp.log(xp.maximum(rest, 1e-15))

    def fit(sample: Sample) -> Parameters:
        logs = sample.log_scores.astype(np.float64)
        parameters: Parameters = {}
        for k, exact_odds in enumerate(odds_by_class(logs)):
            odds = np.round(exact_odds, 5)  # Rounding errors must not split tied scores.
            # A masked class's huge log-odds would swamp the fit, so leave those rows out, if any remain.
            weights = sample.weights * ~is_masked(odds[:, 0])
            against_rest = Sample(
                odds,
                labels=(sample.labels == k).astype(int),
                weights=weights if weights.any() else sample.weights,
            )
            parameters |= {f"{name}_{k}": value for name, value in fit_binary(against_rest).items()}
        return parameters

    def apply(parameters: Parameters, logs: Array) -> Array:
        log_probs = []  # Not normalised: the softmax that follows does that.
        for k, odds in enumerate(odds_by_class(logs)):
            # Class 2's "slope" is stored as "slope_2".
            class_parameters = {
                name.removesuffix(f"_{k}"): value
                for name, value in parameters.items()
                if name.endswith(f"_{k}")
            }
            log_probs.append(-softplus(-apply_binary(class_parameters, odds)))  # Log-sigmoid.
        logits = logs.__array_namespace__().concat(log_probs, axis=-1)
        return multiclass.in_form_of(multiclass.keep_masked(logits, logs), logs)

    return Map(f"One-vs-rest {title}", fit, apply, keeps_order=False)


# From the simplest to the most flexible, which is the order in which `auto` prefers them.
MAPS = {
    "identity": Map("No change", lambda sample: {}, lambda parameters, logs: logs),
    "temperature": Map(
        "Temperature scaling",
        multiclass.fit_temperature,
        multiclass.divide_by_temperature,
        cautious_fit=evidence.shrunk_temperature,
    ),
    "platt": Map(
        "Platt scaling", binary.fit_platt, binary.platt, binary_only=True, cautious_fit=evidence.shrunk_platt
    ),
    "beta": Map("Beta calibration", binary.fit_beta, binary.beta, binary_only=True),
    "quadratic": Map(
        "Quadratic scaling",
        binary.fit_quadratic,
        binary.quadratic,
        binary_only=True,
        keeps_order=False,
        cautious_fit=evidence.rising_quadratic,
    ),
    "isotonic": Map("Isotonic regression", binary.fit_isotonic, binary.isotonic, binary_only=True),
    "temperature_nonlinear": _with_stage("temperature", "Temperature scaling", keeps_order=True),
    "vector": Map("Vector scaling", multiclass.fit_vector, multiclass.vector, keeps_order=False),
    "matrix": Map("Matrix scaling", multiclass.fit_matrix, multiclass.matrix, keeps_order=False),
    "vector_nonlinear": _with_stage("vector", "Vector scaling", keeps_order=False),
    "matrix_nonlinear": _with_stage("matrix", "Matrix scaling", keeps_order=False),
    "platt_ovr": _one_vs_rest("Platt scaling", binary.fit_platt, binary.platt),
    "isotonic_ovr": _one_vs_rest("isotonic regression", binary.fit_isotonic, binary.isotonic),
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
    maps = maps_for(is_multilabel)
    if method == "auto":
        # One-vs-rest is only fitted on request.
        names = [name for name in maps if not name.endswith("_ovr")]
        # For two classes, vector, matrix and the nonlinear methods (those with a `base`) add nothing.
        if is_binary:
            return [name for name in names if name not in ("vector", "matrix") and not maps[name].base]
        return [name for name in names if not maps[name].binary_only]
    if method not in maps:
        raise unknown("multi-label calibrator" if is_multilabel else "calibrator", method, ("auto", *maps))
    if maps[method].binary_only and not is_binary:
        others = ", ".join(candidates("auto", is_binary=False))
        raise UserError(f"The {method} calibrator is for two classes. For more, choose from: auto, {others}.")
    return [method]


def fit_cautiously(names: Sequence[str], sample: Sample) -> dict[str, Parameters]:
    """Fits each named calibration method, and returns its parameters by name.

    A method's `cautious_fit` is used if it has one. That is a variant of `fit` that guards against
    overfitting, for example by shrinking a temperature towards 1 when the evidence is weak.
    """
    maps = maps_for(sample.is_multilabel)
    fits: dict[str, Parameters] = {}
    for name in names:
        method = maps[name]
        # A method such as "vector_nonlinear" is the plain (not cautious) fit of its base, "vector", plus a
        # nonlinear stage. If that plain fit is already in `fits`, only the stage is left to fit.
        if method.base in fits and maps[method.base].cautious_fit is None:
            fits[name] = _fit_nonlinear_stage(method.base, base_parameters=fits[method.base], sample=sample)
        else:
            fits[name] = (method.cautious_fit or method.fit)(sample)
    return fits
