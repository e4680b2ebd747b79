"""Reads a layer from its operation, and folds the scales and biases that follow into it."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.network import padding
from lipmargin.network.axes import after_reshape, only_reshapes
from lipmargin.network.model import Model
from lipmargin.operators.convolution import Axis
from lipmargin.operators.diagonal import Diagonal
from lipmargin.operators.linear import Linear
from lipmargin.tracing.program import Evaluation, Op, Value


class _Affine(NamedTuple):
    """A `mul`, `div`, `add` or `sub` by a constant that varies only from unit to unit."""

    name: str
    constant: Value
    unit_axes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layer:
    model: Model
    op: Op
    operator: Linear | Diagonal
    weight: Value
    as_kernel: Callable[[Evaluation], jax.Array]
    input: Value
    output: Value
    unit_axes: tuple[int, ...]
    """The axes of `output` that, flattened in this order, index the kernel's units."""
    tail: tuple[_Affine, ...] = ()

    @property
    def name(self) -> str:
        return self.model.origins.get(self.weight, (0, self.op.scope or self.op.name))[1]

    @property
    def has_bias(self) -> bool:
        return any(step.name in ("add", "sub") for step in self.tail)

    def _per_unit(self, values: Evaluation, step: _Affine) -> jax.Array:
        constant = self.model.compact(values, step.constant)
        if constant.size > 1:
            order = tuple(range(len(step.unit_axes)))
            constant = jnp.moveaxis(constant, step.unit_axes, order)
            constant = constant.reshape(constant.shape[: len(order)])
        shape = [self.output.shape[axis] for axis in self.unit_axes]
        flat = jnp.broadcast_to(
            constant if constant.size > 1 else constant.reshape(()), shape
        ).ravel()
        return 1 / flat if step.name == "div" else -flat if step.name == "sub" else flat

    def kernel(self, values: Evaluation, *, is_reference: bool = False) -> jax.Array:
        """The folded kernel. A reference takes nothing that the model closes over, since that may
        be trained: such a kernel counts as zero, and such a scale as one."""
        own = self.weight in self.model.learned and self.weight not in self.model.captured
        if is_reference and not own:
            return jnp.zeros(self.operator.kernel_shape, jnp.float32)
        kernel = self.as_kernel(values).astype(jnp.float32).reshape(self.operator.kernel_shape)
        for step in self.tail:
            withheld = is_reference and step.constant in self.model.captured
            if step.name in ("mul", "div") and not withheld:
                kernel *= self._per_unit(values, step)[(None,) * (kernel.ndim - 1)]
        return kernel

    def bias(self, values: Evaluation) -> jax.Array:
        bias = jnp.zeros(self.operator.units, jnp.float32)
        for step in self.tail:
            constant = self._per_unit(values, step)
            bias = bias * constant if step.name in ("mul", "div") else bias + constant
        return bias


