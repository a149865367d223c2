"""128-bit fixed-point accumulators, which let streaming totals grow beyond any 32-bit type.

A total is stored as eight int32 digits in base 2^16 along a leading axis, least significant first. The first
four are the fractional part. Addition is exact, so its order does not matter. Each digit has 15 spare bits,
which lets `psum` add the totals of 32,768 devices without overflow.
"""

import jax
import jax.numpy as jnp

_DIGIT_BITS = 16
_DIGIT_MASK = 2**_DIGIT_BITS - 1
_NUM_DIGITS = 8
_UNITS_PLACE = 4  # The index of the units digit. Those before it are the fractional part.
_PLACE_VALUES = [2.0 ** (_DIGIT_BITS * (place - _UNITS_PLACE)) for place in range(_NUM_DIGITS)]
LARGEST = 2.0**62


def zeros(*shape: int) -> jax.Array:
    """Returns an array of zero totals, stored as `[8, *shape]` digits."""
    return jnp.zeros((_NUM_DIGITS, *shape), jnp.int32)


def carry(digits: jax.Array) -> jax.Array:
    """Propagates carries, and returns the same total with every digit but the highest in [0, 2^16)."""
    result, overflow = [], jnp.zeros_like(digits[0])
    for digit in digits[:-1]:
        digit = digit + overflow
        result.append(digit & _DIGIT_MASK)  # Keep the low 16 bits, and carry the others.
        overflow = digit >> _DIGIT_BITS
    return jnp.stack([*result, digits[-1] + overflow])


def add(total: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `total + value`, where `value` is an int32, or a finite float32 below `LARGEST`.

    `total` and the result are fixed-point numbers: `[8, ...]` digits in base 2^16, least significant first.
    Digits 0 to 3 are the fractional part, and digit 4 (`_UNITS_PLACE`) is the units.
    """
    if jnp.issubdtype(value.dtype, jnp.integer):
        value = value.astype(jnp.int32)
        # The low 16 bits go to the units digit, and the high bits to the next.
        return carry(
            total.at[_UNITS_PLACE].add(value & _DIGIT_MASK).at[_UNITS_PLACE + 1].add(value >> _DIGIT_BITS)
        )
    # Peel off the float's digits, most significant first. Digit 0 comes last, and rounds whatever is left.
    digits = []
    for place in reversed(range(_NUM_DIGITS)):
        place_value = _PLACE_VALUES[place]
        digit = jnp.round(value / place_value) if place == 0 else jnp.trunc(value / place_value)
        value = value - digit * place_value
        digits.append(digit.astype(jnp.int32))
    return carry(total + jnp.stack(digits[::-1]))


def to_float(total: jax.Array) -> jax.Array:
    """Converts a fixed-point total to float32 `[...]`.

    `total` is `[8, ...]` digits in base 2^16, least significant first. The first four are the fractional
    part. Only the last digit can be negative, so it gives the sign.
    """
    # A small negative total is a huge negative last digit plus positive lower ones, like -1 = -1000 + 999.
    # Float32 would lose that difference. So convert the absolute value, and put the sign back afterwards.
    sign = jnp.where(total[-1] < 0, -1, 1).astype(jnp.int32)
    digits = carry(total * sign[None]).astype(jnp.float32)
    return sign * sum(digits[place] * worth for place, worth in enumerate(_PLACE_VALUES))


def to_int(total: jax.Array) -> int:
    """Returns the exact integer part of a scalar total. It does not work on tracers."""
    return sum(digit << (_DIGIT_BITS * place) for place, digit in enumerate(total.tolist()[_UNITS_PLACE:]))
