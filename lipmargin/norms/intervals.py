"""Intervals that hold the norms of operators, each by the method that suits it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.norms import certificate, lanczos
from lipmargin.numerics import scaling, stacks
from lipmargin.operators.diagonal import Diagonal
from lipmargin.operators.protocol import Operator, from_smaller_side

SMALLEST_DELTA = 1e-7
_PRIVATE_SEED = 0x6C69706D
_LARGEST_DIRECT = 32
_SQUARINGS = 22


class Interval(NamedTuple):
    """`lower` is below the norm, and `upper` above it except with probability delta."""

    lower: jax.Array
    upper: jax.Array


def check_tolerances(rtol: float, delta: float) -> None:
    if not 0 < rtol < math.inf:
        raise ValueError(f"rtol must be positive and finite, but is {rtol}.")
    if not SMALLEST_DELTA <= delta < 1:
        raise ValueError(f"delta must be in [{SMALLEST_DELTA}, 1) for float32, but is {delta}.")


def gaussians(
    key: jax.Array | None, operators: Sequence[Operator], stream: int = 0
) -> np.ndarray | jax.Array:
    """The two random vectors that `of_stacks` needs for these operators.

    They are independent of anything else drawn from `key`, such as the weights themselves.
    """
    shape = 2, max(min(operator.shape) for operator in operators)
    if key is None:
        return np.random.default_rng(_PRIVATE_SEED + stream).standard_normal(shape, np.float32)
    return jax.random.normal(jax.random.fold_in(key, _PRIVATE_SEED + stream), shape, jnp.float32)


def _small_gram(operator: Operator, weights: Any) -> tuple[jax.Array, jax.Array]:
    """The Gram matrix of the operator times a scale, padded to one size for all, and the scale."""
    product, _ = from_smaller_side(operator, weights)
    matrix = jax.vmap(product)(jnp.eye(min(operator.shape), dtype=jnp.float32))
    scale = scaling.unit_scale(matrix)
    gram = jnp.inner(matrix * scale, matrix * scale, precision="highest")
    return jnp.pad(gram, (0, _LARGEST_DIRECT - len(gram))), scale


def _by_squaring(gram: jax.Array, scale: jax.Array) -> jax.Array:
    """The operator's norm, to rounding, from the norms of its Gram matrix's powers."""

    def square(power: jax.Array, exponent: Any) -> tuple[jax.Array, jax.Array]:
        power, norm = scaling.normalize(power)
        return jnp.dot(power, power, precision="highest"), norm**exponent

    exponents = 0.5 ** np.arange(1, _SQUARINGS + 1, dtype=np.float32)
    return jnp.prod(lax.scan(square, gram, exponents)[1]) / scale


def _of_small(operators: Sequence[Operator], weights: Sequence[Any]) -> list[tuple]:
    pairs = zip(operators, weights, strict=True)
    grams = [stacks.over(functools.partial(_small_gram, op), stack) for op, stack in pairs]
    norms = stacks.over(_by_squaring, *stacks.join(grams))
    return stacks.split((norms, norms, jnp.full(norms.shape, _LARGEST_DIRECT)), grams)


def _of_large(
    randomness: jax.Array,
    rtol: float,
    delta: float,
    operators: Sequence[Operator],
    weights: Sequence[Any],
) -> list[tuple]:
    slacks = [scaling.rounding_allowance(operator.terms) for operator in operators]
    left = [max(rtol - 2.01 * slack * (1 + rtol), min(rtol, slack) / 4, 2e-6) for slack in slacks]
    return stacks.split(certificate.ends(operators, weights, randomness, left, delta), weights)


def _widened(lower: jax.Array, upper: jax.Array, terms: int) -> Interval:
    slack = scaling.rounding_allowance(terms)
    return Interval(lower / (1 + slack), upper * (1 + slack))


def of_stacks(
    operators: Sequence[Operator],
    weights: Sequence[Any],
    randomness: jax.Array,
    rtol: float,
    delta: float,
) -> list[Interval]:
    """The norms of each operator with its stack of weights, from `gaussians`."""
    found: dict[int, Interval] = {}
    small: list[int] = []
    large: list[int] = []
    for i, operator in enumerate(operators):
        if isinstance(operator, Diagonal):
            exact = jax.vmap(operator.spectral_norm)(weights[i])
            found[i] = _widened(exact, exact, 1)
        else:
            (small if min(operator.shape) <= _LARGEST_DIRECT else large).append(i)
    of_large = functools.partial(_of_large, randomness, rtol, delta)
    for method, chosen in (_of_small, small), (of_large, large):
        if not chosen:
            continue
        fixed = lax.stop_gradient([weights[i] for i in chosen])
        results = method([operators[i] for i in chosen], fixed)
        for i, (lower, upper, steps) in zip(chosen, results, strict=True):
            ends = _widened(lower, upper, operators[i].terms)
            found[i] = lanczos.with_cold_gradient(operators[i], weights[i], 2 * steps.max(), ends)
    return [found[i] for i in range(len(operators))]