def _dense(model: Model, op: Op, side: int) -> Layer:
    x, weight, (output,) = op.inputs[1 - side], op.inputs[side], op.outputs
    contracted, paired = (pair[side] for pair in op["dimension_numbers"])
    free = [axis for axis in range(len(weight.shape)) if axis not in (*contracted, *paired)]
    inputs, groups = (math.prod(weight.shape[a] for a in axes) for axes in (contracted, paired))
    units = weight.size // inputs
    operator = Linear(inputs, units, (), groups, max(output.size // units // model.batch_size, 1))
    first_free = len(paired) if side == 0 else len(output.shape) - len(free)
    unit_axes = (*range(len(paired)), *range(first_free, first_free + len(free)))

    def as_kernel(values: Evaluation) -> jax.Array:
        return values[weight].transpose(*contracted, *paired, *free)

    return Layer(model, op, operator, weight, as_kernel, x, output, unit_axes)


def _convolution(model: Model, op: Op) -> Layer:
    (x, weight), (output,) = op.inputs, op.outputs
    lhs, rhs, out = op["dimension_numbers"]
    view = padding.view(model, x, tuple(lhs[2:]))
    repeats, axes = max(x.shape[lhs[0]] // model.batch_size, 1), []
    for i, picks in enumerate(view.picks):
        size = view.source.shape[view.axes[i]]
        axis = Axis(
            size,
            taps=weight.shape[rhs[2 + i]],
            stride=op["window_strides"][i],
            dilation=op["rhs_dilation"][i],
            padding=(*op["padding"][i], op["lhs_dilation"][i] - 1),
            gather=None if np.array_equal(picks, np.arange(size)) else tuple(picks.tolist()),
        )
        reading = int(np.sum(axis.reads() >= 0))
        if axis.taps == 1 and axis.rereads() == 1 and reading:  # Its positions are like tokens.
            repeats *= reading
        else:
            axes.append(axis)
    inputs, units, groups = weight.shape[rhs[1]], weight.shape[rhs[0]], op["feature_group_count"]
    operator = Linear(inputs, units, tuple(axes), groups, repeats)

    def as_kernel(values: Evaluation) -> jax.Array:
        return values[weight].transpose(*rhs[2:], rhs[1], rhs[0])

    return Layer(model, op, operator, weight, as_kernel, view.source, output, (out[1],))


def diagonal(model: Model, op: Op, x: Value, weight: Value, *, one_sided: bool = False) -> Layer:
    """A learned scale, or a learned slope, that is not folded into another layer."""
    (output,), unit_axes = op.outputs, tuple(sorted(model.varying_axes(weight)))
    units = math.prod(output.shape[axis] for axis in unit_axes)
    repeats = max(output.size // units // model.batch_size, 1)
    operator = Diagonal(units, repeats, one_sided)

    def as_kernel(values: Evaluation) -> jax.Array:
        scale = model.compact(values, weight)
        return 1 / scale if op.name == "div" else scale

    return Layer(model, op, operator, weight, as_kernel, x, output, unit_axes)


def read_layer(model: Model, op: Op) -> Layer | None:
    """The layer that starts with this operation, if one does."""
    constant = [value not in model.data for value in op.inputs]
    if sorted(constant) != [False, True] or not jnp.issubdtype(op.outputs[0].dtype, jnp.floating):
        return None
    side = constant.index(True)
    if not all(value.size and not jnp.issubdtype(value.dtype, complex) for value in op.inputs):
        return None
    if op.name == "dot_general":
        return _dense(model, op, side)
    if op.name == "conv_general_dilated" and side == 1 and op["batch_group_count"] == 1:
        return _convolution(model, op)
    if (op.name == "mul" or (op.name == "div" and side == 1)) and op.inputs[side] in model.learned:
        return diagonal(model, op, op.inputs[1 - side], op.inputs[side])
    return None


def _extended(layer: Layer, op: Op) -> Layer | None:
    model, axes, tail, output = layer.model, layer.unit_axes, layer.tail, op.outputs[0]
    if output.size != layer.output.size or not jnp.issubdtype(output.dtype, jnp.floating):
        return None
    if op.name in ("mul", "add", "div", "sub"):
        constant = op.inputs[op.inputs[0] == layer.output]
        varying = model.varying_axes(constant)
        is_weight = constant in model.learned or (constant in model.captured and varying)
        in_order = op.name in ("mul", "add") or op.inputs[0] == layer.output
        if not (is_weight and in_order and varying <= set(axes)):
            return None
        tail = (*tail, _Affine(op.name, constant, axes))
    elif op.name == "transpose":
        axes = tuple(op["permutation"].index(axis) for axis in axes)
    elif only_reshapes(op) and (moved := after_reshape(layer.output, output, axes)) is not None:
        axes = moved
    elif op.name != "convert_element_type":
        return None
    return dataclasses.replace(layer, output=output, unit_axes=axes, tail=tail)


def foldings(layer: Layer | None) -> Iterator[Layer]:
    """The layer, then the layer with each further scale or bias that it can take in."""
    folded = -1
    while layer is not None:
        if len(layer.tail) > folded:
            folded = len(layer.tail)
            yield layer
        consumers = layer.model.consumers[layer.output]
        layer = _extended(layer, consumers[0]) if len(consumers) == 1 else None
