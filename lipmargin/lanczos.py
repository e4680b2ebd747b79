"""Estimates from below of an operator's norm and top singular vector, from a warm start."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from lipmargin import scaling

_MOMENTUM = 0.9
_NOISE = 1e-2
_SQUARINGS = 12
_RESTART_STEPS = 10


class Operator(Hashable, Protocol):
    """A linear map between flat float32 vectors, apart from its weights."""

    @property
    def shape(self) -> tuple[int, int]:
        """The sizes of its input and its output."""

    @property
    def terms(self) -> int:
        """The most terms that it or its adjoint sums for one output."""

    def apply(self, weights: Any, x: jax.Array) -> jax.Array: ...

    def adjoint(self, weights: Any, y: jax.Array) -> jax.Array: ...


class Bidiagonal(NamedTuple):
    """`scale * A^T U = V B^T`, where B has `alphas` on its diagonal and `betas` above it."""

    alphas: jax.Array
    betas: jax.Array
    scale: jax.Array


def noise(size: int) -> jax.Array:
    """A fixed pseudo-random vector of about unit length, cheap enough to make at every step."""
    bits = jnp.arange(1, size + 1, dtype=jnp.uint32)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits *= jnp.uint32(multiplier)
        bits ^= bits >> 15
    return (bits.astype(jnp.float32) * 2.0**-31 - 1) * (3 / size) ** 0.5


def warm_start(latest: jax.Array, earlier: jax.Array) -> jax.Array:
    """Where to go on from, given the top vectors at the last two training steps.

    Going on in the direction of the last move follows a drift, and speeds up a change of lead. The
    noise brings recovery from zeros, from NaN, and from being orthogonal to the new top vector.
    """
    ahead = latest + _MOMENTUM * (latest - earlier)
    return jnp.where(jnp.isfinite(ahead), ahead, 0) + _NOISE * noise(ahead.size)


def bidiagonalize(
    operator: Operator, weights: Any, vector: jax.Array, steps: int, *, unroll: bool = True
) -> tuple[Bidiagonal, jax.Array]:
    """Golub-Kahan steps from a vector, and their right basis V."""
    v, _ = scaling.normalize(vector)
    image = operator.apply(weights, v)
    scale = scaling.unit_scale(image)
    v += jnp.zeros_like(scale)  # Under shard_map, it now differs between devices as the weights do.

    def step(carry: tuple, _: None) -> tuple[tuple, tuple]:
        residual, v = carry
        u, alpha = scaling.normalize(residual)
        v, beta = scaling.normalize(operator.adjoint(weights, u) * scale - alpha * v)
        return (operator.apply(weights, v) * scale - beta * u, v), (alpha, beta, v)

    _, (alphas, betas, basis) = lax.scan(step, (image * scale, v), length=steps, unroll=unroll)
    return Bidiagonal(alphas, betas, scale), jnp.concatenate([v[None], basis])


def ritz(bidiagonal: Bidiagonal) -> tuple[jax.Array, jax.Array]:
    """The best norm estimate in the span of V, and its vector's coordinates in V.

    Repeated squaring stands in for an SVD, which is slow for tiny matrices on accelerators.
    """
    alphas, betas, scale = bidiagonal
    k = alphas.size
    matrix = alphas[:, None] * jnp.eye(k, k + 1, dtype=jnp.float32)
    matrix += betas[:, None] * jnp.eye(k, k + 1, 1, dtype=jnp.float32)
    power = jnp.sum(matrix[:, None] * matrix[None], axis=-1)
    for done in range(_SQUARINGS):
        power = power if done % 4 else scaling.normalize(power)[0]
        power = jnp.sum(power[:, None] * power[None], axis=-1)
    # Rounding can make V hold a second copy of the top vector. The first column leaves it out.
    left, _ = scaling.normalize(power[:, 0])
    coordinates, length = scaling.normalize(jnp.sum(left[:, None] * matrix, axis=0))
    return length / scale, coordinates


def combine(coordinates: jax.Array, basis: jax.Array) -> jax.Array:
    """The unit vector with these coordinates in V, pointing the start's way so that runs agree."""
    vector = jnp.sum(coordinates[:, None] * basis, axis=0)
    return scaling.normalize(vector)[0] * jnp.where(jnp.sum(vector * basis[0]) < 0, -1, 1)


def top_vector(operator: Operator, weights: Any, products: int | jax.Array) -> jax.Array:
    """The top right singular vector from a cold start, by about this many restarted steps."""

    def restart(_: int, vector: jax.Array) -> jax.Array:
        bidiagonal, basis = bidiagonalize(operator, weights, vector, _RESTART_STEPS, unroll=False)
        return combine(ritz(bidiagonal)[1], basis)

    first = noise(operator.shape[0])
    start = first + jnp.zeros_like(operator.apply(weights, first), shape=())  # For shard_map.
    return lax.fori_loop(0, products // _RESTART_STEPS + 1, restart, start)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_gradient(operator: Operator, weights: Any, vector: jax.Array, value: Any) -> Any:
    """`value`, with the derivative of `||A vector||` in the weights and the unit vector fixed.

    Unless it is differentiated, the compiler drops whatever computes `vector`.
    """
    return value


@with_gradient.defjvp
def _with_gradient_jvp(operator: Operator, primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    weights, vector, value = primals
    unit, _ = scaling.normalize(vector)
    _, slope = jax.jvp(lambda w: scaling.norm(operator.apply(w, unit)), (weights,), tangents[:1])
    return value, jax.tree.map(lambda _: slope, value)
