"""Elementwise functions that reach a jaxpr as several primitives.

To teach lipmargin an activation, add an entry to `ACTIVATIONS`. It is found by tracing each of its
spellings, and comparing their operations with the model's.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.numerics import scaling
from lipmargin.tracing.flattening import trace
from lipmargin.tracing.matching import Search, composite, is_cast
from lipmargin.tracing.program import Op, Program, Value
from lipmargin.tracing.records import Rule, with_slopes

_COMMUTATIVE = ("add", "mul", "max", "min")


class Activation(NamedTuple):
    """An elementwise function.

    Attributes:
        name: Its name as an operation.
        rule: Its `Rule`, or a function from the `Value`s of its constants to one or to None.
        spellings: Ways to write it. Arguments after the first match any constant.
    """

    name: str
    rule: Rule | Callable[..., Rule | None]
    spellings: list[Callable[..., jax.Array]]


def _leaky(slope: Value) -> Rule:
    if slope.fill is None:
        return Rule(lambda slopes: jnp.maximum(1, scaling.peak(slopes.astype(jnp.float32))))
    return with_slopes(min(slope.fill, 1), max(slope.fill, 1))


def _elu(alpha: Value) -> Rule:
    if alpha.fill is None:
        return _leaky(alpha)
    return with_slopes(min(alpha.fill, 0), max(alpha.fill, 1))


def _celu(alpha: Value) -> Rule | None:
    """With a negative alpha, it grows exponentially."""
    if alpha.fill is None:
        return Rule(lambda alphas: jnp.where(alphas.min() > 0, jnp.float32(1), jnp.inf))
    return with_slopes(0, 1) if alpha.fill > 0 else None


def _clip(low: Value, high: Value) -> Rule | None:
    if low.fill is None or high.fill is None or not low.fill <= high.fill:
        return None
    at_zero = abs(min(max(0, low.fill), high.fill))
    return with_slopes(0, 1, at_zero, max_entry=max(abs(low.fill), abs(high.fill)))


def _tanh_gelu(x: jax.Array, cube: jax.Array) -> jax.Array:
    return jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * cube))


LEAKY_RELU = Activation(
    "leaky_relu",
    _leaky,
    [
        lambda x, slope: jax.nn.leaky_relu(x, slope),
        lambda x, slope: jnp.where(x > 0, x, slope * x),
        lambda x, slope: jnp.where(x < 0, slope * x, x),
        lambda x, slope: jnp.where(x <= 0, slope * x, x),
    ],
)
"""With a learned slope, it is a layer."""

ACTIVATIONS = [
    LEAKY_RELU,
    Activation("max_with_multiple", _leaky, [lambda x, slope: jnp.maximum(x, slope * x)]),
    Activation(
        "relu",
        with_slopes(0, 1),
        [
            lambda x: jnp.where(x > 0, x, 0),
            lambda x: jnp.where(x >= 0, x, 0),
            lambda x: jnp.where(x < 0, 0, x),
            lambda x: x * (x > 0),
        ],
    ),
    Activation("elu", _elu, [lambda x, alpha: jax.nn.elu(x, alpha)]),
    Activation("celu", _celu, [lambda x, alpha: jax.nn.celu(x, alpha)]),
    Activation(
        "gelu",
        with_slopes(-0.129, 1.129),
        [
            lambda x: jax.nn.gelu(x, approximate=True),
            lambda x: jax.nn.gelu(x, approximate=False),
            lambda x: 0.5 * x * (1 + _tanh_gelu(x, x**3)),
            lambda x: 0.5 * x * (1 + _tanh_gelu(x, x**3.0)),
            lambda x: 0.5 * x * (1 + _tanh_gelu(x, x * x * x)),
            lambda x, root: 0.5 * x * (1 + lax.erf(x / root)),
            lambda x, factor: 0.5 * x * (1 + lax.erf(x * factor)),
            lambda x, root: x * (lax.erf(x / root) + 1) / 2,
        ],
    ),
    Activation(
        "silu",
        with_slopes(-0.09985, 1.09985),
        [lambda x: jax.nn.silu(x), lambda x, beta: x * jax.nn.sigmoid(beta * x)],
    ),
    Activation("mish", with_slopes(-0.1126, 1.0886), [lambda x: jax.nn.mish(x)]),
    Activation(
        "hard_silu",
        with_slopes(-0.5, 1.5),
        [lambda x: jax.nn.hard_silu(x), lambda x: x * jax.nn.relu6(x + 3) / 6],
    ),
    Activation("hard_tanh", with_slopes(0, 1, max_entry=1), [lambda x: jax.nn.hard_tanh(x)]),
    Activation("soft_sign", with_slopes(0, 1, max_entry=1), [lambda x: jax.nn.soft_sign(x)]),
    Activation("softplus", with_slopes(0, 1, math.log(2)), [lambda x: jax.nn.softplus(x)]),
    Activation("sparse_plus", with_slopes(0, 1, 0.25), [lambda x: jax.nn.sparse_plus(x)]),
    Activation("squareplus", with_slopes(0, 1, 1.0), [lambda x: jax.nn.squareplus(x)]),
    Activation(
        "sigmoid", with_slopes(0, 0.25, 0.5, max_entry=1), [lambda x: 1 / (1 + jnp.exp(-x))]
    ),
    Activation(
        "clip",
        _clip,
        [
            lambda x, low, high: jnp.minimum(jnp.maximum(x, low), high),
            lambda x, low, high: jnp.maximum(jnp.minimum(x, high), low),
        ],
    ),
]


class _Template(NamedTuple):
    activation: Activation
    spelling: Callable[..., jax.Array]
    program: Program


@functools.cache
def _templates(dtype: np.dtype) -> list[_Template]:
    templates = []
    for activation in ACTIVATIONS:
        for spelling in activation.spellings:
            arguments = len(inspect.signature(spelling).parameters)
            with jax.numpy_dtype_promotion("standard"):
                program, _ = trace(spelling, *[jax.ShapeDtypeStruct((), dtype)] * arguments)
            templates.append(_Template(activation, spelling, program))
    return templates


def _plain(program: Program, value: Value) -> Value:
    """The value before any changes of precision, and any broadcast of a scalar."""
    while op := program.producer.get(value):
        if not (is_cast(op) or (op.name == "broadcast_in_dim" and op.inputs[0].shape == ())):
            break
        value = op.inputs[0]
    return value


def _same_kind(wanted: Op, op: Op) -> bool:
    is_same = wanted.primitive is op.primitive and len(wanted.inputs) == len(op.inputs)
    return is_same and wanted.settings.get("y") == op.settings.get("y")


def _unify(
    template: Program, wanted: Value, program: Program, value: Value, bound: dict[Value, Value]
) -> Iterator[dict[Value, Value]]:
    """Each way to extend `bound`, which maps the template's arguments, so that the values match."""
    wanted, value = _plain(template, wanted), _plain(program, value)
    if wanted in template.inputs:
        earlier = bound.get(wanted, value)
        if earlier == value or (value.fill is not None and earlier.fill == value.fill):
            yield bound | {wanted: value}
    elif value.is_complex:
        return
    elif wanted.fill is not None:
        if value.fill is not None and math.isclose(wanted.fill, value.fill, rel_tol=1e-6):
            yield bound
    elif (op := program.producer.get(value)) and _same_kind(template.producer[wanted], op):
        for operands in [op.inputs, op.inputs[::-1]] if op.name in _COMMUTATIVE else [op.inputs]:
            ways = [bound]
            for part, operand in zip(template.producer[wanted].inputs, operands, strict=True):
                ways = [
                    new for way in ways for new in _unify(template, part, program, operand, way)
                ]
            yield from ways


