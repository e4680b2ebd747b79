"""A SAME convolution followed by 2x2 max pooling, with a fast training path for CPUs.

XLA's CPU convolutions run at half the speed of its matrix products, and its gradient of pooling
is slower still. So on a CPU both passes of `fast_conv_pool` are written as matrix products, in
loops that keep their operands in the cache: over rows of patches where the input has few
channels, and over frequencies, for a fifth of the arithmetic, where it has many.

Inside those loops the spatial axes come first, (height, width, batch, channels), and the batch
is never the axis looped over, so that a sharded batch stays sharded.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Residuals = tuple[Array, Array, Array]


def conv(x: Array, kernel: Array) -> Array:
    """The SAME convolution of NHWC images with an HWIO kernel."""
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def max_pool(x: Array) -> Array:
    """The maximum of each 2x2 window. An odd last row or column is dropped."""
    n, h, w, c = x.shape
    return x[:, : h - h % 2, : w - w % 2].reshape(n, h // 2, 2, w // 2, 2, c).max((2, 4))


def conv_pool(x: Array, kernel: Array) -> Array:
    """The definition, which the fast paths compute up to rounding."""
    return max_pool(conv(x, kernel))


def fast_conv_pool(x: Array, kernel: Array) -> Array:
    """`conv_pool` for a square kernel of odd size, for use under reverse-mode differentiation."""
    _, h, w, channels = x.shape
    few_channels = channels < 8
    # A transform costs more per pixel as images grow, and saves nothing on the smallest.
    if h % 2 or w % 2 or not (few_channels or 6 <= max(h, w) <= 64):
        return conv_pool(x, kernel)
    on_cpu = _by_patches if few_channels else _by_frequencies
    return lax.platform_dependent(x, kernel, cpu=on_cpu, default=conv_pool)


def _largest(corners: list[Array]) -> tuple[Array, Array]:
    """The maximum over a window's four corners, and the first corner that attains it."""
    a, b, c, d = corners
    top = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    winner = jnp.where(a == top, 0, jnp.where(b == top, 1, jnp.where(c == top, 2, 3)))
    return top, winner.astype(jnp.int8)


_CORNERS = np.arange(4, dtype=np.int8)


def _unpool(grad: Array, winner: Array) -> Array:
    """Sends each window's gradient to its winning corner, on axes (height, width, ...)."""
    h, w, *rest = grad.shape
    won = winner[:, None, :, None] == _CORNERS.reshape(1, 2, 1, 2, 1, 1)
    return jnp.where(won, grad[:, None, :, None], 0).reshape(2 * h, 2 * w, *rest)


# Few channels. The four outputs in a pooling window all read one patch of (size + 1)^2 pixels,
# so one product of the patches with four shifted kernels gives a whole row of windows.


def _shifted_kernels(kernel: Array) -> Array:
    """The matrix from a patch to the four corners of its window: (patch, corner * out)."""
    shifted = [
        jnp.pad(kernel, ((i, 1 - i), (j, 1 - j), (0, 0), (0, 0))) for i in (0, 1) for j in (0, 1)
    ]
    return jnp.stack(shifted, 3).reshape(-1, 4 * kernel.shape[-1])


