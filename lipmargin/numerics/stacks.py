"""Stacks: the weights or results of layers that share an operator, along a leading axis.

Compiling takes time for each array shape. So what depends on an operator is written for its whole
stack, and what does not runs once, on all stacks joined.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def depth(stack: Any) -> int:
    """The number of layers. A function without weights is one."""
    return next(map(len, jax.tree.leaves(stack)), 1)


def of_one(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)


def only(stack: Any) -> Any:
    return jax.tree.map(lambda x: x[0], stack)


def over(function: Callable, *stacks: Any, in_turn: bool = False) -> Any:
    """`vmap`, or a loop if `in_turn`. Over a stack of one, either would only be slower."""
    if depth(stacks) == 1:
        return of_one(function(*only(stacks)))
    if in_turn:
        return lax.map(lambda layer: function(*layer), stacks)
    return jax.vmap(function)(*stacks)


def join(stacks: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacks)


def split(joined: Any, like: Sequence[Any]) -> list[Any]:
    """Undoes `join`, into stacks as deep as those of `like`."""
    ends = itertools.pairwise(itertools.accumulate(map(depth, like), initial=0))
    return [jax.tree.map(lambda x, own=slice(*pair): x[own], joined) for pair in ends]
