"""Estimates from below of an operator's norm and top singular vector, from a warm start.

A few steps of Lanczos bidiagonalization (Golub and Kahan, 1965) span a small subspace around the
start, and the best vector in it is the next start. All layers take their steps together.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.norms.method import Estimate, Stack, Tracker
from lipmargin.numerics import backend, scaling
from lipmargin.numerics.ragged import Packing
from lipmargin.numerics.stacks import Tree, over, split
from lipmargin.operators.protocol import Operator, OperatorWeights

_COLD_START_STEPS = 80
_STEPS_BETWEEN_RESTARTS = 10
_SQUARINGS = 12
_SQUARINGS_BETWEEN_RESCALINGS = 4


def noise(size: int) -> jax.Array:
    """A fixed pseudo-random vector of about unit length, cheap enough to make at every step."""
    bits = jnp.arange(1, size + 1, dtype=jnp.uint32)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits *= jnp.uint32(multiplier)
        bits ^= bits >> 15
    uniform = bits.astype(jnp.float32) * 2.0**-31 - 1
    return uniform * (3 / size) ** 0.5


class _AllLayers:
    """Many stacks as one operator, on arrays that pack a vector for each layer.

    Attributes:
        inputs: How the input vectors are packed.
        outputs: How the output vectors are packed.
        zero: A zero that differs between devices wherever the weights do. Under `shard_map`, a
            loop's first carry needs it added, to have the type of the later ones.
    """

    def __init__(self, stacks: Sequence[Stack]) -> None:
        self._stacks = [Stack(operator, lax.stop_gradient(weights)) for operator, weights in stacks]
        self.inputs = Packing([(stack.depth, stack.operator.shape[0]) for stack in stacks])
        self.outputs = Packing([(stack.depth, stack.operator.shape[1]) for stack in stacks])
        arrays = jax.tree.leaves([stack.weights for stack in stacks])
        self.zero = sum((jnp.zeros_like(x, jnp.float32, ()) for x in arrays), jnp.float32(0))

    def apply(self, x: jax.Array) -> jax.Array:
        pairs = zip(self._stacks, self.inputs.unpack(x), strict=True)
        return self.outputs.pack([_products(s.operator.apply, s, own) for s, own in pairs])

    def adjoint(self, y: jax.Array) -> jax.Array:
        pairs = zip(self._stacks, self.outputs.unpack(y), strict=True)
        return self.inputs.pack([_products(s.operator.adjoint, s, own) for s, own in pairs])


def _products(product: Callable[..., jax.Array], stack: Stack, vectors: jax.Array) -> jax.Array:
    """Each layer's product with its own vector."""
    batched = functools.partial(over, product)
    if stack.depth == 1 or stack.operator.batches_well:
        return batched(stack.weights, vectors)
    in_turn = functools.partial(over, product, in_turn=True)
    return backend.by_platform(stack.weights, vectors, cpu=in_turn, accelerator=batched)


class _Bidiagonal(NamedTuple):
    """The matrix B in `scale * A^T U = V B^T`, where U and V have orthonormal columns."""

    diagonal: jax.Array
    above_diagonal: jax.Array
    scale: jax.Array


class _Carry(NamedTuple):
    """The latest columns of U and V, the length that V's was divided by, and the scale."""

    u: jax.Array
    v: jax.Array
    beta: jax.Array
    scale: jax.Array


def _bidiagonalize(
    layers: _AllLayers, vectors: jax.Array, steps: int, may_unroll: bool
) -> tuple[_Bidiagonal, jax.Array]:
    """Golub-Kahan steps from each layer's vector, and the `steps + 1` packed columns of V."""
    left, right = layers.outputs, layers.inputs

    def step(carry: _Carry, is_first: jax.Array) -> tuple[_Carry, tuple[jax.Array, ...]]:
        u, v, beta, scale = carry
        image = layers.apply(v)
        # The first product shows each layer's size. Scaling by it keeps all squares in range.
        scale = jnp.where(is_first, left.unit_scales(image), scale)
        u, alpha = left.normalize(image * left.spread(scale) - left.spread(beta) * u)
        v, beta = right.normalize(layers.adjoint(u) * right.spread(scale) - right.spread(alpha) * v)
        return _Carry(u, v, beta, scale), (alpha, beta, v)

    start, lengths = right.normalize(vectors + layers.zero)
    zeros = jnp.zeros_like(lengths)
    first = _Carry(jnp.zeros_like(start, shape=left.shape), start, beta=zeros, scale=zeros)
    # A loop compiles sooner. On a GPU it would break up the CUDA graph of a training step.
    looped = functools.partial(lax.scan, step, xs=np.arange(steps) == 0)
    unrolled = functools.partial(looped, unroll=True) if may_unroll else looped
    last, (alphas, betas, basis) = backend.by_platform(first, cpu=looped, accelerator=unrolled)
    return _Bidiagonal(alphas.T, betas.T, last.scale), jnp.concatenate([start[None], basis])


