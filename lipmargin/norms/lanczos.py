"""Estimates from below of an operator's norm and top singular vector, from a warm start."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.numerics import ragged, scaling, stacks
from lipmargin.operators.protocol import Operator

_MOMENTUM = 0.9
_NOISE = 1e-2
_SQUARINGS = 12
_RESTART_STEPS = 10


class _Bidiagonal(NamedTuple):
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


def _zero_like(arrays: Any) -> jax.Array:
    """For a loop's carry, which under `shard_map` must differ between devices as these do."""
    zeros = (jnp.zeros_like(x, jnp.float32, ()) for x in jax.tree.leaves(arrays))
    return sum(zeros, start=jnp.float32(0))


class _Layers:
    """The operators with their stacks of weights, as one operator on `ragged` arrays."""

    def __init__(self, operators: Sequence[Operator], weights: Sequence[Any]) -> None:
        self._pairs = list(zip(operators, lax.stop_gradient(weights), strict=True))
        self.inputs, self.outputs = (
            ragged.Layout([(stacks.depth(stack), op.shape[side]) for op, stack in self._pairs])
            for side in (0, 1)
        )
        self.zero = _zero_like(weights)

    def _products(self, name: str, vectors: list[jax.Array]) -> list[jax.Array]:
        return [
            stacks.over(getattr(operator, name), stack, own, in_turn=not operator.batches_well)
            for (operator, stack), own in zip(self._pairs, vectors, strict=True)
        ]

    def apply(self, x: jax.Array) -> jax.Array:
        return self.outputs.pack(self._products("apply", self.inputs.unpack(x)))

    def adjoint(self, y: jax.Array) -> jax.Array:
        return self.inputs.pack(self._products("adjoint", self.outputs.unpack(y)))


def _bidiagonalize(
    layers: _Layers, vectors: jax.Array, steps: int, unroll: bool
) -> tuple[_Bidiagonal, jax.Array]:
    """Golub-Kahan steps from each layer's vector, and their right basis V."""
    left, right = layers.outputs, layers.inputs

    def step(carry: tuple, first: jax.Array) -> tuple[tuple, tuple]:
        u, v, beta, scale = carry
        image = layers.apply(v)
        scale = jnp.where(first, left.unit_scales(image), scale)
        u, alpha = left.normalize(image * left.spread(scale) - left.spread(beta) * u)
        v, beta = right.normalize(layers.adjoint(u) * right.spread(scale) - right.spread(alpha) * v)
        return (u, v, beta, scale), (alpha, beta, v)

    start, lengths = right.normalize(vectors + layers.zero)
    carry = jnp.zeros_like(start, shape=left.shape), start, jnp.zeros_like(lengths), lengths
    (*_, scale), (alphas, betas, basis) = lax.scan(
        step, carry, np.arange(steps) == 0, unroll=unroll
    )
    return _Bidiagonal(alphas.T, betas.T, scale), jnp.concatenate([start[None], basis])


def _ritz(bidiagonal: _Bidiagonal) -> tuple[jax.Array, jax.Array]:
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


def _refine(
    layers: _Layers, vectors: jax.Array, steps: int, unroll: bool
) -> tuple[jax.Array, jax.Array]:
    """The norms, and unit vectors that point the start's way so that runs agree."""
    layout = layers.inputs
    bidiagonal, basis = _bidiagonalize(layers, vectors, steps, unroll)
    norms, coordinates = jax.vmap(_ritz)(bidiagonal)
    terms = map(jnp.multiply, layout.spread(coordinates.T), basis)
    vectors, _ = layout.normalize(functools.reduce(jnp.add, terms))
    return norms, vectors * layout.spread(jnp.where(layout.inner(vectors, basis[0]) < 0, -1, 1))


def refine(
    operators: Sequence[Operator], weights: Sequence[Any], vectors: Sequence[jax.Array], steps: int
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Each stack's norm estimates and top vectors, after `steps` steps from these vectors."""
    layers = _Layers(operators, weights)
    unroll = jax.default_backend() != "cpu"  # A loop compiles sooner, but breaks up a CUDA graph.
    norms, packed = _refine(layers, layers.inputs.pack(lax.stop_gradient(vectors)), steps, unroll)
    found = layers.inputs.unpack(packed)
    parts = zip(operators, weights, found, stacks.split(norms, found), strict=True)
    return [stacks.over(functools.partial(with_gradient, op), *own) for op, *own in parts], found


def top_vectors(
    operators: Sequence[Operator], weights: Sequence[Any], products: int | jax.Array
) -> list[jax.Array]:
    """Each stack's top right singular vectors from a cold start, by about this many steps."""
    layers = _Layers(operators, weights)
    starts = [
        jnp.tile(noise(operator.shape[0]), (stacks.depth(stack), 1))
        for operator, stack in zip(operators, weights, strict=True)
    ]
    found = lax.fori_loop(
        0,
        products // _RESTART_STEPS + 1,
        lambda _, vectors: _refine(layers, vectors, _RESTART_STEPS, unroll=False)[1],
        layers.inputs.pack(starts) + layers.zero,
    )
    return layers.inputs.unpack(found)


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_cold_gradient(operator: Operator, stack: Any, products: jax.Array, values: Any) -> Any:
    """`with_gradient` over a stack, at `top_vectors` that are sought only for a derivative."""
    return values


@with_cold_gradient.defjvp
def _with_cold_gradient_jvp(operator: Operator, primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    stack, products, values = primals
    (vectors,) = top_vectors([operator], [stack], products)
    attach = functools.partial(with_gradient, operator)
    return jax.jvp(lambda s: stacks.over(attach, s, vectors, values), (stack,), tangents[:1])
