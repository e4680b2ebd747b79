"""Margins, and what follows from them example by example."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lipmargin.numerics.log_space import namespace

MARGIN_LIPSCHITZ = math.sqrt(2)
"""The margin's Lipschitz constant as a function of the logits, in l2."""


def _margin(logits: jax.Array, label: jax.Array) -> jax.Array:
    own = logits.at[label].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
    rival = jnp.max(jnp.where(jnp.arange(len(logits)) == label, -jnp.inf, logits))
    return jnp.where(jnp.isnan(logits.sum()), jnp.nan, own - rival)  # A maximum may pass over NaN.


@jax.jit
def margins(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The label's logit minus the largest other logit, for each example.

    A margin of zero or less is an error. A label outside `[0, classes)` gives NaN.

    Args:
      logits: Shape `(..., classes)`.
      labels: Integers, of shape `(...)`.

    >>> margins(jnp.array([[3.0, 1.0], [0.0, 2.0]]), jnp.array([0, 0])).tolist()
    [2.0, -2.0]
    """
    logits, labels = jnp.asarray(logits), jnp.asarray(labels)
    if logits.ndim == 0 or logits.shape[-1] < 2 or labels.shape != logits.shape[:-1]:
        raise ValueError(
            "margins needs logits of shape (n, classes), with two classes or more, and labels of "
            f"shape (n,), but got {logits.shape} and {labels.shape}."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(f"Labels must be integer class indices, but are {labels.dtype}.")
    logits = logits if logits.dtype == jnp.float64 else logits.astype(jnp.float32)
    return jnp.vectorize(_margin, signature="(k),()->()")(logits, labels.astype(int))


@jax.jit
def ramp_loss(margins: ArrayLike, gamma: ArrayLike) -> jax.Array:
    """1 for a margin of 0 or less, 0 from `gamma` on, and linear in between.

    With `gamma <= 0` this is the 0-1 loss. A NaN margin gives NaN.

    >>> ramp_loss(jnp.array([-1.0, 0.5, 3.0]), 2.0).tolist()
    [1.0, 0.75, 0.0]
    """
    margins, gamma = jnp.asarray(margins), jnp.asarray(gamma)
    slope = 1 - margins / jnp.where(gamma <= 0, 1, gamma)
    return jnp.where(margins <= 0, 1, jnp.where(margins >= gamma, 0, slope))


@jax.jit
def log_normalizer(log_complexity: ArrayLike, n: ArrayLike, data_norm: ArrayLike) -> jax.Array:
    """`ln(R_A ||X|| / n)`, where `data_norm` is the Frobenius norm of all `n` training inputs."""
    return log_complexity + jnp.log(data_norm) - jnp.log(n)


@jax.jit
def normalized_margins(
    margins: ArrayLike, log_complexity: ArrayLike, n: ArrayLike, data_norm: ArrayLike
) -> jax.Array:
    """`margins / (R_A ||X|| / n)`. They grow like `sqrt(n)`, so compare them at equal `n`.

    On deep networks they can underflow float32: `Report.normalized_margins` is float64.
    """
    return jnp.exp(-log_normalizer(log_complexity, n, data_norm)) * margins


def certified_radii(margins: ArrayLike, log_lipschitz: ArrayLike) -> np.ndarray | jax.Array:
    """The l2 distance from each input within which its prediction stays right; 0 if it is wrong.

    NumPy arguments give float64 radii, and JAX arguments stay in JAX.
    """
    xp = namespace(margins, log_lipschitz)
    margins, log_lipschitz = (xp.asarray(x, dtype=float) for x in (margins, log_lipschitz))
    with np.errstate(all="ignore"):
        radii = margins * xp.exp(-log_lipschitz) / MARGIN_LIPSCHITZ
    return xp.where(margins <= 0, 0, radii)


def certified_accuracy(radii: ArrayLike, radius: ArrayLike) -> np.ndarray | jax.Array:
    """The share of examples certified beyond each `radius`. At radius 0 it is the accuracy."""
    xp = namespace(radii, radius)
    ordered = xp.sort(xp.nan_to_num(xp.ravel(xp.asarray(radii)), nan=0, posinf=np.inf))
    return 1 - xp.searchsorted(ordered, xp.asarray(radius), side="right") / ordered.size
