"""Runs a program in JAX, as the real-valued function that it denotes or just as it was traced."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.tracing import axes
from lipmargin.tracing.program import Op, Program, Value

Binder = Callable[..., Sequence[jax.Array]]
"""`binder(op, *arrays)` computes an operation's outputs."""


def is_narrow(dtype: np.dtype) -> bool:
    """Whether this is a floating-point type with fewer bits than float32."""
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32


def widened(dtype: np.dtype) -> np.dtype:
    """Float32 in place of a narrower floating-point type, and any other type as it is."""
    return np.dtype("float32") if is_narrow(dtype) else dtype


def _typed(array: jax.Array, dtype: np.dtype) -> jax.Array:
    is_floating = jnp.issubdtype(array.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.floating)
    return lax.convert_element_type(array, dtype) if is_floating and array.dtype != dtype else array


def _varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, a primitive's operands must differ between the same devices."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*own) - axes) for axes in own]
    pairs = zip(arrays, missing, strict=True)
    return [lax.pcast(array, axes, to="varying") if axes else array for array, axes in pairs]


def bind(op: Op, *arrays: jax.Array, **overrides: Any) -> Sequence[jax.Array]:
    """An operation's outputs, with the dtypes and precision that it was traced with."""
    if op.function is not None:
        return op.function(*arrays)
    assert op.primitive is not None
    outputs = op.primitive.bind(*_varying_alike(arrays), **{**op.settings, **overrides})
    return outputs if op.primitive.multiple_results else [outputs]


def _convolve(op: Op, x: jax.Array, kernel: jax.Array, **overrides: Any) -> list[jax.Array]:
    """The convolution with channels last, the only layout that is fast in a loop on a CPU."""
    lhs, rhs, out = op["dimension_numbers"]
    last, spatial = x.ndim - 1, tuple(range(x.ndim - 2))
    channels_last = (0, last, *(axis + 1 for axis in spatial))
    layout = lax.ConvDimensionNumbers(channels_last, (last, last - 1, *spatial), channels_last)
    x = jnp.transpose(x, (lhs[0], *lhs[2:], lhs[1]))
    kernel = jnp.transpose(kernel, (*rhs[2:], rhs[1], rhs[0]))
    (y,) = bind(op, x, kernel, dimension_numbers=layout, **overrides)
    return [y.transpose(np.argsort([out[0], *out[2:], out[1]]))]


def _precise_settings(op: Op) -> dict[str, Any]:
    dtype = widened(op.outputs[0].dtype)
    if op.name in ("dot_general", "conv_general_dilated"):
        return {"precision": (lax.Precision.HIGHEST,) * 2, "preferred_element_type": dtype}
    if op.name == "convert_element_type":
        return {"new_dtype": dtype}
    # Where indices are promised to be in range and are not, a gather clamps them and a scatter
    # drops them. Only with that spelt out is the transpose of either its adjoint.
    if op.settings.get("mode") == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        if op.name == "gather":
            return {"mode": lax.GatherScatterMode.CLIP, "unique_indices": False}
        return {"mode": lax.GatherScatterMode.FILL_OR_DROP}
    return {}


def _scatter(
    op: Op, x: jax.Array, indices: jax.Array, updates: jax.Array, **overrides: Any
) -> list[jax.Array]:
    """A scatter that is made anew, because the traced one holds a jaxpr for its own dtype."""
    scatter = lax.scatter if op.name == "scatter" else lax.scatter_add
    settings = {name: op[name] for name in ("dimension_numbers", "unique_indices", "mode")}
    return [scatter(x, indices, updates, **settings | overrides)]


_SPECIAL_BINDERS: dict[str, Binder] = {
    "conv_general_dilated": _convolve,
    "reduce_precision": lambda op, x: [x],
    "scatter": _scatter,
    "scatter-add": _scatter,
}


def bind_precisely(op: Op, *arrays: jax.Array) -> Sequence[jax.Array]:
    """An operation's outputs in float32 or wider, with products at the highest precision."""
    # An operation that is unknown, such as a loop, may depend on its operands' exact types.
    is_opaque = op.function is None and op.record.axes is None
    dtypes = [value.dtype if is_opaque else widened(value.dtype) for value in op.inputs]
    binder = bind if is_opaque else _SPECIAL_BINDERS.get(op.name, bind)
    outputs = binder(op, *map(_typed, arrays, dtypes), **_precise_settings(op))
    return [_typed(array, widened(x.dtype)) for array, x in zip(outputs, op.outputs, strict=True)]


def for_many_batches(binder: Binder) -> Binder:
    """A binder that maps over one more leading axis, in those operands that have it.

    `vmap` over a whole program would give pooling that axis too. A CPU then no longer fuses it
    with the convolution before, and takes twice as long. So pooling joins it to its first axis.
    """

    def bind_many(op: Op, *arrays: jax.Array) -> Sequence[jax.Array]:
        pairs = zip(arrays, op.inputs, strict=True)
        mapped = [0 if array.ndim > len(value.shape) else None for array, value in pairs]
        if 0 not in mapped:
            return binder(op, *arrays)
        is_pooling = op.record.axes is axes.of_windows
        if is_pooling and axes.of_windows(op, 0, 0) == 0 and op["window_strides"][0] == 1:
            (pooled,) = binder(op, arrays[0].reshape(-1, *op.inputs[0].shape[1:]))
            return [pooled.reshape(-1, *op.outputs[0].shape)]
        return jax.vmap(functools.partial(binder, op), mapped)(*arrays)

    return bind_many


class Evaluation:
    """A program's values, each computed when it is first asked for: `evaluation[value]`.

    Args:
        program: The program.
        given: Arrays for its inputs and captured values, or for any values that cut them off.
        binder: Computes one operation.
    """

    def __init__(
        self, program: Program, given: Mapping[Value, jax.Array], binder: Binder = bind_precisely
    ) -> None:
        self._producer, self._arrays, self._binder = program.producer, dict(given), binder

    def __getitem__(self, wanted: Value) -> jax.Array:
        if wanted.fill is not None:
            return jnp.full(wanted.shape, wanted.fill, wanted.dtype)
        pending = [wanted]
        while pending:
            if pending[-1] in self._arrays:
                pending.pop()
                continue
            op = self._producer[pending[-1]]
            if missing := [x for x in op.inputs if x.fill is None and x not in self._arrays]:
                pending += missing
                continue
            outputs = self._binder(op, *(self[value] for value in op.inputs))
            for value, array in zip(op.outputs, outputs, strict=True):
                self._arrays.setdefault(value, array)
        return self._arrays[wanted]
