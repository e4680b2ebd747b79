"""A differentiable stand-in for the length of the rounding bound's code."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lipmargin.network.weights import PyTree


def code_length(params: PyTree, steps: PyTree, reference: PyTree | None = None) -> jax.Array:
    """About how many nats `rounding_bound` takes to write down weights that lie on a grid.

    Add `penalty * code_length(...) / n` to a loss, where n is the number of training examples, and
    end training with weights of the form `reference + step * integers`. The penalty pulls weights
    towards the reference, hardest those that are within a step of it. It is differentiable in
    `params` and in `steps`, and works under `jit` and `vmap`.

    Each integer's bit length is taken to be `log2(1 + |integer|)`. The result is the plain bits,
    plus the entropy of a geometric distribution with each array's mean bit length. It is close to
    the real length when most integers are small. Unlike that, it never falls when a weight grows,
    so training cannot settle with all weights at one step from the reference.

    Args:
        params: A pytree of float arrays.
        steps: The grids' spacings: one positive number for all arrays, or a pytree like `params`
            with one for each.
        reference: A pytree like `params` with the grids' origins. By default, zero.

    Returns:
        A float32 scalar. It leaves out the steps and the headers, about 25 nats for each array.

    Raises:
        ValueError: If `steps` or `reference` does not fit the structure of `params`.

    Example:
        >>> weights = {"kernel": jnp.zeros(1000).at[:10].set(0.5)}
        >>> round(float(code_length(weights, 0.5)))
        66
    """
    if reference is not None:
        params = jax.tree.map(jnp.subtract, params, reference)
    lengths = jax.tree.map(_nats, params, jax.tree.broadcast(steps, params))
    return sum(jax.tree.leaves(lengths), jnp.float32(0))


@jax.jit
def _nats(offsets: ArrayLike, step: ArrayLike) -> jax.Array:
    integers = jnp.asarray(offsets, jnp.float32) / jnp.asarray(step, jnp.float32)
    # Written with the sign, the absolute value has slope zero at zero, so zeros stay put.
    lengths = jnp.log2(1 + integers * jnp.sign(integers))
    # Half a bit more, as in the real code, keeps the slope finite for an array of zeros.
    mean = (lengths.sum() + 0.5) / max(integers.size, 1)
    entropy = (1 + mean) * jnp.log1p(mean) - mean * jnp.log(mean)
    return integers.size * (entropy + math.log(2) * mean)
