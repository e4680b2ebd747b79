"""Reads each part of a model as a step with a known gain: a layer, an activation or a primitive."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lipmargin.network import layers, rules
from lipmargin.network.axes import ELEMENTWISE
from lipmargin.network.model import Model, Weights
from lipmargin.network.patterns import Match
from lipmargin.numerics import scaling
from lipmargin.tracing.program import Declared, Evaluation, Op, Value


class Bias(NamedTuple):
    """A constant that a step adds to its output, or that can move it no more than if it did."""

    name: str
    entries: int
    """How many numbers it holds if they may be trained, and else 0."""
    spread: float
    array: Callable[[Evaluation, Weights], jax.Array]
    """Its norm for one example, as broadcast, is that of this array times `spread`."""


@dataclasses.dataclass(frozen=True)
class Step:
    """Moves its output by at most `factor`, or its layer's norm, times the sum of `gains` times
    the moves of its inputs. With `squares`, that is the root of the sum of squares."""

    op: Op
    inputs: tuple[Value, ...]
    gains: tuple[float, ...] = ()
    squares: bool = False
    factor: Callable[[Evaluation], jax.Array] | None = None
    layer: layers.Layer | None = None
    biases: tuple[Bias, ...] = ()

    @property
    def has_rule(self) -> bool:
        return bool(self.gains)


def _spread(value: Value, output: Value) -> float:
    """The gain of broadcasting a value to the output's shape."""
    return math.sqrt(output.size / max(value.size, 1))


def _offset(model: Model, output: Value, entry: float) -> tuple[Bias, ...]:
    spread = math.sqrt(output.size / model.batch_size)
    return (Bias("offset", 0, spread, lambda *_: jnp.float32(entry)),) if entry else ()


def _added(model: Model, op: Op, constant: Value) -> tuple[Bias, ...]:
    """A constant operand that the operation treats like its other operands."""
    target = constant if op.name in ("concatenate", "stack") else op.outputs[0]
    if constant.fill is not None:
        clipped = {"max": max, "min": min}.get(op.name, lambda fill, _: fill)(constant.fill, 0)
        return _offset(model, target, clipped)
    entries = math.prod(constant.shape[axis] for axis in model.varying_axes(constant))
    spread = math.sqrt(target.size / entries / model.batch_size)
    trained = constant in model.learned or constant in model.captured
    name = model.origins.get(constant, (0, op.name))[1]
    return (Bias(name, entries * trained, spread, lambda v, _: model.compact(v, constant)),)


def of_layer(layer: layers.Layer) -> Step:
    units = layer.operator.units
    spread = math.sqrt(layer.output.size / units / layer.model.batch_size)
    bias = Bias(f"{layer.name} bias", units, spread, lambda values, _: layer.bias(values))
    gain = _spread(layer.input, layer.output) if layer.op.name in ELEMENTWISE else 1.0
    return Step(layer.op, (layer.input,), (gain,), layer=layer, biases=(bias,) * layer.has_bias)


def _of_rule(
    model: Model, op: Op, rule: rules.Rule, inputs: list[Value], settings: tuple[Value, ...] = ()
) -> Step:
    """`settings` are constants that select what the operation does. They cannot be learned, as the
    generalization bound would not cover them."""
    gain, output = rule.gain, op.outputs[0]
    if any(value in model.learned or value in model.data for value in settings):
        return without_rule(model, op)
    spreads = [_spread(value, output) if op.name in ELEMENTWISE else 1.0 for value in inputs]
    step = Step(
        op, (*inputs,), (*spreads,), rule.squares, biases=_offset(model, output, rule.at_zero)
    )
    if callable(gain):
        return dataclasses.replace(step, factor=lambda values: gain(*(values[v] for v in settings)))
    return dataclasses.replace(step, gains=tuple(gain * spread for spread in spreads))


def without_rule(model: Model, op: Op) -> Step:
    return Step(op, tuple(value for value in op.inputs if value in model.data))


def of_match(model: Model, op: Op, match: Match) -> Step:
    if match.pattern.function in rules.SLOPES and match.constants[0] in model.learned:
        return of_layer(layers.diagonal(model, op, match.input, *match.constants, one_sided=True))
    return _of_rule(model, op, match.pattern.rule, [match.input], match.constants)


def _scaling_rule(op: Op, factor: Value) -> rules.Rule:
    power = -1 if op.name == "div" else 1
    if factor.fill:
        return rules.Rule(abs(factor.fill) ** power)
    return rules.Rule(lambda array: scaling.peak(array.astype(jnp.float32) ** power))


def of_primitive(model: Model, op: Op) -> Step:
    inputs = [value for value in op.inputs if value in model.data]
    constants = tuple(value for value in op.inputs if value not in model.data)
    only_moves = op.name not in ELEMENTWISE and not op.name.startswith("reduce")
    real = jnp.issubdtype(op.outputs[0].dtype, jnp.floating)
    if not (real or (only_moves and jnp.issubdtype(op.outputs[0].dtype, jnp.integer))):
        return without_rule(model, op)
    if constants and (op.name == "mul" or (op.name == "div" and op.inputs[0] in model.data)):
        return _of_rule(model, op, _scaling_rule(op, *constants), inputs, constants)
    entry = rules.PRIMITIVES.get(op.name)
    rule = entry(op) if callable(entry) else entry
    if rule is None or (op.name == "pad" and op.inputs[1] in model.data):
        return without_rule(model, op)
    if callable(rule.gain):
        return _of_rule(model, op, rule, [op.inputs[0]], op.inputs[1:])
    predicate = op.inputs[: op.name == "select_n"]
    step = _of_rule(model, op, rule, inputs, predicate)
    added = (bias for c in constants[len(predicate) :] for bias in _added(model, op, c))
    return dataclasses.replace(step, biases=(*step.biases, *added))


def of_declared(model: Model, part: Declared) -> Step | None:
    """None if it uses learned weights, or depends on the input other than through its arguments."""
    trained = not model.learned.isdisjoint((*part.inputs, *part.closure))
    if trained or not model.data.isdisjoint(part.closure):
        return None
    inputs, output = tuple(value for value in part.inputs if value in model.data), part.output

    def at_zero(_: Evaluation, weights: Weights) -> jax.Array:
        zeros = {value: jnp.zeros(value.shape, value.dtype) for value in inputs}
        return model.evaluation(weights, zeros)[output].astype(jnp.float32)

    op = model.program.producer[output]
    gains = tuple(gain for x, gain in zip(part.inputs, part.gains, strict=True) if x in model.data)
    offset = Bias("offset", 0, model.batch_size**-0.5, at_zero)
    return Step(op, inputs, gains, squares=True, biases=(offset,))
