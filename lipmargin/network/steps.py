"""Reads one part of a model as a step: how far it can move its output, and how large that gets."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lipmargin.network import held
from lipmargin.network.layers import TrainedLayer
from lipmargin.network.model import Model
from lipmargin.numerics import scaling
from lipmargin.operators.function import LinearFunction
from lipmargin.tracing.matching import squared_operand
from lipmargin.tracing.program import Op, Value
from lipmargin.tracing.records import Linearity, Rule
from lipmargin.tracing.replay import Evaluation, bind_precisely


class FrozenLayer(NamedTuple):
    """A linear map without trained weights, whose norm must be measured all the same.

    Attributes:
        operator: The map.
        constants: The closed-over arrays, or whole numbers in `params`, that it reads.
    """

    operator: LinearFunction
    constants: tuple[Value, ...]

    def kernel(self, values: Evaluation) -> list[jax.Array]:
        """The operator's weights."""
        return [values[constant] for constant in self.constants]


class Bias(NamedTuple):
    """A constant that a step adds to its output, or that can move it no more than if it did.

    Attributes:
        name: For the shares of a bound.
        entries: How many numbers it holds if they may have been trained, and else 0.
        spread: Its norm for one example, as it is broadcast, over the norm of `array`.
        array: Its numbers, each once.
    """

    name: str
    entries: int
    spread: float
    array: Callable[[Evaluation], jax.Array]


class Product(NamedTuple):
    """The shape of a product of two moving values.

    Attributes:
        blocks: For each factor, how many of its entries meet a given entry of the other, at most.
        terms: How many products are summed for one entry of the output.
    """

    blocks: tuple[int, int] = (1, 1)
    terms: int = 1


@dataclasses.dataclass(frozen=True)
class Step:
    """A part of a model, from moving values to one moving value.

    If its inputs move by e_1, ..., e_k, its output moves by at most the sum of `gains[i] * e_i`,
    times its `factor`, times its layer's norm. In a product, each term is also multiplied by the
    size of the other factor.

    Attributes:
        op: Its last operation, or the one that applies its weights.
        inputs: The moving values that it reads.
        gains: One for each input.
        entry_gains: The same for sizes that are measured by the largest entry.
        squares: Whether the root of the sum of the terms' squares may stand for their sum.
        factor: A gain that depends on constants, as a function of the model's values.
        layer: The linear map whose norm is part of its gain.
        product: Set if it multiplies its two inputs.
        biases: What it adds.
        max_entry: A bound on its output's entries that holds whatever its inputs.
        max_norm: The same for one example's norm.
        adds_unknown: Whether it adds a held value of unknown size.
        settings: The constants and held values that it reads, but not as a layer or a bias.
        obstacle: Why it has no gain, if it has none.
    """

    op: Op
    inputs: tuple[Value, ...]
    gains: tuple[float, ...]
    entry_gains: tuple[float, ...]
    squares: bool = False
    factor: Callable[[Evaluation], jax.Array] | None = None
    layer: TrainedLayer | FrozenLayer | None = None
    product: Product | None = None
    biases: tuple[Bias, ...] = ()
    max_entry: float = math.inf
    max_norm: float = math.inf
    adds_unknown: bool = False
    settings: tuple[Value, ...] = ()
    obstacle: str | None = None

    def is_sized_by(self, bounded: set[Value]) -> bool:
        """Whether a bound on its output's size follows from bounds on these values."""
        is_known = bool(self.inputs) and not (self.obstacle or self.adds_unknown)
        return is_known and bounded.issuperset(self.inputs)


def _spread(op: Op, value: Value, output: Value) -> float:
    """The gain of the broadcast that an elementwise operation applies to an operand."""
    return math.sqrt(output.size / max(value.size, 1)) if op.record.is_elementwise else 1.0


