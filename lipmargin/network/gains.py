"""Carries gains through a network's graph, in logarithms.

One pass follows many moves at once: that of the input, of all constants together, and of each
step's output. Differentiating the total gain would be cheaper, but would understate the gains
through a concatenation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.network import sizes, steps
from lipmargin.network.graph import Network
from lipmargin.network.nodes import MOST_UNROLLED, Nodes, rounded_up, static_log
from lipmargin.network.weights import Weights
from lipmargin.numerics import scaling
from lipmargin.numerics.log_space import LOG_ZERO, log
from lipmargin.tracing.program import Op, Value
from lipmargin.tracing.replay import Evaluation

_CONSTANTS, _SOURCES = -1, -2
"""The last two columns of the table of gains."""
_HUGE, _LOG_HUGE = 1e18, 1e4
"""A constant this large, such as a mask of minus infinity, is given that logarithm for its size.
Its own squares would overflow, and turn sums and gradients into NaN."""


class Gains(NamedTuple):
    """The gains of a network, as natural logarithms with `LOG_ZERO` for zero.

    A gain through a step without a rule is infinite.

    Attributes:
        total: The Lipschitz constant.
        before: For each trained layer, the gain from the network's input to its own. Tokens count
            as one-hot vectors here.
        offset: For each, the most that constants add to the norm of its input, for one example.
        after: For each, the gain from its output to the logits.
        biases: For each trained bias, its norm times the gain from it to the logits.
        after_biases: For each, that gain alone.
        largest_constant: The largest norm of a bias, or of an activation at zero.
        fixed: On a chain, the product of all gains but those of the trained layers.
        products: `(products, 2)`, the gains of each product from its two factors.
        max_radius: The constant holds for moves of a real input up to this long.
    """

    total: jax.Array
    before: jax.Array
    offset: jax.Array
    after: jax.Array
    biases: jax.Array
    after_biases: jax.Array
    largest_constant: jax.Array
    fixed: jax.Array
    products: jax.Array
    max_radius: jax.Array


def _propagate(
    nodes: Nodes, log_gains: jax.Array, own: jax.Array, constants: jax.Array
) -> jax.Array:
    """Entry (i, j) is the gain from node j to node i, with two more columns at the end."""
    count = len(nodes) + 1
    columns = np.arange(count + 2, dtype=np.int32)
    is_embedding = np.array([not step.inputs for _, step in nodes.steps], bool)

    def visit(table: jax.Array, row: tuple) -> tuple[jax.Array, None]:
        node, sources, log_gains, exponent, own, constant, is_source = row
        left, right = (exponent * (table[sources[i]] + log_gains[i]) for i in range(2))
        gains = jnp.logaddexp(left, right) / exponent + own
        gains = jnp.logaddexp(gains, jnp.where(columns == columns[_CONSTANTS], constant, LOG_ZERO))
        starts_here = (columns == node) | (is_source & (columns == columns[_SOURCES]))
        return table.at[node].set(jnp.where(starts_here, 0, rounded_up(gains))), None

    first = np.where((columns == 0) | (columns == columns[_SOURCES]), 0, LOG_ZERO)
    table = jnp.full_like(own, LOG_ZERO, shape=(count, count + 2)).at[0].set(np.float32(first))
    rows = columns[1:count], nodes.sources, log_gains, nodes.exponents, own, constants, is_embedding
    return lax.scan(visit, table, rows, unroll=count <= MOST_UNROLLED)[0]


def _norms(arrays: list[jax.Array]) -> jax.Array:
    """Arrays of about one size are padded and measured together, which compiles sooner."""
    classes = np.array([array.size.bit_length() // 4 for array in arrays])
    norms = [jnp.zeros(0, jnp.float32)]
    for size_class in np.unique(classes):
        chosen = [arrays[i].ravel() for i in np.flatnonzero(classes == size_class)]
        width = max(map(len, chosen))
        padded = [lax.pad(x, jnp.float32(0), [(0, width - len(x), 0)]) for x in chosen]
        norms.append(jax.vmap(scaling.norm)(jnp.clip(jnp.stack(padded), -_HUGE, _HUGE)))
    return jnp.concatenate(norms)[np.argsort(np.argsort(classes, kind="stable"))]


def _log_size(norms: jax.Array) -> jax.Array:
    return jnp.where(norms >= _HUGE / 2, _LOG_HUGE, log(norms))


def _own_gains(
    network: Network, values: Evaluation, spectral_norms: jax.Array
) -> tuple[list[Value], jax.Array]:
    """The gains that depend on weights, with their steps: trained layers', then all the others."""
    frozen = {layer: len(network.layers) + i for i, layer in enumerate(network.frozen)}
    layers = {layer.output: i for i, layer in enumerate(network.layers)}
    for output, step in network.steps.items():
        if isinstance(step.layer, steps.FrozenLayer):
            layers[output] = frozen[step.layer]
    factors = {output: step.factor(values) for output, step in network.steps.items() if step.factor}
    norms = spectral_norms[np.array([*layers.values()], np.int32)]
    return [*layers, *factors], log(jnp.append(norms, jnp.array([*factors.values()], jnp.float32)))


