"""The method for operators whose norm is a formula of their weights, such as a learned scale."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp

from lipmargin.norms.method import Estimate, Interval, Method, Request, Stack, Tracker
from lipmargin.numerics.stacks import over
from lipmargin.operators.protocol import HasClosedForm


def _norms(stack: Stack) -> jax.Array:
    return over(cast(HasClosedForm, stack.operator).spectral_norm, stack.weights)


def _intervals(
    stacks: Sequence[Stack], known: Sequence[Interval], request: Request
) -> list[Interval]:
    return [Interval(norms, norms) for norms in map(_norms, stacks)]


def _start(stacks: Sequence[Stack]) -> list[jax.Array]:
    """No vector is needed. Each layer keeps one zero, as checkpoints cannot hold empty arrays."""
    return [jnp.zeros((stack.depth, 1), jnp.float32) for stack in stacks]


def _step(stacks: Sequence[Stack], vectors: Sequence[jax.Array], steps: int) -> list[Estimate]:
    return list(map(Estimate, map(_norms, stacks), _start(stacks)))


METHOD = Method(
    suits=lambda operator: isinstance(operator, HasClosedForm),
    intervals=_intervals,
    tracker=Tracker(vector_size=lambda operator: 1, start=_start, step=_step),
)
