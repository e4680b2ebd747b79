"""A user's linear function as an operator, replayed in float32 at the highest precision."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.operators import linear
from lipmargin.tracing.program import Evaluation, Op, Program, trace


def _widened(x: Any) -> Any:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _convolve(op: Op, x: jax.Array, kernel: jax.Array, **overrides: Any) -> list[jax.Array]:
    """The convolution with channels last, the only layout that is fast in a loop on a CPU."""
    lhs, rhs, out = op["dimension_numbers"]
    last, spatial = x.ndim - 1, tuple(range(x.ndim - 2))
    channels_last = (0, last, *(axis + 1 for axis in spatial))
    layout = lax.ConvDimensionNumbers(channels_last, (last, last - 1, *spatial), channels_last)
    x, kernel = x.transpose(lhs[0], *lhs[2:], lhs[1]), kernel.transpose(*rhs[2:], rhs[1], rhs[0])
    (y,) = op.bind(x, kernel, dimension_numbers=layout, **overrides)
    return [y.transpose(np.argsort([out[0], *out[2:], out[1]]))]


def _bind_precisely(op: Op, *arrays: Any) -> Sequence[jax.Array]:
    inputs, floating = (
        [_widened(x) for x in arrays],
        jnp.issubdtype(op.outputs[0].dtype, jnp.floating),
    )
    precise = {"precision": (lax.Precision.HIGHEST,) * 2, "preferred_element_type": None}
    if op.name == "conv_general_dilated":
        return _convolve(op, inputs[0], inputs[1], **precise)
    if op.name == "dot_general":
        return op.bind(*inputs, **precise)
    if op.name == "convert_element_type" and floating:
        return op.bind(*inputs, new_dtype=np.dtype("float32"))
    return op.bind(*inputs)


def _terms(op: Op) -> int:
    """How many terms the operation or its adjoint sums for one output."""
    sizes = [value.size for value in (*op.inputs, *op.outputs)]
    if op.name == "conv_general_dilated":
        kernel, (units, inputs, *_) = op.inputs[1], op["dimension_numbers"].rhs_spec
        return kernel.size // min(kernel.shape[units], kernel.shape[inputs])
    if op.name == "dot_general":
        contracted = math.prod(op.inputs[0].shape[a] for a in op["dimension_numbers"][0][0])
        return max(contracted, *(max(value.shape, default=1) for value in op.inputs))
    if op.name == "cumsum":
        return op.inputs[0].shape[op["axis"]]
    if op.name in ("reduce_sum", "broadcast_in_dim"):
        return max(sizes) // max(min(sizes), 1)
    return 1


@dataclasses.dataclass(frozen=True)
class LinearFunction:
    """An operator whose weights are the arrays that the function closes over."""

    program: Program
    batches_well = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.program.inputs[0].size, self.program.outputs[0].size

    @property
    def terms(self) -> int:
        varying = self.program.downstream(self.program.inputs)
        return sum(_terms(op) for op in self.program.ops if op.outputs[0] in varying)

    def apply(self, weights: Sequence[jax.Array], x: jax.Array) -> jax.Array:
        program = self.program
        given = dict(zip((*program.inputs, *program.captured), (x, *weights), strict=True))
        return _widened(Evaluation(program, given, _bind_precisely)[program.outputs[0]])

    def adjoint(self, weights: Sequence[jax.Array], y: jax.Array) -> jax.Array:
        like = jax.ShapeDtypeStruct(self.shape[:1], jnp.float32)
        try:
            transpose = jax.linear_transpose(lambda x: self.apply(weights, x), like)
            program, captured = trace(transpose, y)
        except (NotImplementedError, AssertionError, TypeError) as error:
            raise ValueError(f"The function is not linear in its input: {error}") from error
        return LinearFunction(program).apply(captured, y)


def read(function: Callable, example: Any) -> tuple[LinearFunction, list[jax.Array]]:
    """The operator of a function on arrays like `example`, and its weights."""
    shape, dtype = np.shape(example), jnp.result_type(example)
    linear.real_float32(np.zeros((), dtype))
    dtype = dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.float32

    def on_vectors(x: jax.Array) -> jax.Array:
        outputs = jax.tree.leaves(function(x.reshape(shape).astype(dtype)))
        return jnp.concatenate([linear.real_float32(y).ravel() for y in outputs])

    program, weights = trace(on_vectors, jax.ShapeDtypeStruct((math.prod(shape),), jnp.float32))
    return LinearFunction(program), weights
