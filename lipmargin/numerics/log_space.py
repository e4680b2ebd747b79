"""Arithmetic in logarithms, in NumPy's float64 for reports and in JAX inside a training step.

Products of many norms leave float32's range long before they stop being of interest.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array = TypeVar("Array", np.ndarray, jax.Array)

LOG_ZERO = -1e7
"""Stands for ln 0. Unlike minus infinity, it keeps sums and gradients free of NaN."""


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any argument is a JAX array, and otherwise `numpy`.

    A formula that takes its functions from here is written once, for a step and for a report.

    >>> namespace(1.0, np.ones(2)) is np, namespace(1.0, jnp.ones(2)) is jnp
    (True, True)
    """
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def log(x: jax.Array) -> jax.Array:
    """The natural logarithm of each entry. At zero it is `LOG_ZERO`, with gradient zero."""
    return jnp.where(x == 0, LOG_ZERO, jnp.log(jnp.where(x == 0, 1, x)))


def is_zero(log_product: Array) -> Array:
    """Whether a product has a factor of zero, from the sum of its factors' `log`."""
    return log_product < LOG_ZERO / 2


def log_norm(log_entries: Array, exponent: float) -> Array:
    """The logarithm of `sum(x ** exponent) ** (1 / exponent)`.

    Args:
        log_entries: The logarithms of the entries of x, of shape `(n,)`.
        exponent: A positive number.

    Returns:
        A scalar, in the library that `log_entries` comes from.

    >>> round(float(np.exp(log_norm(np.log([3.0, 4.0]), 2))), 6)
    5.0
    """
    xp = namespace(log_entries)
    scaled = exponent * xp.maximum(log_entries, LOG_ZERO)
    log_sum_exp: Callable = jax.nn.logsumexp if xp is jnp else np.logaddexp.reduce
    return log_sum_exp(scaled) / exponent
