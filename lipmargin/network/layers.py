"""Reads a trained layer from its operation, and folds the scales and biases around it in."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.network import padding
from lipmargin.network.model import Model
from lipmargin.operators.convolution import Axis
from lipmargin.operators.diagonal import Diagonal
from lipmargin.operators.linear import Linear
from lipmargin.tracing import activations, axes
from lipmargin.tracing.program import Op, Value
from lipmargin.tracing.replay import Evaluation


class _ScaleOrShift(NamedTuple):
    """A `mul`, `div`, `add` or `sub` by a constant that varies only along some axes."""

    name: str
    constant: Value
    shape: tuple[int, ...]
    """Of the array that it acts on."""
    axes: tuple[int, ...]

    @property
    def is_scale(self) -> bool:
        return self.name in ("mul", "div")

    def flat(self, values: Evaluation, stored: tuple[int, ...]) -> jax.Array:
        """The factors or summands along its axes, for an array that is stored in this shape."""
        array = jnp.broadcast_to(values[self.constant], stored).reshape(self.shape)
        others = [axis for axis in range(array.ndim) if axis not in self.axes]
        line = array.transpose(*others, *self.axes)[(0,) * len(others)]
        line = line.astype(jnp.float32).ravel()
        return {"div": jnp.reciprocal, "sub": jnp.negative}.get(self.name, jnp.positive)(line)


@dataclasses.dataclass(frozen=True)
class TrainedLayer:
    """A linear map whose weights may have been trained: they are in `params`, or closed over.

    Attributes:
        model: The model that it is in.
        op: The operation that applies its weights.
        operator: Its structure.
        weight: The constant that `op` applies.
        as_kernel: Arranges that constant in the order of the operator's kernel.
        input: What it acts on. For an embedding, that is the token ids.
        output: Its result, after all that is folded in.
        unit_axes: The axes of `output` that, flattened in this order, index the kernel's units.
        input_scale: A closed-over scale for each input channel, such as a standardisation.
        tail: The scales and biases for each unit that follow, such as a batch norm's.
    """

    model: Model
    op: Op
    operator: Linear | Diagonal
    weight: Value
    as_kernel: Callable[[Evaluation], jax.Array]
    input: Value
    output: Value
    unit_axes: tuple[int, ...]
    input_scale: _ScaleOrShift | None = None
    tail: tuple[_ScaleOrShift, ...] = ()

    @property
    def name(self) -> str:
        """The paths of its weights in `params`, or else the module that applies them."""
        return self.model.name_of(self.weight, self.op.scope or self.op.name)

    @property
    def is_embedding(self) -> bool:
        """Whether it looks rows up, which is a dense layer on one-hot inputs."""
        return self.input not in self.model.moving

    @property
    def has_bias(self) -> bool:
        """Whether a constant is added to each unit."""
        return not all(part.is_scale for part in self.tail)

    def kernel(self, values: Evaluation, *, is_reference: bool = False) -> jax.Array:
        """The kernel, in float32 and with its scales folded in.

        What the model closes over may have been trained, so it cannot be part of a reference.
        There, such a kernel counts as zero and such a scale for each unit as one. The input scale
        stays, because the bounds pay for its bits.
        """
        model = self.model
        if is_reference and self.weight in model.captured:
            return jnp.zeros(self.operator.kernel_shape, jnp.float32)
        kernel = self.as_kernel(values).astype(jnp.float32).reshape(self.operator.kernel_shape)
        leading = (None,) * (kernel.ndim - 2)
        if self.input_scale:
            scale = self.input_scale.flat(values, self.input.shape)
            kernel *= jnp.resize(scale, kernel.shape[-2:-1])[(*leading, ..., None)]  # For each tap.
        for part in self.tail:
            if part.is_scale and not (is_reference and part.constant in model.captured):
                kernel *= part.flat(values, part.shape)[(*leading, None)]
        return kernel

    def bias(self, values: Evaluation) -> jax.Array:
        """What is added to each unit, after all scales."""
        bias = jnp.zeros(self.operator.units, jnp.float32)
        for part in self.tail:
            constant = part.flat(values, part.shape)
            bias = bias * constant if part.is_scale else bias + constant
        return bias


def _with_input_scale(layer: TrainedLayer, channel_axes: tuple[int, ...]) -> TrainedLayer:
    """Takes in a closed-over scale for each input channel, which the weights may well undo."""
    model, value = layer.model, layer.input
    while (op := model.program.producer.get(value)) and op.record.only_reshapes:
        value = op.inputs[0]
    if op is None or op.name not in ("mul", "div") or getattr(layer.operator, "groups", 1) > 1:
        return layer
    x, scale = op.inputs[::-1] if op.name == "mul" and op.inputs[1] in model.moving else op.inputs
    is_fixed = scale in model.captured and scale not in model.learned
    if not (is_fixed and x.shape == value.shape and value.is_real):
        return layer
    varying = axes.varying_after_reshape(value, layer.input, model.varying_axes(scale))
    if not varying or not varying <= set(channel_axes):
        return layer
    folded = _ScaleOrShift(op.name, scale, layer.input.shape, channel_axes)
    return dataclasses.replace(layer, input=x, input_scale=folded)


def _dense(model: Model, op: Op, side: int) -> TrainedLayer:
    x, weight, (output,) = op.inputs[1 - side], op.inputs[side], op.outputs
    contracted, paired = (pair[side] for pair in op["dimension_numbers"])
    free = [axis for axis in range(len(weight.shape)) if axis not in (*contracted, *paired)]
    # Along a paired axis the weights form groups, unless they were only broadcast along it.
    grouped = [axis for axis in paired if axis in model.varying_axes(weight)]
    shared = [axis for axis in paired if axis not in grouped]
    inputs, groups, per_group = (
        math.prod(weight.shape[axis] for axis in chosen) for chosen in (contracted, grouped, free)
    )
    units = groups * per_group
    operator = Linear(inputs, units, (), groups, max(output.size // units // model.batch_size, 1))
    unit_axes = tuple(axes.of_dot(op, side, axis) or 0 for axis in (*grouped, *free))

    def as_kernel(values: Evaluation) -> jax.Array:
        return jnp.transpose(values[weight], (*shared, *contracted, *grouped, *free))[
            (0,) * len(shared)
        ]

    layer = TrainedLayer(model, op, operator, weight, as_kernel, x, output, unit_axes)
    return _with_input_scale(layer, tuple(op["dimension_numbers"][0][1 - side]))


def _separate_patches(axis: Axis) -> int:
    """How many whole windows an axis has if no two of them share an input, and else 0.

    Along such an axis a convolution is a dense layer on each patch, which is cheaper to measure.
    """
    reads = axis.reads()
    windows = reads[np.any(reads >= 0, axis=1)]
    are_separate = np.all(windows >= 0) and len(np.unique(windows)) == windows.size
    return len(windows) if are_separate else 0


def _convolution(model: Model, op: Op) -> TrainedLayer:
    (padded, weight), (lhs, rhs, out) = op.inputs, op["dimension_numbers"]
    x, picks = padding.before(model, padded, tuple(lhs[2:]))
    all_axes = [
        Axis(
            size=max(own) + 1,
            taps=weight.shape[rhs[2 + i]],
            stride=op["window_strides"][i],
            dilation=op["rhs_dilation"][i],
            padding=(*op["padding"][i], op["lhs_dilation"][i] - 1),
            gather=None if own == tuple(range(len(own))) else own,
        )
        for i, own in enumerate(picks)
    ]
    output, all_axes = padding.after(model, op.outputs[0], tuple(out[2:]), all_axes)
    patches = {i: count for i, axis in enumerate(all_axes) if (count := _separate_patches(axis))}
    kept = [i for i in range(len(all_axes)) if i not in patches]
    operator = Linear(
        inputs=weight.shape[rhs[1]] * math.prod(all_axes[i].taps for i in patches),
        units=weight.shape[rhs[0]],
        axes=tuple(all_axes[i] for i in kept),
        groups=op["feature_group_count"],
        repeats=max(padded.shape[lhs[0]] // model.batch_size, 1) * math.prod(patches.values()),
    )

    def as_kernel(values: Evaluation) -> jax.Array:
        taps = (rhs[2 + i] for i in (*kept, *patches))
        return jnp.transpose(values[weight], (*taps, rhs[1], rhs[0]))

    layer = TrainedLayer(model, op, operator, weight, as_kernel, x, output, (out[1],))
    return _with_input_scale(layer, (lhs[1],)) if x == padded else layer


def _diagonal(model: Model, op: Op, x: Value, weight: Value) -> TrainedLayer:
    """A learned scale, or a learned slope, that is not folded into another layer."""
    (output,), unit_axes = op.outputs, tuple(sorted(model.varying_axes(weight)))
    units = math.prod(output.shape[axis] for axis in unit_axes)
    repeats = max(output.size // units // model.batch_size, 1)
    operator = Diagonal(units, repeats, one_sided=op.name == activations.LEAKY_RELU.name)

    def as_kernel(values: Evaluation) -> jax.Array:
        scale = model.compact(values, weight)
        return 1 / scale if op.name == "div" else scale

    return TrainedLayer(model, op, operator, weight, as_kernel, x, output, unit_axes)


def embedding(model: Model, op: Op) -> TrainedLayer:
    """The layer of one of the model's `embeddings`."""
    table, (output,) = model.table_of(op), op.outputs
    assert table is not None
    (ids,) = (value for value in op.inputs if value != table)
    rows, units = table.shape[0], table.size // table.shape[0]
    operator = Linear(rows, units, repeats=max(output.size // units // model.batch_size, 1))
    return TrainedLayer(model, op, operator, table, lambda values: values[table], ids, output, ())


def _read(model: Model, op: Op) -> TrainedLayer | None:
    """The layer whose weights this operation applies to a moving value, if it does."""
    is_moving = [value in model.moving for value in op.inputs]
    if sorted(is_moving) != [False, True] or not op.outputs[0].is_real:
        return None
    side = is_moving.index(False)
    x, weight = op.inputs[1 - side], op.inputs[side]
    if not model.is_weight(weight) or any(v.is_complex or not v.size for v in op.inputs):
        return None
    if op.name == "dot_general":
        return _dense(model, op, side)
    if op.name == "conv_general_dilated" and side == 1 and op["batch_group_count"] == 1:
        return _convolution(model, op)
    scales = op.name == "mul" or (op.name in ("div", activations.LEAKY_RELU.name) and side == 1)
    if scales and weight in model.learned and weight not in model.early_activations:
        return _diagonal(model, op, x, weight)
    return None


def _extended(layer: TrainedLayer, op: Op) -> TrainedLayer | None:
    """The layer with the next operation folded in, if that keeps it one kernel and one bias."""
    model, unit_axes, output = layer.model, layer.unit_axes, op.outputs[0]
    if len(op.outputs) > 1 or output.size != layer.output.size or not output.is_real:
        return None
    if op.name in ("mul", "add", "div", "sub"):
        is_first = op.inputs[0] == layer.output
        constant = op.inputs[1] if is_first else op.inputs[0]
        varying = model.varying_axes(constant)
        is_weight = constant in model.learned or (constant in model.captured and varying)
        if not (is_weight and (is_first or op.name in ("mul", "add")) and varying <= {*unit_axes}):
            return None
        part = _ScaleOrShift(op.name, constant, output.shape, unit_axes)
        if part.is_scale and layer.op.name == activations.LEAKY_RELU.name:
            return None  # The kernel of a slope does not reach the positive inputs.
        return dataclasses.replace(layer, output=output, tail=(*layer.tail, part))
    if not (op.record.only_moves and op.record.axes and len(op.inputs) == 1):
        return None
    long = [axis for axis in unit_axes if layer.output.shape[axis] > 1]
    moved = tuple(place for axis in long if (place := op.record.axes(op, 0, axis)) is not None)
    if len(moved) < len(long):
        return None
    return dataclasses.replace(layer, output=output, unit_axes=moved)


def starting_at(model: Model, op: Op) -> Iterator[TrainedLayer]:
    """The layer that starts with this operation, then the same with each further scale or bias.

    It takes in only what nothing else needs a look at.
    """
    layer, folded = _read(model, op), -1
    while layer is not None:
        if len(layer.tail) > folded:
            folded = len(layer.tail)
            yield layer
        consumers = model.program.consumers[layer.output]
        layer = _extended(layer, consumers[0]) if len(consumers) == 1 else None
