"""A user's model as a program, with what each of its values depends on."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from lipmargin.network import axes
from lipmargin.tracing.program import Evaluation, Op, Program, Value, trace


class Skeleton(NamedTuple):
    """A pytree without its arrays. Its other leaves, such as Equinox's functions, are settings."""

    structure: Any
    settings: tuple[tuple[int, Any], ...]

    def fill(self, arrays: Sequence[Any]) -> Any:
        leaves = list(arrays)
        for position, setting in self.settings:
            leaves.insert(position, setting)
        return self.structure.unflatten(leaves)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def split(params: Any) -> tuple[list[Any], Skeleton]:
    leaves, structure = jax.tree.flatten(params)
    settings = tuple((i, leaf) for i, leaf in enumerate(leaves) if not _is_array(leaf))
    return list(filter(_is_array, leaves)), Skeleton(structure, settings)


def replicated(x: Any) -> Any:
    """`x` without an explicit sharding, under which sorting and contracting are errors."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    mesh = sharding.mesh if isinstance(x, jax.core.Tracer) else x.sharding.mesh
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def _layer_name(path: Sequence[Any]) -> str:
    parts = [jax.tree_util.keystr((key,), simple=True) for key in path]
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):  # The array in an NNX variable.
        parts.pop()
    if len(parts) > 1 and parts[-1] in ("kernel", "weight", "w"):
        parts.pop()
    return "/".join(parts[len(parts) > 1 and parts[0] == "params" :]) or "params"


def _varying_axes(found: dict[Value, set[int]], value: Value) -> set[int]:
    return set() if value.fill is not None else found.get(value, axes.long_axes(value))


class Weights(NamedTuple):
    """The arrays in `params`, and those that the model closes over."""

    params: list[jax.Array]
    captured: list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Model:
    """A program from the arrays in `params` and a batch to logits."""

    program: Program
    paths: tuple[str, ...]

    @property
    def input(self) -> Value:
        return self.program.inputs[-1]

    @property
    def output(self) -> Value:
        return self.program.outputs[0]

    @property
    def batch_size(self) -> int:
        return self.input.shape[0]

    @functools.cached_property
    def data(self) -> set[Value]:
        """The values that depend on the batch."""
        return self.program.downstream([self.input])

    @functools.cached_property
    def learned(self) -> set[Value]:
        """The values that depend on `params`, and not on the batch."""
        return self.program.downstream(self.program.inputs[:-1]) - self.data

    @functools.cached_property
    def captured(self) -> set[Value]:
        """The values that depend on closed-over arrays, and not on the batch."""
        return self.program.downstream(self.program.captured) - self.data

    @functools.cached_property
    def consumers(self) -> dict[Value, list[Op]]:
        consumers = defaultdict(list)
        for op in self.program.ops:
            for value in op.inputs:
                consumers[value].append(op)
        return consumers

    @functools.cached_property
    def _varying(self) -> dict[Value, set[int]]:
        found: dict[Value, set[int]] = {}
        for op in self.program.ops:
            if (output := op.outputs[0]) not in self.data:
                varying = axes.varying_after(op, functools.partial(_varying_axes, found))
                found[output] = axes.long_axes(output).intersection(varying)
        return found

    def varying_axes(self, constant: Value) -> set[int]:
        """The axes along which a value is not merely repeated, whatever the weights."""
        return _varying_axes(self._varying, constant)

    def compact(self, values: Evaluation, value: Value) -> jax.Array:
        """A constant in float32, with size 1 along the axes where it is broadcast."""
        varying = self.varying_axes(value)
        index = tuple(slice(None if axis in varying else 1) for axis in range(len(value.shape)))
        return values[value][index].astype(jnp.float32)

    @functools.cached_property
    def origins(self) -> dict[Value, tuple[int, str]]:
        """For each learned value, the size and path of the largest array that it comes from."""
        leaves = zip(self.program.inputs, self.paths, strict=False)
        origins = {value: (value.size, path) for value, path in leaves}
        for op in self.program.ops:
            if op.outputs[0] in self.learned:
                largest = max(origins[value] for value in op.inputs if value in origins)
                origins.update(dict.fromkeys(op.outputs, largest))
        return origins

    def evaluation(self, weights: Weights, data: dict[Value, Any] | None = None) -> Evaluation:
        inputs = (*self.program.inputs[:-1], *self.program.captured)
        given = dict(zip(inputs, (*weights.params, *weights.captured), strict=True))
        return Evaluation(self.program, given | (data or {}))


def batch_like(example: Any) -> jax.ShapeDtypeStruct:
    """The batch to trace. It has two examples or more, so that mixing them shows."""
    if not hasattr(example, "shape") or len(example.shape) == 0:
        raise ValueError("The example must be an array with a leading batch axis.")
    if jnp.issubdtype(example.dtype, jnp.complexfloating):
        raise ValueError("Complex inputs are not supported: stack their real and imaginary parts.")
    shape = (max(example.shape[0], 2), *example.shape[1:])
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(example.dtype))


def read_model(apply_fn: Callable, params: Any, example: Any) -> tuple[Model, Weights]:
    arrays, skeleton = split(params)
    arrays = [replicated(array) for array in arrays]

    def logits(arrays: list[jax.Array], x: jax.Array) -> jax.Array:
        output = apply_fn(skeleton.fill(arrays), x)
        if not (_is_array(output) and output.ndim == 2 and len(output) == len(x)):
            raise ValueError(
                f"apply_fn must return logits of shape (n, classes) for a batch of n = {len(x)}, "
                f"without mixing its examples, but returned {jax.tree.map(jnp.shape, output)}."
            )
        return output

    program, captured = trace(logits, arrays, batch_like(example))
    paths = [path for path, leaf in jax.tree.leaves_with_path(params) if _is_array(leaf)]
    model = Model(program, tuple(map(_layer_name, paths)))
    return model, Weights(arrays, [replicated(array) for array in captured])


def read_reference(reference: Any, weights: Weights) -> Weights | None:
    if reference is None:
        return None
    arrays, _ = split(reference)
    if list(map(jnp.shape, arrays)) != list(map(jnp.shape, weights.params)):
        raise ValueError("The reference must have the same structure and shapes as params.")
    pairs = zip(arrays, weights.params, strict=True)
    return weights._replace(params=[replicated(new).astype(old.dtype) for new, old in pairs])
