"""Reads a network's program, operation by operation, as a `Relaxation`."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.lipschitz.enclosures import Builder
from lipmargin.lipschitz.relaxation import Constants, Given, LinearMap, Relaxation, Slot
from lipmargin.network import gains, steps
from lipmargin.network.graph import Network
from lipmargin.network.weights import Weights
from lipmargin.numerics import backend
from lipmargin.operators.axis import Axis
from lipmargin.operators.function import LinearFunction
from lipmargin.operators.linear import Linear
from lipmargin.tracing.program import Op, Value, excerpt
from lipmargin.tracing.records import Linearity
from lipmargin.tracing.replay import bind_precisely

_LEAKY = ("leaky_relu", "max_with_multiple")
"""Their second operand is one of their two slopes, and the other is 1."""


def _shape(value: Value) -> tuple[int, ...]:
    """Of the real array that holds a value's change. A complex one has its two parts stacked."""
    return (2, *value.shape) if value.is_complex else value.shape


def _as_operand(change: jax.Array, value: Value) -> jax.Array:
    return lax.complex(*change).astype(value.dtype) if value.is_complex else change


def _as_change(result: jax.Array) -> jax.Array:
    real = jnp.stack([result.real, result.imag]) if jnp.iscomplexobj(result) else result
    return real.astype(jnp.float32)


