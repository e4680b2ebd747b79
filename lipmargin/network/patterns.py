"""Finds the activations of `rules` in a model, by comparing their operations with its own."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lipmargin.network import rules
from lipmargin.network.axes import ELEMENTWISE
from lipmargin.network.model import Model
from lipmargin.tracing.program import Op, Program, Value, trace

_COMMUTATIVE = ("add", "mul", "max", "min")


class Pattern(NamedTuple):
    function: Callable
    rule: rules.Rule
    program: Program


class Match(NamedTuple):
    pattern: Pattern
    input: Value
    constants: tuple[Value, ...]


@functools.cache
def _activations(dtype: Any) -> list[Pattern]:
    patterns = []
    for function, rule in rules.ACTIVATIONS:
        scalars = [jax.ShapeDtypeStruct((), dtype)] * len(inspect.signature(function).parameters)
        patterns.append(Pattern(function, rule, trace(function, *scalars)[0]))
    return patterns


@functools.lru_cache(maxsize=64)
def _along_axis(shape: tuple[int, ...], dtype: Any, axis: int) -> list[Pattern]:
    x = jax.ShapeDtypeStruct(shape, dtype)
    return [
        Pattern(function, rule(shape[axis]), trace(functools.partial(function, axis=axis), x)[0])
        for function, rule in rules.ALONG_AN_AXIS
    ]


def _uncast(program: Program, value: Value) -> Value:
    """The value before any conversions to a floating type, and any broadcast of a scalar."""
    while op := program.producer.get(value):
        casts = op.name == "convert_element_type" and jnp.issubdtype(value.dtype, jnp.floating)
        if not (casts or (op.name == "broadcast_in_dim" and op.inputs[0].shape == ())):
            break
        value = op.inputs[0]
    return value


def _same_kind(wanted: Op, op: Op) -> bool:
    if wanted.primitive is not op.primitive or len(wanted.inputs) != len(op.inputs):
        return False
    plain = op.name in ELEMENTWISE and op.name != "integer_pow"
    return plain or wanted.settings == op.settings


class Finder:
    """Holds the patterns that can occur in one model."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._along_axes = [
            pattern
            for op in model.program.ops
            if op.name == "reduce_max" and len(op["axes"]) == 1 and op.inputs[0] in model.data
            for pattern in _along_axis(op.inputs[0].shape, op.inputs[0].dtype, *op["axes"])
        ]

    def find(self, value: Value) -> Match | None:
        """The activation that ends in this value, if one does."""
        is_cast = _uncast(self._model.program, value) != value
        if is_cast or not jnp.issubdtype(value.dtype, jnp.floating):
            return None
        for pattern in (*_activations(value.dtype), *self._along_axes):
            for bound in self._unify(pattern.program, pattern.program.outputs[0], value, {}):
                x, *constants = (bound[argument] for argument in pattern.program.inputs)
                if x in self._model.data and self._model.data.isdisjoint(constants):
                    return Match(pattern, x, tuple(constants))
        return None

    def _unify(self, pattern: Program, wanted: Value, value: Value, bound: dict) -> Iterator[dict]:
        """Each way to extend `bound`, which maps the pattern's arguments, so that both match."""
        program = self._model.program
        wanted, value = _uncast(pattern, wanted), _uncast(program, value)
        if wanted in pattern.inputs:
            earlier = bound.get(wanted, value)
            if earlier == value or (value.fill is not None and earlier.fill == value.fill):
                yield bound | {wanted: value}
        elif wanted.fill is not None:
            if value.fill is not None and math.isclose(wanted.fill, value.fill, rel_tol=1e-6):
                yield bound
        elif (op := program.producer.get(value)) and _same_kind(pattern.producer[wanted], op):
            for operands in [op.inputs, op.inputs[::-1]][: 1 + (op.name in _COMMUTATIVE)]:
                ways = [bound]
                for pair in zip(pattern.producer[wanted].inputs, operands, strict=True):
                    ways = [new for way in ways for new in self._unify(pattern, *pair, way)]
                yield from ways
