"""A traced function as one flat list of operations, with calls inlined and scans unrolled.

Programs compare by structure. A function is traced anew at each call, so that nothing it closes
over goes stale, while all that is compiled for its program is reused.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from lipmargin.tracing import declarations

MAX_OPERATIONS = 100_000
_CALLS = {
    *("jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "remat", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}
_ANNOTATIONS = {
    *("copy", "name", "device_put", "sharding_constraint", "reshard", "mesh_cast"),
    *("layout_constraint", "optimization_barrier", "pvary"),
}
_KEEPS_FILL = {"convert_element_type", "broadcast_in_dim", "reshape", "squeeze"}


class Value(NamedTuple):
    """An array in a program. `fill` is set if every entry is that known constant."""

    id: int
    shape: tuple[int, ...]
    dtype: Any
    fill: float | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __hash__(self) -> int:
        return self.id


def _varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, a primitive's operands must differ between the same devices."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*own) - axes) for axes in own]
    pairs = zip(arrays, missing, strict=True)
    return [jax.lax.pcast(array, axes, to="varying") if axes else array for array, axes in pairs]


@dataclasses.dataclass(frozen=True)
class Op:
    primitive: core.Primitive
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    settings: tuple[tuple[str, Any], ...]
    callers: tuple[Any, ...] = dataclasses.field(compare=False, repr=False)
    """The source information of the enclosing calls, and last of the operation itself."""

    @property
    def name(self) -> str:
        return self.primitive.name

    def __getitem__(self, setting: str) -> Any:
        return dict(self.settings)[setting]

    @property
    def scope(self) -> str:
        """The module path, where the model's library records one."""
        return "/".join(filter(None, (str(info.name_stack) for info in self.callers)))

    @property
    def where(self) -> str:
        """The operation, its module and its line of code, for an error message."""
        line = next(filter(None, map(source_info_util.summarize, reversed(self.callers))), "")
        return (
            f"`{self.name}`" + f" in {self.scope}" * bool(self.scope) + f" at {line}" * bool(line)
        )

    def bind(self, *arrays: Any, **overrides: Any) -> Sequence[jax.Array]:
        outputs = self.primitive.bind(*_varying_alike(arrays), **dict(self.settings, **overrides))
        return outputs if self.primitive.multiple_results else [outputs]


class Declared(NamedTuple):
    """A call of a function whose Lipschitz constant the user has given."""

    inputs: tuple[Value, ...]
    gains: tuple[float, ...]
    """For each input. They add in squares."""
    closure: tuple[Value, ...]
    output: Value