def _ritz(bidiagonal: _Bidiagonal) -> tuple[jax.Array, jax.Array]:
    """One layer's best norm estimate in the span of V, and its vector's coordinates in V.

    Repeated squaring stands in for an SVD, which is slow for tiny matrices on accelerators. The
    matrix products are written as sums, so that XLA fuses them.
    """
    k = bidiagonal.diagonal.size
    matrix = bidiagonal.diagonal[:, None] * jnp.eye(k, k + 1, dtype=jnp.float32)
    matrix += bidiagonal.above_diagonal[:, None] * jnp.eye(k, k + 1, 1, dtype=jnp.float32)
    power = jnp.sum(matrix[:, None] * matrix[None], axis=-1)
    for done in range(_SQUARINGS):
        if done % _SQUARINGS_BETWEEN_RESCALINGS == 0:
            power, _ = scaling.normalize(power)
        power = jnp.sum(power[:, None] * power[None], axis=-1)
    # Rounding can make V hold a second copy of the top vector, which the start has no part in. The
    # first column is the start's projection, and so leaves that copy out.
    left, _ = scaling.normalize(power[:, 0])
    coordinates, length = scaling.normalize(jnp.sum(left[:, None] * matrix, axis=0))
    return length / bidiagonal.scale, coordinates


def _improve(
    layers: _AllLayers, vectors: jax.Array, steps: int, may_unroll: bool
) -> tuple[jax.Array, jax.Array]:
    """The norms, and packed unit vectors. Their signs follow the start's, so that runs agree."""
    packing = layers.inputs
    bidiagonal, basis = _bidiagonalize(layers, vectors, steps, may_unroll)
    norms, coordinates = jax.vmap(_ritz)(bidiagonal)
    terms = map(jnp.multiply, packing.spread(coordinates.T), basis)
    vectors, _ = packing.normalize(functools.reduce(jnp.add, terms))
    return norms, vectors * packing.spread(jnp.where(packing.inner(vectors, basis[0]) < 0, -1, 1))


def refine(stacks: Sequence[Stack], vectors: Sequence[jax.Array], steps: int) -> list[Estimate]:
    """Takes Lanczos steps from given vectors.

    Args:
        stacks: The layers.
        vectors: For each stack, starts of shape `(layers, inputs)`, none of them zero.
        steps: How many times to apply each operator and its adjoint.

    Returns:
        For each stack, the norms' estimates and the top right singular vectors' estimates.
    """
    layers = _AllLayers(stacks)
    starts = layers.inputs.pack(lax.stop_gradient(vectors))
    norms, packed = _improve(layers, starts, steps, may_unroll=True)
    better = layers.inputs.unpack(packed)
    return [
        Estimate(over(functools.partial(with_gradient, operator), weights, own, values), own)
        for (operator, weights), own, values in zip(
            stacks, better, split(norms, better), strict=True
        )
    ]


def top_vectors(
    stacks: Sequence[Stack], steps: int | jax.Array = _COLD_START_STEPS
) -> list[jax.Array]:
    """Each stack's top right singular vectors, after about this many steps from a cold start."""
    layers = _AllLayers(stacks)
    starts = [jnp.tile(noise(stack.operator.shape[0]), (stack.depth, 1)) for stack in stacks]

    def restart(_: jax.Array, vectors: jax.Array) -> jax.Array:
        return _improve(layers, vectors, _STEPS_BETWEEN_RESTARTS, may_unroll=False)[1]

    restarts = steps // _STEPS_BETWEEN_RESTARTS + 1
    packed = lax.fori_loop(0, restarts, restart, layers.inputs.pack(starts) + layers.zero)
    return layers.inputs.unpack(packed)


TRACKER = Tracker(vector_size=lambda operator: operator.shape[0], start=top_vectors, step=refine)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_gradient(
    operator: Operator, weights: OperatorWeights, vector: jax.Array, norms: Tree
) -> Tree:
    """Gives numbers that stand for a layer's norm the gradient of that norm.

    Args:
        operator: The layer's structure.
        weights: The layer's weights.
        vector: Its top right singular vector. Without a derivative, XLA drops what computes it.
        norms: A pytree of scalars, such as an estimate or an `Interval`.

    Returns:
        `norms`, each with the derivative of `||A vector||` in the weights.
    """
    return norms


@with_gradient.defjvp
def _with_gradient_jvp(operator: Operator, primals: tuple, tangents: tuple) -> tuple:
    weights, vector, norms = primals
    unit, _ = scaling.normalize(vector)
    _, slope = jax.jvp(lambda w: scaling.norm(operator.apply(w, unit)), (weights,), tangents[:1])
    return norms, jax.tree.map(lambda _: slope, norms)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_cold_gradient(
    operator: Operator, weights: OperatorWeights, steps: int | jax.Array, norms: Tree
) -> Tree:
    """`with_gradient` for a stack whose vectors are not known.

    They are sought, by `top_vectors` with this many steps, only if a derivative is taken.
    """
    return norms


@with_cold_gradient.defjvp
def _with_cold_gradient_jvp(operator: Operator, primals: tuple, tangents: tuple) -> tuple:
    weights, steps, norms = primals
    (vectors,) = top_vectors([Stack(operator, weights)], steps)
    attach = functools.partial(with_gradient, operator)
    return jax.jvp(lambda w: over(attach, w, vectors, norms), (weights,), tangents[:1])
