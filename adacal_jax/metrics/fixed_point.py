"""Fixed-point totals wider than any 32-bit type, for streams of any length.

A total is eight int32 digits in base 2^16 on a leading axis, four of them after the point. Adding is
exact, in any order, and the spare 15 bits of a digit let `psum` add 32,768 devices' totals.
"""

import jax
import jax.numpy as jnp

_BITS = 16
_DIGITS = 8
_FRACTION = 4
LARGEST = 2.0**62


def zeros(*shape: int) -> jax.Array:
    return jnp.zeros((_DIGITS, *shape), jnp.int32)


def carry(digits: jax.Array) -> jax.Array:
    """The same total with every digit but the top one in [0, 2^16)."""
    result, over = [], jnp.zeros_like(digits[0])
    for digit in digits[:-1]:
        digit = digit + over
        result.append(digit & (2**_BITS - 1))
        over = digit >> _BITS
    return jnp.stack([*result, digits[-1] + over])


def add(total: jax.Array, value: jax.Array) -> jax.Array:
    """Adds an int32, or a finite float32 below `LARGEST`."""
    if jnp.issubdtype(value.dtype, jnp.integer):
        value = value.astype(jnp.int32)
        return carry(total.at[_FRACTION].add(value & (2**_BITS - 1)).at[_FRACTION + 1].add(value >> _BITS))
    digits = []
    for place in reversed(range(_DIGITS)):
        unit = 2.0 ** (_BITS * (place - _FRACTION))
        digit = jnp.trunc(value / unit) if place else jnp.round(value / unit)
        value = value - digit * unit
        digits.append(digit.astype(jnp.int32))
    return carry(total + jnp.stack(digits[::-1]))


def to_float(total: jax.Array) -> jax.Array:
    sign = jnp.where(total[-1] < 0, -1, 1).astype(jnp.int32)
    digits = carry(total * sign[None]).astype(jnp.float32)
    return sign * sum(digits[place] * 2.0 ** (_BITS * (place - _FRACTION)) for place in range(_DIGITS))


def to_int(total: jax.Array) -> int:
    """The whole part of one concrete total, exactly."""
    return sum(digit << (_BITS * place) for place, digit in enumerate(total.tolist()[_FRACTION:]))
