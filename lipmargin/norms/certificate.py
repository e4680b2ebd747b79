"""Lanczos steps from a random start, until they confine an operator's norm from both sides.

After van Dorsselaer, Hochstenbach and van der Vorst (2000); `docs/bound.md` has the argument.
After k steps on the Gram operator, the next Lanczos vector is p(A^T A) v with length 1, so p is at
most 1/|c| at the squared norm, where c is the start's component along the top singular vector.

All layers go in rounds: each takes the steps that it is likely to need, and one review judges all.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.numerics import scaling, stacks
from lipmargin.operators.protocol import Operator, from_smaller_side

_MAX_STEPS = 4096
_FIRST_STEPS = 2
_RESCALING_ROUNDS = 3
_CANDIDATES = (1 + 1e-5 * np.expm1(np.linspace(0, math.log(1e9), 512))).astype(np.float32)
"""The values tested for a squared norm, over its lower end so far. They are densest near that."""


class _Goal(NamedTuple):
    tolerance: Any  # Of the squared norm.
    log_threshold: Any  # ln(1 / g), where |c| >= g except with probability delta.
    max_steps: Any

    @classmethod
    def of(cls, size: int, rtol: float, delta: float) -> "_Goal":
        tolerance, threshold = (1 + rtol) ** 2 - 1, math.sqrt(2 * size / math.pi) / delta
        steps = math.ceil(math.log(2 * threshold) / math.sqrt(tolerance)) + 8
        return cls(
            np.float32(tolerance), np.log(threshold, dtype="f"), np.int32(min(steps, _MAX_STEPS))
        )


class _Run(NamedTuple):
    previous: jax.Array
    vector: jax.Array
    coefficients: jax.Array  # Row k has the alpha and beta of step k, counted from 1.


class _Progress(NamedTuple):
    """For each layer. The steps run on the operator times `4^exponent`."""

    steps: jax.Array
    until: jax.Array
    exponent: jax.Array
    lower: jax.Array
    upper: jax.Array

    @classmethod
    def start(cls, exponent: jax.Array) -> "_Progress":
        none, zeros = jnp.zeros_like(exponent), jnp.zeros(exponent.shape, jnp.float32)
        return cls(none, none + _FIRST_STEPS, exponent, zeros, zeros + jnp.inf)


def _first_run(operator: Operator, randomness: jax.Array, max_steps: int) -> _Run:
    """In place of a previous vector, it holds the noise that joins the first residual."""
    start, noise = randomness[:, : min(operator.shape)]
    coefficients = jnp.zeros((max_steps + 1, 2), jnp.float32)
    return _Run(noise * noise.size**-0.5, scaling.normalize(start)[0], coefficients)


def _advance(
    operator: Operator, first_run: _Run, weights: Any, run: _Run, progress: _Progress
) -> _Run:
    first, second = from_smaller_side(operator, weights)
    root = scaling.power_of_two(progress.exponent)

    def step(k: jax.Array, run: _Run) -> _Run:
        residual = second(first(run.vector * root) * (root * root)) * root
        residual -= run.coefficients[k, 1] * run.previous
        alpha = jnp.sum(residual * run.vector)
        # Near the identity, rounding can erase the start's component along the top vector.
        residual += jnp.where(k == 0, 2.4e-7 * alpha, 0) * run.previous - alpha * run.vector
        vector, beta = scaling.normalize(residual)
        return _Run(run.vector, vector, run.coefficients.at[k + 1].set(jnp.stack([alpha, beta])))

    run = jax.tree.map(functools.partial(jnp.where, progress.steps == 0), first_run, run)
    return lax.fori_loop(progress.steps, progress.until, step, run)


def _log_polynomial(coefficients: jax.Array, steps: jax.Array, values: jax.Array) -> jax.Array:
    """ln p(t) for each layer and value, from the pivots of t I - T for the tridiagonal matrix T.

    It is NaN or minus infinity unless t is above every eigenvalue of T.
    """

    def absorb(k: jax.Array, carry: tuple) -> tuple:
        coupling, (alpha, beta) = coefficients[:, k, 1:], coefficients[:, k + 1].T[..., None]
        pivots = values - alpha - coupling**2 / carry[0]
        return pivots, carry[1] + jnp.where(k < steps[:, None], jnp.log(pivots / beta), 0)

    return lax.fori_loop(0, steps.max(), absorb, (jnp.ones_like(values), jnp.zeros_like(values)))[1]


def _review(goal: _Goal, coefficients: jax.Array, progress: _Progress) -> _Progress:
    """The ends after this round, and the steps of the next."""
    steps = progress.until
    base = jnp.maximum(progress.lower, coefficients[:, 1, 0])[:, None]
    values = base * _CANDIDATES[None]
    log_p = _log_polynomial(coefficients, steps, values)
    lower = jnp.max(jnp.where(log_p > -jnp.inf, base, values), axis=1)
    upper = jnp.min(jnp.where(log_p >= goal.log_threshold[:, None], values, jnp.inf), axis=1)
    upper, wanted = jnp.minimum(upper, progress.upper), lower * (1 + goal.tolerance)

    # At the wanted upper end, ln p grows about in step with the steps. Go most of that way.
    reached = jnp.max(jnp.where((values <= wanted[:, None]) & (log_p > 0), log_p, 0), axis=1)
    growth = jnp.clip(0.6 * (goal.log_threshold / reached - 1), 0.04, 0.5)
    more = 1 + growth * steps.astype(jnp.float32)
    until = jnp.minimum(steps + more.astype(steps.dtype), goal.max_steps)
    broken = ~jnp.isfinite(coefficients[jnp.arange(len(steps)), steps].sum(axis=1))
    ends = (jnp.where(broken, jnp.nan, end) for end in (lower, upper))
    until = jnp.where(broken | (upper <= wanted), steps, until)
    return _Progress(steps, until, progress.exponent, *ends)


def _balanced(progress: _Progress, alpha: jax.Array, may_rescale: jax.Array) -> _Progress:
    """Starts a layer again at another scale if its first alpha is so far from 1 that squares might
    leave float32's range. If no scale helps, it is zero or it has no norm."""
    bits = jnp.nan_to_num(jnp.log2(jnp.abs(alpha)), nan=jnp.inf)
    change = jnp.clip(jnp.round(-bits / 4), -30, 30).astype(progress.exponent.dtype)
    again = _Progress.start(jnp.clip(progress.exponent + change, -62, 62))
    end = jnp.where((alpha == 0) & (progress.exponent == 62), 0, jnp.nan)
    given_up = progress._replace(until=progress.steps, lower=end, upper=end)
    choose = functools.partial(jnp.select, [jnp.abs(bits) < 16, may_rescale, True])
    return jax.tree.map(lambda *options: choose(options), progress, again, given_up)