def _as_op(template: _Template, last: Op, operands: list[Value], rule: Rule) -> Op:
    (output,) = last.outputs

    def function(x: jax.Array, *constants: jax.Array) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):
            return jnp.broadcast_to(template.spelling(x, *constants), output.shape)

    name, settings = template.activation.name, range(1, len(operands))
    return composite(
        name, last, operands, output, function, rule, is_elementwise=True, settings=settings
    )


def _find(search: Search, last: Op) -> Op | None:
    """The activation that ends in this operation, if one does."""
    (output,) = last.outputs
    for template in _templates(output.dtype):
        program = template.program
        for bound in _unify(program, program.outputs[0], search.program, output, {}):
            x, *constants = operands = [bound[argument] for argument in program.inputs]
            if x in search.moving and x.is_real and search.data.isdisjoint(constants):
                rule = template.activation.rule
                if known := rule if isinstance(rule, Rule) else rule(*constants):
                    return _as_op(template, last, operands, known)
    return None


def _is_plain_relu_network(search: Search) -> bool:
    """Whether no activation can be present. Tracing the templates would then only take time."""
    return not any(
        op.record.is_elementwise
        and op.outputs[0] in search.moving
        and op.name not in ("add", "sub", "convert_element_type")
        and not (op.name == "max" and any(value.fill == 0 for value in op.inputs))
        and not (op.name in ("mul", "div") and op.inputs[1] not in search.data)
        for op in search.program.ops
    )


def rewrite(search: Search) -> dict[Value, list[Op]]:
    """For each value that ends an activation, the one operation that computes it instead."""
    if _is_plain_relu_network(search):
        return {}
    matches = (
        _find(search, op)
        for op in search.program.ops
        if op.primitive and op.record.is_elementwise and not is_cast(op)
        if op.outputs[0] in search.moving and op.outputs[0].is_real
    )
    return {op.outputs[0]: [op] for op in matches if op}