def _strips(x: Array, size: int) -> Array:
    """For each image and column of windows, its strip of pixels: (batch, column, row, pixels)."""
    n, _, w, c = x.shape
    pad = (size // 2, size // 2)
    rows = jnp.pad(x, ((0, 0), pad, pad, (0, 0))).reshape(n, -1, (w + size - 1) * c)

    def strip(column: Array) -> Array:
        return lax.dynamic_slice_in_dim(rows, 2 * column * c, (size + 1) * c, axis=2)

    return jax.vmap(strip, out_axes=1)(jnp.arange(w // 2))


def _patches(strips: Array, row: Array, size: int) -> Array:
    """The patches of one row of windows: (batch * column, patch)."""
    n, columns, _, pixels = strips.shape
    flat = strips.reshape(n * columns, -1)
    return lax.dynamic_slice_in_dim(flat, 2 * row * pixels, (size + 1) * pixels, axis=1)


def _patches_forward(x: Array, kernel: Array) -> tuple[Array, Residuals]:
    n, h, w, _ = x.shape
    strips, matrix = _strips(x, len(kernel)), _shifted_kernels(kernel)

    def pooled_row(row: Array) -> tuple[Array, Array]:
        y = (_patches(strips, row, len(kernel)) @ matrix).reshape(n, w // 2, 4, -1)
        return _largest([y[:, :, corner] for corner in range(4)])

    pooled, winner = lax.map(pooled_row, jnp.arange(h // 2))
    return pooled.swapaxes(0, 1), (x, kernel, winner)


def _patches_backward(residuals: Residuals, grad: Array) -> tuple[Array, Array]:
    x, kernel, winner = residuals
    strips, grad = _strips(x, len(kernel)), grad.swapaxes(0, 1)

    def add_row(row: Array, total: Array) -> Array:
        patches = _patches(strips, row, len(kernel))
        won = winner[row][:, :, None] == _CORNERS.reshape(1, 1, 4, 1)
        return total + patches.T @ jnp.where(won, grad[row][:, :, None], 0).reshape(
            len(patches), -1
        )

    total = lax.fori_loop(0, len(grad), add_row, jnp.zeros_like(_shifted_kernels(kernel)))
    (d_kernel,) = jax.linear_transpose(_shifted_kernels, kernel)(total)
    # Training never asks for the gradient of the images, so this is compiled away.
    unpooled = _unpool(grad.swapaxes(1, 2), winner.swapaxes(1, 2)).transpose(2, 0, 1, 3)
    (d_x,) = jax.linear_transpose(lambda x: conv(x, kernel), x)(unpooled)
    return d_x, d_kernel


_by_patches = jax.custom_vjp(conv_pool)
_by_patches.defvjp(_patches_forward, _patches_backward)


# Many channels. The sum over pixels of grad * conv(x, kernel) is, by the convolution theorem, the
# real part of a sum over frequencies of products X K G, and each of those is three real products:
#
#     Re(X K G) = 4/3 * sum over the cube roots of unity r of Re(r X) Re(r K) Re(r G).
#
# The convolution and its two gradients are the derivatives of this one sum by its three factors.


class _Transform(NamedTuple):
    """Takes (height, width, ...) to the numbers Re(r X), one frequency of height at a time."""

    down: np.ndarray  # (frequency, real or imaginary part, height)
    across: np.ndarray  # (frequency of width * root, real or imaginary part, width)

    def split(self, x: Array) -> Array:
        return _contract(self.down, x, 1)

    def merge(self, parts: Array) -> Array:
        return _contract(self.down.transpose(2, 0, 1), parts, 2)

    def expand(self, part: Array) -> Array:
        return _contract(self.across, part, 2)

    def reduce(self, products: Array) -> Array:
        return _contract(self.across.transpose(1, 2, 0), products, 1)


def _contract(matrix: np.ndarray, x: Array, axes: int) -> Array:
    return jnp.tensordot(jnp.asarray(matrix, x.dtype), x, axes)


def _transform(rows: np.ndarray, columns: np.ndarray, periods: tuple[int, int]) -> _Transform:
    """The transform of an array whose entries lie at the given positions."""

    def waves(positions: np.ndarray, period: int) -> np.ndarray:
        # Half-integer frequencies all come in conjugate pairs: none is a special case.
        return np.exp(2j * np.pi * np.outer(np.arange(period) + 0.5, positions) / period)

    down = waves(rows, periods[0])[: periods[0] // 2]
    roots = np.exp(2j * np.pi * np.arange(3) / 3)
    scale = np.cbrt(2 * 4 / 3 / np.prod(periods))  # 2 for the conjugates left out of `down`
    across = scale * np.kron(waves(columns, periods[1]), roots[:, None])
    return _Transform(np.stack([down.real, down.imag], 1), np.stack([across.real, -across.imag], 1))


def _transforms(h: int, w: int, size: int) -> tuple[_Transform, _Transform, _Transform]:
    """Those of the input, the kernel and the output, with periods too long to wrap around."""
    margin = size // 2 + size // 2 % 2
    periods = (h + margin, w + margin)
    rows, columns, taps = np.arange(h), np.arange(w), size // 2 - np.arange(size)
    return (
        _transform(rows, columns, periods),
        _transform(taps, taps, periods),
        _transform(-rows, -columns, periods),
    )


def _frequencies_forward(x: Array, kernel: Array) -> tuple[Array, Residuals]:
    t_x, t_kernel, t_y = _transforms(x.shape[1], x.shape[2], len(kernel))
    x = x.transpose(1, 2, 0, 3)

    def multiply(parts: tuple[Array, Array]) -> Array:
        return t_y.reduce(t_x.expand(parts[0]) @ t_kernel.expand(parts[1]))

    y = t_y.merge(lax.map(multiply, (t_x.split(x), t_kernel.split(kernel))))
    pooled, winner = _largest([y[i::2, j::2] for i in (0, 1) for j in (0, 1)])
    return pooled.transpose(2, 0, 1, 3), (x, kernel, winner)


def _frequencies_backward(residuals: Residuals, grad: Array) -> tuple[Array, Array]:
    x, kernel, winner = residuals
    t_x, t_kernel, t_y = _transforms(x.shape[0], x.shape[1], len(kernel))
    grad = _unpool(grad.transpose(1, 2, 0, 3), winner)

    def multiply(parts: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        x, kernel, grad = t_x.expand(parts[0]), t_kernel.expand(parts[1]), t_y.expand(parts[2])
        return (
            t_x.reduce(jnp.einsum("fno,fco->fnc", grad, kernel)),
            t_kernel.reduce(jnp.einsum("fnc,fno->fco", x, grad)),
        )

    d_x, d_kernel = lax.map(multiply, (t_x.split(x), t_kernel.split(kernel), t_y.split(grad)))
    return t_x.merge(d_x).transpose(2, 0, 1, 3), t_kernel.merge(d_kernel)


_by_frequencies = jax.custom_vjp(conv_pool)
_by_frequencies.defvjp(_frequencies_forward, _frequencies_backward)
