"""Follows the batch axis through a model, to check that it treats each example alone."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.network.roles import Roles
from lipmargin.tracing import axes, host
from lipmargin.tracing.program import Op, Value, operands_of


class Place(NamedTuple):
    """Where the examples lie in an array.

    Attributes:
        axis: The batch axis, which may be merged with others.
        inner: Index i along it belongs to example `i // inner % batch_size`.
    """

    axis: int = 0
    inner: int = 1

    def _grouped(self, shape: tuple[int, ...], batch_size: int) -> tuple[int, int, int]:
        return -1, batch_size, axes.stride(shape, self.axis) * self.inner

    def rows(self, array: jax.Array, batch_size: int) -> jax.Array:
        """The array with one row for each example."""
        grouped = array.reshape(self._grouped(array.shape, batch_size))
        return jnp.swapaxes(grouped, 0, 1).reshape(batch_size, -1)

    def from_rows(self, rows: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Undoes `rows`, for an array of this shape."""
        *_, block = self._grouped(shape, len(rows))
        return jnp.swapaxes(rows.reshape(len(rows), -1, block), 0, 1).reshape(shape)


class _MixedError(Exception):
    """An example depends on another, or on its place in the batch."""


def _reshaped(op: Op, place: Place, batch_size: int) -> Place:
    before, after = op.inputs[0].shape, op.outputs[0].shape
    step = axes.stride(before, place.axis) * place.inner
    for axis, size in enumerate(after):
        inner, rest = divmod(step, axes.stride(after, axis))
        if inner and not rest and size % (inner * batch_size) == 0:
            return Place(axis, inner)
    raise _MixedError


def _moved(roles: Roles, op: Op, operand: int, place: Place) -> Place:
    """Where an operand's examples are in the output."""
    if op.record.only_reshapes:
        return _reshaped(op, place, roles.batch_size)
    assert op.record.axes is not None
    axis, size = op.record.axes(op, operand, place.axis), op.inputs[operand].shape[place.axis]
    if axis is None or any(output.shape[axis] != size for output in op.outputs):
        raise _MixedError
    return Place(axis, place.inner)


def _differs_by_example(roles: Roles, op: Op, place: Place) -> bool:
    """Whether a constant operand varies along the axis that meets the examples."""
    assert op.record.axes is not None
    return any(
        op.record.axes(op, operand, axis) == place.axis
        for operand, value in enumerate(op.inputs)
        if value not in roles.data
        for axis in roles.varying_axes(value)
    )


def _own_example_lookup(roles: Roles, op: Op, places: Mapping[Value, Place]) -> Place | None:
    """The place after `x[arange(n), ...]`, where each example is looked up by its own number."""
    if op.name != "gather" or (place := places.get(op.inputs[0])) is None or place.inner != 1:
        return None
    layout, columns = op["dimension_numbers"], op.inputs[1:]
    if place.axis not in layout.start_index_map or place.axis not in layout.collapsed_slice_dims:
        return None
    join = roles.program.producer.get(op.inputs[1])
    if join and join.name == "concatenate" and join["dimension"] == len(columns[0].shape) - 1:
        columns = join.inputs
    if len(columns) != len(layout.start_index_map):
        return None
    numbers = columns[layout.start_index_map.index(place.axis)]
    ops = roles.program.leading_to([numbers])
    is_plain = all(step.record.numpy for step in ops) and all(
        value.fill is not None for value in operands_of(ops)
    )
    varying = roles.varying_axes(numbers)
    if not (ops and is_plain and len(varying) == 1):
        return None
    (axis,) = varying
    line = np.moveaxis(host.run(ops, {})[numbers], axis, -1)
    if line.shape[-1] != roles.batch_size or np.any(line != np.arange(roles.batch_size)):
        return None
    for column in (x for x in columns if x != numbers):
        if column in roles.data and places.get(column) != Place(axis):
            return None
        if column not in roles.data and axis in roles.varying_axes(column):
            return None
    target = axes.of_gather(op, 1, axis)
    return None if target is None else Place(target)


def _output_place(roles: Roles, op: Op, places: Mapping[Value, Place]) -> Place | None:
    """None where it cannot be told."""
    if place := _own_example_lookup(roles, op, places):
        return place
    operands = {i: places.get(x) for i, x in enumerate(op.inputs) if x in roles.data}
    if op.record.axes is None or None in operands.values():
        return None
    distinct = {_moved(roles, op, i, place) for i, place in operands.items() if place}
    if len(distinct) > 1:
        raise _MixedError
    if _differs_by_example(roles, op, place := distinct.pop()):
        if jnp.issubdtype(op.outputs[0].dtype, jnp.integer):
            return None  # It may be on its way to an `_own_example_lookup`.
        raise _MixedError
    return place


def follow(roles: Roles, known: Mapping[Value, Place]) -> dict[Value, Place]:
    """The place of the examples in each value that is sure to keep them apart.

    Args:
        roles: Those of the program.
        known: Places that need not be found again.

    Raises:
        ValueError: If an example is seen to depend on another, or on its place in the batch.
    """
    places = dict.fromkeys(roles.inputs, Place()) | dict(known)
    declared = {call.output: call.arguments for call in roles.program.declared}
    for op in roles.program.ops:
        if op.outputs[0] not in roles.data or op.outputs[0] in places:
            continue
        try:
            place = _output_place(roles, op, places)
            if roles.output in op.outputs and place not in (None, Place()):
                raise _MixedError
        except _MixedError:
            raise ValueError(
                f"The model mixes the examples of a batch, or treats them unequally: {op.where}. "
                "Run it in inference mode, with running batch statistics and no dropout, and map "
                "over its examples with `vmap`, not with a loop."
            ) from None
        for output in op.outputs:
            if place is not None:
                places[output] = place
            for x in filter(places.__contains__, declared.get(output, ())):
                leading = slice(places[x].axis + 1)
                if x.shape[leading] == output.shape[leading]:  # Taken on trust, like its constant.
                    places.setdefault(output, places[x])
    return places
