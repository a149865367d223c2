"""A logged strength, whatever its shape, as numbers to show. No other package looks inside a strength."""

import numpy as np

_NOT_DIALS = ("edges",)  # AdaFocal's say where its gammas apply, and not how strongly.


def dials(strength: object, name: str = "") -> dict[str, np.ndarray]:
    """The values of each dial by its name: one value, or one a class or a bin. A lone dial has no name."""
    if strength is None:
        return {}
    if not isinstance(strength, dict):
        return {name: np.ravel(np.asarray(strength, float))}
    found: dict[str, np.ndarray] = {}
    for key, part in strength.items():
        if key not in _NOT_DIALS:
            found |= dials(part, f"{name} {key}".strip())
    return found


def mean_strength(strength: object) -> float | None:
    """The mean of the only dial. Several have no one figure."""
    found = list(dials(strength).values())
    return float(found[0].mean()) if len(found) == 1 else None


def describe_strength(strength: object) -> str:
    parts = []
    for name, values in dials(strength).items():
        words = f"{name} mean" if values.size > 1 else name
        parts.append(f"{words} {values.mean():.4g}".strip())
    return ", ".join(parts)