def ends(
    operators: Sequence[Operator],
    weights: Sequence[Any],
    randomness: jax.Array,
    rtols: Sequence[float],
    delta: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For the layers of all stacks: both ends before any allowance for rounding, and the steps."""
    depths = list(map(stacks.depth, weights))
    goals = [_Goal.of(min(op.shape), r, delta) for op, r in zip(operators, rtols, strict=True)]
    goal = _Goal._make(np.repeat(column, depths) for column in zip(*goals, strict=True))
    first_runs = [_first_run(op, randomness, goal.max_steps.max()) for op in operators]

    def one_round(state: tuple) -> tuple:
        rounds, runs, progress = state
        parts = zip(operators, first_runs, weights, runs, stacks.split(progress, runs), strict=True)
        runs = [
            stacks.over(functools.partial(_advance, operator, first_run), *own, in_turn=True)
            for operator, first_run, *own in parts
        ]
        coefficients = stacks.join([run.coefficients for run in runs])
        progress = _review(goal, coefficients, progress)
        progress = _balanced(progress, coefficients[:, 1, 0], rounds < _RESCALING_ROUNDS)
        return rounds + 1, runs, progress

    runs = [
        _Run._make(jnp.zeros((depth, *x.shape), x.dtype) for x in run)
        for run, depth in zip(first_runs, depths, strict=True)
    ]
    *_, last = lax.while_loop(
        lambda state: jnp.any(state[2].steps < state[2].until),
        one_round,
        (0, runs, _Progress.start(jnp.zeros(sum(depths), jnp.int32))),
    )
    undo = scaling.power_of_two(-2 * last.exponent)
    return jnp.sqrt(last.lower) * undo, jnp.sqrt(last.upper) * undo, last.steps
