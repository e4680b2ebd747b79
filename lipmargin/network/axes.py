"""How operations move axes, and along which axes a constant really varies."""

import math
from collections.abc import Callable, Collection

from lipmargin.tracing.program import Op, Value

ELEMENTWISE = frozenset(
    """abs add add_any and asinh atan ceil clamp convert_element_type cos div eq erf erfc exp exp2
    expm1 floor ge gt integer_pow le log log1p logistic lt max min mul ne neg not or pow rem
    reduce_precision round rsqrt select_n sign sin sqrt square stop_gradient sub tanh""".split()  # noqa: SIM905
)
REDUCING = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "argmax", "argmin")


def stride(shape: tuple[int, ...], axis: int) -> int:
    return math.prod(shape[axis + 1 :])


def only_reshapes(op: Op) -> bool:
    """Whether the operation keeps all entries, in their order."""
    if op.name == "broadcast_in_dim":
        order = list(op["broadcast_dimensions"])
        return op.inputs[0].size == op.outputs[0].size and order == sorted(order)
    return op.name == "squeeze" or (op.name == "reshape" and op["dimensions"] is None)


def after_reshape(before: Value, after: Value, axes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Where these axes of `before` are in `after`, if each is still an axis of its own."""
    free = [(stride(after.shape, axis), size) for axis, size in enumerate(after.shape)]
    moved = []
    for axis in axes:
        if (wanted := (stride(before.shape, axis), before.shape[axis])) not in free:
            return None
        moved.append(free.index(wanted))
        free[moved[-1]] = (0, 0)
    return tuple(moved)


def after_removing(removed: Collection[int], axis: int) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def after_dot(op: Op, operand: int, axis: int) -> int | None:
    """Where an operand's axis is in the output of a `dot_general`, unless it is summed over."""
    contracted, paired = (pair[operand] for pair in op["dimension_numbers"])
    if axis in paired:
        return paired.index(axis)
    before = len(paired) if operand == 0 else len(op.inputs[0].shape) - len(contracted)
    free = after_removing((*contracted, *paired), axis)
    return None if free is None else before + free


def long_axes(value: Value) -> set[int]:
    return {axis for axis, size in enumerate(value.shape) if size > 1}


def _untouched_by_reshape(op: Op, varying: set[int]) -> set[int]:
    """The output axes that lie within one run of neighbouring input axes which do not vary."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    spans = [(stride(before, axis), stride(before, axis - 1)) for axis in varying]
    return {
        axis
        for axis in range(len(after))
        if all(
            stride(after, axis) % high == 0 or low % stride(after, axis - 1) == 0
            for low, high in spans
        )
    }


def varying_after(op: Op, varying: Callable[[Value], set[int]]) -> Collection[int | None]:
    """The axes along which the first output may vary, given those of the operands."""
    name, everything = op.name, set(range(len(op.outputs[0].shape)))
    first = varying(op.inputs[0]) if op.inputs else set()
    if name in ELEMENTWISE or name in ("slice", "tile", "rev"):
        return set().union(*map(varying, op.inputs))
    if name in REDUCING:
        return {after_removing(op["axes"], axis) for axis in first}
    match name:
        case "iota":
            return {op["dimension"]}
        case "concatenate":
            return {op["dimension"]}.union(*map(varying, op.inputs))
        case "broadcast_in_dim":
            return {op["broadcast_dimensions"][axis] for axis in first}
        case "transpose":
            return {op["permutation"].index(axis) for axis in first}
        case "reshape" | "squeeze" if only_reshapes(op) and op.outputs[0].size:
            return everything - _untouched_by_reshape(op, first)
        case "dot_general":
            return {after_dot(op, i, axis) for i in (0, 1) for axis in varying(op.inputs[i])}
        case "conv_general_dilated" if op["batch_group_count"] == 1:
            lhs, _, out = op["dimension_numbers"]
            return everything if lhs[0] in first else everything - {out[0]}
        case "gather" if not op["dimension_numbers"].operand_batching_dims:
            indexed = sorted(everything - set(op["dimension_numbers"].offset_dims))
            return everything - {a for i, a in enumerate(indexed) if i not in varying(op.inputs[1])}
    return everything
