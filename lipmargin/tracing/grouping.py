"""Finds the operations on small groups of units that keep distances: MaxMin and L2 pooling."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from lipmargin.tracing import primitives, replay
from lipmargin.tracing.flattening import trace
from lipmargin.tracing.matching import (
    Search,
    composite,
    is_root,
    only_picks,
    squared_operand,
    with_fill,
)
from lipmargin.tracing.program import Op, Value
from lipmargin.tracing.records import Rule

_OPPOSITES = {"max": "min", "min": "max", "reduce_max": "reduce_min", "reduce_min": "reduce_max"}


def _is_on_whole_groups(search: Search, op: Op) -> bool:
    """Whether a maximum or minimum is over two moving entries or more, none of them broadcast."""
    (output,) = op.outputs
    if not (output.is_real and search.moving.issuperset(op.inputs)):
        return False
    if op.name.startswith("reduce"):
        return op.inputs[0].size > output.size
    return all(value.shape == output.shape for value in op.inputs)


def _are_opposites(search: Search, one: Op, other: Op) -> bool:
    """Whether these are the maximum and the minimum of the same values."""
    orders = (other.inputs, other.inputs[::-1])
    return _OPPOSITES[one.name] == other.name and any(
        all(map(search.are_equal, one.inputs, operands)) for operands in orders
    )


def _pairs(search: Search) -> Iterator[tuple[Op, Op]]:
    """The maxima and minima that are taken of the same values, the earlier one first."""
    waiting: dict[tuple, list[Op]] = {}
    for op in search.program.ops:
        if op.name in _OPPOSITES and _is_on_whole_groups(search, op):
            # Only operations on parts of the same values need to be compared.
            origins = frozenset(search.before(value, only_picks) for value in op.inputs)
            alike = waiting.setdefault((origins, op.signature), [])
            if earlier := next((x for x in alike if _are_opposites(search, x, op)), None):
                alike.remove(earlier)
                yield earlier, op
            else:
                alike.append(op)


def _maxmin(search: Search, first: Op, second: Op) -> dict[Value, list[Op]]:
    """One operation that gives both, stacked. Sorting moves no two inputs further apart.

    Whatever then joins them again is linear in that one value, and gets its exact norm.
    """

    def both(*arrays: jax.Array) -> jax.Array:
        return jnp.stack([replay.bind(op, *arrays)[0] for op in (first, second)])

    def axes(_: Op, operand: int, axis: int) -> int | None:
        assert first.record.axes is not None
        place = first.record.axes(first, operand, axis)
        return None if place is None else place + 1

    outputs = (*first.outputs, *second.outputs)
    stacked = search.new_value(outputs[0], shape=(2, *outputs[0].shape))
    (unstack,) = trace(jnp.unstack, jax.ShapeDtypeStruct(stacked.shape, stacked.dtype))[0].ops
    ops = [
        composite("maxmin", first, first.inputs, stacked, both, Rule(squares=True), axes=axes),
        dataclasses.replace(unstack, inputs=(stacked,), outputs=outputs, callers=second.callers),
    ]
    return {outputs[0]: ops, outputs[1]: []}


def _l2_pooling(search: Search, root: Op) -> Op | None:
    """`sqrt(weight * sum(x^2) + eps)`, where the sums are over axes or over windows."""
    value, eps, weight = root.inputs[0], 0.0, 1.0
    if offset := with_fill(search.producer(value), "add"):
        value, eps = offset[0], offset[1].fill or 0.0
    while op := search.producer(value):
        if scaled := with_fill(op, "mul") or with_fill(op, "div"):
            value, factor = scaled[0], scaled[1].fill or math.nan
            weight *= factor if op.name == "mul" else 1 / factor
        elif op.record.only_reshapes:
            value = op.inputs[0]
        else:
            break
    if op is None or op.name not in ("reduce_sum", "reduce_window_sum"):
        return None
    (output,), x = root.outputs, squared_operand(search.producer(op.inputs[0]))
    if x is None or not (eps >= 0 and weight > 0) or output.size != op.outputs[0].size:
        return None
    assert op.record.rule is not None and op.record.rule.entry_gain is not None
    windows = 1 if op.name == "reduce_sum" else primitives.most_windows(op)
    rule = Rule(
        math.sqrt(weight * windows),
        at_zero=math.sqrt(eps),
        entry_gain=math.sqrt(weight * op.record.rule.entry_gain),
    )

    def function(array: jax.Array) -> jax.Array:
        (sums,) = replay.bind(op, array * array)
        return jnp.sqrt(weight * sums + eps).reshape(output.shape)

    return composite("l2_pool", root, [x], output, function, rule, (weight, eps))


def rewrite(search: Search) -> dict[Value, list[Op]]:
    """For each value that ends a MaxMin or an L2 pooling, the operations that compute it."""
    rewritten: dict[Value, list[Op]] = {}
    for pair in _pairs(search):
        rewritten |= _maxmin(search, *pair)
    for op in search.program.ops:
        is_moving_root = is_root(op, 0.5) and op.inputs[0] in search.moving
        if is_moving_root and (pooling := _l2_pooling(search, op)):
            rewritten[op.outputs[0]] = [pooling]
    return rewritten