def _offset(model: Model, target: Value, entry: float) -> list[Bias]:
    """A bias that is not trained, whose entries are all at most this large."""
    spread = math.sqrt(target.size / model.batch_size)
    return [Bias("offset", 0, spread, lambda _: jnp.float32(abs(entry)))] if entry else []


def _added(model: Model, op: Op, operand: Value) -> list[Bias]:
    """An operand that does not move, but that the operation treats like those that do."""
    target = op.outputs[0] if op.record.is_elementwise or op.name == "pad" else operand
    if operand.fill is not None and op.name in ("max", "min"):
        return _offset(model, target, (max if op.name == "max" else min)(operand.fill, 0))
    if operand.fill is not None or operand in model.data:
        return _offset(model, target, held.largest_entry(model, operand))
    entries = math.prod(operand.shape[axis] for axis in model.varying_axes(operand))
    spread = math.sqrt(target.size / entries / model.batch_size)
    if operand.is_complex:
        entries *= 2
    trained = entries if model.is_weight(operand) else 0
    name = model.name_of(operand, op.name)
    return [Bias(name, trained, spread, lambda values: model.compact(values, operand))]


def of_layer(layer: TrainedLayer) -> Step:
    """The step of a trained layer and its bias."""
    operator, biases = layer.operator, []
    if layer.has_bias:
        spread = math.sqrt(layer.output.size / operator.units / layer.model.batch_size)
        biases = [Bias(f"{layer.name} bias", operator.units, spread, layer.bias)]
    inputs = () if layer.is_embedding else (layer.input,)
    return Step(
        layer.op,
        inputs,
        gains=tuple(_spread(layer.op, x, layer.output) for x in inputs),
        # A row of the unrolled matrix is no longer than the layer's norm.
        entry_gains=tuple(math.sqrt(math.prod(operator.kernel_shape[:-1])) for _ in inputs),
        layer=layer,
        biases=tuple(biases),
        settings=(layer.input_scale.constant,) if layer.input_scale else (),
    )


def blocked(model: Model, op: Op, reason: str) -> Step:
    """The step of an operation that has no gain, for this reason."""
    inputs = tuple(value for value in op.inputs if value in model.moving)
    others = tuple(value for value in op.inputs if value not in model.moving)
    ones = (1.0,) * len(inputs)
    return Step(op, inputs, ones, ones, settings=others, obstacle=reason)


def _of_rule(model: Model, op: Op, output: Value, rule: Rule, settings: Sequence[Value]) -> Step:
    inputs = tuple(value for value in op.operands if value in model.moving)
    added = [x for x in op.operands if x not in model.moving and x not in settings]
    gain, factor = rule.gain, None
    if callable(function := gain):
        gain, factor = 1.0, lambda values: function(*(values[value] for value in settings))
    assert not callable(gain)
    biases = [bias for value in added for bias in _added(model, op, value)]
    held_sizes = [held.largest_entry(model, value) for value in added if value in model.data]
    return Step(
        op,
        inputs,
        gains=tuple(gain * _spread(op, value, output) for value in inputs),
        entry_gains=(gain if rule.entry_gain is None else rule.entry_gain,) * len(inputs),
        squares=rule.squares,
        factor=factor,
        biases=(*_offset(model, output, rule.at_zero), *biases),
        max_entry=rule.max_entry,
        max_norm=rule.max_norm / math.sqrt(model.batch_size),
        adds_unknown=math.inf in held_sizes,
        settings=(*settings, *filter(model.is_held, added)),
    )


