"""The method for operators with a small side: form the Gram matrix G, and square it many times.

The k-th root of the Frobenius norm of G^k is at most 32^(1/2k) times G's top eigenvalue. At
k = 2^21 that is below float32's rounding, and no chance is involved.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.norms import lanczos
from lipmargin.norms.method import Interval, Method, Request, Stack
from lipmargin.numerics import scaling
from lipmargin.numerics.stacks import join, over, split
from lipmargin.operators.protocol import Operator, OperatorWeights, from_smaller_side

_LARGEST_SIDE = 32
_SQUARINGS = 22


def _gram(operator: Operator, weights: OperatorWeights) -> tuple[jax.Array, jax.Array]:
    """The Gram matrix of the operator times a scale, padded to one size for all, and the scale."""
    product, _ = from_smaller_side(operator, weights)
    matrix = jax.vmap(product)(jnp.eye(min(operator.shape), dtype=jnp.float32))
    scale = scaling.unit_scale(matrix)
    gram = jnp.inner(matrix * scale, matrix * scale, precision="highest")
    return jnp.pad(gram, (0, _LARGEST_SIDE - len(gram))), scale


def _norm(gram: jax.Array, scale: jax.Array) -> jax.Array:
    """Each power is normalised before it is squared, so the norm is a product of those divisors."""

    def square(power: jax.Array, exponent: jax.Array) -> tuple[jax.Array, jax.Array]:
        power, divisor = scaling.normalize(power)
        return jnp.dot(power, power, precision="highest"), divisor**exponent

    exponents = 0.5 ** np.arange(1, _SQUARINGS + 1, dtype=np.float32)
    return jnp.prod(lax.scan(square, gram, jnp.asarray(exponents))[1]) / scale


def _intervals(
    stacks: Sequence[Stack], known: Sequence[Interval], request: Request
) -> list[Interval]:
    grams = [
        over(functools.partial(_gram, operator), lax.stop_gradient(weights))
        for operator, weights in stacks
    ]
    norms = split(over(_norm, *join(grams)), grams)
    return [
        lanczos.with_cold_gradient(*stack, 2 * _LARGEST_SIDE, Interval(own, own))
        for stack, own in zip(stacks, norms, strict=True)
    ]


METHOD = Method(
    suits=lambda operator: min(operator.shape) <= _LARGEST_SIDE,
    intervals=_intervals,
    tracker=lanczos.TRACKER,
)
