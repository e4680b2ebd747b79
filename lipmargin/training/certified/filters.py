"""Filters and resampling matrices that come from formulas, and so depend on no data."""

import jax
import jax.numpy as jnp
import numpy as np

Fixed = dict[str, jax.Array]
"""A front's constants, by name."""


def gabor(size: int, deviation: float, frequency: float, orientations: int) -> np.ndarray:
    """Complex Gabor filters of zero mean and unit norm, `(size, size, 1, orientations)`.

    The imaginary parts respond to edges and the real parts to lines. The first filter's wave runs
    from left to right, and the others turn from there through half a circle.
    """
    offsets = np.arange(size) - (size - 1) / 2
    y, x = offsets[:, None, None, None], offsets[None, :, None, None]
    angles = np.pi * np.arange(orientations) / orientations
    envelope = np.exp(-(x**2 + y**2) / (2 * deviation**2))
    waves = envelope * np.exp(1j * frequency * (x * np.cos(angles) + y * np.sin(angles)))
    waves -= envelope * waves.sum(axis=(0, 1)) / envelope.sum()
    return waves / np.sqrt(np.sum(np.abs(waves) ** 2, axis=(0, 1)))


def resampling(before: int, after: int, width: float = 0.5) -> np.ndarray:
    """The `(before, after)` matrix that takes Gaussian averages around evenly spaced centres.

    Their deviation is `width` times the coarser of the two spacings.
    """
    centres = (np.arange(after) + 0.5) * before / after - 0.5
    distances = (np.arange(before)[:, None] - centres) / (width * max(before / after, 1))
    weights = np.exp(-(distances**2) / 2)
    return weights / weights.sum(axis=0)


def cosines(size: int, count: int) -> np.ndarray:
    """The first `count` vectors of the orthonormal cosine basis, as columns."""
    frequencies = np.arange(count)
    basis = np.cos(np.pi * np.outer(np.arange(size) + 0.5, frequencies) / size)
    return basis * np.sqrt(np.where(frequencies == 0, 1, 2) / size)


def along_sides(x: jax.Array, matrix: jax.Array, across: jax.Array | None = None) -> jax.Array:
    """Applies a matrix down the columns of NHWC images, and the same or another along the rows."""
    return jnp.einsum("nhwc,hi,wj->nijc", x, matrix, matrix if across is None else across)


def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """A convolution of NHWC images with zero padding."""
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)
