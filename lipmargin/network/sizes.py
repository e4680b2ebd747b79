"""Bounds on the sizes of a network's values, for every input, and the gains of products from them.

Each value has two sizes: one example's l2 norm, and its largest entry. Normalisations, softmaxes
and saturating activations make them finite, and the steps' rules carry them on. `docs/rules.md`
has the proof. All numbers here are natural logarithms.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.network.graph import Network
from lipmargin.network.nodes import Nodes, rounded_up, static_log
from lipmargin.network.steps import Product
from lipmargin.numerics import log_space, scaling
from lipmargin.tracing.replay import Evaluation

_NO_LIMIT = 1e30
_ROOM = 2.0
"""An embedded token may be this many times as long as the longest row of its table."""


class _Row(NamedTuple):
    """One node, or all of them. Pairs are for its two edges, or else for the norm and the entry."""

    node: np.ndarray
    sources: np.ndarray
    log_gains: np.ndarray
    log_entry_gains: np.ndarray
    exponent: np.ndarray
    ends_its_step: np.ndarray
    is_bounded: np.ndarray
    has_bounded_inputs: np.ndarray
    log_root_size: np.ndarray
    is_product: np.ndarray
    log_spreads: np.ndarray
    log_root_blocks: np.ndarray
    log_terms: np.ndarray
    own: jax.Array
    added: jax.Array
    limits: jax.Array


def _visit(sizes: jax.Array, row: _Row) -> tuple[jax.Array, jax.Array]:
    """Fills in one node's sizes, and returns the gains of its edges if it is a product."""
    norms = sizes[row.sources, 0] + row.log_gains
    entries = sizes[row.sources, 1] + row.log_entry_gains

    joined_norm = jnp.logaddexp(*(row.exponent * norms)) / row.exponent
    joined_entry = jnp.where(row.exponent == 2, entries.max(), jnp.logaddexp(*entries))
    joined = jnp.logaddexp(jnp.stack([joined_norm, joined_entry]) + row.own, row.added)

    entries = jnp.minimum(entries, norms)
    gains = row.log_spreads + jnp.minimum(norms, entries + row.log_root_blocks)[::-1]
    multiplied = jnp.stack([jnp.min(gains + norms), entries.sum() + row.log_terms])

    own = rounded_up(jnp.where(row.is_product, multiplied, joined))
    norm, entry = jnp.where(row.has_bounded_inputs, jnp.minimum(own, row.limits), row.limits)
    lowered = jnp.stack([jnp.minimum(norm, entry + row.log_root_size), jnp.minimum(entry, norm)])
    both = jnp.where(row.ends_its_step, lowered, jnp.stack([norm, entry]))
    # No bounded value reads an unbounded one, so any finite number can stand in for its size.
    both = jnp.where(row.is_bounded, both, 0)
    return sizes.at[row.node].set(both), jnp.where(row.is_product, rounded_up(gains), 0)


def longest_rows(network: Network, values: Evaluation) -> jax.Array:
    """For each embedding, ln of the length of its table's longest row, rounded up."""
    tables = [layer.kernel(values) for layer in network.layers if layer.is_embedding]
    lengths = [
        scaling.peak(jax.vmap(scaling.norm)(table))
        * (1 + scaling.rounding_allowance(table.shape[1]))
        for table in tables
    ]
    return log_space.log(jnp.array(lengths, jnp.float32))


def _limits(network: Network, nodes: Nodes, values: Evaluation) -> jax.Array:
    """For each row, the bounds on its norm and its entries that hold whatever its inputs."""
    limits = np.full((len(nodes), 2), _NO_LIMIT, np.float32)
    for row, (output, step) in enumerate(nodes.steps):
        if nodes.edges[output].node == row + 1:  # A limit is for the last of a step's nodes.
            limits[row] = [min(static_log(x), _NO_LIMIT) for x in (step.max_norm, step.max_entry)]
    if not network.is_confined:
        return jnp.asarray(limits)
    embeddings = [layer for layer in network.layers if layer.is_embedding]
    tokens = np.array([[math.log(x.operator.repeats) / 2, 0] for x in embeddings], np.float32)
    sizes = longest_rows(network, values)[:, None] + math.log(_ROOM) + tokens
    return jnp.asarray(limits).at[nodes.of([x.output for x in embeddings]) - 1].set(sizes)


def product_gains(
    network: Network, nodes: Nodes, values: Evaluation, own: jax.Array, added: jax.Array
) -> jax.Array:
    """The gains of the products' edges.

    Args:
        network: The network.
        nodes: Its nodes.
        values: Its constants.
        own: `(rows,)`, each node's factor times its layer's norm.
        added: `(rows, 2)`, the norm and the largest entry of what each node adds.

    Returns:
        `(rows, 2)`, with zeros for the nodes that are not products.
    """
    outputs, steps = zip(*nodes.steps, strict=True)
    products = [step.product or Product() for step in steps]

    def log(numbers: list) -> np.ndarray:
        return np.log(np.maximum(numbers, 1e-30)).astype(np.float32)

    rows = _Row(
        node=np.arange(1, len(nodes) + 1, dtype=np.int32),
        sources=nodes.sources,
        log_gains=nodes.log_gains,
        log_entry_gains=nodes.log_entry_gains,
        exponent=nodes.exponents,
        ends_its_step=nodes.of(outputs) == np.arange(1, len(nodes) + 1),
        is_bounded=np.array([output in network.bounded for output in outputs]),
        has_bounded_inputs=np.array([step.is_sized_by(network.bounded) for step in steps]),
        log_root_size=log([output.size / network.model.batch_size for output in outputs]) / 2,
        is_product=np.array([step.product is not None for step in steps]),
        log_spreads=log([step.gains if step.product else (1, 1) for step in steps]),
        log_root_blocks=log([product.blocks for product in products]) / 2,
        log_terms=log([product.terms for product in products]),
        own=own,
        added=added,
        limits=_limits(network, nodes, values),
    )
    return lax.scan(_visit, jnp.zeros_like(own, shape=(len(nodes) + 1, 2)), rows)[1]