@dataclasses.dataclass(frozen=True)
class Program:
    inputs: tuple[Value, ...]
    captured: tuple[Value, ...]
    """The arrays that the function closes over."""
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]
    declared: tuple[Declared, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.ops, *(value.shape for value in self.inputs)))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def producer(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    def downstream(self, sources: Iterable[Value]) -> set[Value]:
        """These values, and all that depend on them."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached


class Evaluation:
    """A program's values, computed from the given ones when they are first asked for."""

    def __init__(
        self, program: Program, given: Mapping[Value, Any], bind: Callable = Op.bind
    ) -> None:
        self._producer, self._arrays, self._bind = program.producer, dict(given), bind

    def __getitem__(self, wanted: Value) -> jax.Array:
        if wanted.fill is not None:
            return jnp.full(wanted.shape, wanted.fill, wanted.dtype)
        pending = [wanted]
        while pending:
            if pending[-1] in self._arrays:
                pending.pop()
                continue
            op = self._producer[pending[-1]]
            if missing := [v for v in op.inputs if v.fill is None and v not in self._arrays]:
                pending += missing
            else:
                outputs = self._bind(op, *(self[value] for value in op.inputs))
                self._arrays.update(zip(op.outputs, outputs, strict=True))
        return self._arrays[wanted]


def needed(ops: Sequence[Op], wanted: Iterable[Value]) -> list[Op]:
    """The operations that lead to the wanted values, in order."""
    missing, kept = set(wanted), []
    for op in reversed(ops):
        if not missing.isdisjoint(op.outputs):
            kept.append(op)
            missing.update(op.inputs)
    return kept[::-1]


class _Flattener:
    def __init__(self) -> None:
        self.ids = itertools.count()
        self.ops: list[Op] = []
        self.declared: list[Declared] = []
        self.captured: dict[int, tuple[Value, Any]] = {}

    def new(self, aval: Any, fill: float | None = None) -> Value:
        shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", None)
        return Value(next(self.ids), tuple(shape), dtype, fill)

    def constant(self, aval: Any, array: Any) -> Value:
        numeric = not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        if aval.shape == () and numeric and not isinstance(array, jax.core.Tracer):
            return self.new(aval, np.asarray(array).astype(aval.dtype).item())
        return self.captured.setdefault(id(array), (self.new(aval), array))[0]

    def inline(self, closed: Any, inputs: Sequence[Value], callers: tuple) -> list[Value]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, consts, strict=True):
            values[var] = self.constant(var.aval, array)

        def read(var: Any) -> Value:
            return (
                self.constant(var.aval, var.val) if isinstance(var, core.Literal) else values[var]
            )

        for eqn in jaxpr.eqns:
            outputs = self.equation(eqn, list(map(read, eqn.invars)), (*callers, eqn.source_info))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, eqn: Any, inputs: list[Value], callers: tuple) -> list[Value]:
        name = eqn.primitive.name
        if name in _CALLS:
            body = next(eqn.params[k] for k in ("jaxpr", "call_jaxpr", "call") if k in eqn.params)
            outputs = self.inline(body, inputs, callers)
            if (claim := declarations.read(eqn.params.get("name", ""))) and outputs:
                self.declare(claim, inputs, *outputs)
            return outputs
        if name == "scan":
            return self.unroll(eqn, inputs, callers)
        if name == "concatenate":
            inputs = [value for value in inputs if value.size] or inputs
        if name in _ANNOTATIONS or (name == "concatenate" and len(inputs) == 1):
            return inputs
        if name in _KEEPS_FILL and inputs[0].fill is not None:
            aval = eqn.outvars[0].aval
            return [self.new(aval, np.asarray(inputs[0].fill).astype(aval.dtype).item())]
        outputs = [self.new(var.aval) for var in eqn.outvars]
        self.ops.append(Op(eqn.primitive, (*inputs,), (*outputs,), (*eqn.params.items(),), callers))
        self.check_length(0)
        return outputs

    def declare(self, claim: declarations.Claim, operands: list[Value], output: Value) -> None:
        first = len(operands) - len(claim.input_sizes)
        closure, inputs = tuple(operands[:first]), tuple(operands[first:])
        gains = claim.gains([value.size for value in inputs], output.size)
        self.declared.append(Declared(inputs, gains, closure, output))

    def check_length(self, coming: int) -> None:
        if len(self.ops) + coming > MAX_OPERATIONS:
            raise ValueError(
                f"With scans unrolled, the function has over {MAX_OPERATIONS} operations."
            )

    def call(self, function: Callable, inputs: Sequence[Value], callers: tuple) -> list[Value]:
        shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs]
        return self.inline(jax.make_jaxpr(function)(*shapes), inputs, callers)

    def unroll(self, eqn: Any, inputs: list[Value], callers: tuple) -> list[Value]:
        """A scan's operands are constants, carries, then those with one more axis than inside."""
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        self.check_length(length * len(body.eqns))
        whole = sum(len(v.shape) == a.ndim for v, a in zip(inputs, body.in_avals, strict=True))
        carried = sum(
            v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True)
        )
        constants, carry = inputs[: whole - carried], inputs[whole - carried : whole]
        slices = [self.call(_slices, [value], callers) for value in inputs[whole:]]
        stacked = {}
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            outputs = self.inline(body, [*constants, *carry, *(s[i] for s in slices)], callers)
            carry, stacked[i] = outputs[:carried], outputs[carried:]
        columns = zip(*(stacked[i] for i in range(length)), strict=True)
        return carry + [self.call(lambda *ys: jnp.stack(ys), ys, callers)[0] for ys in columns]


def _slices(array: jax.Array) -> list[jax.Array]:
    return [jax.lax.index_in_dim(array, i, keepdims=False) for i in range(len(array))]


def flatten(closed_jaxpr: Any) -> tuple[Program, list[Any]]:
    """A jaxpr's program, and the arrays for its `captured` values."""
    flattener = _Flattener()
    inputs = tuple(map(flattener.new, closed_jaxpr.in_avals))
    outputs = tuple(flattener.inline(closed_jaxpr, inputs, ()))
    ops = tuple(needed(flattener.ops, outputs))
    captured = tuple(value for value, _ in flattener.captured.values())
    arrays = [array for _, array in flattener.captured.values()]
    return Program(inputs, captured, ops, outputs, tuple(flattener.declared)), arrays


def trace(function: Callable, *examples: Any) -> tuple[Program, list[Any]]:
    """Flattens `function`, through a new wrapper so that JAX cannot reuse an earlier trace."""
    return flatten(jax.make_jaxpr(lambda *args: function(*args))(*examples))
