"""From `apply_fn`, `params` and an example to a `Model`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lipmargin.classification import to_numpy
from lipmargin.network import batch, weights
from lipmargin.network.model import Model
from lipmargin.network.roles import Roles
from lipmargin.network.weights import PyTree, Weights
from lipmargin.tracing import axes, composites
from lipmargin.tracing.flattening import trace
from lipmargin.tracing.program import Op, Program, Value

ApplyFn = Callable[[PyTree, PyTree], jax.Array]
"""`apply_fn(params, batch)` returns logits, in inference mode."""

_SMALLEST_BATCH = 2
"""With fewer examples, mixing them would not show."""
_SHAPES = {"shape", "new_sizes", "limit_indices", "slice_sizes", "reps"}
"""The settings that spell out the length of the batch axis."""


class _Trace(NamedTuple):
    """All that a `Model` is made from."""

    program: Program
    paths: tuple[str, ...]
    scopes: tuple[str, ...]
    setting_bits: int


def batch_like(example: PyTree, size: int | None = None) -> PyTree:
    """The shapes and dtypes of a batch like `example`, with at least two examples or with `size`.

    Raises:
        ValueError: If the example is not a pytree of real arrays with one leading batch axis.
    """
    example = jax.tree.map(
        lambda x: x if isinstance(x, jax.ShapeDtypeStruct | jax.Array) else to_numpy(x), example
    )
    leaves = jax.tree.leaves(example)
    if not leaves or len({x.shape[:1] for x in leaves}) > 1 or not leaves[0].shape:
        raise ValueError(
            "The example must be an array with a leading batch axis, or a pytree of arrays that "
            f"share one, but has shapes {[tuple(x.shape) for x in leaves]}."
        )
    if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in leaves):
        raise ValueError("Complex inputs are not supported: stack their real and imaginary parts.")
    size = size or max(leaves[0].shape[0], _SMALLEST_BATCH)
    as_traced = jax.dtypes.canonicalize_dtype
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), as_traced(x.dtype)), example
    )


def _trace(apply_fn: ApplyFn, params: PyTree, example: PyTree) -> tuple[_Trace, Weights]:
    arrays, skeleton = weights.split(params)
    arrays, size = list(map(weights.replicated, arrays)), len(jax.tree.leaves(example)[0])

    def logits(arrays: list[jax.Array], inputs: PyTree) -> jax.Array:
        output = apply_fn(skeleton.fill(arrays), inputs)
        if not (weights.is_array(output) and output.shape[:1] == (size,)):
            raise ValueError(
                "apply_fn must return logits of shape (n, classes), (n, ..., classes) or (n,) for "
                f"a batch of n = {size}, without mixing its examples, but returned "
                f"{jax.tree.map(jnp.shape, output)}."
            )
        return output

    program, captured = trace(logits, arrays, example, weights=len(arrays))
    scopes = tuple(op.scope for op in program.ops) if captured else ()
    traced = _Trace(program, weights.names(params), scopes, skeleton.bits)
    return traced, Weights(arrays, list(map(weights.replicated, captured)))


def _squashes_classes(op: Op, logits: Value) -> bool:
    """Whether the operation turns logits of this shape into probabilities or their logarithms."""
    if op.name in ("logistic", "sigmoid"):
        return logits.shape[1:] in ((), (1,))
    if op.name not in ("softmax", "log_softmax") or len(logits.shape) < 2:
        return False
    (axis, *others), shape = op["axes"], op.inputs[0].shape
    return not others and axes.stride(shape, axis) == 1 and shape[axis] == logits.shape[-1] > 1


def _before_probabilities(program: Program) -> tuple[Program, Op | None]:
    """The program without a final softmax, log-softmax or sigmoid, and that operation."""
    (output,) = (value,) = program.outputs
    following = None
    while (op := program.producer.get(value)) and op.record.only_reshapes:
        following, value = op, op.inputs[0]
    if op is None or not _squashes_classes(op, output):
        return program, None
    if following is None:
        return program.with_ops(program.ops, op.inputs), op
    skipping = dataclasses.replace(following, inputs=op.inputs)
    return program.with_ops(skipping if step is following else step for step in program.ops), op


@functools.lru_cache(64)
def _model(traced: _Trace) -> Model:
    roles = Roles(traced.program, traced.paths)
    places = batch.follow(roles, {})
    program, final = _before_probabilities(
        composites.rewritten(traced.program, roles.sources, roles.inputs)
    )
    if roles.output in places:  # The values that the rewriting made need places too.
        places = batch.follow(Roles(program, traced.paths), places)
    return Model(
        program=program,
        paths=traced.paths,
        traced=traced.program,
        scopes=traced.scopes,
        setting_bits=traced.setting_bits,
        traced_logits=final.inputs[0] if final else roles.output,
        final=final.name if final else None,
        places=places,
    )


def _does_the_same(large: Op, small: Op, batch_size: int) -> bool:
    """Whether two operations differ only in the length of a batch axis, which they keep."""
    if (large.name, len(large.inputs)) != (small.name, len(small.inputs)):
        return False
    pairs = list(zip(large.inputs + large.outputs, small.inputs + small.outputs, strict=False))
    grows = [one.size != other.size for one, other in pairs]
    is_in_step = all(
        (one.fill,) == (other.fill,)
        and other.size * batch_size in (one.size * batch_size, one.size * _SMALLEST_BATCH)
        for one, other in pairs
    )
    # A sum of ones along the batch, for one, would be a number that depends on its size.
    keeps_the_batch = all(grows[len(large.inputs) :]) or not any(grows)
    settings = large.settings.keys() - (_SHAPES if any(grows) else set())
    is_set_alike = large.signature == small.signature or all(
        large[name] == small[name] for name in settings
    )
    return is_in_step and keeps_the_batch and is_set_alike


@functools.lru_cache(64)
def _memo(traced: _Trace) -> list[_Trace]:
    """A place to remember which trace stands for this one."""
    return []


def read_model(apply_fn: ApplyFn, params: PyTree, example: PyTree) -> tuple[Model, Weights]:
    """Traces a model afresh, so that nothing it closes over is stale.

    If the model does the same on a batch of two as on the example's, it is read there. All batch
    sizes then share their compilations, and no work grows with the batch.

    Raises:
        ValueError: If the example or the logits have the wrong form, or examples are mixed.
    """
    example = batch_like(example)
    traced, arrays = _trace(apply_fn, params, example)
    size, memo = len(jax.tree.leaves(example)[0]), _memo(traced)
    if not memo:
        memo.append(_on_smallest_batch(apply_fn, params, example, traced) if size > 2 else traced)
    return _model(memo[0]), arrays


def _on_smallest_batch(apply_fn: ApplyFn, params: PyTree, example: PyTree, large: _Trace) -> _Trace:
    """The trace on two examples if it can stand for `large`, and else `large`."""
    roles = Roles(large.program, large.paths)
    batch.follow(roles, {})  # Mixing is judged at the size that was given.
    try:
        small, _ = _trace(apply_fn, params, batch_like(example, _SMALLEST_BATCH))
    except Exception:  # A model that is written for one batch size may fail in any way.
        return large
    one, other = large.program, small.program
    is_alike = (
        [x.shape for x in one.captured] == [x.shape for x in other.captured]
        and len(one.ops) == len(other.ops)
        and all(map(_does_the_same, one.ops, other.ops, itertools.repeat(roles.batch_size)))
    )
    return small if is_alike else large
