"""Arithmetic that stays right where squares would leave float32's range.

Squares overflow from 2e19 on, and vanish below 1e-19. Multiplying by a power of two moves an array
away from those limits without rounding it.
"""

import jax
import jax.numpy as jnp
from jax import lax

_EXPONENT_BIAS = 127
_MANTISSA_BITS = 23


def peak(x: jax.Array) -> jax.Array:
    """The largest entry in absolute value, or NaN if an entry is not finite."""
    # On a CPU the maximum may pass over NaN. The sum is zero for finite entries, and keeps NaN.
    return jnp.max(jnp.abs(x)) + jnp.sum(0 * x)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """`2 ** exponent` in float32, without rounding, for int32 exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS, jnp.float32)


def unit_scale(x: jax.Array) -> jax.Array:
    """The power of two that brings the largest entry of a float32 array to between 1 and 2.

    It is 1 for an array of zeros, and has no gradient.

    >>> float(unit_scale(jnp.array([0.5, -12.0])))
    0.125
    """
    largest = lax.stop_gradient(jnp.max(jnp.abs(x), initial=0))
    exponent = (lax.bitcast_convert_type(largest, jnp.int32) >> _MANTISSA_BITS) - _EXPONENT_BIAS
    return jnp.where(largest == 0, 1, power_of_two(-jnp.clip(exponent, -126, 126)))


def rescaled(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` times its `unit_scale`, so that it can be squared, and that scale."""
    scale = unit_scale(x)
    # For a constant x, XLA would turn (x * scale)^2 into x^2 * scale^2, which is out of range. This
    # selection changes no entry, but hides that form.
    return jnp.where(jnp.isfinite(x * scale), x * scale, x), scale


def sqrt(squares: jax.Array) -> jax.Array:
    """A square root whose gradient at zero is zero."""
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def norm(x: jax.Array) -> jax.Array:
    """The l2 norm of all entries, at any scale.

    >>> f"{norm(jnp.array([3e30, 4e30])):.0e}"
    '5e+30'
    """
    x, scale = rescaled(x)
    return sqrt(jnp.sum(jnp.square(x))) / scale


def normalize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The unit vector along `x`, and the length of `x`. Zero stays zero.

    The squares of the entries must fit float32. Use `rescaled` first if they may not.
    """
    length = sqrt(jnp.sum(x * x))
    return x * (1 / jnp.where(length == 0, 1, length)), length


def rounding_allowance(terms: int) -> float:
    """The relative error allowed for float32 sums of this many terms.

    It is well above the errors that tests meet, but is not a worst-case bound.
    """
    return 1e-5 + 1e-8 * terms
