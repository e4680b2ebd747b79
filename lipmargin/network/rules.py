"""The Lipschitz constants, in l2, of the operations that have no weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.numerics import scaling
from lipmargin.operators.convolution import Axis
from lipmargin.tracing.program import Op


class Rule(NamedTuple):
    """What an operation does to the operands that depend on the model's input."""

    gain: float | Callable[..., jax.Array] = 1.0
    """A number, or a function of the other operands. Without one, those are added like a bias."""
    at_zero: float = 0.0
    """The size of each output when those operands are zero."""
    squares: bool = False
    """Whether the gains of several operands add in squares."""


def _size_ratio(op: Op) -> Rule:
    """For sums over axes and for their adjoints."""
    small, large = sorted((op.inputs[0].size, op.outputs[0].size))
    return Rule(math.sqrt(large / max(small, 1)))


def _pooling(op: Op, summed: bool) -> Rule:
    """A maximum passes on each input once for each window that holds it. For a sum, the squared
    norm is at most the largest row sum of A A^T."""
    squared_gain = 1
    for a, size in enumerate(op.inputs[0].shape):
        taps, stride = op["window_dimensions"][a], op["window_strides"][a]
        padding = (*op["padding"][a], op["base_dilation"][a] - 1)
        reads = Axis(size, taps, stride, op["window_dilation"][a], padding).reads()
        windows = np.append(np.bincount(reads[reads >= 0], minlength=size), 0)
        squared_gain *= windows[reads].sum(axis=1).max() if summed else windows.max()
    return Rule(math.sqrt(squared_gain))


def _gather(op: Op) -> Rule | None:
    """Each input counts once for each time that it is picked."""

    def gain(indices: jax.Array) -> jax.Array:
        ones = [jnp.ones(value.shape, jnp.float32) for value in (op.inputs[0], op.outputs[0])]
        (picks,) = jax.linear_transpose(lambda x: op.bind(x, indices)[0], ones[0])(ones[1])
        return jnp.sqrt(jnp.max(picks))

    fills_with_a_number = op["fill_value"] is not None and abs(op["fill_value"]) > 0
    return None if fills_with_a_number else Rule(gain)


PRIMITIVES: dict[str, Rule | Callable[[Op], Rule | None]] = {
    **dict.fromkeys(["reshape", "squeeze", "transpose", "rev", "split", "unstack"], Rule()),
    **dict.fromkeys(["convert_element_type", "reduce_precision", "stop_gradient"], Rule()),
    **dict.fromkeys(["slice", "reduce_max", "reduce_min"], Rule()),
    **dict.fromkeys(["neg", "abs", "tanh", "sin", "atan", "asinh"], Rule()),
    **dict.fromkeys(["add", "add_any", "sub"], Rule()),
    **dict.fromkeys(["concatenate", "stack", "pad", "max", "min", "clamp"], Rule(squares=True)),
    **dict.fromkeys(["broadcast_in_dim", "tile", "reduce_sum"], _size_ratio),
    "cos": Rule(at_zero=1.0),
    "erf": Rule(2 / math.sqrt(math.pi)),
    "logistic": Rule(0.25, at_zero=0.5),
    "select_n": Rule(squares=True),
    "sort": lambda op: Rule() if len(op.inputs) == 1 else None,
    "dynamic_slice": Rule(lambda *starts: jnp.float32(1)),
    "gather": _gather,
    "reduce_window_sum": lambda op: _pooling(op, summed=True),
    "reduce_window_max": lambda op: _pooling(op, summed=False),
    "reduce_window_min": lambda op: _pooling(op, summed=False),
}


def slope_gain(slope: jax.Array) -> jax.Array:
    return jnp.maximum(1, scaling.peak(slope))


_GELU, _SILU = Rule(1.129), Rule(1.0999)


def _tanh_gelu(x: jax.Array, root: float | jax.Array) -> jax.Array:
    return 0.5 * x * (1 + jnp.tanh(root * (x + 0.044715 * x**3)))


SLOPES: list[Callable] = [
    lambda x, slope: jax.nn.leaky_relu(x, slope),
    lambda x, slope: jnp.where(x > 0, x, slope * x),
    lambda x, slope: jnp.where(x < 0, slope * x, x),
]
"""Leaky ReLUs. If the slope is learned, they are layers."""

ACTIVATIONS: list[tuple[Callable, Rule]] = [
    *((function, Rule(slope_gain)) for function in SLOPES),
    (lambda x, slope: jnp.maximum(x, slope * x), Rule(slope_gain)),
    (lambda x: jnp.where(x > 0, x, 0), Rule()),
    (lambda x: jnp.where(x >= 0, x, 0), Rule()),
    (lambda x: jnp.where(x < 0, 0, x), Rule()),
    (lambda x, alpha: jax.nn.elu(x, alpha), Rule(slope_gain)),
    (lambda x, alpha: jax.nn.celu(x, alpha), Rule(lambda a: jnp.where(a.min() > 0, 1, jnp.inf))),
    (lambda x: jax.nn.gelu(x, approximate=True), _GELU),
    (lambda x: jax.nn.gelu(x, approximate=False), _GELU),
    (lambda x: _tanh_gelu(x, math.sqrt(2 / math.pi)), _GELU),
    (lambda x: _tanh_gelu(x, jnp.sqrt(2 / math.pi)), _GELU),
    (lambda x, root: 0.5 * x * (1 + jax.lax.erf(x / root)), _GELU),
    (lambda x: jax.nn.silu(x), _SILU),
    (lambda x, beta: x * jax.nn.sigmoid(beta * x), _SILU),
    (lambda x: jax.nn.mish(x), Rule(1.0886)),
    (lambda x: jax.nn.hard_silu(x), Rule(1.5)),
    (lambda x: jax.nn.hard_tanh(x), Rule()),
    (lambda x: jax.nn.soft_sign(x), Rule()),
    (lambda x: jax.nn.softplus(x), Rule(at_zero=math.log(2))),
    (lambda x: jax.nn.sparse_plus(x), Rule(at_zero=0.25)),
    (lambda x: jax.nn.squareplus(x), Rule(at_zero=1.0)),
]
"""Elementwise functions that reach a jaxpr as several primitives. Each is found by tracing it; its
arguments after the first match any constant."""

ALONG_AN_AXIS: list[tuple[Callable, Callable[[int], Rule]]] = [
    (jax.nn.softmax, lambda classes: Rule(0.5, at_zero=1 / classes)),
    (jax.nn.log_softmax, lambda classes: Rule(math.sqrt(classes), at_zero=math.log(classes))),
]
"""The same for functions of a whole axis, whose rule depends on its length."""
