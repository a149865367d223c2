"""The registry of built-in methods."""

import dataclasses
import types

from adacal_jax.errors import UserError, unknown
from adacal_jax.methods import regularizers as r
from adacal_jax.methods.method import Method, combine
from adacal_jax.methods.steering import AUTO, FORECAST, PER_BIN, TEMPERATURE, THESIS

_RECIPE = Method(
    "adacal_fixed",
    dataclasses.replace(r.TRIVIAL_MIX, default=0.0),
    scaled=True,
    averaged=True,
    optimizer="muon",
    flip_tta=True,
)
_ROWS = (
    # The nine methods that the thesis evaluates.
    Method("standard", r.NONE),
    Method("temperature_scaling", r.NONE, scaled=True),
    Method("ls", r.LABEL_SMOOTHING),
    Method("mixup", r.MIXUP),
    Method("dropout", r.DROPOUT),
    Method("adaptive_ls", r.LABEL_SMOOTHING, THESIS),
    Method("adaptive_mixup", r.MIXUP, THESIS),
    Method("adaptive_dropout", r.DROPOUT, THESIS),
    Method("class_adaptive_ls", r.LABEL_SMOOTHING.by_class(), THESIS),
    # Methods from the thesis's slides, and published baselines.
    Method("focal", r.FOCAL),
    Method("inverse_focal", r.INVERSE_FOCAL),
    Method("logit_l1", r.LOGIT_L1),
    Method("flsd", r.FLSD),
    Method("dual_focal", r.DUAL_FOCAL),
    Method("mbls", r.MBLS),
    Method("adafocal", r.ADAFOCAL, PER_BIN),
    # Methods that the thesis proposes as future work.
    Method("adaptive_focal", r.SIGNED_FOCAL, THESIS),
    Method("class_adaptive_mixup", r.MIXUP.by_class(), THESIS),
    Method("class_adaptive_dropout", r.DROPOUT.by_class(), THESIS),
    Method("cutmix", r.CUTMIX),
    Method("augmix", r.AUGMIX),
    Method("adaptive_augmix", r.AUGMIX, THESIS),
    Method("deep_dropout", r.DEEP_DROPOUT),
    Method("adaptive_deep_dropout", r.DEEP_DROPOUT, THESIS),
    # Methods that use our `auto` controller.
    Method("auto", r.SMOOTHING_OVER_DROPOUT, AUTO),
    Method("auto_ls", r.LABEL_SMOOTHING, AUTO),
    Method("auto_mixup", r.MIXUP, AUTO),
    Method("auto_dropout", r.DROPOUT, AUTO),
    Method("auto_focal", r.SIGNED_FOCAL, AUTO),
    Method("class_auto_ls", r.LABEL_SMOOTHING.by_class(), AUTO),
    Method("auto_cutmix", r.CUTMIX, AUTO),
    Method("auto_augmix", r.AUGMIX, AUTO),
    Method("auto_deep_dropout", r.DEEP_DROPOUT, AUTO),
    # Our recipe, the same without steering, and its augmentation alone.
    dataclasses.replace(_RECIPE, name="adacal", steering=TEMPERATURE),
    _RECIPE,
    Method("trivial_mix", r.TRIVIAL_MIX),
    # A constant learning rate with averaged weights, and mixing that is steered to calibrate the network.
    Method("averaged_mix", r.MIX, FORECAST, averaged=True),
    Method("averaged", r.NONE, averaged=True),
    Method("mix", r.MIX),
    Method("linear_probe", r.NONE, probe=True),
)
METHODS = types.MappingProxyType({row.name: row for row in _ROWS})


def _parse_method(text: str) -> Method:
    """Parses `name` or `name@strength` into a method."""
    name, has_value, value = text.strip().partition("@")
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    method = METHODS[name]
    if not has_value:
        return method
    if "strength" not in method.settings:
        raise UserError(f"{name} has no strength: leave out '@{value}'.")
    try:
        strength = float(value)
    except ValueError:
        raise UserError(f"In {text!r}, a number must follow '@', as in ls@0.1.") from None
    method.check_strength(strength)
    return dataclasses.replace(method, regularizer=dataclasses.replace(method.regularizer, default=strength))


def get(method: str | Method) -> Method:
    """Looks up a method by name.

    Args:
      method: a key of `METHODS`, or a `Method`, which is returned unchanged. `"ls@0.1"` sets the initial
        strength, and `"ls+mixup"` combines methods with `combine`.

    Returns:
      The `Method`. An unknown name or an invalid strength raises `UserError`.
    """
    if isinstance(method, Method):
        return method
    parts = [_parse_method(text) for text in str(method).split("+")]
    return parts[0] if len(parts) == 1 else combine(parts, method.replace(" ", ""))
