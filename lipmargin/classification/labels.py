"""Labels in the forms that people keep them in. The trainer and `analyze` read them alike."""

from typing import Any

import numpy as np

from lipmargin.classification.arrays import to_numpy

PADDING = -1
"""The label of a token, or of a row of a batch, that does not count."""


def read_labels(labels: Any, *, name: str = "labels", token_axes: int = 0) -> np.ndarray:
    """Labels in any usual form, as whole numbers or class names.

    Args:
        labels: A NumPy, JAX, pandas or PyTorch array, or a list. It holds integers, booleans, whole
            floats or strings, with shape `(n,)` or `(n, 1)`, or is one-hot, `(n, classes)`.
        name: What to call the array in an error message.
        token_axes: How many axes follow `n` when each token has a label. A token's one-hot row
            may then be all zeros, which gives `PADDING`.

    Returns:
        An array of `int64` or `str`, of shape `(n,)` or `(n, *tokens)`.

    Raises:
        ValueError: If a label is NaN or a fraction, or the shape fits none of the forms.

    >>> read_labels([[0, 1], [1, 0]]).tolist(), read_labels([[2.0], [0.0]]).tolist()
    ([1, 0], [2, 0])
    """
    y, axes = to_numpy(labels), 1 + token_axes
    is_text = y.dtype.kind in "US"
    if not (is_text or np.can_cast(y.dtype, np.float64, "same_kind")):
        raise ValueError(f"{name} must hold whole numbers or class names, not {y.dtype}")
    if y.ndim < axes:
        owner = "token" if token_axes else "example"
        raise ValueError(f"{name} has shape {y.shape}, but each {owner} needs a label")
    is_float = not is_text and y.dtype.kind not in "biu"
    if is_float:
        _check_finite(y, name)
    if any(size != 1 for size in y.shape[axes:]):
        return _from_one_hot(y, name, token_axes)
    y = y.reshape(y.shape[:axes])
    if is_float and (fractions := y[y != np.round(y)]).size:
        raise ValueError(
            f"{name} holds {float(fractions[0]):g}, but class labels are whole numbers"
        )
    return y.astype(str if is_text else np.int64)


def _check_finite(y: np.ndarray, name: str) -> None:
    bad = np.unique(np.nonzero(~np.isfinite(y))[0])
    if bad.size:
        raise ValueError(
            f"{name} has NaN or infinity in {len(bad)} of its examples, first at index {bad[0]};"
            " drop those examples or fill in the values"
        )


def _from_one_hot(y: np.ndarray, name: str, token_axes: int) -> np.ndarray:
    is_hot = y == 1
    counts = is_hot.sum(axis=-1)
    allowed_counts = (0, 1) if token_axes else (1,)
    if not (
        y.ndim == 2 + token_axes
        and (is_hot | (y == 0)).all()
        and np.isin(counts, allowed_counts).all()
    ):
        raise ValueError(
            f"{name} has shape {y.shape} but is not one-hot; each example needs exactly one class"
        )
    return np.where(counts == 0, PADDING, is_hot.argmax(axis=-1))
