"""Arithmetic in logarithms, in NumPy's float64 for reports and in JAX inside a training step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

LOG_ZERO = -1e7
"""Stands for ln 0. Unlike minus infinity, it keeps sums and gradients free of NaN."""


def namespace(*arrays: Any) -> Any:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def log(x: jax.Array) -> jax.Array:
    """A logarithm that is `LOG_ZERO`, with gradient zero, at zero."""
    return jnp.where(x == 0, LOG_ZERO, jnp.log(jnp.where(x == 0, 1, x)))


def is_zero(log: Any) -> Any:
    """Whether `LOG_ZERO` went into this logarithm of a product."""
    return log < LOG_ZERO / 2


def log_norm(logs: Any, exponent: float) -> Any:
    """ln (sum x^exponent)^(1/exponent), from ln x."""
    xp = namespace(logs)
    scaled = exponent * xp.maximum(logs, LOG_ZERO)
    return (jax.nn.logsumexp(scaled) if xp is jnp else np.logaddexp.reduce(scaled)) / exponent
