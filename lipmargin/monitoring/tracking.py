"""Follows each layer's top singular vector from one training step to the next."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lipmargin.network import measurement
from lipmargin.network.graph import Network
from lipmargin.network.measurement import LayerNorms, Totals
from lipmargin.network.weights import Weights
from lipmargin.norms import lanczos
from lipmargin.norms.intervals import Interval
from lipmargin.operators.diagonal import Diagonal
from lipmargin.operators.linear import Linear

_COLD_START_PRODUCTS = 80


class MonitorState(NamedTuple):
    """Plain arrays, one for each stack of layers with the same operator."""

    vectors: list[jax.Array]
    earlier_vectors: list[jax.Array]
    references: list[jax.Array] | None


def _iterated(network: Network) -> dict[int, Linear]:
    """The stacks that need a vector, by their place. A learned scale's norm needs none."""
    return {i: op for i, op in enumerate(network.stacks) if not isinstance(op, Diagonal)}


@functools.partial(jax.jit, static_argnums=0)
def initial_state(network: Network, weights: Weights, reference: Weights | None) -> MonitorState:
    kernels = network.kernels(weights)
    vectors = [jnp.zeros((len(stack), 1), jnp.float32) for stack in kernels]
    if iterated := _iterated(network):
        own = [kernels[i] for i in iterated]
        found = lanczos.top_vectors(list(iterated.values()), own, _COLD_START_PRODUCTS)
        for i, stack in zip(iterated, found, strict=True):
            vectors[i] = stack
    references = reference and network.kernels(reference, is_reference=True)
    return MonitorState(vectors, [jnp.copy(stack) for stack in vectors], references)


def _refine(
    network: Network, kernels: list[jax.Array], starts: list[jax.Array], steps: int
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Each stack's norm estimates and next vectors."""
    vectors, norms = list(starts), {}
    if iterated := _iterated(network):
        own = [kernels[i] for i in iterated], [starts[i] for i in iterated]
        found = lanczos.refine(list(iterated.values()), *own, steps)
        for i, norm, stack in zip(iterated, *found, strict=True):
            norms[i], vectors[i] = norm, stack
    for i, operator in enumerate(network.stacks):
        if isinstance(operator, Diagonal):
            norms[i] = jax.vmap(operator.spectral_norm)(kernels[i])
    return [norms[i] for i in range(len(kernels))], vectors


@functools.partial(jax.jit, static_argnums=(0, 3))
def estimate(
    network: Network, weights: Weights, state: MonitorState, steps: int
) -> tuple[MonitorState, LayerNorms, Totals | None]:
    """The next state, and what `measurement.summarize` makes of the estimates."""
    expected = [
        (len(layers), 1 if isinstance(operator, Diagonal) else operator.shape[0])
        for operator, layers in network.stacks.items()
    ]
    if [vectors.shape for vectors in state.vectors] != expected:
        raise ValueError("This monitor state belongs to another model: call init on these params.")
    kernels = network.kernels(weights)
    starts = list(map(jax.vmap(lanczos.warm_start), state.vectors, state.earlier_vectors))
    norms, vectors = _refine(network, kernels, starts, steps)
    spectral = [Interval(norm, norm) for norm in norms]
    found = measurement.summarize(network, weights, kernels, state.references, spectral)
    return state._replace(vectors=vectors, earlier_vectors=state.vectors), *found
