"""The method for any operator: Lanczos steps from a random start, until they confine its norm.

After van Dorsselaer, Hochstenbach and van der Vorst (2000); `docs/norms.md` has the argument.
After k steps on the Gram operator, the next Lanczos vector is p(A^T A) v and has length 1. So p is
at most 1/|c| at the squared norm, where c is the start's component along the top singular vector.
A random start has a tiny c only rarely, so the squared norm lies below the point where p is huge.

All layers go in rounds: each takes the steps that it is likely to need, and one review judges all.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.norms import lanczos
from lipmargin.norms.method import Interval, Method, Request, Stack
from lipmargin.numerics import scaling
from lipmargin.numerics.stacks import Tree, join, over, split
from lipmargin.operators.protocol import Operator, OperatorWeights, from_smaller_side

_MAX_STEPS = 4096
_FIRST_STEPS = 2
_RESCALING_ROUNDS = 3
_LARGEST_EXPONENT = 62
_RESIDUAL_NOISE = 2.4e-7
_CANDIDATES = (1 + 1e-5 * np.expm1(np.linspace(0, math.log(1e9), 512))).astype(np.float32)
"""The values tested for a squared norm, as multiples of its lower end. They are densest near 1."""


class _Goals(NamedTuple):
    """When each layer may stop.

    Attributes:
        tolerance: The relative width wanted, for the squared norm.
        log_threshold: ln(1 / g), where |c| >= g except with probability delta.
        max_steps: Enough steps for any spectrum, in exact arithmetic.
    """

    tolerance: np.ndarray
    log_threshold: np.ndarray
    max_steps: np.ndarray

    @classmethod
    def of(cls, stacks: Sequence[Stack], request: Request) -> "_Goals":
        operators = [stack.operator for stack in stacks for _ in range(stack.depth)]
        sizes = np.array([min(operator.shape) for operator in operators])
        tolerance = (1 + np.array([request.rtol_before_rounding(op) for op in operators])) ** 2 - 1
        threshold = np.sqrt(2 * sizes / np.pi) / request.delta
        steps = np.minimum(np.ceil(np.log(2 * threshold) / np.sqrt(tolerance)) + 8, _MAX_STEPS)
        return cls(tolerance.astype("float32"), np.log(threshold, dtype="f"), steps.astype("int32"))


class _Recurrence(NamedTuple):
    """A layer's last two Lanczos vectors. Row k of `coefficients` has step k's alpha and beta."""

    previous: jax.Array
    vector: jax.Array
    coefficients: jax.Array


class _Standing(NamedTuple):
    """Where each layer stands.

    Attributes:
        steps: The steps taken so far.
        until: The steps that it will have taken after the next round. It is done if they are equal.
        exponent: The steps run on the operator times `4^exponent`, so that squares stay in range.
        lower: The lower end for that operator's squared norm.
        upper: The upper end for it.
    """

    steps: jax.Array
    until: jax.Array
    exponent: jax.Array
    lower: jax.Array
    upper: jax.Array

    @classmethod
    def start(cls, exponent: jax.Array) -> "_Standing":
        steps, zeros = jnp.zeros_like(exponent), jnp.zeros(exponent.shape, jnp.float32)
        return cls(steps, steps + _FIRST_STEPS, exponent, lower=zeros, upper=zeros + jnp.inf)


class _Round(NamedTuple):
    """What one round hands to the next."""

    rounds: jax.Array
    recurrences: list[_Recurrence]
    progress: _Standing


def _first_recurrence(operator: Operator, randomness: jax.Array, max_steps: int) -> _Recurrence:
    """In place of a previous vector, it holds the noise that joins the first residual."""
    start, noise = randomness[:, : min(operator.shape)]
    coefficients = jnp.zeros((max_steps + 1, 2), jnp.float32)
    return _Recurrence(noise * noise.size**-0.5, scaling.normalize(start)[0], coefficients)


def _advance(
    operator: Operator,
    beginning: _Recurrence,
    weights: OperatorWeights,
    recurrence: _Recurrence,
    progress: _Standing,
) -> _Recurrence:
    """One layer's steps in one round. A layer without steps so far starts from `beginning`."""
    first, second = from_smaller_side(operator, weights)
    # The factor for the Gram operator, root^4, may be out of range itself. It is applied in parts.
    root = scaling.power_of_two(progress.exponent)

    def step(k: jax.Array, recurrence: _Recurrence) -> _Recurrence:
        previous, vector, coefficients = recurrence
        residual = second(first(vector * root) * (root * root)) * root
        residual -= lax.dynamic_index_in_dim(coefficients, k, keepdims=False)[1] * previous
        alpha = jnp.sum(residual * vector)
        # Near the identity, rounding can erase the start's component along the top vector. Noise
        # in the first residual puts a random one back.
        residual += jnp.where(k == 0, _RESIDUAL_NOISE * alpha, 0) * previous - alpha * vector
        following, beta = scaling.normalize(residual)
        coefficients = lax.dynamic_update_index_in_dim(
            coefficients, jnp.stack([alpha, beta]), k + 1, 0
        )
        return _Recurrence(vector, following, coefficients)

    recurrence = _select(progress.steps == 0, beginning, recurrence)
    # An index without a sign needs no code to count from the end, which would take time to compile.
    first_step, end = progress.steps.astype(jnp.uint32), progress.until.astype(jnp.uint32)
    return lax.fori_loop(first_step, end, step, recurrence)


