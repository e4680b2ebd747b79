"""From a Python function to a `Program`, with calls inlined and scans unrolled."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util

from lipmargin.tracing import declarations, host
from lipmargin.tracing.program import DeclaredCall, Op, Program, Value
from lipmargin.tracing.records import Record

MAX_OPERATIONS = 100_000
MAX_PRODUCTS = 8192
"""The most matrix products and convolutions that one scan may unroll into."""

_CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
_CALLS = {
    *("jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "remat", "checkpoint"),
    *("custom_vmap_call", *_CUSTOM_DERIVATIVES),
}
_IDENTITIES = {
    *("copy", "name", "device_put", "sharding_constraint", "reshard", "mesh_cast"),
    *("layout_constraint", "optimization_barrier", "pvary"),
}
_SHARDINGS = {"sharding", "out_sharding"}
_PRODUCTS = {"dot_general", "conv_general_dilated"}

Callers = tuple[source_info_util.SourceInfo, ...]


def _comparable(setting: Any) -> Hashable:
    """A setting that compares by structure. The jaxprs of `cond` and `while_loop` do not."""
    if isinstance(setting, tuple) and any(hasattr(part, "eqns") for part in setting):
        return tuple(map(_comparable, setting))
    if hasattr(setting, "eqns"):
        program, captured = _flatten(setting, weights=0)
        return setting if captured or setting.effects else program
    return setting


def _derivative_program(function: Callable, inputs: Sequence[Value]) -> Program:
    """A function's derivative, so that models which differ only there do not compare equal."""

    def derivative(*arrays: jax.Array) -> list[jax.Array]:
        result, backward = jax.vjp(function, *arrays)
        return [x for x in backward(result) if x.dtype != jax.dtypes.float0]

    return trace(derivative, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))[0]