class _Reader:
    """Finds the change of each moving value, from those of the values before it."""

    def __init__(self, network: Network) -> None:
        self._network, self._model = network, network.model
        self.builder = Builder(network.model.batch_size)
        self.changes: dict[Value, Slot] = {}

    def read_sources(self) -> Slot:
        """The slot of dx, which holds the changes of all sources as one vector."""
        sources = self._model.sources
        sizes = [source.size for source in sources]

        def parts(_: Constants, dx: jax.Array) -> list[jax.Array]:
            pairs = zip(lax.split(dx, sizes), sources, strict=True)
            return [part.reshape(source.shape) for part, source in pairs]

        dx = self.builder.slot([sum(sizes)])
        self.builder.parts.append(LinearMap((dx,), self._new_slots(sources), parts))
        return dx

    def read(self, op: Op) -> None:
        """Adds the parts for an operation that has a moving operand."""
        moving = [value for value in op.inputs if value in self._model.moving]
        if not self._is_affine(op, moving):
            for output in op.outputs:
                if self._model.program.consumers[output] or output == self._model.output:
                    self.changes[output] = self._enclosed(op, moving, output)
        elif _is_plain_convolution(op, moving):
            self._convolve(op)
        else:
            self._replay(op, moving)

    def _new_slots(self, values: Sequence[Value]) -> tuple[Slot, ...]:
        self.changes |= {value: self.builder.slot(_shape(value)) for value in values}
        return tuple(self.changes[value] for value in values)

    def _factors(self, op: Op) -> list[int]:
        """The places of the operands that set what an affine operation does, and are not added."""
        if op.record.linearity is Linearity.EACH:
            return [place for place, x in enumerate(op.inputs) if x not in self._model.moving]
        return list(op.record.settings)

    def _is_affine(self, op: Op, moving: list[Value]) -> bool:
        """Whether it is affine, with one linear part for all inputs of the model."""
        linearity = op.record.linearity
        has_form = linearity is Linearity.JOINT or (linearity is Linearity.EACH and not moving[1:])
        return has_form and all(op.inputs[i] not in self._model.data for i in self._factors(op))

    def _replay(self, op: Op, moving: list[Value]) -> None:
        """An affine operation acts on changes as it does on values, with zeros for what it adds."""
        factors = self._factors(op)

        def apply(constants: Constants, *changes: jax.Array) -> list[jax.Array]:
            fixed, remaining, operands = dict(zip(factors, constants, strict=True)), [*changes], []
            for place, value in enumerate(op.inputs):
                if place in fixed:
                    operands.append(fixed[place])
                elif value in moving:
                    operands.append(_as_operand(remaining.pop(0), value))
                else:
                    operands.append(_as_operand(jnp.zeros(_shape(value), jnp.float32), value))
            return [_as_change(result) for result in bind_precisely(op, *operands)]

        self.builder.parts.append(
            LinearMap(
                tuple(self.changes[value] for value in moving),
                self._new_slots(op.outputs),
                apply,
                constants=lambda given: [given.values[op.inputs[place]] for place in factors],
                terms=LinearFunction(excerpt([op], moving, op.outputs)[0]).terms,
            )
        )

    def _convolve(self, op: Op) -> None:
        """As a layer's operator, whose adjoint stays fast inside a loop on a CPU."""
        (x, kernel), (y,), (lhs, rhs, out) = op.inputs, op.outputs, op["dimension_numbers"]
        axes = tuple(
            Axis(
                size=x.shape[lhs[2 + i]],
                taps=kernel.shape[rhs[2 + i]],
                stride=op["window_strides"][i],
                dilation=op["rhs_dilation"][i],
                padding=(*op["padding"][i], op["lhs_dilation"][i] - 1),
            )
            for i in range(len(lhs) - 2)
        )
        layer = Linear(kernel.shape[rhs[1]], kernel.shape[rhs[0]], axes, op["feature_group_count"])
        channels_last = {x: (lhs[0], *lhs[2:], lhs[1]), y: (out[0], *out[2:], out[1])}

        def run(start: Value, end: Value, own: Constants, change: jax.Array) -> list[jax.Array]:
            product = functools.partial(layer.apply if start == x else layer.adjoint, *own)
            images = change.transpose(channels_last[start])
            results = jax.vmap(product)(images.reshape(len(images), -1))
            shape = [end.shape[axis] for axis in channels_last[end]]
            return [results.reshape(shape).transpose(np.argsort(channels_last[end]))]

        def constants(given: Given) -> Constants:
            return [given.values[kernel].transpose(*rhs[2:], rhs[1], rhs[0]).astype(jnp.float32)]

        forward, backward = functools.partial(run, x, y), functools.partial(run, y, x)
        slots = (self.changes[x],), self._new_slots([y])
        self.builder.parts.append(LinearMap(*slots, forward, constants, backward, layer.terms))

    def _enclosed(self, op: Op, moving: list[Value], output: Value) -> Slot:
        """The change of a nonlinear operation's output, by the tightest enclosure that fits."""
        builder, rule = self.builder, op.record.rule
        step = steps.of_operation(self._model, op, output)
        assert step.obstacle is None, "A network with a constant has a rule for each operation."

        def own_gains(given: Given) -> jax.Array:
            _, logs = gains.of_operands(self._network, given.values, given.gains, op, output)
            return jnp.exp(logs)

        if not (step.product or any(value.is_complex for value in (*moving, output))):
            if op.name in ("max", "min") and len(moving) == 2:
                return builder.either(*(self._spread(x, output.shape) for x in moving))
            if op.name == "maxmin" and len(moving) == 2:
                return builder.both(*(self.changes[x] for x in moving))
            if op.name in ("reduce_max", "reduce_min"):
                return builder.extreme(self._reduced_axes_first(op))
            if op.name in ("reduce_window_max", "reduce_window_min"):
                return builder.pooled(self.changes[moving[0]], _pooling_axes(op))
            if op.record.is_elementwise and len(moving) == 1:

                def slopes(given: Given) -> Constants:
                    if op.name in _LEAKY:
                        return [given.values[op.inputs[1]].astype(jnp.float32), jnp.float32(1)]
                    if rule and rule.slopes:
                        return [jnp.float32(slope) for slope in rule.slopes]
                    return [-own_gains(given)[0], own_gains(given)[0]]

                return builder.sloped(self._spread(moving[0], output.shape), slopes)
        inputs = [self.changes[value] for value in step.inputs]
        return builder.bounded(inputs, _shape(output), own_gains, squares=step.squares)

    def _spread(self, value: Value, shape: tuple[int, ...]) -> Slot:
        """A value's change, broadcast as an elementwise operation does."""
        change = self.changes[value]
        if change.shape == shape:
            return change
        broadcast = functools.partial(jnp.broadcast_to, shape=shape)
        return self.builder.linear([change], shape, broadcast, terms=math.prod(shape) // value.size)

    def _reduced_axes_first(self, op: Op) -> Slot:
        (x,), (y,), axes = op.inputs, op.outputs, op["axes"]
        shape = (math.prod(x.shape[axis] for axis in axes), *y.shape)

        def stacked(change: jax.Array) -> jax.Array:
            return jnp.moveaxis(change, axes, range(len(axes))).reshape(shape)

        return self.builder.linear([self.changes[x]], shape, stacked)


def _is_plain_convolution(op: Op, moving: list[Value]) -> bool:
    if op.name != "conv_general_dilated" or op["batch_group_count"] > 1:
        return False
    return moving[0] == op.inputs[0] and all(
        x.is_real and x.size for x in (*op.inputs, *op.outputs)
    )


def _pooling_axes(op: Op) -> list[Axis]:
    names = "window_dimensions", "window_strides", "window_dilation", "padding", "base_dilation"
    return [
        Axis(size, taps, stride, dilation, (*padding, spacing - 1))
        for size, taps, stride, dilation, padding, spacing in zip(
            op.inputs[0].shape, *(op[name] for name in names), strict=True
        )
    ]


def _readout_matrix(given: Given) -> Constants:
    assert given.readout is not None
    return [given.readout]


def _read_out(readout: jax.Array, change: jax.Array) -> jax.Array:
    centred = change - change.mean(axis=-1, keepdims=True)
    return jnp.dot(centred, readout, precision=lax.Precision.HIGHEST).ravel()


@functools.lru_cache(16)
def _relaxation(network: Network, rank: int | None) -> Relaxation:
    model, reader = network.model, _Reader(network)
    dx = reader.read_sources()
    for op in model.program.ops:
        if not model.moving.isdisjoint(op.inputs):
            reader.read(op)
    builder, logits = reader.builder, reader.changes[model.output]
    if rank is None:
        dy = builder.linear([logits], [model.output.size], jnp.ravel)
    else:
        classes = model.output.shape[-1]
        size = model.output.size // classes * rank
        dy = builder.linear([logits], [size], _read_out, _readout_matrix, classes)
    return Relaxation((network, rank), dx, dy, tuple(builder.parts))


@functools.partial(backend.jit_without_tuning, static_argnums=(0, 1))
def _constants(
    network: Network,
    relaxation: Relaxation,
    weights: Weights,
    network_gains: gains.Gains,
    readout: jax.Array | None,
) -> list[Constants]:
    return relaxation.constants(Given(network.model.evaluation(weights), network_gains, readout))


def relax(
    network: Network,
    weights: Weights,
    network_gains: gains.Gains,
    readout: np.ndarray | None = None,
) -> tuple[Relaxation, list[Constants]]:
    """The map G of a network that has a Lipschitz constant, and the constants of its parts.

    Args:
        network: The network.
        weights: Its arrays.
        network_gains: Its gains.
        readout: If given, a `(classes, rank)` matrix that is applied to the centred logits.
    """
    relaxation = _relaxation(network, None if readout is None else readout.shape[1])
    network_gains = jax.tree.map(np.float32, network_gains)
    return relaxation, _constants(network, relaxation, weights, network_gains, readout)
