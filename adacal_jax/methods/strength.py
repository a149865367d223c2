"""Converts a logged strength of any structure to numbers for display. No other package inspects one."""

import numpy as np


def strength_components(strength: object, name: str = "") -> dict[str, np.ndarray]:
    """Flattens a strength into a dict from each component's name to its values.

    Args:
      strength: None, a number, an array, or a possibly nested dict of them.
      name: a prefix for the names. Nested keys are joined by spaces, and a bare number or array has no key.

    Returns:
      A 1-D array per component, which holds one value, or one per class or per bin. Empty for None.
    """
    if strength is None:
        return {}
    if not isinstance(strength, dict):
        return {name: np.ravel(np.asarray(strength, float))}
    components: dict[str, np.ndarray] = {}
    for key, part in strength.items():
        if key != "edges":  # AdaFocal's bin edges are stored in its strength, but are not strengths.
            components |= strength_components(part, f"{name} {key}".strip())
    return components


def mean_strength(strength: object) -> float | None:
    """Returns the mean of a strength that has exactly one component, and otherwise None."""
    components = list(strength_components(strength).values())
    return float(components[0].mean()) if len(components) == 1 else None


def describe_strength(strength: object) -> str:
    """Formats a strength for the progress line, such as "0.05" or "ls 0.05, adafocal gamma mean 1.2"."""
    parts = []
    for name, values in strength_components(strength).items():
        label = f"{name} mean" if values.size > 1 else name
        parts.append(f"{label} {values.mean():.4g}".strip())
    return ", ".join(parts)
