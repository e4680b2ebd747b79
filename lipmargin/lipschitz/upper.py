"""A Lipschitz constant from any scalings, through the norm of the scaled operator M.

`docs/lipschitz.md` has the proof.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.lipschitz import scalings
from lipmargin.lipschitz.progress import progress_bar
from lipmargin.lipschitz.relaxation import Constants, Relaxation
from lipmargin.norms import intervals
from lipmargin.numerics import backend, scaling, stacks
from lipmargin.operators.protocol import Operator

Starts = Callable[[Sequence[Operator]], np.ndarray | jax.Array]
"""Draws the random vectors for these operators' intervals, like `intervals.gaussians`."""

_TOLERANCE = 1e-3
"""The most that the width of the interval for ||M|| adds to the constant, rounding apart."""

_HEADROOM = 2.0**30
"""Products are made at this scale. If a value that matters is too small for float32 in one pass,
it is huge in the other. The headroom makes that an overflow, which cannot go unnoticed."""


class ScaledWeights(NamedTuple):
    """What M depends on. `scalings` has each operation's D, then the input's, then the output's."""

    constants: Sequence[Constants]
    scalings: Sequence[jax.Array | np.ndarray]


def _split(vector: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """The parts of a flat vector, each as one column."""
    parts = jax.lax.split(vector, [math.prod(shape) for shape in shapes])
    return [part.reshape(1, *shape) for part, shape in zip(parts, shapes, strict=True)]


@dataclasses.dataclass(frozen=True)
class ScaledOperator:
    """M = diag(D_1, ..., D_k, D_out) G diag(D_1, ..., D_k, D_in)^-1, on flat vectors."""

    relaxation: Relaxation
    batches_well = False

    @property
    def _shapes(self) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        unknowns = self.relaxation.unknowns
        return [u.w.shape for u in unknowns], [u.z.shape for u in unknowns]

    @property
    def shape(self) -> tuple[int, int]:
        inputs, outputs = (sum(map(math.prod, shapes)) for shapes in self._shapes)
        return inputs, outputs

    @property
    def terms(self) -> int:
        return self.relaxation.terms

    def apply(self, weights: ScaledWeights, x: jax.Array) -> jax.Array:
        *inner, at_input, at_output = weights.scalings
        sources, sinks = _split(x * _HEADROOM, self._shapes[0]), {}

        def respond(index: int, z: jax.Array) -> jax.Array:
            sinks[index] = z * inner[index]
            return sources[index] / inner[index]

        dy = self.relaxation.forward(weights.constants, sources[-1] / at_input, respond)
        sinks[len(inner)] = dy * at_output
        return jnp.concatenate([sinks[index].ravel() for index in sorted(sinks)]) / _HEADROOM

    def adjoint(self, weights: ScaledWeights, y: jax.Array) -> jax.Array:
        *inner, at_input, at_output = weights.scalings
        sinks, sources = _split(y * _HEADROOM, self._shapes[1]), {}

        def respond(index: int, w: jax.Array) -> jax.Array:
            sources[index] = w / inner[index]
            return sinks[index] * inner[index]

        dx = self.relaxation.backward(weights.constants, sinks[-1] * at_output, respond)
        sources[len(inner)] = dx / at_input
        return jnp.concatenate([sources[index].ravel() for index in sorted(sources)]) / _HEADROOM


@functools.partial(backend.jit_without_tuning, static_argnums=(0, 3, 4))
def _norm_from_above(
    operator: ScaledOperator, weights: ScaledWeights, starts: jax.Array, rtol: float, delta: float
) -> jax.Array:
    (ends,) = intervals.of_stacks([operator], [stacks.of_one(weights)], starts, rtol, delta)
    return stacks.only(ends).upper


def _log_certified(
    relaxation: Relaxation, weights: ScaledWeights, starts: Starts, delta: float
) -> float:
    """ln of the constant that these scalings prove, or infinity if they leave float32's range."""
    operator = ScaledOperator(relaxation)
    rtol = _TOLERANCE / relaxation.depth + 3 * scaling.rounding_allowance(operator.terms)
    norm = _norm_from_above(operator, weights, starts([operator]), rtol, delta)
    *_, at_input, at_output = weights.scalings
    with np.errstate(all="ignore"):
        log_norm, log_input, log_output = np.log([x.item() for x in (norm, at_input, at_output)])
        log_bound = log_input - log_output + max(log_norm, relaxation.depth * log_norm)
    return float(log_bound) if np.isfinite(log_bound) else math.inf


def log_upper_end(
    relaxation: Relaxation,
    constants: Sequence[Constants],
    steps: int,
    starts: Starts,
    delta: float,
) -> float:
    """ln of a Lipschitz constant, from a search of at most `steps` sweeps, or infinity.

    Args:
        relaxation: The network's map G.
        constants: Those of its parts.
        steps: With fewer, the constant is larger, and as valid.
        starts: Draws the start vectors, which must not depend on the weights.
        delta: The chance, over those vectors, that the result is too low.
    """
    best = None
    with progress_bar("Lipschitz constant, from above", steps) as bar:
        for best in itertools.islice(scalings.improving(relaxation, constants), steps):  # noqa: B007
            bar.update()
        if best is None:
            return math.inf
        bar.set_postfix_str("certifying", refresh=False)
        bar.update(0)
        return _log_certified(relaxation, ScaledWeights(constants, best), starts, delta)
