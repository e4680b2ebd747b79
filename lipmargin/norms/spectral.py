"""The spectral norm of a matrix or of any linear function."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from lipmargin.norms import intervals, lanczos
from lipmargin.norms.method import Interval
from lipmargin.numerics import scaling, stacks
from lipmargin.numerics.stacks import Tree
from lipmargin.operators import function, linear
from lipmargin.operators.protocol import Operator, OperatorWeights

Example = ArrayLike | jax.ShapeDtypeStruct


def _read(op: ArrayLike | Callable, example: Example | None) -> tuple[Operator, OperatorWeights]:
    """The operator of a matrix or of a function, and its weights."""
    if not callable(op):
        matrix = linear.real_float32(op)
        return linear.dense(matrix), matrix
    if example is None:
        raise ValueError("The norm of a function needs an example input, for its shape.")
    return function.read(op, example)


@functools.partial(jax.jit, static_argnums=0)
def _has_offset(operator: Operator, weights: OperatorWeights) -> jax.Array:
    """Whether the function moves zero."""
    # Tracing the adjoint raises for a function that is not even affine.
    operator.adjoint(weights, jnp.zeros(operator.shape[1], jnp.float32))
    return jnp.any(jnp.abs(operator.apply(weights, jnp.zeros(operator.shape[0], jnp.float32))) > 0)


def _if_linear(operator: Operator, weights: OperatorWeights, norms: Tree) -> Tree:
    """The norms, unless the function has a bias: that is an error, or NaN where it is traced."""
    if isinstance(operator, linear.Linear):
        return norms
    affine = _has_offset(operator, lax.stop_gradient(weights))
    if isinstance(affine, jax.core.Tracer):
        return jax.tree.map(lambda norm: jnp.where(affine, jnp.nan, norm), norms)
    if affine:
        raise ValueError("The function is affine, not linear: leave out its bias.")
    return norms


@functools.partial(jax.jit, static_argnames=("operator", "rtol", "delta"))
def _interval(
    operator: Operator, weights: OperatorWeights, randomness: jax.Array, rtol: float, delta: float
) -> Interval:
    (ends,) = intervals.of_stacks([operator], [stacks.of_one(weights)], randomness, rtol, delta)
    return stacks.only(ends)


def spectral_norm(
    op: ArrayLike | Callable,
    example: Example | None = None,
    *,
    key: jax.Array | None = None,
    rtol: float = 1e-3,
    delta: float = 1e-6,
) -> Interval:
    """An interval that holds the largest singular value, from products alone.

    It uses the Lanczos bounds of van Dorsselaer, Hochstenbach and van der Vorst (2000), in float32
    at the highest precision. It works under `jit`, `vmap` and `grad`.

    Args:
        op: A matrix, or a linear function of one array.
        example: An input of that function. Only its shape and dtype matter.
        key: Draws the start vector. Weights trained against one key need another to be measured.
        rtol: It stops once `upper / lower <= 1 + rtol`. If float32 cannot get there, the interval
            is wider and still valid.
        delta: The chance, over `key`, that the upper end is too low.

    Returns:
        An `Interval` of two float32 scalars, whose gradients hold the singular vectors fixed. Both
        are NaN if a weight is NaN, or if the function's transpose rule is not its adjoint.

    Raises:
        ValueError: If `op` is complex, is no matrix, or is a function that is not linear or lacks
            an example. Under `jit`, a function with a bias gives NaN instead.

    >>> lower, upper = spectral_norm(jnp.diag(jnp.array([3.0, 2.0, 1.0])))
    >>> bool(lower <= 3 <= upper <= 1.001 * lower)
    True
    """
    intervals.check_tolerances(rtol, delta)
    operator, weights = _read(op, example)
    ends = _interval(operator, weights, intervals.gaussians(key, [operator]), rtol, delta)
    return _if_linear(operator, weights, ends)


@functools.partial(jax.jit, static_argnames=("operator", "steps", "transposed"))
def _power_steps(
    operator: Operator, weights: OperatorWeights, vector: jax.Array, steps: int, transposed: bool
) -> tuple[jax.Array, jax.Array]:
    fixed, start = lax.stop_gradient((weights, linear.real_float32(vector).ravel()))
    first, second = operator.apply, operator.adjoint
    if transposed:
        first, second = second, first

    def direction(x: jax.Array) -> jax.Array:
        return scaling.normalize(scaling.rescaled(x)[0])[0]

    def step(_: int, previous: jax.Array) -> jax.Array:
        return second(fixed, direction(first(fixed, direction(previous))))

    usable = jnp.all(jnp.isfinite(start)) & jnp.any(start != 0)
    last = lax.fori_loop(0, steps, step, jnp.where(usable, start, lanczos.noise(start.size)))
    right = direction(first(fixed, direction(last))) if transposed else direction(last)
    estimate = lanczos.with_gradient(operator, weights, right, scaling.norm(last))
    return estimate, direction(last).reshape(vector.shape)


def power_iteration(
    op: ArrayLike | Callable, vector: ArrayLike, *, steps: int
) -> tuple[jax.Array, jax.Array]:
    """An estimate from below of the spectral norm, and the unit vector to go on from.

    This is the estimate that spectral normalization uses (Miyato et al., 2018). It is no bound: for
    one, use `spectral_norm`.

    Args:
        op: An `(in, out)` matrix, or a linear function of arrays like `vector`.
        vector: The start; for a matrix, of size `in` or else `out`. Zeros or NaN start afresh.
        steps: How many times to apply the operator and its adjoint.

    Returns:
        The estimate, a float32 scalar whose gradient holds the singular vectors fixed, and a unit
        vector shaped like `vector`.

    Raises:
        ValueError: If `steps` is below 1, the vector does not fit, or `op` is not real and linear.

    >>> estimate, vector = power_iteration(jnp.diag(jnp.array([3.0, 1.0])), jnp.ones(2), steps=9)
    >>> round(float(estimate), 4)
    3.0
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, but is {steps}.")
    vector = jnp.asarray(vector)
    operator, weights = _read(op, vector)
    if vector.size not in operator.shape:
        raise ValueError(f"A vector of size {vector.size} does not fit shape {operator.shape}.")
    transposed = vector.size != operator.shape[0]
    estimate, direction = _power_steps(operator, weights, vector, steps, transposed)
    return _if_linear(operator, weights, estimate), direction
