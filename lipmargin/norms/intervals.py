"""Intervals that hold the spectral norms of operators, each by the methods that suit it."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.norms import choice, products
from lipmargin.norms.method import Interval, Request, Stack
from lipmargin.numerics import scaling
from lipmargin.numerics.stacks import over
from lipmargin.operators.linear import Linear
from lipmargin.operators.protocol import HasClosedForm, Operator, OperatorWeights

SMALLEST_DELTA = 1e-7
"""Below this, the start's component that an upper end counts on would drown in rounding."""

_PRIVATE_SEED = 0x6C69706D


def check_tolerances(rtol: float, delta: float) -> None:
    """Raises `ValueError` unless an interval can be asked for with these settings."""
    if not 0 < rtol < math.inf:
        raise ValueError(f"rtol must be positive and finite, but is {rtol}.")
    if not SMALLEST_DELTA <= delta < 1:
        raise ValueError(f"delta must be in [{SMALLEST_DELTA}, 1) for float32, but is {delta}.")


def gaussians(
    key: jax.Array | None, operators: Sequence[Operator], stream: int = 0
) -> np.ndarray | jax.Array:
    """The two random vectors that `of_stacks` needs for these operators.

    They are independent of anything else drawn from `key`, such as the weights themselves.

    Args:
        key: A JAX random key, or `None` for a fixed draw that compiles nothing.
        operators: The operators to be measured. There may be none.
        stream: Different numbers give independent draws from one key.

    Returns:
        A float32 array with two rows, as long as the largest of the operators' smaller sides.
    """
    shape = 2, max((min(operator.shape) for operator in operators), default=1)
    if key is None:
        return np.random.default_rng(_PRIVATE_SEED + stream).standard_normal(shape, np.float32)
    return jax.random.normal(jax.random.fold_in(key, _PRIVATE_SEED + stream), shape, jnp.float32)


def of_stacks(
    operators: Sequence[Operator],
    weights: Sequence[OperatorWeights],
    randomness: jax.Array,
    rtol: float,
    delta: float,
) -> list[Interval]:
    """Intervals for the spectral norms of many layers.

    A lower end is never above its upper end. If the steps themselves show that an upper end was too
    low, it is infinity. If a weight is NaN, or an operator's adjoint is wrong, both ends are NaN.

    Args:
        operators: One for each stack.
        weights: For each operator, its layers' weights along a leading axis.
        randomness: From `gaussians`.
        rtol: An interval is narrow enough once `upper <= (1 + rtol) * lower`.
        delta: For each layer, the chance that its upper end is too low.

    Returns:
        For each operator, an `Interval` of arrays of shape `(layers,)`. Their gradients hold the
        top singular vectors fixed.

    >>> operators, kernels = [Linear(2, 1)], [jnp.array([[[3.0], [4.0]]])]
    >>> (ends,) = of_stacks(operators, kernels, gaussians(None, operators), 1e-3, 1e-6)
    >>> bool(ends.lower[0] <= 5 <= ends.upper[0])
    True
    """
    stacks, request = choice.smallest_stacks(operators, weights), Request(rtol, delta, randomness)
    plans = [choice.methods_for(stack.operator) for stack in stacks]
    ends = [_unknown(stack.depth) for stack in stacks]
    for method in choice.METHODS:
        if chosen := [i for i, plan in enumerate(plans) if method in plan]:
            better = method.intervals(
                [stacks[i] for i in chosen], [ends[i] for i in chosen], request
            )
            for i, interval in zip(chosen, better, strict=True):
                ends[i] = interval
    return list(map(_made_safe, stacks, ends))


def _unknown(depth: int) -> Interval:
    return Interval(jnp.zeros(depth, jnp.float32), jnp.full(depth, jnp.inf, jnp.float32))


def _made_safe(stack: Stack, ends: Interval) -> Interval:
    """Widens the ends for rounding, and withdraws those that are shown to be wrong."""
    operator, weights = stack
    widening = 1 + scaling.rounding_allowance(operator.terms)
    lower, upper = ends.lower / widening, ends.upper * widening
    # A layer's products are written in this package. A function's are whatever its author wrote.
    if not isinstance(operator, Linear | HasClosedForm):
        error = over(functools.partial(products.error, operator), lax.stop_gradient(weights))
        lower = jnp.maximum(jnp.minimum(lower, ends.lower - error), 0)
        upper = jnp.maximum(upper, ends.upper + error)
    # A lower end is attained by some vector. So if the ends cross, the upper one had bad luck.
    return Interval(lower, jnp.where(lower > upper, jnp.inf, upper))
