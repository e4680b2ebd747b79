"""Cuts a model into steps, and finds which of its values have a size."""

import functools
import math
from collections.abc import Iterable

from lipmargin.network import layers, steps
from lipmargin.network.graph import Network
from lipmargin.network.model import Model
from lipmargin.network.reading import ApplyFn, read_model
from lipmargin.network.steps import Step
from lipmargin.network.stretches import Stretches
from lipmargin.network.weights import PyTree, Weights
from lipmargin.tracing.program import Value

MAX_STEPS = 8192
"""The most layers, constants and joins. Carrying the norms takes the square of their number."""


def _read_steps(model: Model) -> dict[Value, Step]:
    """Works back from the logits, so that the largest part ending in each value is the one read."""
    ops = [op for op in model.program.ops if op.outputs[0] in model.moving]
    trained = {op.outputs[0]: layers.embedding(model, op) for op in model.embeddings}
    for op in ops:
        if op.outputs[0] not in trained:
            trained |= {layer.output: layer for layer in layers.starting_at(model, op)}
    stretches, wanted, read = Stretches(model, trained), {model.output}, {}
    for op in reversed(ops):
        for output in filter(wanted.__contains__, reversed(op.outputs)):
            is_layer = output in trained
            read[output] = (
                steps.of_layer(trained[output]) if is_layer else stretches.step(op, output)
            )
            wanted.update(read[output].inputs)
    return dict(reversed(read.items()))


def _bounded(read: dict[Value, Step], given: Iterable[Value]) -> set[Value]:
    """The values that have a size, if the given ones have."""
    bounded = set(given)
    for output, step in read.items():
        if step.max_entry < math.inf or step.is_sized_by(bounded):
            bounded.add(output)
    return bounded


@functools.lru_cache(64)
def _network(model: Model) -> Network:
    read = _read_steps(model)
    joins = sum(len(step.inputs[1:]) for step in read.values())
    others = [
        step for step in read.values() if len(step.inputs) < 2 and (step.layer or step.biases)
    ]
    if joins + len(others) > MAX_STEPS:
        raise ValueError(
            f"The model has over {MAX_STEPS:,} layers, constants and joins, which is more than "
            "lipmargin takes. Measure it on shorter sequences."
        )
    factors = {value for step in read.values() if step.product for value in step.inputs}
    bounded = _bounded(read, [])
    near_tables = _bounded(read, (op.outputs[0] for op in model.embeddings))
    is_confined = not factors <= bounded and factors <= near_tables
    bounded = near_tables if is_confined else bounded
    for output, step in read.items():
        if step.product and not bounded.issuperset(step.inputs):
            reason = "has no rule for a product with an unbounded factor"
            if not all(value.is_real for value in model.continuous_inputs):
                reason += " (if that is a mask of integers, pass it as booleans)"
            read[output] = steps.blocked(model, step.op, reason)
    return Network(model, read, _bounded(read, bounded.intersection(model.sources)), is_confined)


def read_network(apply_fn: ApplyFn, params: PyTree, example: PyTree) -> tuple[Network, Weights]:
    """Traces a model, and reads its steps.

    Args:
        apply_fn: `apply_fn(params, batch)` returns logits, in inference mode.
        params: Any pytree.
        example: A pytree of arrays with a leading batch axis. Only shapes and dtypes matter.

    Returns:
        The network, and the arrays that it computes with.

    Raises:
        ValueError: If the model mixes examples, is too large, has no weights, or gives no logits.
    """
    model, weights = read_model(apply_fn, params, example)
    network = _network(model)
    if model.output.is_complex or not (
        network.measured or network.biases or network.loose_arrays or model.hidden_bits
    ):
        raise ValueError(
            "The model has no layers that lead to real logits: check that apply_fn applies its "
            f"weights to the batch. {network.obstacle or ''}".strip()
        )
    return network, weights
