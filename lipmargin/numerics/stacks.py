"""Stacks: the weights or results of layers that share an operator, along a leading axis.

Compiling takes time for each array shape. So what depends on an operator is written for its whole
stack, and what does not runs once, on all stacks joined.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Tree = TypeVar("Tree")
"""Any pytree of arrays."""


def depth(stack: object) -> int:
    """The number of layers in a stack. An empty pytree counts as one layer without weights."""
    return next(map(len, jax.tree.leaves(stack)), 1)


def of_one(tree: Tree) -> Tree:
    """The stack that holds this one layer."""
    return jax.tree.map(lambda x: x[None], tree)


def only(stack: Tree) -> Tree:
    """The layer in a stack of one."""
    return jax.tree.map(lambda x: x[0], stack)


def over(function: Callable[..., Tree], *stacks: Any, in_turn: bool = False) -> Tree:
    """Applies a function to each layer.

    Args:
        function: Takes one layer of each stack.
        *stacks: Pytrees whose arrays have the same leading axis.
        in_turn: Whether to loop over the layers, in place of `vmap`.

    Returns:
        The stack of the function's results.

    >>> over(jnp.dot, jnp.ones((2, 3)), jnp.ones((2, 3))).tolist()
    [3.0, 3.0]
    """
    if depth(stacks) == 1:  # A loop or a batch axis would only slow a single layer down.
        return of_one(function(*only(stacks)))
    if in_turn:
        return lax.map(lambda layer: function(*layer), stacks)
    return jax.vmap(function)(*stacks)


def join(stacks: Sequence[Tree]) -> Tree:
    """One stack with the layers of all, which must have the same structure and shapes."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacks)


def split(joined: Tree, like: Sequence[object]) -> list[Tree]:
    """Undoes `join`, into stacks as deep as those of `like`."""
    ends = itertools.pairwise(itertools.accumulate(map(depth, like), initial=0))
    return [jax.tree.map(lambda x, own=slice(*pair): x[own], joined) for pair in ends]
