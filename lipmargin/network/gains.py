"""Carries gains through a network's graph, in logarithms.

One pass follows many sources at once: the input, all constants together, and each step's output.
Differentiating the total gain would be cheaper, but understates gains through a concatenation.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.network.graph import Network
from lipmargin.network.model import Weights
from lipmargin.numerics import scaling
from lipmargin.numerics.log_space import LOG_ZERO, log

MAX_NODES = 8192
_MOST_UNROLLED = 12
_ROUND_UP = 1.2e-7


class Gains(NamedTuple):
    """Natural logarithms, with `LOG_ZERO` for zero."""

    total: jax.Array
    """The Lipschitz constant."""
    before: jax.Array
    """For each layer, the gain from the network's input to its own."""
    offset: jax.Array
    """For each layer, the most that constants add to the norm of its input, for one example."""
    after: jax.Array
    """For each layer, the gain from its output to the logits."""
    biases: jax.Array
    """For each trained bias, its norm times the gain from it to the logits."""
    largest_constant: jax.Array
    """The largest norm of a bias or of an activation at zero."""
    fixed: jax.Array
    """On a chain, the product of all gains but the layers'."""


class _Edge(NamedTuple):
    node: int
    log_gain: float


class _Table:
    """The graph as nodes with two edges each. Node 0 is the input. A step that only scales its one
    input by a known number joins the edge instead."""

    def __init__(self, network: Network) -> None:
        self.rows: list[tuple[_Edge, _Edge, int]] = []
        self.edges = {network.model.input: _Edge(0, 0.0)}
        for output, step in network.steps.items():
            edge, *others = (
                _Edge(self.edges[x].node, self.edges[x].log_gain + (math.log(g) if g else LOG_ZERO))
                for x, g in zip(step.inputs, step.gains, strict=True)
            )
            if not others and (step.layer or step.factor or step.biases):
                others = [_Edge(0, LOG_ZERO)]
            for other in others:
                self.rows.append((edge, other, 1 + step.squares))
                edge = _Edge(len(self.rows), 0.0)
            self.edges[output] = edge
        if len(self.rows) > MAX_NODES:
            raise ValueError(f"The model has over {MAX_NODES} layers, constants and joins.")

    def propagate(self, own: jax.Array, constants: jax.Array) -> jax.Array:
        """Entry (i, j) is the gain from node j to node i. The last column is for the constants."""
        count = len(self.rows) + 1
        edges = np.array([row[:2] for row in self.rows])
        powers = np.array([row[2] for row in self.rows], np.float32)
        columns = np.arange(count + 1, dtype=np.int32)

        def visit(table: jax.Array, row: tuple) -> tuple[jax.Array, None]:
            node, sources, log_gains, power, own, constant = row
            left, right = (power * (table[sources[i]] + log_gains[i]) for i in range(2))
            gains = jnp.logaddexp(left, right) / power + own
            gains = jnp.logaddexp(gains, jnp.where(columns == count, constant, LOG_ZERO))
            gains = jnp.where(columns == node, 0, gains + _ROUND_UP * jnp.abs(gains))
            return table.at[node].set(gains), None

        table = jnp.full_like(own, LOG_ZERO, shape=(count, count + 1)).at[0, 0].set(0)
        rows = (columns[1:-1], np.int32(edges[..., 0]), np.float32(edges[..., 1]), powers)
        return lax.scan(visit, table, (*rows, own, constants), unroll=count <= _MOST_UNROLLED)[0]


def _norms(arrays: list[jax.Array]) -> jax.Array:
    """Arrays of about one size are padded and measured together, which compiles sooner."""
    classes = np.array([array.size.bit_length() // 4 for array in arrays])
    found = [jnp.zeros(0, jnp.float32)]
    for size_class in np.unique(classes):
        chosen = [arrays[i].ravel() for i in np.flatnonzero(classes == size_class)]
        width = max(map(len, chosen))
        padded = [lax.pad(x, jnp.float32(0), [(0, width - len(x), 0)]) for x in chosen]
        found.append(jax.vmap(scaling.norm)(jnp.stack(padded)))
    return jnp.concatenate(found)[np.argsort(np.argsort(classes, kind="stable"))]


def gains(network: Network, weights: Weights, spectral_norms: jax.Array) -> Gains:
    """The gains of a network whose layers have these norms."""
    table, values = _Table(network), network.model.evaluation(weights)
    node = {output: edge.node for output, edge in table.edges.items()}

    def per_node(outputs: list, numbers: jax.Array) -> jax.Array:
        rows = np.array([node[output] - 1 for output in outputs], np.int32)
        return jnp.zeros(len(table.rows), jnp.float32).at[rows].add(numbers)

    steps = network.steps.items()
    layers = [output for output, step in steps if step.layer]
    factors = {output: step.factor(values) for output, step in steps if step.factor}
    own = jnp.concatenate([spectral_norms, jnp.array([*factors.values()], jnp.float32)])
    biases = [(output, bias) for output, step in steps for bias in step.biases]
    norms = _norms([bias.array(values, weights) for _, bias in biases])
    norms *= np.array([bias.spread for _, bias in biases], np.float32)
    norms *= 1 + scaling.rounding_allowance(max((bias.entries for _, bias in biases), default=0))
    found = table.propagate(
        per_node([*layers, *factors], log(own)),
        log(per_node([output for output, _ in biases], norms)),
    )

    last = table.edges[network.model.output]
    to_logits = found[last.node] + last.log_gain
    sources, log_gains = zip(*(table.rows[node[output] - 1][0] for output in layers), strict=True)
    into_layers = found[np.array(sources)] + np.array(log_gains, np.float32)[:, None]
    trained = np.array([i for i, (_, bias) in enumerate(biases) if bias.entries], np.int32)
    bias_nodes = np.array([node[output] for output, _ in biases], np.int32)
    return Gains(
        total=to_logits[0],
        before=into_layers[:, 0],
        offset=into_layers[:, -1],
        after=to_logits[np.array([node[output] for output in layers])],
        biases=(log(norms) + to_logits[bias_nodes])[trained],
        largest_constant=log(jnp.max(norms, initial=0)),
        fixed=log(own[len(layers) :]).sum()
        + last.log_gain
        + sum(row[0].log_gain for row in table.rows),
    )
