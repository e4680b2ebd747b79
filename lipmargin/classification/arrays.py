"""Arrays on the host: those of other libraries and other hosts, and long ones in blocks."""

from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np
from jax.experimental import multihost_utils

_BLOCK_SIZE = 4096


def is_array_like(x: object) -> bool:
    """Whether `x` is one array, and not a container of arrays. Nested lists of numbers count."""
    if not isinstance(x, list):
        return hasattr(x, "shape")
    while isinstance(x, list | tuple) and x:
        x = x[0]
    return isinstance(x, int | float | str | np.generic)


def to_numpy(x: Any) -> np.ndarray:
    """An array of NumPy, JAX, pandas or PyTorch, or a nested list, as a NumPy array.

    The result may share its memory with `x`. A JAX array that spans several processes is gathered,
    so all of them must make the call.
    """
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return multihost_utils.process_allgather(x, tiled=True)
    if hasattr(x, "detach"):  # A PyTorch tensor, which may be on a GPU or carry a gradient.
        x = x.detach().cpu()
        if str(x.dtype) == "torch.bfloat16":  # NumPy has no such type.
            x = x.float()
    array = np.asarray(x)
    # pandas gives Python objects for strings, nullable columns and columns of mixed types.
    return np.array(array.tolist()) if array.dtype == object else array


def as_argument(x: Any) -> jax.Array:
    """An argument for `jit`, which takes NumPy's arrays, but not lists nor other libraries'."""
    return x if isinstance(x, jax.Array) else cast(jax.Array, to_numpy(x))


def blocks(length: int) -> Iterator[slice]:
    """Slices that cover an array of this length, so that a formula's temporaries stay small."""
    return (slice(start, start + _BLOCK_SIZE) for start in range(0, length, _BLOCK_SIZE))