def _log_polynomial(coefficients: jax.Array, steps: jax.Array, values: jax.Array) -> jax.Array:
    """ln p(t) for each layer and value t, from the pivots of t I - T for the tridiagonal matrix T.

    It is NaN or minus infinity unless t is above every eigenvalue of T.
    """

    def absorb(k: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        pivots, log_p = carry
        previous_beta = coefficients[:, k, 1, None]
        alpha, beta = coefficients[:, k + 1].T[..., None]
        pivots = values - alpha - previous_beta**2 / pivots
        return pivots, log_p + jnp.where(k < steps[:, None], jnp.log(pivots / beta), 0)

    return lax.fori_loop(0, steps.max(), absorb, (jnp.ones_like(values), jnp.zeros_like(values)))[1]


def _review(goals: _Goals, coefficients: jax.Array, progress: _Standing) -> _Standing:
    """The ends after this round, and the steps of the next."""
    steps, first_alpha = progress.until, coefficients[:, 1, 0]
    base = jnp.maximum(progress.lower, first_alpha)[:, None]
    values = base * _CANDIDATES[None]
    log_p = _log_polynomial(coefficients, steps, values)
    is_above_ritz_values = log_p > -jnp.inf
    lower = jnp.max(jnp.where(is_above_ritz_values, base, values), axis=1)
    upper = jnp.min(jnp.where(log_p >= goals.log_threshold[:, None], values, jnp.inf), axis=1)
    upper, wanted = jnp.minimum(upper, progress.upper), lower * (1 + goals.tolerance)

    # At the wanted upper end, ln p grows about linearly with the steps. The next round goes most of
    # the way to the threshold at that rate, but adds between 4% and 50% of the steps so far.
    reached = jnp.max(jnp.where((values <= wanted[:, None]) & (log_p > 0), log_p, 0), axis=1)
    growth = jnp.clip(0.6 * (goals.log_threshold / reached - 1), 0.04, 0.5)
    more = 1 + growth * steps.astype(jnp.float32)
    until = jnp.minimum(steps + more.astype(steps.dtype), goals.max_steps)

    broken = ~jnp.isfinite(coefficients[jnp.arange(len(steps)), steps].sum(axis=1))
    until = jnp.where(broken | (upper <= wanted), steps, until)
    lower, upper = jnp.where(broken, jnp.nan, lower), jnp.where(broken, jnp.nan, upper)
    return _Standing(steps, until, progress.exponent, lower, upper)


def _rescaled(progress: _Standing, first_alpha: jax.Array, may_restart: jax.Array) -> _Standing:
    """Restarts at another scale the layers whose squares might leave float32's range.

    If no scale helps, a layer is zero, or it has no norm and gets NaN.
    """
    bits = jnp.nan_to_num(jnp.log2(jnp.abs(first_alpha)), nan=jnp.inf)
    change = jnp.clip(jnp.round(-bits / 4), -30, 30).astype(progress.exponent.dtype)
    exponent = jnp.clip(progress.exponent + change, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    is_zero = (first_alpha == 0) & (progress.exponent == _LARGEST_EXPONENT)
    end = jnp.where(is_zero, 0, jnp.nan)
    given_up = progress._replace(until=progress.steps, lower=end, upper=end)
    otherwise = _select(may_restart, _Standing.start(exponent), given_up)
    return _select(jnp.abs(bits) < 16, progress, otherwise)


def _select(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def _search(
    stacks: Sequence[Stack], goals: _Goals, randomness: jax.Array, skip: jax.Array
) -> _Standing:
    """Runs rounds until every layer is done. Layers marked in `skip` take no steps."""
    beginnings = [_first_recurrence(s.operator, randomness, goals.max_steps.max()) for s in stacks]

    def without_skipped(progress: _Standing) -> _Standing:
        return progress._replace(until=jnp.where(skip, progress.steps, progress.until))

    def one_round(search: _Round) -> _Round:
        by_stack = split(search.progress, search.recurrences)
        recurrences = [
            over(functools.partial(_advance, operator, beginning), weights, *own, in_turn=True)
            for (operator, weights), beginning, *own in zip(
                stacks, beginnings, search.recurrences, by_stack, strict=True
            )
        ]
        coefficients = join([recurrence.coefficients for recurrence in recurrences])
        progress = _review(goals, coefficients, search.progress)
        progress = _rescaled(progress, coefficients[:, 1, 0], search.rounds < _RESCALING_ROUNDS)
        return _Round(search.rounds + 1, recurrences, without_skipped(progress))

    def is_unfinished(search: _Round) -> jax.Array:
        return jnp.any(search.progress.steps < search.progress.until)

    blank = [
        _Recurrence._make(jnp.zeros((stack.depth, *x.shape), x.dtype) for x in beginning)
        for stack, beginning in zip(stacks, beginnings, strict=True)
    ]
    progress = without_skipped(_Standing.start(jnp.zeros(skip.shape, jnp.int32)))
    return lax.while_loop(is_unfinished, one_round, _Round(jnp.int32(0), blank, progress)).progress


def _intervals(
    stacks: Sequence[Stack], known: Sequence[Interval], request: Request
) -> list[Interval]:
    goals, earlier = _Goals.of(stacks, request), join(known)
    is_settled = jnp.isfinite(earlier.upper)
    fixed = [Stack(operator, lax.stop_gradient(weights)) for operator, weights in stacks]
    last = _search(fixed, goals, request.randomness, skip=is_settled)
    undo_scale = scaling.power_of_two(-2 * last.exponent)
    ends = Interval(jnp.sqrt(last.lower) * undo_scale, jnp.sqrt(last.upper) * undo_scale)
    ends = _select(is_settled, earlier, ends)
    # A singular vector converges more slowly than its value, so a gradient gets twice the steps.
    gradient_steps = jnp.where(is_settled, goals.max_steps, 2 * last.steps)
    return [
        lanczos.with_cold_gradient(*stack, steps.max(), own)
        for stack, (steps, own) in zip(stacks, split((gradient_steps, ends), known), strict=True)
    ]


METHOD = Method(suits=lambda operator: True, intervals=_intervals, tracker=lanczos.TRACKER)
