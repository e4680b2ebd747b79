"""The arrays of other libraries, and of other hosts, as NumPy arrays."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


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
