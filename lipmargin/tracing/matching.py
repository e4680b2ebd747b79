"""What the finders of composites share: looking back through a program, and naming a find."""

import dataclasses
import itertools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp

from lipmargin.tracing.program import Op, Program, Value
from lipmargin.tracing.records import Record, Rule


def composite(
    name: str,
    last: Op,
    inputs: Collection[Value],
    output: Value,
    function: Callable[..., jax.Array],
    rule: Rule | None,
    numbers: tuple[float, ...] = (),
    **known: object,
) -> Op:
    """A named operation that stands for several primitives.

    Args:
        name: Its name in messages.
        last: The last primitive that it stands for, whose place in the source it takes.
        inputs: Its operands.
        output: Its result.
        function: Computes the result from the operands' arrays.
        rule: Its gain and size.
        numbers: Those of the model's numbers that went into `function`, and are no operands.
        **known: Further fields of its `Record`.
    """
    return Op(
        name,
        tuple(inputs),
        (output,),
        numbers=numbers,
        function=lambda *arrays: [function(*arrays)],
        own_record=Record(rule=rule, **known),  # type: ignore[arg-type]
        callers=last.callers,
    )


def squared_operand(op: Op | None) -> Value | None:
    """The value that this operation squares, if it is a square in any spelling."""
    if op is None:
        return None
    is_power = op.name == "square" or (op.name == "integer_pow" and op["y"] == 2)
    is_power = is_power or (op.name == "pow" and op.inputs[1].fill == 2)
    is_product = op.name == "mul" and op.inputs[0] == op.inputs[1]
    return op.inputs[0] if (is_power or is_product) and op.inputs[0].is_real else None


def is_root(op: Op, *exponents: float) -> bool:
    """Whether the operation raises its first operand to one of these powers, from 0.5 and -0.5."""
    exponent = op.inputs[1].fill if op.name == "pow" else {"sqrt": 0.5, "rsqrt": -0.5}.get(op.name)
    return exponent in exponents


def with_fill(op: Op | None, name: str) -> tuple[Value, Value] | None:
    """For an operation of this name on some value and a fill, those two in that order."""
    if op is None or op.name != name:
        return None
    first, second = op.inputs
    if second.fill is not None:
        return first, second
    return (second, first) if first.fill is not None and name not in ("sub", "div") else None


@dataclasses.dataclass
class Search:
    """A program in which composites are sought.

    Attributes:
        program: The program.
        moving: Its values that depend on the model's continuous inputs. Only these are rewritten.
        data: Its values that depend on any of the model's inputs.
    """

    program: Program
    moving: set[Value]
    data: set[Value]

    def __post_init__(self) -> None:
        ids = (x.id for op in self.program.ops for x in (*op.inputs, *op.outputs))
        self._ids = itertools.count(max(ids, default=0) + len(self.program.inputs) + 1)

    def new_value(self, like: Value, shape: tuple[int, ...] | None = None) -> Value:
        """A value that the program does not have yet."""
        return Value(next(self._ids), like.shape if shape is None else shape, like.dtype)

    def before(self, value: Value, passes: Callable[[Op], bool]) -> Value:
        """Goes back along first operands, for as long as `passes(operation)` holds."""
        while (op := self.program.producer.get(value)) and passes(op):
            value = op.inputs[0]
        return value

    def uncast(self, value: Value) -> Value:
        """The value before any changes of precision."""
        return self.before(value, is_cast)

    def producer(self, value: Value, name: str | None = None) -> Op | None:
        """The operation that gives this value before any casts, if it has this name."""
        op = self.program.producer.get(self.uncast(value))
        return op if op and name in (None, op.name) else None

    def are_equal(self, first: Value, second: Value) -> bool:
        """Whether two values are one, or are picked from one in the same way."""
        first, second = self.uncast(first), self.uncast(second)
        if first == second:
            return True
        if first.fill is not None:
            return (first.fill, first.shape) == (second.fill, second.shape)
        one, other = self.producer(first), self.producer(second)
        if not (one and other) or (first in self.data and not only_picks(one)):
            return False
        return (
            (one.primitive, one.signature) == (other.primitive, other.signature)
            and one.primitive is not None
            and one.outputs.index(first) == other.outputs.index(second)
            and len(one.inputs) == len(other.inputs)
            and all(map(self.are_equal, one.inputs, other.inputs))
        )


def is_cast(op: Op) -> bool:
    """Whether the operation only changes the precision of floating-point numbers."""
    is_conversion = op.name in ("convert_element_type", "reduce_precision")
    return is_conversion and all(
        jnp.issubdtype(x.dtype, jnp.floating) for x in op.inputs + op.outputs
    )


def only_picks(op: Op) -> bool:
    """Whether the operation only moves entries, or looks them up."""
    return op.record.only_moves or op.name == "gather"
