"""Arithmetic that stays right where squares would leave float32's range."""

import jax
import jax.numpy as jnp
from jax import lax


def peak(x: jax.Array) -> jax.Array:
    """The largest entry in absolute value. On a CPU, `jnp.max` alone would pass over NaN."""
    return jnp.max(jnp.abs(x)) + jnp.sum(0 * x)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Exactly, for int32 exponents from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def unit_scale(x: jax.Array) -> jax.Array:
    """The power of two that brings the largest entry of a float32 array to about 1."""
    largest = lax.stop_gradient(jnp.max(jnp.abs(x), initial=0))
    exponent = (lax.bitcast_convert_type(largest, jnp.int32) >> 23) - 127
    return jnp.where(largest == 0, 1, power_of_two(-jnp.clip(exponent, -126, 126)))


def sqrt(squares: jax.Array) -> jax.Array:
    """A square root whose gradient at zero is zero."""
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def norm(x: jax.Array) -> jax.Array:
    """The l2 norm of all entries, at any scale."""
    scale = unit_scale(x)
    return sqrt(jnp.sum(jnp.square(x * scale))) / scale


def normalize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The direction and length of a vector of moderate size. Zero stays zero."""
    length = sqrt(jnp.sum(x * x))
    return x * (1 / jnp.where(length == 0, 1, length)), length


def rounding_allowance(terms: int) -> float:
    """The relative error allowed for float32 sums of this many terms."""
    return 1e-5 + 1e-8 * terms
