"""An interval for an operator's norm, by Lanczos steps from a random start.

After van Dorsselaer, Hochstenbach and van der Vorst (2000); `docs/bound.md` has the argument.
After k steps on the Gram operator, the next Lanczos vector is p(A^T A) v with length 1, so p is at
most 1/|c| at the squared norm, where c is the start's component along the top singular vector.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin import lanczos, scaling

SMALLEST_DELTA = 1e-7
_PRIVATE_SEED = 0x6C69706D
_LARGEST_DIRECT = 32
_SQUARINGS = 22
_MAX_STEPS = 4096
_FINE, _COARSE = 1024, 256  # How many candidates for the squared norm are tested at once.
_FINE_PER_TOLERANCE = 32


class Interval(NamedTuple):
    """`lower` is below the norm, and `upper` above it except with probability delta."""

    lower: jax.Array
    upper: jax.Array


class _Lanczos(NamedTuple):
    steps: jax.Array
    alphas: jax.Array
    betas: jax.Array
    previous: jax.Array
    vector: jax.Array


class _Candidates(NamedTuple):
    """Increasing values t for the squared norm, and what the steps so far say about each."""

    values: jax.Array
    pivots: jax.Array  # The last pivot of t I - T, where T is the tridiagonal matrix.
    polynomial: jax.Array  # p(t)
    above: jax.Array  # Whether t is above every eigenvalue of T.

    def absorb(self, run: _Lanczos, step: jax.Array) -> "_Candidates":
        coupling = jnp.where(step == 0, 0, run.betas[step - 1])
        pivots = self.values - run.alphas[step] - coupling**2 / self.pivots
        polynomial = self.polynomial * (pivots / run.betas[step])
        return _Candidates(self.values, pivots, polynomial, self.above & (pivots > 0))

    def lower(self) -> jax.Array:
        return jnp.max(jnp.where(self.above, self.values[0], self.values))

    def upper(self, threshold: float) -> jax.Array:
        certified = self.above & (self.polynomial >= threshold)
        return jnp.min(jnp.where(certified, self.values, jnp.inf))


def check_tolerances(rtol: float, delta: float) -> None:
    if not 0 < rtol < math.inf:
        raise ValueError(f"rtol must be positive and finite, but is {rtol}.")
    if not SMALLEST_DELTA <= delta < 1:
        raise ValueError(f"delta must be in [{SMALLEST_DELTA}, 1) for float32, but is {delta}.")


def gaussians(key: jax.Array | None, size: int, stream: int = 0) -> np.ndarray | jax.Array:
    """The two random vectors that `interval` needs, for operators up to this size.

    They are independent of anything else drawn from `key`, such as the weights themselves.
    """
    shape = 2, 1 << (size - 1).bit_length()  # Few sizes, so few compilations.
    if key is None:
        return np.random.default_rng(_PRIVATE_SEED + stream).standard_normal(shape, np.float32)
    return jax.random.normal(jax.random.fold_in(key, _PRIVATE_SEED + stream), shape, jnp.float32)


def _balancing_scales(product: Callable, probe: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Powers of two for before and after the product, which bring its norm near 1."""

    def attempt(state: tuple) -> tuple:
        before = state[1]
        image = product(probe * before)
        peak = jnp.max(jnp.abs(image))
        usable = (peak > 2.0**-40) & (peak < 2.0**40) & jnp.isfinite(image.sum()) | (before != 1)
        retry = jnp.where(peak <= 2.0**-40, jnp.float32(2.0**64), jnp.float32(2.0**-64))
        after = jnp.clip(scaling.unit_scale(image), 2.0**-60, 2.0**60)
        return usable, jnp.where(usable, before, retry), after

    one = jnp.float32(1)
    return lax.while_loop(lambda state: ~state[0], attempt, (jnp.bool(False), one, one))[1:]


def _by_squaring(gram: Callable, size: int) -> jax.Array:
    """The top eigenvalue of a small `gram`, to rounding, from the norms of its powers."""

    def square(power: jax.Array, exponent: Any) -> tuple[jax.Array, jax.Array]:
        power, norm = scaling.normalize(power)
        return jnp.dot(power, power, precision="highest"), norm**exponent

    exponents = 0.5 ** np.arange(_SQUARINGS, dtype=np.float32)
    return jnp.prod(
        lax.scan(square, jax.vmap(gram)(jnp.eye(size, dtype=jnp.float32)), exponents)[1]
    )


