"""The gaps between the labels' logits and all others, in NumPy or in JAX."""

from typing import TypeVar

import jax
import numpy as np

from lipmargin.numerics.log_space import namespace

Array = TypeVar("Array", np.ndarray, jax.Array)


class Contest:
    """The labels of some examples against their rivals.

    Args:
        logits_per_position: The number of logits at each position.
        labels: Class indices, `(examples, *tokens)`. Negative ones do not count.
    """

    def __init__(self, logits_per_position: int, labels: np.ndarray | jax.Array) -> None:
        self._outputs, self._xp = logits_per_position, namespace(labels)
        self._labels = labels.reshape(len(labels), -1, 1)
        self._is_own = (
            self._labels == np.arange(max(logits_per_position, 2), dtype=np.int32)[None, None]
        )

    def gaps(self, outputs: Array) -> Array:
        """One for each position and class: infinite for the label itself, and for padding."""
        xp, logits = self._xp, outputs.reshape(len(outputs), -1, self._outputs)
        if self._outputs == 1:  # A single logit is the score of class 1, against 0 for class 0.
            logits = xp.concatenate([xp.zeros_like(logits), logits], axis=-1)
        gaps = xp.take_along_axis(logits, xp.maximum(self._labels, 0), axis=-1) - logits
        return xp.where((self._labels < 0) | self._is_own, np.inf, gaps).reshape(len(outputs), -1)

    def cotangents(self, chosen: Array) -> Array:
        """The derivative, in the outputs, of one of each example's gaps. Padding has none."""
        xp, shape = self._xp, self._is_own.shape
        is_rival = (chosen[:, None] == xp.arange(shape[1] * shape[2])[None]).reshape(shape)
        counts = is_rival.any(axis=-1, keepdims=True) & (self._labels >= 0)
        derivative = xp.where(counts, self._is_own.astype("f") - is_rival.astype("f"), 0)
        return derivative[..., -self._outputs :].reshape(len(chosen), -1)
