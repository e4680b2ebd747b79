"""A function as one flat list of operations on numbered values.

Programs compare by structure. So a function can be traced anew at each call, which keeps what it
closes over from going stale, while all that was compiled for an equal program is used again.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from lipmargin.tracing import primitives
from lipmargin.tracing.records import Record


class Value(NamedTuple):
    """An array in a program.

    Attributes:
        id: Tells it from the program's other values.
        shape: Its shape.
        dtype: Its dtype, as it was traced.
        fill: If every entry is the same known number, that number.
    """

    id: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fill: float | None = None

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    @property
    def is_real(self) -> bool:
        """Whether it has a floating-point type."""
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def is_complex(self) -> bool:
        """Whether it has a complex type."""
        return jnp.issubdtype(self.dtype, jnp.complexfloating)

    def __hash__(self) -> int:
        return self.id


def _aside(default: Any) -> Any:
    """A field of `Op` that plays no part when operations are compared."""
    return dataclasses.field(default_factory=lambda: default, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Op:
    """One operation: a JAX primitive, or a composite that stands for several.

    `op["axes"]` reads one of its settings.

    Attributes:
        name: The primitive's or the composite's name.
        inputs: Its operands.
        outputs: Its results.
        signature: The settings in a form that compares by structure.
        primitive: What `replay` binds, unless there is a `function`.
        settings: The primitive's parameters, by name.
        function: For a composite, a function from the operands to the list of results.
        numbers: For a composite, the model's numbers that went into that function.
        own_record: For a composite, what is known of it.
        callers: The source information of the enclosing calls, and last of the operation itself.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    signature: Hashable = ()
    primitive: core.Primitive | None = None
    settings: Mapping[str, Any] = _aside({})
    function: Callable[..., Sequence[jax.Array]] | None = _aside(None)  # noqa: RUF009
    numbers: tuple[float, ...] = ()
    own_record: Record | None = _aside(None)  # noqa: RUF009
    callers: tuple[source_info_util.SourceInfo, ...] = _aside(())

    def __getitem__(self, setting: str) -> Any:
        return self.settings[setting]

    @functools.cached_property
    def record(self) -> Record:
        """All that is known of this operation."""
        return self.own_record or primitives.record_of(self)

    @property
    def operands(self) -> list[Value]:
        """The inputs that it acts on: all but those that are settings, such as indices."""
        return [x for place, x in enumerate(self.inputs) if place not in self.record.settings]

    @property
    def scope(self) -> str:
        """The module path, where the model's library records one."""
        return "/".join(filter(None, (str(info.name_stack) for info in self.callers)))

    @property
    def where(self) -> str:
        """The operation, its module and its line of code, for an error message."""
        text = f"`{self.name}`"
        if self.scope:
            text += f" in {self.scope}"
        lines = filter(None, map(source_info_util.summarize, reversed(self.callers)))
        if line := next(lines, None):
            text += f" at {line}"
        return text


class DeclaredCall(NamedTuple):
    """A call of a function whose Lipschitz constant the user has given.

    Attributes:
        arguments: The arrays that were passed to it.
        gains: One for each argument. They add in squares.
        closure: The traced arrays that it closes over.
        output: Its result.
    """

    arguments: tuple[Value, ...]
    gains: tuple[float, ...]
    closure: tuple[Value, ...]
    output: Value


@dataclasses.dataclass(frozen=True)
class Program:
    """Operations in the order in which they run.

    Attributes:
        inputs: The function's arguments.
        captured: The arrays that it closes over.
        ops: Those that the outputs depend on.
        outputs: Its results.
        declared: The calls of declared functions among the operations.
    """

    inputs: tuple[Value, ...]
    captured: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    declared: tuple[DeclaredCall, ...] = ()

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.ops, *(value.shape for value in self.inputs)))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def producer(self) -> dict[Value, Op]:
        """The operation that gives each value. Inputs, captured arrays and fills have none."""
        return {value: op for op in self.ops for value in op.outputs}

    @functools.cached_property
    def consumers(self) -> dict[Value, list[Op]]:
        """The operations that read each value, once for each operand."""
        consumers = defaultdict(list)
        for op in self.ops:
            for value in op.inputs:
                consumers[value].append(op)
        return consumers

    @functools.cached_property
    def _position(self) -> dict[Value, int]:
        return {value: index for index, op in enumerate(self.ops) for value in op.outputs}

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """These values, and all that depend on them."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def leading_to(
        self, wanted: Iterable[Value], is_given: Callable[[Value], bool] = lambda _: False
    ) -> list[Op]:
        """The operations, in order, that compute the wanted values from those that are given."""
        pending, chosen = list(wanted), set()
        while pending:
            value = pending.pop()
            index = self._position.get(value)
            if index is not None and index not in chosen and not is_given(value):
                chosen.add(index)
                pending += self.ops[index].inputs
        return [self.ops[index] for index in sorted(chosen)]

    def with_ops(self, ops: Iterable[Op], outputs: Sequence[Value] = ()) -> "Program":
        """The program with other operations, less those that its outputs do not need."""
        changed = dataclasses.replace(self, ops=tuple(ops), outputs=(*outputs,) or self.outputs)
        return dataclasses.replace(changed, ops=tuple(changed.leading_to(changed.outputs)))


def operands_of(ops: Sequence[Op]) -> list[Value]:
    """The values that these operations read and do not compute, each once."""
    computed = {value for op in ops for value in op.outputs}
    return list(dict.fromkeys(x for op in ops for x in op.inputs if x not in computed))


def excerpt(
    ops: Sequence[Op], inputs: Collection[Value], outputs: Sequence[Value]
) -> tuple[Program, list[Value]]:
    """Some operations as a program of their own.

    Its values are numbered afresh, so equal excerpts from different places compare equal.

    Args:
        ops: The operations, in order.
        inputs: The operands that become its arguments.
        outputs: Its results.

    Returns:
        The program, and the original values of all other operands, which it captures.
    """
    numbers: dict[Value, int] = {}

    def renumbered(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(x._replace(id=numbers.setdefault(x, len(numbers))) for x in values)

    captured = [x for x in operands_of(ops) if x.fill is None and x not in inputs]
    program = Program(
        inputs=renumbered(inputs),
        captured=renumbered(captured),
        ops=tuple(
            dataclasses.replace(op, inputs=renumbered(op.inputs), outputs=renumbered(op.outputs))
            for op in ops
        ),
        outputs=renumbered(outputs),
    )
    return program, captured
