"""A model's `params` as arrays with names, apart from its other leaves."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

PyTree: TypeAlias = Any
"""Nested containers of arrays, as `jax.tree` takes them."""

_MAIN_ARRAYS = ("kernel", "weight", "w", "embedding", "embeddings")


class Weights(NamedTuple):
    """All the arrays that a model computes with.

    Attributes:
        params: Those in `params`, in the order of its leaves.
        captured: Those that `apply_fn` closes over.
    """

    params: list[jax.Array]
    captured: list[jax.Array]


class Skeleton(NamedTuple):
    """A pytree without its arrays.

    Attributes:
        structure: Its `PyTreeDef`.
        settings: The leaves that are not arrays, such as Equinox's functions, with their places.
    """

    structure: jax.tree_util.PyTreeDef
    settings: tuple[tuple[int, object], ...]

    def fill(self, arrays: Sequence[jax.Array]) -> PyTree:
        """The pytree, with these arrays."""
        leaves: list[object] = list(arrays)
        for position, setting in self.settings:
            leaves.insert(position, setting)
        return self.structure.unflatten(leaves)

    @property
    def bits(self) -> int:
        """What it takes to write down the Python numbers among its settings."""
        return sum(
            1 if isinstance(setting, bool) else 64
            for _, setting in self.settings
            if isinstance(setting, numbers.Number)
        )


def is_array(leaf: object) -> bool:
    """Whether a leaf is a JAX or NumPy array."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def split(params: PyTree) -> tuple[list[jax.Array], Skeleton]:
    """A pytree's arrays, and the rest of it."""
    leaves, structure = jax.tree.flatten(params)
    settings = tuple((i, leaf) for i, leaf in enumerate(leaves) if not is_array(leaf))
    return list(filter(is_array, leaves)), Skeleton(structure, settings)


def replicated(x: jax.Array) -> jax.Array:
    """`x` without an explicit sharding, under which sorting and contracting are errors."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    # A tracer knows only an abstract mesh, and an array outside `jit` needs its real one.
    mesh = getattr(x, "sharding", sharding).mesh
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def _name(path: jax.tree_util.KeyPath) -> str:
    """A path, less the parts that frameworks add to every layer."""
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):  # The array in an NNX variable.
        path = path[:-1]
    parts = "/".join(jax.tree_util.keystr((key,), simple=True) for key in path).split("/")
    if len(parts) > 1 and parts[-1] in _MAIN_ARRAYS:
        parts = parts[:-1]
    if len(parts) > 1 and parts[0] == "params":
        parts = parts[1:]
    return "/".join(parts) or "params"


def names(params: PyTree) -> tuple[str, ...]:
    """A name for each array in `params`."""
    return tuple(_name(path) for path, leaf in jax.tree.leaves_with_path(params) if is_array(leaf))


def read_reference(reference: PyTree, weights: Weights) -> Weights | None:
    """The model's weights with a user's `reference` in place of `params`, or None without one.

    Raises:
        ValueError: If the reference's arrays differ from those of `params` in number or shape.
    """
    if reference is None:
        return None
    arrays, _ = split(reference)
    if list(map(jnp.shape, arrays)) != list(map(jnp.shape, weights.params)):
        raise ValueError("The reference must have the same structure and shapes as params.")
    pairs = zip(arrays, weights.params, strict=True)
    return weights._replace(params=[replicated(new).astype(old.dtype) for new, old in pairs])