def _by_lanczos(
    gram: Callable, randomness: jax.Array, tolerance: float, delta: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Both ends for the top eigenvalue of `gram`, to a ratio `1 + tolerance`, and the steps."""
    size = randomness.shape[1]
    threshold = math.sqrt(2 * size / math.pi) / delta
    max_steps = min(math.ceil(math.log(2 * threshold) / math.sqrt(tolerance)) + 8, _MAX_STEPS)
    spacing = tolerance / _FINE_PER_TOLERANCE
    fine = spacing * np.arange(_FINE)
    coarse = np.geomspace(spacing * _FINE, 1e12, _COARSE)
    grid = np.concatenate([1 + fine, 1 + coarse], dtype=np.float32)
    start, _ = scaling.normalize(randomness[0])
    nudge, _ = scaling.normalize(randomness[1])

    def advance(run: _Lanczos) -> _Lanczos:
        k = run.steps
        residual = gram(run.vector) - run.betas[k - 1] * run.previous
        alpha = jnp.sum(residual * run.vector)
        # Near the identity, rounding can erase the start's component along the top vector.
        residual += jnp.where(k == 0, 2.4e-7 * alpha, 0) * nudge - alpha * run.vector
        vector, beta = scaling.normalize(residual)
        return _Lanczos(
            k + 1, run.alphas.at[k].set(alpha), run.betas.at[k].set(beta), run.vector, vector
        )

    def candidates_from(base: jax.Array, run: _Lanczos) -> _Candidates:
        ones = jnp.ones_like(grid)
        fresh = _Candidates(base * grid, ones, ones, ones > 0)
        return lax.fori_loop(0, run.steps, lambda k, found: found.absorb(run, k), fresh)

    def may_narrow(run: _Lanczos, found: _Candidates) -> jax.Array:
        wide = found.upper(threshold) > found.lower() * (1 + tolerance)
        return (run.steps == 0) | wide & (run.steps < max_steps) & (run.betas[run.steps - 1] > 0)

    def off_centre(run: _Lanczos, found: _Candidates) -> jax.Array:
        base = found.values[0]
        return (run.alphas[0] > base) | (found.lower() > base * grid[_FINE * 3 // 4])

    def step(state: tuple) -> tuple:
        run = advance(state[0])
        return run, state[1].absorb(run, run.steps - 1)

    def narrow_and_recentre(state: tuple) -> tuple:
        run, found = lax.while_loop(lambda s: may_narrow(*s) & ~off_centre(*s), step, state)
        return run, candidates_from(jnp.maximum(found.lower(), run.alphas[0]), run)

    coefficients = jnp.zeros(max_steps, jnp.float32)
    run = _Lanczos(jnp.int32(0), coefficients, coefficients, jnp.zeros_like(start), start)
    run, found = lax.while_loop(
        lambda s: may_narrow(*s) | off_centre(*s),
        narrow_and_recentre,
        (run, candidates_from(jnp.float32(0), run)),
    )
    is_zero = (run.alphas[0] == 0) & (run.betas[0] == 0)
    poison = jnp.where(jnp.isfinite(jnp.sum(run.alphas + run.betas)), 0, jnp.nan)
    upper = jnp.where(is_zero, 0, found.upper(threshold))
    return found.lower() + poison, upper + poison, run.steps


@functools.partial(jax.jit, static_argnames=("operator", "rtol", "delta"))
def interval(
    operator: lanczos.Operator, weights: Any, randomness: jax.Array, rtol: float, delta: float
) -> Interval:
    """The operator's norm, from `gaussians` at least as long as its smaller side."""
    fixed = lax.stop_gradient(weights)
    first, second = (functools.partial(f, fixed) for f in (operator.apply, operator.adjoint))
    if operator.shape[1] < operator.shape[0]:
        first, second = second, first
    size = min(operator.shape)
    randomness = randomness[:, :size]
    before, after = _balancing_scales(first, randomness[0])

    def gram(x: jax.Array) -> jax.Array:
        return second(first(x * before) * after * before) * after

    slack = scaling.rounding_allowance(operator.terms)
    narrowing = max(rtol - 2.01 * slack * (1 + rtol), min(rtol, slack) / 4, 2e-6)
    if size <= _LARGEST_DIRECT:
        lower = upper = _by_squaring(gram, size)
        steps: int | jax.Array = size
    else:
        lower, upper, steps = _by_lanczos(gram, randomness, (1 + narrowing) ** 2 - 1, delta)
    ends = Interval(
        jnp.sqrt(lower) / (1 + slack) / after / before,
        jnp.sqrt(upper) * (1 + slack) / after / before,
    )
    vector = lanczos.top_vector(operator, fixed, 2 * steps)
    return lanczos.with_gradient(operator, weights, vector, ends)
