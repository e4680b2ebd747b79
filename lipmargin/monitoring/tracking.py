"""Follows each layer's top singular vector from one training step to the next."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lipmargin.network import measurement
from lipmargin.network.graph import Network
from lipmargin.network.measurement import LayerNorms, Totals
from lipmargin.network.weights import Weights, replicated
from lipmargin.norms import estimates, lanczos
from lipmargin.norms.method import Interval
from lipmargin.numerics import backend

_MOMENTUM = 0.9
_NOISE = 1e-2


class MonitorState(NamedTuple):
    """What a monitor carries from step to step. It is plain arrays, to checkpoint with the rest.

    Each list has an entry for each stack of layers that share an operator.

    Attributes:
        vectors: The layers' top singular vectors at the last update.
        earlier_vectors: The same at the update before.
        references: The kernels that the (2,1) norms are measured from, or `None` for zero.
    """

    vectors: list[jax.Array]
    earlier_vectors: list[jax.Array]
    references: list[jax.Array] | None


@functools.partial(backend.jit_without_tuning, static_argnums=0)
def initial_state(network: Network, weights: Weights, reference: Weights | None) -> MonitorState:
    """The state for these weights, from a cold start."""
    weights = jax.tree.map(replicated, weights)
    vectors = estimates.start(list(network.stacks), network.kernels(weights))
    references = None if reference is None else network.kernels(reference, is_reference=True)
    # A step may donate its state, and one buffer cannot be donated twice.
    return MonitorState(vectors, [jnp.copy(stack) for stack in vectors], references)


def _warm_start(latest: jax.Array, earlier: jax.Array) -> jax.Array:
    """Where one layer goes on from, given its top vectors at the last two updates.

    Going on in the direction of the last move follows a drift, and speeds up a change of lead. The
    noise brings recovery from zeros, from NaN, and from being orthogonal to the new top vector.
    """
    ahead = latest + _MOMENTUM * (latest - earlier)
    return jnp.where(jnp.isfinite(ahead), ahead, 0) + _NOISE * lanczos.noise(ahead.size)


@functools.partial(jax.jit, static_argnums=(0, 3))
def estimate(
    network: Network, weights: Weights, state: MonitorState, steps: int
) -> tuple[MonitorState, LayerNorms, Totals | None]:
    """Estimates the norms at these weights, by `steps` Lanczos steps from the state's vectors.

    Returns:
        The next state, and what `measurement.summarize` makes of the estimates.

    Raises:
        ValueError: If the state was made for another network.
    """
    weights, state = jax.tree.map(replicated, (weights, state))
    operators, kernels = list(network.stacks), network.kernels(weights)
    if [stack.shape for stack in state.vectors] != estimates.vector_shapes(operators, kernels):
        raise ValueError("This monitor state belongs to another model: call init on these params.")
    starts = list(map(jax.vmap(_warm_start), state.vectors, state.earlier_vectors))
    results = estimates.step(operators, kernels, starts, steps)
    spectral = [Interval(result.norms, result.norms) for result in results]
    layers, totals = measurement.summarize(network, weights, kernels, state.references, spectral)
    vectors = [result.vectors for result in results]
    return state._replace(vectors=vectors, earlier_vectors=state.vectors), layers, totals
