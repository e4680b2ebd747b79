"""Margins, their ramp loss, and their normalisation."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lipmargin.classification.arrays import as_argument
from lipmargin.numerics.log_space import namespace

MARGIN_LIPSCHITZ = math.sqrt(2)
"""The margin's Lipschitz constant, in l2, as a function of two logits or more."""


class LogitShape(NamedTuple):
    """What a model predicts for one example.

    Attributes:
        positions: The token axes, if each token has its own logits, and otherwise `()`.
        outputs: The number of logits at each position. A single logit decides between two classes.
    """

    positions: tuple[int, ...]
    outputs: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "LogitShape":
        """From the shape of a batch's logits: `(n,)`, `(n, outputs)` or `(n, *tokens, outputs)`."""
        return cls(tuple(shape[1:-1]), shape[-1] if len(shape) > 1 else 1)

    @property
    def classes(self) -> int:
        """The number of classes."""
        return max(self.outputs, 2)

    @property
    def margin_lipschitz(self) -> float:
        """The margin's Lipschitz constant as a function of the logits."""
        return 1.0 if self.outputs == 1 else MARGIN_LIPSCHITZ


def margins(logits: Any, labels: Any) -> jax.Array:
    """The label's logit minus the largest other logit, for each example or token.

    A margin of zero or less is an error. A single logit is the score of class 1, so its margin is
    the logit for label 1, and minus the logit for label 0 or -1.

    Args:
        logits: Shape `(..., classes)`, or `(..., 1)` or `(n,)` for a single logit.
        labels: Class indices of shape `(...)` or `(..., 1)`, as integers, booleans or whole floats,
            or one-hot rows of shape `(..., classes)`. Both arguments may be arrays of NumPy, JAX,
            pandas or PyTorch.

    Returns:
        Shape `(...)`, in float32 unless the logits are float64. It is NaN where a logit is NaN or
        the label names no class.

    Raises:
        ValueError: If the two shapes do not fit together.

    >>> margins(jnp.array([[3.0, 1.0], [0.0, 2.0]]), jnp.array([0, 0])).tolist()
    [2.0, -2.0]
    >>> margins(jnp.array([3.0, -4.0]), jnp.array([True, False])).tolist()
    [3.0, 4.0]
    """
    return _margins(as_argument(logits), as_argument(labels))


@jax.jit
def _margins(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits = logits if logits.dtype == jnp.float64 else logits.astype(jnp.float32)
    # A vector of logits with one label is one example, as under vmap. With many, it is a batch.
    if logits.ndim == 0 or (logits.ndim == 1 and labels.ndim > 0):
        logits = logits[..., None]
    indices = _class_indices(labels, logits.shape)
    if logits.shape[-1] == 1:
        sign = jnp.where(indices == 1, 1, jnp.where((indices == 0) | (indices == -1), -1, np.nan))
        return sign * logits[..., 0]

    # Masks stand in for indexing, which explicitly sharded logits would not allow.
    classes = jnp.arange(logits.shape[-1], dtype=indices.dtype)
    is_own = indices[..., None] == jnp.expand_dims(classes, range(indices.ndim))
    # On a CPU a maximum may pass over NaN, so the sum for the label's logit takes in any NaN.
    own = jnp.sum(jnp.where(is_own | jnp.isnan(logits), logits, 0), axis=-1)
    rival = jnp.max(jnp.where(is_own, -jnp.inf, logits), axis=-1)
    return jnp.where((indices >= 0) & (indices < len(classes)), own - rival, np.nan)


def _class_indices(labels: jax.Array, logits_shape: tuple[int, ...]) -> jax.Array:
    """Signed integers, one for each row of logits. What names no class is out of range."""
    rows, classes = logits_shape[:-1], max(logits_shape[-1], 2)
    if labels.shape == (*rows, classes):
        is_hot = labels.astype(jnp.float32) == 1
        is_one_hot = jnp.any(is_hot, axis=-1) & (jnp.count_nonzero(labels, axis=-1) == 1)
        return jnp.where(is_one_hot, jnp.argmax(is_hot, axis=-1), classes)
    if labels.shape == (*rows, 1):
        labels = labels[..., 0]
    if labels.shape != rows:
        raise ValueError(
            f"Logits of shape {logits_shape} need labels of shape {rows}, {(*rows, 1)} or, if "
            f"one-hot, {(*rows, classes)}, but the labels have shape {labels.shape}."
        )
    if jnp.issubdtype(labels.dtype, jnp.floating):
        return jnp.where(labels == jnp.round(labels), labels.astype(int), classes)
    return labels.astype(int)


@jax.jit
def ramp_loss(margins: ArrayLike, gamma: ArrayLike) -> jax.Array:
    """The ramp loss: 1 for a margin of 0 or less, 0 from `gamma` on, and linear in between.

    Args:
        margins: Of any shape.
        gamma: The margin at which the loss reaches 0. With `gamma <= 0` this is the 0-1 loss.

    Returns:
        One loss for each margin. A NaN margin gives NaN.

    >>> ramp_loss(jnp.array([-1.0, 0.5, 3.0]), 2.0).tolist()
    [1.0, 0.75, 0.0]
    """
    margins, gamma = jnp.asarray(margins), jnp.asarray(gamma)
    slope = 1 - margins / jnp.where(gamma <= 0, 1, gamma)
    return jnp.where(margins <= 0, 1, jnp.where(margins >= gamma, 0, slope))


@np.errstate(divide="ignore", invalid="ignore")
def log_normalizer(
    log_complexity: ArrayLike, n: ArrayLike, data_norm: ArrayLike
) -> np.ndarray | jax.Array:
    """`ln(R_A ||X|| / n)`, with the arguments of `normalized_margins`, in NumPy or in JAX."""
    xp = namespace(log_complexity, n, data_norm)
    return log_complexity + xp.log(data_norm) - xp.log(xp.asarray(n, dtype=float))


@jax.jit
def normalized_margins(
    margins: ArrayLike, log_complexity: ArrayLike, n: ArrayLike, data_norm: ArrayLike
) -> jax.Array:
    """The normalised margins of Bartlett, Foster and Telgarsky (2017), `margins / (R_A ||X|| / n)`.

    They grow like `sqrt(n)`, so compare them at equal `n`.

    Args:
        margins: Of any shape.
        log_complexity: ln R_A, as from `measure`.
        n: The number of training examples.
        data_norm: The Frobenius norm `||X||` of all of them.

    Returns:
        One value for each margin. On deep networks they can underflow float32, where
        `Report.normalized_margins` is float64.

    >>> round(float(normalized_margins(3.0, jnp.log(5.0), 100, 40.0)), 3)
    1.5
    """
    return jnp.exp(-log_normalizer(log_complexity, n, data_norm)) * margins
