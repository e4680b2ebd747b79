"""What is done to the inputs: preprocessing, and replacing them by Gaussian noise.

Everything goes through the examples in blocks, so that float64 is used for the arithmetic without
a float64 copy of the data. Images then come out the same whether they were saved from 0 to 255 or
divided by 255.
"""

from collections.abc import Callable, Iterator

import numpy as np

Affine = tuple[np.ndarray | float, np.ndarray | float]  # What to subtract, and then to divide by.


def _blocks(x: np.ndarray, values: int = 2**16) -> Iterator[np.ndarray]:
    """Consecutive examples, flattened. They are views if `x` is contiguous."""
    rows = max(1, values // x[0].size)
    for start in range(0, len(x), rows):
        block = x[start : start + rows]
        yield block.reshape(len(block), -1)


def _standardize(x: np.ndarray) -> Affine:
    """Each channel's mean and standard deviation, repeated for every pixel."""
    channels = x.shape[-1]
    pixels = x[0].size // channels
    # Measured from one pixel, a constant channel is exactly 0, and a large offset costs no digits.
    origin = np.tile(x[0].reshape(-1, channels)[0].astype(np.float64), pixels)
    sums = np.zeros((2, x[0].size))
    for block in _blocks(x):
        block = block - origin
        sums += block.sum(axis=0), np.einsum("ij,ij->j", block, block)
    mean, square = sums.reshape(2, pixels, channels).mean(axis=1) / len(x)
    deviation = np.sqrt(square - mean**2)
    return origin + np.tile(mean, pixels), np.tile(np.where(deviation, deviation, 1), pixels)


def _scale(x: np.ndarray) -> Affine:
    return 0.0, max(-float(x.min()), float(x.max())) or 1.0


METHODS: dict[str, Callable[[np.ndarray], Affine]] = {
    "standardize": _standardize,
    "scale": _scale,
    "none": lambda x: (0.0, 1.0),
}


def preprocess(train: np.ndarray, test: np.ndarray, method: str) -> tuple[np.ndarray, np.ndarray]:
    """Float32 copies of both splits, under a map that is fitted to `train` alone."""
    try:
        with np.errstate(over="raise"):
            affine = METHODS[method](train)
            return _apply(affine, train), _apply(affine, test)
    except FloatingPointError:
        raise ValueError(
            f"with preprocess={method}, the inputs are too large for float32"
        ) from None


def _apply(affine: Affine, x: np.ndarray) -> np.ndarray:
    result = np.empty(x.shape, np.float32)
    for block, out in zip(_blocks(x), _blocks(result), strict=True):
        np.divide(np.subtract(block, affine[0], dtype=np.float64), affine[1], out=out)
    return result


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