class _Flattener:
    """Collects the operations of a jaxpr and of all that it calls."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self.ops: list[Op] = []
        self.declared: list[DeclaredCall] = []
        self.captured: dict[int, tuple[Value, Any]] = {}
        self.data: set[Value] = set()
        """The values that depend on an input which is not a weight."""

    def new_value(self, aval: Any, fill: float | None = None) -> Value:
        shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", np.dtype(bool))
        # NaN equals nothing, but tuples that hold the very same object still compare equal.
        return Value(next(self._ids), tuple(shape), dtype, math.nan if fill != fill else fill)

    def constant(self, aval: Any, array: Any) -> Value:
        is_number = not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        if aval.shape == () and is_number and not isinstance(array, jax.core.Tracer):
            return self.new_value(aval, np.asarray(array).astype(aval.dtype).item())
        return self.captured.setdefault(id(array), (self.new_value(aval), array))[0]

    def inline(self, closed: Any, inputs: Sequence[Value], callers: Callers) -> list[Value]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, array in zip(jaxpr.constvars, consts, strict=True):
            values[var] = self.constant(var.aval, array)

        def read(var: Any) -> Value:
            is_literal = isinstance(var, core.Literal)
            return self.constant(var.aval, var.val) if is_literal else values[var]

        for eqn in jaxpr.eqns:
            outputs = self.equation(eqn, list(map(read, eqn.invars)), (*callers, eqn.source_info))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def call(self, function: Callable, inputs: Sequence[Value], callers: Callers) -> list[Value]:
        shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs]
        return self.inline(jax.make_jaxpr(function)(*shapes), inputs, callers)

    def equation(self, eqn: core.JaxprEqn, inputs: list[Value], callers: Callers) -> list[Value]:
        name, settings = eqn.primitive.name, eqn.params
        if name in _CALLS:
            return self.inner_call(eqn, inputs, callers)
        if name == "scan":
            return self.unroll(eqn, inputs, callers)
        if name == "reshape" and settings["dimensions"] is not None:
            order, shape = settings["dimensions"], settings["new_sizes"]
            return self.call(lambda x: x.transpose(order).reshape(shape), inputs, callers)
        if name == "concatenate":
            inputs = [value for value in inputs if value.size] or inputs
        if name in _IDENTITIES or (name == "concatenate" and len(inputs) == 1):
            return inputs
        if name == "stop_gradient" and inputs[0] in self.data:
            return inputs  # The function is measured, and not what its author wants as a gradient.
        # A program is replayed on other devices than those of the mesh that it was traced under.
        settings = {**settings, **dict.fromkeys(_SHARDINGS & settings.keys())}
        outputs = tuple(self.new_value(var.aval) for var in eqn.outvars)
        signature = tuple(settings.items())
        if name in ("cond", "while"):
            signature = tuple((key, _comparable(setting)) for key, setting in signature)
        op = Op(name, (*inputs,), outputs, signature, eqn.primitive, settings, callers=callers)
        return host.folded(op) or self.emit(op)

    def emit(self, op: Op) -> list[Value]:
        self.ops.append(op)
        if not self.data.isdisjoint(op.inputs):
            self.data.update(op.outputs)
        _check_length(len(self.ops), MAX_OPERATIONS, "operations")
        return list(op.outputs)

    def inner_call(self, eqn: core.JaxprEqn, inputs: list[Value], callers: Callers) -> list[Value]:
        body = next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params)
        outputs = self.inline(body, inputs, callers)
        if (claim := declarations.read(eqn.params.get("name", ""))) and outputs:
            first = len(inputs) - len(claim.input_sizes)
            closure, arguments = tuple(inputs[:first]), tuple(inputs[first:])
            gains = claim.gains([value.size for value in arguments], outputs[0].size)
            self.declared.append(DeclaredCall(arguments, gains, closure, outputs[0]))
        on_weights = self.data.isdisjoint(inputs) and any(x.fill is None for x in inputs)
        if eqn.primitive.name in _CUSTOM_DERIVATIVES and on_weights:
            return [
                self.with_custom_derivative(eqn, inputs, place, output, callers)
                for place, output in enumerate(outputs)
            ]
        return outputs

    def with_custom_derivative(
        self, eqn: core.JaxprEqn, inputs: list[Value], place: int, output: Value, callers: Callers
    ) -> Value:
        """An inlined result, with the derivative that the user gave the call.

        A penalty's gradient must pass through a straight-through estimator as the loss's does.
        """
        if not output.is_real or output.fill is not None:
            return output

        def original(*arrays: jax.Array) -> jax.Array:
            typed = (array.astype(x.dtype) for array, x in zip(arrays, inputs, strict=True))
            return eqn.primitive.bind(*typed, **eqn.primitive.get_bind_params(eqn.params))[place]

        def function(inlined: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
            result = original(*arrays).astype(inlined.dtype)
            return [lax.stop_gradient(inlined) + (result - lax.stop_gradient(result))]

        op = Op(
            "custom_derivative",
            inputs=(output, *inputs),
            outputs=(self.new_value(output),),
            signature=_derivative_program(original, inputs),
            function=function,
            own_record=Record(lambda op, operand, axis: axis if operand == 0 else None),
            callers=callers,
        )
        return self.emit(op)[0]

    def unroll(self, eqn: core.JaxprEqn, inputs: list[Value], callers: Callers) -> list[Value]:
        """A scan's operands are constants, carries, then those with one more axis than inside."""
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        _check_length(length * len(body.eqns), MAX_OPERATIONS, "operations")
        whole = sum(len(x.shape) == a.ndim for x, a in zip(inputs, body.in_avals, strict=True))
        carried = sum(
            len(self.new_value(var.aval).shape) == a.ndim
            for var, a in zip(eqn.outvars, body.out_avals, strict=True)
        )
        constants, carry = inputs[: whole - carried], inputs[whole - carried : whole]
        slices = [self.call(jnp.unstack, [value], callers) for value in inputs[whole:]]
        stacked, first_op = {}, len(self.ops)
        for i in reversed(range(length)) if eqn.params["reverse"] else range(length):
            outputs = self.inline(body, [*constants, *carry, *(s[i] for s in slices)], callers)
            carry, stacked[i] = outputs[:carried], outputs[carried:]
            if len(stacked) == 1:  # One step tells whether all of them will be too many.
                names = [op.name for op in self.ops[first_op:]]
                _check_length(length * len(names), MAX_OPERATIONS, "operations")
                products = sum(name in _PRODUCTS for name in names)
                _check_length(length * products, MAX_PRODUCTS, "layers")
        columns = zip(*(stacked[i] for i in range(length)), strict=True)
        return carry + [self.call(lambda *ys: jnp.stack(ys), ys, callers)[0] for ys in columns]


def _check_length(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(
            f"With its scans unrolled, the function has over {limit:,} {what}, which is more than "
            "lipmargin takes. Measure it on shorter sequences."
        )


def _flatten(closed_jaxpr: Any, weights: int) -> tuple[Program, list[jax.Array]]:
    flattener = _Flattener()
    variables = getattr(closed_jaxpr, "jaxpr", closed_jaxpr).invars
    inputs = tuple(flattener.new_value(var.aval) for var in variables)
    flattener.data.update(inputs[weights:])
    outputs = tuple(flattener.inline(closed_jaxpr, inputs, ()))
    program = Program(inputs, (), (), outputs, tuple(flattener.declared)).with_ops(flattener.ops)
    used = [
        (value, array)
        for value, array in flattener.captured.values()
        if value in program.consumers or value in outputs
    ]
    program = dataclasses.replace(program, captured=tuple(value for value, _ in used))
    return program, [array for _, array in used]


def trace(function: Callable, *examples: Any, weights: int = 0) -> tuple[Program, list[jax.Array]]:
    """Traces a function afresh, and flattens it.

    Args:
        function: A function of pytrees of arrays.
        *examples: Its arguments. Only their shapes and dtypes matter.
        weights: How many of the first arrays among them are weights. Custom derivatives and
            `stop_gradient` are kept on what depends on weights alone, and dropped elsewhere.

    Returns:
        The program, and the arrays for its `captured` values.

    Raises:
        ValueError: If the function is too long.
    """
    # The lambda is a new object each time, so JAX cannot reuse an earlier trace.
    return _flatten(jax.make_jaxpr(lambda *args: function(*args))(*examples), weights)
