"""What is done to the inputs: preprocessing, and replacing them by Gaussian noise.

Everything goes through the examples in blocks, so that float64 is used for the arithmetic without
a float64 copy of the data. Images then come out the same whether they were saved from 0 to 255 or
divided by 255.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

_FITTED_NUMBER_BITS = 64
_WHITES = (1, 16, 255, 65535)  # Of masks, the embedded digits, and images of 8 and 16 bits.


class Affine(NamedTuple):
    """The map from stored inputs x to (x - shift) / scale.

    Attributes:
        shift: one number, or one for each channel.
        scale: likewise. It is positive.
        fitted_numbers: how many of those numbers were fitted to the training examples.
    """

    shift: np.ndarray | float
    scale: np.ndarray | float
    fitted_numbers: int

    @property
    def fitted_bits(self) -> int:
        """What a bound pays for having chosen this map after seeing the examples."""
        return _FITTED_NUMBER_BITS * self.fitted_numbers


def _blocks(x: np.ndarray, values: int = 2**16) -> Iterator[np.ndarray]:
    """Consecutive examples, flattened, about `values` numbers at a time.

    They are views if `x` is contiguous, so writing to them changes `x`.
    """
    rows = max(1, values // x[0].size)
    for start in range(0, len(x), rows):
        block = x[start : start + rows]
        yield block.reshape(len(block), -1)


def _for_each_pixel(per_channel: np.ndarray | float, x: np.ndarray) -> np.ndarray:
    """Repeats a value for each channel over one flattened example of `x`."""
    return np.broadcast_to(per_channel, x.shape[1:]).astype(np.float64).ravel()


def _standardize(x: np.ndarray) -> Affine:
    """Gives each channel mean 0 and variance 1. A constant channel is only shifted."""
    channels = x.shape[-1]
    # Measured from one pixel, a constant channel is exactly 0, and a large offset costs no digits.
    first_pixel = x[0].reshape(-1, channels)[0].astype(np.float64)
    origin = _for_each_pixel(first_pixel, x)
    sums = np.zeros((2, x[0].size))
    for block in _blocks(x):
        block = block - origin
        sums += block.sum(axis=0), np.einsum("ij,ij->j", block, block)
    mean, mean_square = sums.reshape(2, -1, channels).mean(axis=1) / len(x)
    deviation = np.sqrt(mean_square - mean**2)
    return Affine(first_pixel + mean, np.where(deviation == 0, 1, deviation), 2 * channels)


def _scale(x: np.ndarray) -> Affine:
    """Divides by the largest absolute value."""
    largest = max(-float(x.min()), float(x.max()))
    return Affine(0.0, largest if largest > 0 else 1.0, fitted_numbers=1)


METHODS: dict[str, Callable[[np.ndarray], Affine]] = {
    "standardize": _standardize,
    "scale": _scale,
    "none": lambda x: Affine(0.0, 1.0, fitted_numbers=0),
}


def preprocess(
    train: np.ndarray, test: np.ndarray, method: str
) -> tuple[np.ndarray, np.ndarray, Affine]:
    """Fits one of `METHODS` to `train` alone, and applies it to both splits.

    Returns:
        Float32 copies of `train` and `test`, and the map that made them.

    Raises:
        ValueError: a result is too large for float32.
    """
    try:
        with np.errstate(over="raise"):
            affine = METHODS[method](train)
            return _apply(affine, train), _apply(affine, test), affine
    except FloatingPointError:
        raise ValueError(
            f"with preprocess={method}, the inputs are too large for float32"
        ) from None


def _apply(affine: Affine, x: np.ndarray) -> np.ndarray:
    shift, scale = _for_each_pixel(affine.shift, x), _for_each_pixel(affine.scale, x)
    result = np.empty(x.shape, np.float32)
    for block, out in zip(_blocks(x), _blocks(result), strict=True):
        np.divide(np.subtract(block, shift, dtype=np.float64), scale, out=out)
    return result


def white_level(x: np.ndarray) -> int:
    """What to divide stored inputs by, for pixels that run from 0 to 1.

    It is 1 for all but images of whole numbers from 0 up: other data keeps its own units.

    Example:
        >>> white_level(np.full((2, 4, 4, 3), 200, np.uint8)), white_level(np.full((2, 4), 200))
        (255, 1)
    """
    if x.ndim != 4 or x.min() < 0:
        return 1
    if x.dtype.kind == "f" and any((block != np.round(block)).any() for block in _blocks(x)):
        return 1
    brightest = float(x.max())
    return next((white for white in _WHITES if brightest <= white), 1)


def replace_by_gaussians(train: np.ndarray, test: np.ndarray, rng: np.random.Generator) -> None:
    """Overwrites both splits with independent draws that have `train`'s mean and covariance."""
    mean = train.reshape(len(train), -1).mean(axis=0, dtype=np.float64)
    root = _covariance_root(train, mean)
    for x in train, test:
        for block in _blocks(x, 2**22):
            block[:] = rng.standard_normal((len(block), len(root)), np.float32) @ root + mean


def _covariance_root(x: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """A matrix R, no larger than `x`, with R^T R the covariance.

    It is continuous in `x`, unlike eigenvectors, so machines that round differently still draw
    the same examples.
    """
    n, size = len(x), len(mean)
    if n <= size:
        return (x.reshape(n, size) - mean.astype(np.float32)) * n**-0.5
    covariance = np.zeros((size, size))
    for block in _blocks(x, 2**23):
        block = block - mean
        covariance += block.T @ block
    # Cholesky needs a definite matrix; this much is below what float32 can tell.
    variances = covariance.diagonal()
    np.fill_diagonal(covariance, variances * (1 + 1e-9) + 1e-30)
    return (np.linalg.cholesky(covariance).T * n**-0.5).astype(np.float32)
