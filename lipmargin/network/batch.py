"""Follows the batch axis through a model, to check that it treats each example alone."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from lipmargin.network.model import ELEMENTWISE, Model
from lipmargin.program import Op, Value

_RESIZING = ("slice", "dynamic_slice", "split", "concatenate", "tile")
_REDUCING = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "argmax", "argmin")


class _Place(NamedTuple):
    """Index i along `axis` belongs to example `i // inner % batch_size`."""

    axis: int
    inner: int


class _MixedError(Exception):
    pass


def stride(value: Value, axis: int) -> int:
    return math.prod(value.shape[axis + 1 :])


def only_reshapes(op: Op) -> bool:
    """Whether the operation keeps all entries, in their order."""
    if op.name == "broadcast_in_dim":
        order = list(op["broadcast_dimensions"])
        return op.inputs[0].size == op.outputs[0].size and order == sorted(order)
    return op.name == "squeeze" or (op.name == "reshape" and op["dimensions"] is None)


def _unless(touched: bool, axis: int) -> int:
    if touched:
        raise _MixedError
    return axis


def _without(removed: Collection[int], axis: int) -> int:
    return _unless(axis in removed, axis - sum(other < axis for other in removed))


def _dot_axis(op: Op, operand: int, axis: int, with_weights: bool) -> int:
    contracted, paired = (pair[operand] for pair in op["dimension_numbers"])
    if axis in paired:
        return _unless(with_weights, paired.index(axis))
    before = len(paired) if operand == 0 else len(op.inputs[0].shape) - len(contracted)
    return before + _without((*contracted, *paired), axis)


def _output_axis(op: Op, operand: int, axis: int, with_constants: bool) -> int | None:
    """Where an operand's batch axis goes, or None for an operation that is not known here."""
    name, size = op.name, op.inputs[operand].shape[axis]
    if name in ELEMENTWISE:
        return axis
    if name in _RESIZING:
        return _unless(any(output.shape[axis] != size for output in op.outputs), axis)
    if name in _REDUCING:
        return _without(op["axes"], axis)
    if name.startswith("reduce_window"):
        spans = op["window_dimensions"][axis] > 1 or any(op["padding"][axis])
        return _unless(spans or op.outputs[0].shape[axis] != size, axis)
    match name:
        case "broadcast_in_dim":
            return op["broadcast_dimensions"][axis]
        case "transpose":
            return op["permutation"].index(axis)
        case "stack":
            return axis + (axis >= op["axis"])
        case "unstack":
            return _without([op["axis"]], axis)
        case "pad":
            return _unless(any(op["padding_config"][axis]), axis)
        case "rev":
            return _unless(axis in op["dimensions"], axis)
        case "sort":
            return _unless(axis == op["dimension"], axis)
        case "cumsum" | "cumprod" | "cummax" | "cummin":
            return _unless(axis == op["axis"], axis)
        case "dot_general":
            return _dot_axis(op, operand, axis, with_constants)
        case "conv_general_dilated" if operand == 0 and with_constants:
            layout = op["dimension_numbers"]
            return _unless(axis != layout.lhs_spec[0], layout.out_spec[0])
        case "gather" if operand == 0 and with_constants:
            layout = op["dimension_numbers"]
            dropped = (*layout.collapsed_slice_dims, *layout.operand_batching_dims)
            axis = _unless(op["slice_sizes"][axis] != size, axis)
            return layout.offset_dims[_without(dropped, axis)]
    return None


def _moved(model: Model, op: Op, operand: int, place: _Place) -> _Place | None:
    constants = [value for value in op.inputs if value not in model.data]
    if only_reshapes(op):
        step, output = stride(op.inputs[0], place.axis) * place.inner, op.outputs[0]
        for axis, size in enumerate(output.shape):
            inner, rest = divmod(step, stride(output, axis))
            if inner and not rest and size % (inner * model.batch_size) == 0:
                return _Place(axis, inner)
        raise _MixedError
    aligned = op.name in ELEMENTWISE or op.name in ("concatenate", "stack")
    if aligned and any(place.axis in model.varying_axes(value) for value in constants):
        raise _MixedError
    moved = _output_axis(op, operand, place.axis, bool(constants))
    return None if moved is None else _Place(moved, place.inner)


def _agreed(places: Iterable[_Place | None]) -> _Place | None:
    distinct = set(places) - {None}
    if len(distinct) > 1:
        raise _MixedError
    return next(iter(distinct), None)


def check_examples_are_separate(model: Model) -> None:
    """Raises if an example's logits can depend on other examples, or on its place in the batch."""
    places = {model.input: _Place(0, 1)}
    declared = {value: part.inputs for part in model.program.declared for value in part.outputs}
    for op in model.program.ops:
        operands = [(i, places[value]) for i, value in enumerate(op.inputs) if value in places]
        try:
            place = _agreed(_moved(model, op, *operand) for operand in operands)
        except _MixedError:
            raise ValueError(
                f"The model mixes the examples of a batch, or treats them unequally: {op.where}. "
                "Run it in inference mode, with running batch statistics and no dropout."
            ) from None
        for output in op.outputs:
            if place is not None:
                places[output] = place
            elif output.shape[:1] == (model.batch_size,) and any(
                places.get(value) == (0, 1) for value in declared.get(output, ())
            ):
                places[output] = _Place(0, 1)
    if places.get(model.output, (0, 1)) != (0, 1):
        raise ValueError("The model mixes the examples of a batch: its first axis is not theirs.")
