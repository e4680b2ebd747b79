"""Which of a model's weights move, which decay, and where they start."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

Variables = dict[str, Any]  # Flax's nested dicts of arrays, by collection.
Frozen = frozenset[tuple[str, ...]]  # Paths inside a collection, such as ("dense1", "kernel").


@runtime_checkable
class Parametrization(Protocol):
    """Lets the optimizer work on something other than the model's `params`.

    It might learn a step for rounding each layer, and train with noise of that size. It must be
    hashable, such as a frozen dataclass. It never sees frozen weights.
    """

    def __hash__(self) -> int:
        """Runs with equal parametrizations share one compilation."""

    def init(self, params: optax.Params) -> optax.Params:
        """What the optimizer starts from: any pytree of arrays."""

    def training(
        self, trainable: optax.Params, key: jax.Array, progress: jax.Array, n: int
    ) -> tuple[optax.Params, jax.Array]:
        """The `params` for one step's loss, and a term to add to that loss.

        `progress` is the share of the run's steps that are done, and `n` is the number of training
        examples.
        """

    def final(self, trainable: optax.Params) -> optax.Params:
        """The `params` that are monitored, evaluated and saved."""


def kernel_mask(params: optax.Params) -> Any:
    """For each leaf, whether it decays: all do but biases and a normalisation's scales."""

    def is_kernel(path: jax.tree_util.KeyPath, leaf: jax.Array) -> bool:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        return leaf.ndim >= 2 and name not in ("bias", "scale")

    return jax.tree.map_with_path(is_kernel, params)


def squared_kernels(params: optax.Params) -> jax.Array:
    """The sum of squares of the weights in `kernel_mask`."""
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(kernel_mask(params)), strict=True)
    squares = (jnp.square(leaf.astype(jnp.float32)).sum() for leaf, decays in pairs if decays)
    return sum(squares, start=jnp.zeros(()))


def baseline_measures(params: optax.Params, start: optax.Params | None) -> dict[str, float]:
    """The l2 norm of all `params`, and their distance from the `start` if that is known."""

    def norm(arrays: Iterable[np.ndarray]) -> float:
        return math.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays))

    measures = {"weight_norm": norm(jax.tree.leaves(params))}
    if start is not None:
        moves = map(np.subtract, jax.tree.leaves(params), jax.tree.leaves(start))
        measures["distance_from_start"] = norm(moves)
    return measures


def frozen_paths(shapes: Variables, is_frozen: Callable[[str], bool] | None) -> Frozen:
    """The paths that a user's predicate picks, in any collection.

    Raises:
        ValueError: it picks no weight, or leaves none to train.
    """
    if is_frozen is None:
        return frozenset()
    if not callable(is_frozen):
        raise ValueError(f"frozen must be a function of a weight's path; it is {is_frozen!r}")
    paths = {path[1:] for path in flatten_dict(shapes)}
    frozen = frozenset(path for path in paths if is_frozen(_name(path)))
    params = flatten_dict(shapes["params"])
    if not frozen or frozen.issuperset(params):
        raise ValueError(
            f"frozen picks {'every' if frozen else 'no'} weight; their paths are like"
            f" {', '.join(repr(_name(path)) for path in list(params)[:3])}"
        )
    return frozen


def moving(collection: Variables, frozen: Frozen) -> Variables:
    """A collection without its frozen weights."""
    leaves = flatten_dict(collection, keep_empty_nodes=True)
    return unflatten_dict({path: leaf for path, leaf in leaves.items() if path not in frozen})


def merged(collection: Variables, changes: Variables) -> Variables:
    """A collection with the leaves of `changes` in place of its own."""
    leaves = flatten_dict(collection, keep_empty_nodes=True) | flatten_dict(changes)
    return unflatten_dict(leaves)


def initial_variables(given: Mapping[str, Any], shapes: Variables) -> Variables:
    """A user's variables, or their `params` alone, as host arrays of the model's dtypes.

    Raises:
        ValueError: they are not those of the model, or are not finite.
    """
    if not isinstance(given, Mapping):
        raise ValueError(f"params must be the model's variables; it is a {type(given).__name__}")
    variables = dict(nn.meta.unbox(given if "params" in given else {"params": given}))
    if mismatch := first_mismatch(variables, shapes):
        raise ValueError(f"params does not fit the model: {mismatch}")
    arrays = by_name(variables)
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"params holds NaN or infinity in {name}")
    leaves = [np.asarray(arrays[name], like.dtype) for name, like in by_name(shapes).items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def first_mismatch(variables: Variables, shapes: Variables) -> str | None:
    """The first difference in names or shapes from a model's variables, in words."""
    given, expected = by_name(variables), by_name(shapes)
    for name in expected | given:
        if name not in given:
            return f"{name} is missing"
        if name not in expected:
            return f"the model has no {name}"
        if np.shape(given[name]) != expected[name].shape:
            return f"{name} has shape {np.shape(given[name])}, not {expected[name].shape}"
    return None


def by_name(tree: Any) -> dict[str, Any]:
    """A pytree's leaves, under names like "params/dense1/kernel"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _name(path: tuple[str, ...]) -> str:
    return "/".join(map(str, path))