def gains(network: Network, weights: Weights, spectral_norms: jax.Array) -> Gains:
    """The gains of a network.

    Args:
        network: The network. Its logits must depend on its sources.
        weights: Its arrays.
        spectral_norms: `(network.measured,)`, the norms of its trained and then its frozen layers.
    """
    nodes, values = Nodes(network), network.model.evaluation(weights)
    owners, own_gains = _own_gains(network, values, spectral_norms)
    own = nodes.sums(owners, own_gains)

    biases = [(output, bias) for output, step in network.steps.items() for bias in step.biases]
    bias_outputs = [output for output, _ in biases]
    entries = _norms([bias.array(values) for _, bias in biases])  # No entry is above the norm.
    entries *= 1 + scaling.rounding_allowance(max((bias.entries for _, bias in biases), default=0))
    spreads = np.array([bias.spread for _, bias in biases], np.float32)
    norms = jnp.where(entries >= _HUGE / 2, _HUGE, entries * spreads)
    added = _log_size(nodes.sums(bias_outputs, norms))

    from_sizes = jnp.zeros(nodes.log_gains.shape, jnp.float32)
    if network.has_products:
        both = jnp.stack([added, _log_size(nodes.sums(bias_outputs, entries))], axis=1)
        from_sizes = sizes.product_gains(network, nodes, values, own, both)
    table = _propagate(nodes, nodes.log_gains + from_sizes, own, added)

    last, blocked = (
        nodes.edges[network.model.output],
        network.upstream_of(lambda x: bool(x.obstacle)),
    )
    to_logits = table[last.node] + last.log_gain

    def after(outputs: list[Value]) -> jax.Array:
        is_blocked = np.array([output in blocked for output in outputs], bool)
        return jnp.where(is_blocked, jnp.inf, to_logits[nodes.of(outputs)])

    layer_outputs = [layer.output for layer in network.layers]
    layer_rows = nodes.of(layer_outputs) - 1
    into_layers = table[nodes.sources[layer_rows, 0]] + nodes.log_gains[layer_rows, :1]
    trained = np.array([i for i, (_, bias) in enumerate(biases) if bias.entries], np.int32)
    after_biases = after([bias_outputs[i] for i in trained])
    max_radius = sizes.longest_rows(network, values).min() if network.is_confined else jnp.inf
    return Gains(
        total=jnp.float32(jnp.inf) if network.obstacle else to_logits[_SOURCES],
        before=into_layers[:, 0],
        offset=into_layers[:, _CONSTANTS],
        after=after(layer_outputs),
        biases=_log_size(norms[trained]) + after_biases,
        after_biases=after_biases,
        largest_constant=_log_size(jnp.max(norms, initial=0)),
        fixed=own_gains[len(layer_outputs) :].sum() + last.log_gain + nodes.log_gains[:, 0].sum(),
        products=from_sizes[np.flatnonzero([step.product is not None for _, step in nodes.steps])],
        max_radius=jnp.float32(max_radius),
    )


def of_operands(
    network: Network, values: Evaluation, network_gains: Gains, op: Op, output: Value
) -> tuple[steps.Step, jax.Array]:
    """One operation on its own, whichever step of the network it is part of.

    Args:
        network: A network with a Lipschitz constant.
        values: Its constants.
        network_gains: Its gains.
        op: An operation of its program that has a rule, or is a product of moving values.
        output: One of the operation's outputs.

    Returns:
        The operation as a step, and ln of the whole gain from each of that step's inputs.
    """
    step = steps.of_operation(network.model, op, output)
    if step.product:
        products = [value for value, other in network.steps.items() if other.product]
        return step, network_gains.products[products.index(output)]
    log_gains = jnp.array([static_log(gain) for gain in step.gains], jnp.float32)
    return step, log_gains + log(step.factor(values)) if step.factor else log_gains
