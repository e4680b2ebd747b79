"""A network's steps as a table of nodes with two edges each, which one `scan` can go through."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.network.graph import Network
from lipmargin.network.steps import Step
from lipmargin.numerics.log_space import LOG_ZERO
from lipmargin.tracing.program import Value

MOST_UNROLLED = 12
_ROUND_UP = 1.2e-7


def rounded_up(log: jax.Array) -> jax.Array:
    """A logarithm, raised by more than the rounding of one float32 addition."""
    return log + _ROUND_UP * jnp.abs(log)


def static_log(number: float) -> float:
    """A Python number's logarithm, with `LOG_ZERO` for zero."""
    return math.log(number) if number else LOG_ZERO


class Edge(NamedTuple):
    """A value, as a node's value times known gains.

    Attributes:
        node: The node. Node 0 is the model's input.
        log_gain: ln of the gain in the l2 norm.
        log_entry_gain: ln of the gain in the largest entry.
    """

    node: int
    log_gain: float = 0.0
    log_entry_gain: float = 0.0

    def times(self, gain: float, entry_gain: float) -> "Edge":
        """The edge with further gains."""
        log_entry_gain = self.log_entry_gain + static_log(entry_gain)
        return Edge(self.node, self.log_gain + static_log(gain), log_entry_gain)


_NO_EDGE = Edge(0, LOG_ZERO, LOG_ZERO)


class Nodes:
    """The nodes after the input, in forward order: row r describes node r + 1.

    A step that only scales one input by a known number has no node, and joins the edge instead. A
    step with k > 2 inputs has k - 1 nodes. The edges of a product lead to its bare factors.

    Attributes:
        edges: Where each step's output is.
        steps: For each row, its step's output and the step.
        sources: `(rows, 2)`, the nodes that each row's edges come from.
        log_gains: `(rows, 2)`, their gains.
        log_entry_gains: `(rows, 2)`, their gains in the largest entry.
    """

    def __init__(self, network: Network) -> None:
        self.edges = dict.fromkeys(network.model.continuous_inputs, Edge(0))
        self.steps: list[tuple[Value, Step]] = []
        pairs: list[tuple[Edge, Edge]] = []
        for output, step in network.steps.items():
            edges = [self.edges[value] for value in step.inputs]
            if not step.product:
                edges = list(map(Edge.times, edges, step.gains, step.entry_gains))
            edge, *others = edges or [Edge(0)]  # An embedding acts on the one-hot input.
            caps_a_size = network.has_products and step.max_entry < math.inf
            if not others and (step.layer or step.factor or step.biases or caps_a_size):
                others = [_NO_EDGE]
            for other in others:
                pairs.append((edge, other))
                self.steps.append((output, step))
                edge = Edge(len(pairs))
            self.edges[output] = edge
        table = np.array(pairs, float).reshape(-1, 2, 3)
        self.sources = table[..., 0].astype(np.int32)
        self.log_gains, self.log_entry_gains = np.moveaxis(table[..., 1:].astype(np.float32), 2, 0)

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def exponents(self) -> np.ndarray:
        """For each row, 2 if its edges add in squares, and else 1."""
        return np.array([2 if step.squares else 1 for _, step in self.steps], np.float32)

    def of(self, outputs: Sequence[Value]) -> np.ndarray:
        """The nodes of these steps' outputs."""
        return np.array([self.edges[output].node for output in outputs], np.int32)

    def sums(self, outputs: Sequence[Value], numbers: jax.Array) -> jax.Array:
        """For each row, the sum of the numbers that belong to its step's output."""
        return jnp.zeros(len(self), jnp.float32).at[self.of(outputs) - 1].add(numbers)