def _shape_of_product(op: Op) -> Product | None:
    if op.record.is_elementwise:
        return Product()
    if op.name != "dot_general":
        return None
    (contracted, _), (paired, _) = op["dimension_numbers"]
    left, right = op.inputs
    count = max(math.prod(left.shape[axis] for axis in paired), 1)
    terms = math.prod(left.shape[axis] for axis in contracted)
    return Product((left.size // count, right.size // count), terms)


def _of_product(model: Model, op: Op, output: Value, factors: tuple[Value, ...]) -> Step:
    """A product moves by each factor's move times the other factor's size."""
    shape = _shape_of_product(op)
    fixed = [place for place, value in enumerate(factors) if value not in model.moving]
    if shape and not fixed:
        gains = tuple(_spread(op, value, output) for value in factors)
        return Step(op, factors, gains, (1.0, 1.0), product=shape)
    if shape is None:
        return blocked(model, op, "has no rule for these operands")
    other, block = factors[fixed[0]], shape.blocks[fixed[0]]
    if other.fill is not None or other in model.data:
        if (size := held.largest_entry(model, other)) == math.inf:
            return blocked(model, op, "has no rule for a factor whose size is not known")
        rule = Rule(size * math.sqrt(block), entry_gain=size * shape.terms)
    elif op.record.is_elementwise:
        rule = Rule(lambda array: scaling.peak(jnp.abs(array).astype(jnp.float32)))
    else:
        return blocked(model, op, "has no rule for these operands")
    return _of_rule(model, op, output, rule, [other])


def _of_declared(model: Model, op: Op, output: Value, settings: list[Value]) -> Step:
    inputs = op.inputs[: len(op["gains"])]

    def at_zero(values: Evaluation) -> jax.Array:
        zeros = (jnp.zeros(value.shape, value.dtype) for value in inputs)
        (result,) = bind_precisely(op, *zeros, *(values[value] for value in settings))
        return jnp.abs(result).astype(jnp.float32)

    is_known = model.data.isdisjoint(settings)
    entries = sum(value.size for value in inputs) / model.batch_size
    return Step(
        op,
        inputs,
        gains=op["gains"],
        entry_gains=tuple(gain * math.sqrt(entries) for gain in op["gains"]),
        squares=True,
        biases=(Bias("offset", 0, model.batch_size**-0.5, at_zero),) if is_known else (),
        adds_unknown=not is_known,
        settings=tuple(settings),
    )


def _rule_for_held_settings(model: Model, op: Op) -> Rule | None:
    """A rule that holds whatever the batch's indices, lengths or masks."""
    rule = op.record.rule
    if op.name == "gather" and op.record.linearity is Linearity.JOINT:
        indices, layout = op.inputs[1], op["dimension_numbers"]
        apart = math.prod(op.inputs[0].shape[axis] for axis in layout.operand_batching_dims)
        lookups = math.prod(indices.shape[:-1]) / max(apart, model.batch_size)
        return Rule(math.sqrt(lookups), entry_gain=1.0)  # They might all pick the same entry.
    if op.name == "div" and (divisor := held.smallest_divisor(model, op.inputs[1])):
        return Rule(1 / divisor)
    return None if rule is None or callable(rule.gain) else rule


def of_operation(model: Model, op: Op, output: Value) -> Step:
    """The step from an operation's moving operands to one of its outputs, by its record alone."""
    record, settings = op.record, [op.inputs[place] for place in op.record.settings]
    if op.name == "declared":
        if record.rule is None:
            return blocked(model, op, "closes over a value that depends on the input: pass it in")
        return _of_declared(model, op, output, settings)
    is_linear = record.linearity is not Linearity.NONE
    is_continuous = output.is_real or output.is_complex or record.only_moves
    takes_complex = is_linear or op.name == "abs" or not any(x.is_complex for x in op.inputs)
    if not (is_continuous and takes_complex and model.moving.isdisjoint(settings)):
        return blocked(model, op, "has no rule for these operands")
    if (base := squared_operand(op)) is not None:
        return _of_product(model, op, output, (base, base))
    if record.linearity is Linearity.EACH:
        return _of_product(model, op, output, op.inputs)
    rule = _rule_for_held_settings(model, op) if any(map(model.is_held, settings)) else record.rule
    if rule is None:
        return blocked(model, op, "has no rule")
    return _of_rule(model, op, output, rule, settings)
