"""Follows the batch axis through a model, to check that it treats each example alone."""

from typing import NamedTuple

from lipmargin.network import axes
from lipmargin.network.model import Model
from lipmargin.tracing.program import Op, Value

_RESIZING = ("slice", "dynamic_slice", "split", "concatenate", "tile")


class _Place(NamedTuple):
    """Index i along `axis` belongs to example `i // inner % batch_size`."""

    axis: int
    inner: int


class _MixedError(Exception):
    pass


def _kept(axis: int | None, *, unless: bool = False) -> int:
    if axis is None or unless:
        raise _MixedError
    return axis


def _output_axis(op: Op, operand: int, axis: int, with_constants: bool) -> int | None:
    """Where an operand's batch axis goes, or None for an operation that is not known here."""
    name, size = op.name, op.inputs[operand].shape[axis]
    if name in axes.ELEMENTWISE:
        return axis
    if name in _RESIZING:
        return _kept(axis, unless=any(output.shape[axis] != size for output in op.outputs))
    if name in axes.REDUCING:
        return _kept(axes.after_removing(op["axes"], axis))
    if name.startswith("reduce_window"):
        spans = op["window_dimensions"][axis] > 1 or any(op["padding"][axis])
        return _kept(axis, unless=spans or op.outputs[0].shape[axis] != size)
    match name:
        case "broadcast_in_dim":
            return op["broadcast_dimensions"][axis]
        case "transpose":
            return op["permutation"].index(axis)
        case "stack":
            return axis + (axis >= op["axis"])
        case "unstack":
            return _kept(axes.after_removing([op["axis"]], axis))
        case "pad":
            return _kept(axis, unless=any(op["padding_config"][axis]))
        case "rev":
            return _kept(axis, unless=axis in op["dimensions"])
        case "sort":
            return _kept(axis, unless=axis == op["dimension"])
        case "cumsum" | "cumprod" | "cummax" | "cummin":
            return _kept(axis, unless=axis == op["axis"])
        case "dot_general":
            own_weights = with_constants and axis in op["dimension_numbers"][1][operand]
            return _kept(axes.after_dot(op, operand, axis), unless=own_weights)
        case "conv_general_dilated" if operand == 0 and with_constants:
            layout = op["dimension_numbers"]
            return _kept(layout.out_spec[0], unless=axis != layout.lhs_spec[0])
        case "gather" if operand == 0 and with_constants:
            layout = op["dimension_numbers"]
            dropped = (*layout.collapsed_slice_dims, *layout.operand_batching_dims)
            cut = op["slice_sizes"][axis] != size
            return layout.offset_dims[_kept(axes.after_removing(dropped, axis), unless=cut)]
    return None


def _reshaped(op: Op, place: _Place, batch_size: int) -> _Place:
    before, after = op.inputs[0].shape, op.outputs[0].shape
    order = (op.name == "reshape" and op["dimensions"]) or range(len(before))
    step = axes.stride(tuple(before[a] for a in order), order.index(place.axis)) * place.inner
    for axis, size in enumerate(after):
        inner, rest = divmod(step, axes.stride(after, axis))
        if inner and not rest and size % (inner * batch_size) == 0:
            return _Place(axis, inner)
    raise _MixedError


def _moved(model: Model, op: Op, operand: int, place: _Place) -> _Place | None:
    if op.name in ("reshape", "squeeze"):
        return _reshaped(op, place, model.batch_size)
    constants = [value for value in op.inputs if value not in model.data]
    aligned = op.name in axes.ELEMENTWISE or op.name in ("concatenate", "stack")
    if aligned and any(place.axis in model.varying_axes(value) for value in constants):
        raise _MixedError
    moved = _output_axis(op, operand, place.axis, bool(constants))
    return None if moved is None else _Place(moved, place.inner)


def _output_place(model: Model, op: Op, places: dict[Value, _Place]) -> _Place | None:
    operands = [(i, places[value]) for i, value in enumerate(op.inputs) if value in places]
    distinct = {_moved(model, op, *operand) for operand in operands} - {None}
    if len(distinct) > 1 or (op.outputs[0] == model.output and distinct - {(0, 1)}):
        raise _MixedError
    return next(iter(distinct), None)


def values_with_separate_examples(model: Model) -> set[Value]:
    """The values known to keep examples apart. Raises where one is seen to depend on another, or
    on its place in the batch."""
    places = {model.input: _Place(0, 1)}
    declared = {part.output: part.inputs for part in model.program.declared}
    for op in model.program.ops:
        try:
            place = _output_place(model, op, places)
        except _MixedError:
            raise ValueError(
                f"The model mixes the examples of a batch, or treats them unequally: {op.where}. "
                "Run it in inference mode, with running batch statistics and no dropout."
            ) from None
        for output in op.outputs:
            if place is not None:
                places[output] = place
            for x in filter(places.__contains__, declared.get(output, ())):
                leading = slice(places[x].axis + 1)
                if x.shape[leading] == output.shape[leading]:  # Taken on trust, like its constant.
                    places.setdefault(output, places[x])
    return set(places)
