"""Where operations put the axes of their operands.

Each function that takes `(op, operand, axis)` serves as the `axes` of a `Record`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lipmargin.tracing.program import Op, Value


def stride(shape: tuple[int, ...], axis: int) -> int:
    """How many entries apart two neighbours along this axis are."""
    return math.prod(shape[axis + 1 :])


def long_axes(value: Value) -> set[int]:
    """The axes with more than one entry."""
    return {axis for axis, size in enumerate(value.shape) if size > 1}


def _after_removing(removed: Collection[int], axis: int) -> int | None:
    return None if axis in removed else int(axis - sum(other < axis for other in removed))


def unchanged(op: Op, operand: int, axis: int) -> int:
    """For operations that leave every axis in its place."""
    return axis


def mixing(mixed: Callable[[Op], Collection[int]]) -> Callable[[Op, int, int], int | None]:
    """For operations that work along the axes `mixed(op)`, and leave all axes in their places."""
    return lambda op, operand, axis: None if axis in mixed(op) else axis


def removing(removed: Callable[[Op], Collection[int]]) -> Callable[[Op, int, int], int | None]:
    """For operations whose outputs lack the axes `removed(op)`."""
    return lambda op, operand, axis: _after_removing(removed(op), axis)


def of_reshape(op: Op, operand: int, axis: int) -> int | None:
    """A reshape keeps an axis that it neither splits nor merges."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    for candidate, size in enumerate(after):
        if size == before[axis] and stride(after, candidate) == stride(before, axis):
            return candidate
    return None


def of_dot(op: Op, operand: int, axis: int) -> int | None:
    """A `dot_general` gives its paired axes first, then the left and the right operand's own."""
    contracted, paired = (pair[operand] for pair in op["dimension_numbers"])
    if axis in paired:
        return paired.index(axis)
    before = len(paired) if operand == 0 else len(op.inputs[0].shape) - len(contracted)
    free = _after_removing((*contracted, *paired), axis)
    return None if free is None else before + free


def of_convolution(op: Op, operand: int, axis: int) -> int | None:
    """Only the input's batch axis is sure to come through a convolution."""
    layout = op["dimension_numbers"]
    is_batch = operand == 0 and axis == layout.lhs_spec[0] and op["batch_group_count"] == 1
    return layout.out_spec[0] if is_batch else None


def of_windows(op: Op, operand: int, axis: int) -> int | None:
    """Pooling keeps the axes along which each window is a single entry."""
    is_plain = op["window_dimensions"][axis] == op["base_dilation"][axis] == 1
    return axis if is_plain and not any(op["padding"][axis]) else None


def of_gather(op: Op, operand: int, axis: int) -> int | None:
    """A gather's output has the axes of its indices, and those of the slices that it takes."""
    layout, rank = op["dimension_numbers"], len(op.outputs[0].shape)
    indexed = [place for place in range(rank) if place not in layout.offset_dims]
    if operand == 1:
        return indexed[axis] if axis < len(indexed) else None
    if axis in layout.operand_batching_dims:
        return indexed[layout.start_indices_batching_dims[layout.operand_batching_dims.index(axis)]]
    kept = _after_removing((*layout.collapsed_slice_dims, *layout.operand_batching_dims), axis)
    return None if kept is None else layout.offset_dims[kept]


def of_scatter(op: Op, operand: int, axis: int) -> int | None:
    """A scatter keeps the axes that are batched, and those that its updates span in full."""
    layout, (target, _, updates) = op["dimension_numbers"], op.inputs
    dropped = (*layout.inserted_window_dims, *layout.operand_batching_dims)
    spanned = [place for place in range(len(target.shape)) if place not in dropped]
    indexed = [a for a in range(len(updates.shape)) if a not in layout.update_window_dims]
    of_indices = dict(
        zip(layout.scatter_indices_batching_dims, layout.operand_batching_dims, strict=True)
    )
    of_updates = {indexed[own]: place for own, place in of_indices.items()}
    for own, place in zip(layout.update_window_dims, spanned, strict=True):
        if updates.shape[own] == target.shape[place]:
            of_updates[own] = place
    of_target = {place: place for place in of_updates.values()}
    return (of_target, of_indices, of_updates)[operand].get(axis)


def varying_after_reshape(before: Value, after: Value, varying: set[int]) -> set[int]:
    """The axes of a reshaped array along which it may vary, given those of the original.

    An output axis is constant if it lies within a run of neighbouring input axes that are.
    """
    if not after.size:
        return set()
    spans = [(stride(before.shape, axis), stride(before.shape, axis - 1)) for axis in varying]
    return {
        axis
        for axis in long_axes(after)
        if any(
            stride(after.shape, axis) % high and low % stride(after.shape, axis - 1)
            for low, high in spans
        )
    }


def varying_after(op: Op, output: Value, varying: Callable[[Value], set[int]]) -> set[int]:
    """The axes along which an output may vary, given `varying(operand)` for each operand."""
    if op.record.only_reshapes:
        return varying_after_reshape(op.inputs[0], output, varying(op.inputs[0]))
    if op.name == "iota":
        return long_axes(output) & {op["dimension"]}
    if op.record.axes is None:
        return long_axes(output)
    inherited, varied = set(), set()
    for place, operand in enumerate(op.inputs):
        for axis in range(len(operand.shape)):
            inherited.add(target := op.record.axes(op, place, axis))
            if axis in varying(operand):
                varied.add(target)
    if op.name != "broadcast_in_dim":  # Only a broadcast repeats itself along the axes it makes.
        varied |= long_axes(output) - inherited
    return long_axes(output) & varied
