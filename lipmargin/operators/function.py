"""Any linear program as an operator, replayed in float32 at the highest precision."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from lipmargin.operators import linear
from lipmargin.tracing.flattening import trace
from lipmargin.tracing.program import Op, Program, Value
from lipmargin.tracing.replay import Evaluation, widened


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


def _real_size(value: Value) -> int:
    return 2 * value.size if value.is_complex else value.size


def _shaped(flat: jax.Array, value: Value) -> jax.Array:
    """The array for a value, from its entries. A complex one has its real parts first."""
    if value.is_complex:
        flat = lax.complex(*jnp.split(flat, 2))
    return flat.reshape(value.shape).astype(widened(value.dtype))


def _flat(array: jax.Array) -> jax.Array:
    parts = [array.real, array.imag] if jnp.iscomplexobj(array) else [array]
    return jnp.concatenate([jnp.ravel(part).astype(jnp.float32) for part in parts])


@dataclasses.dataclass(frozen=True)
class LinearFunction:
    """A program that is linear in its inputs, from all their entries to those of its outputs.

    Its weights are the arrays for the program's `captured` values.

    Attributes:
        program: The program.
    """

    program: Program
    batches_well = False

    @property
    def shape(self) -> tuple[int, int]:
        """The sizes of its input and its output."""
        inputs, outputs = self.program.inputs, self.program.outputs
        return sum(map(_real_size, inputs)), sum(map(_real_size, outputs))

    @property
    def terms(self) -> int:
        """The most terms that it or its adjoint sums for one output."""
        varying = self.program.downstream(self.program.inputs)
        return sum(_terms(op) for op in self.program.ops if op.outputs[0] in varying)

    def apply(self, weights: Sequence[jax.Array], x: jax.Array) -> jax.Array:
        """A x, for a flat float32 vector."""
        program = self.program
        parts = jnp.split(x, np.cumsum([_real_size(value) for value in program.inputs])[:-1])
        arrays = (*map(_shaped, parts, program.inputs), *weights)
        given = dict(zip((*program.inputs, *program.captured), arrays, strict=True))
        values = Evaluation(program, given)
        return jnp.concatenate([_flat(values[output]) for output in program.outputs])

    def adjoint(self, weights: Sequence[jax.Array], y: jax.Array) -> jax.Array:
        """A^T y, for a flat float32 vector.

        Raises:
            ValueError: If the program is not linear, or even affine.
        """
        like = jnp.zeros_like(y, shape=self.shape[:1])
        try:
            transpose = jax.linear_transpose(lambda x: self.apply(weights, x), like)
            program, captured = trace(transpose, y)
        except (NotImplementedError, AssertionError, TypeError) as error:
            raise ValueError(f"The function is not linear in its input: {error}") from error
        # Replaying the transpose puts its convolutions into the layout that is fast.
        return LinearFunction(program).apply(captured, y)


def read(
    function: Callable, example: ArrayLike | jax.ShapeDtypeStruct
) -> tuple[LinearFunction, list[jax.Array]]:
    """The operator of a function on real arrays like `example`, and its weights.

    Raises:
        ValueError: If the example or the function's results are complex.
    """
    dtype = jnp.result_type(example)
    linear.real_float32(np.zeros((), dtype))
    dtype = dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.float32

    def real_outputs(x: jax.Array) -> list[jax.Array]:
        return [linear.real_float32(y) for y in jax.tree.leaves(function(x))]

    program, weights = trace(real_outputs, jax.ShapeDtypeStruct(np.shape(example), dtype))
    return LinearFunction(program), weights
