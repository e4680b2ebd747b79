"""Lets one formula serve NumPy, in float64 for reports, and JAX, inside a training step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def namespace(*arrays: Any) -> Any:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def log_norm(logs: Any, exponent: float) -> Any:
    """ln (sum x^exponent)^(1/exponent), from ln x."""
    xp = namespace(logs)
    scaled = exponent * xp.asarray(logs)
    return (jax.nn.logsumexp(scaled) if xp is jnp else np.logaddexp.reduce(scaled)) / exponent
