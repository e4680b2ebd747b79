"""A SAME convolution, a bias, 2x2 max pooling and a ReLU, with a fast training path for CPUs.

XLA's CPU convolutions run at half the speed of its matrix products, and its gradient of pooling
is slower still. So on a CPU both passes of `fast_conv_pool` are written as matrix products, in
loops that keep their operands in the cache: over rows of patches where the input has few
channels, and over frequencies, for a fifth of the arithmetic, where it has many.

The batch is never the axis looped over, and leads any axes that it is merged with, so that a
sharded batch stays sharded.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lipmargin.numerics.backend import by_platform

# What the backward pass needs: the images, the kernel, the bias and each window's winning corner.
Residuals = tuple[Array, Array, Array | None, Array]
Gradients = tuple[Array, Array, Array | None]  # Of the images, the kernel and the bias.

_CORNERS = np.arange(4, dtype=np.int8)
_INACTIVE = 4  # In place of a winning corner, where the ReLU passes no gradient.


def _conv(x: Array, kernel: Array) -> Array:
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def conv_pool(x: Array, kernel: Array, bias: Array | None) -> Array:
    """The block's definition, which the faster forms below agree with.

    Args:
        x: images, (n, height, width, channels).
        kernel: (size, size, channels, features).
        bias: (features,), or None.

    Returns:
        (n, height // 2, width // 2, features). An odd last row or column is dropped.
    """
    y = _biased(_conv(x, kernel), bias)
    n, h, w, c = y.shape
    windows = y[:, : h - h % 2, : w - w % 2].reshape(n, h // 2, 2, w // 2, 2, c)
    return jax.nn.relu(windows.max((2, 4)))  # After pooling, the ReLU has a quarter of the work.


def inference_conv_pool(x: Array, kernel: Array, bias: Array | None) -> Array:
    """`conv_pool` for inference, in plain operations that the library can read.

    A CPU fuses this pooling with the convolution, which makes it faster, but its gradient is slow.
    """
    return jax.nn.relu(nn.max_pool(_biased(_conv(x, kernel), bias), (2, 2), (2, 2)))


def fast_conv_pool(x: Array, kernel: Array, bias: Array | None) -> Array:
    """`conv_pool` for a square kernel of odd size, for use under reverse-mode differentiation."""
    _, h, w, channels = x.shape
    few_channels = channels < 8
    # The fast forms need whole windows, and a Fourier transform costs more a pixel as images grow.
    if h % 2 or w % 2 or not (few_channels or max(h, w) <= 64):
        return conv_pool(x, kernel, bias)
    if x.dtype != jnp.float32:  # The transforms would magnify half precision's rounding.
        return conv_pool(x, kernel, bias)
    on_cpu = _by_patches if few_channels else _by_frequencies
    return by_platform(x, kernel, bias, cpu=on_cpu, accelerator=conv_pool)


def _biased(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)


def _pool(corners: list[Array], bias: Array | None) -> tuple[Array, Array]:
    """The block's output from each window's four corners, and the first corner that attains it."""
    a, b, c, d = corners
    top = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    winner = jnp.where(a == top, 0, jnp.where(b == top, 1, jnp.where(c == top, 2, 3)))
    top = _biased(top, bias)
    return jnp.maximum(top, 0), jnp.where(top > 0, winner, _INACTIVE).astype(jnp.int8)


def _bias_gradient(grad: Array, winner: Array, bias: Array | None) -> Array | None:
    return None if bias is None else grad.sum((0, 1, 2), where=winner != _INACTIVE)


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


def _patches(x: Array, size: int) -> Callable[[Array], Array]:
    """A function from a row of windows to its patches: (batch * column, patch)."""
    n, _, w, c = x.shape
    pad, pixels = (size // 2, size // 2), (size + 1) * c
    rows = jnp.pad(x, ((0, 0), pad, pad, (0, 0))).reshape(n, -1, (w + size - 1) * c)

    def strip(column: Array) -> Array:
        """The image's full height at one column of windows. Each patch is one slice of it."""
        return lax.dynamic_slice_in_dim(rows, 2 * column * c, pixels, axis=2).reshape(n, -1)

    strips = jax.vmap(strip, out_axes=1)(jnp.arange(w // 2)).reshape(n * (w // 2), -1)
    return lambda row: lax.dynamic_slice_in_dim(strips, 2 * row * pixels, (size + 1) * pixels, 1)


def _patches_forward(x: Array, kernel: Array, bias: Array | None) -> tuple[Array, Residuals]:
    n, h, w, _ = x.shape
    patches, matrix = _patches(x, len(kernel)), _shifted_kernels(kernel)

    def pooled_row(row: Array) -> tuple[Array, Array]:
        y = (patches(row) @ matrix).reshape(n, w // 2, 4, -1)
        return _pool([y[:, :, corner] for corner in range(4)], bias)

    pooled, winner = lax.map(pooled_row, jnp.arange(h // 2))
    return pooled.swapaxes(0, 1), (x, kernel, bias, winner)


def _patches_backward(residuals: Residuals, grad: Array) -> Gradients:
    x, kernel, bias, winner = residuals
    patches, grad = _patches(x, len(kernel)), grad.swapaxes(0, 1)

    def add_row(row: Array, total: Array) -> Array:
        won = winner[row][:, :, None] == _CORNERS.reshape(1, 1, 4, 1)
        corners = jnp.where(won, grad[row][:, :, None], 0)
        return total + patches(row).T @ corners.reshape(-1, total.shape[1])

    total = lax.fori_loop(0, len(grad), add_row, jnp.zeros_like(_shifted_kernels(kernel)))
    (d_kernel,) = jax.linear_transpose(_shifted_kernels, kernel)(total)
    # Training never asks for the gradient of the images, so this is compiled away.
    unpooled = _unpool(grad.swapaxes(1, 2), winner.swapaxes(1, 2)).transpose(2, 0, 1, 3)
    (d_x,) = jax.linear_transpose(lambda x: _conv(x, kernel), x)(unpooled)
    return d_x, d_kernel, _bias_gradient(grad, winner, bias)


_by_patches = jax.custom_vjp(conv_pool)
_by_patches.defvjp(_patches_forward, _patches_backward)


# Many channels. The sum over pixels of grad * conv(x, kernel) is, by the convolution theorem, the
# real part of a sum over frequencies of products X K G, and each of those is three real products:
#
#     Re(X K G) = 4/3 * sum over the cube roots of unity r of Re(r X) Re(r K) Re(r G).
#
# The convolution and its two gradients are the derivatives of this one sum by its three factors.


class _Transform(NamedTuple):
    """A Fourier transform of (height, width, ...) to the numbers Re(r X), in two stages.

    `split` transforms the height. `expand` then transforms the width of one of the resulting
    frequencies, so that a loop needs only one in memory. `merge` and `reduce` are their transposes.

    Attributes:
        down: (frequency, real or imaginary part, height).
        across: (frequency of width * root, real or imaginary part, width).
    """

    down: np.ndarray
    across: np.ndarray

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
    margin = 2 * math.ceil(size // 2 / 2)  # The kernel's reach, rounded up to keep periods even.
    periods = (h + margin, w + margin)
    rows, columns, taps = np.arange(h), np.arange(w), size // 2 - np.arange(size)
    return (
        _transform(rows, columns, periods),
        _transform(taps, taps, periods),
        _transform(-rows, -columns, periods),
    )


def _frequencies_forward(x: Array, kernel: Array, bias: Array | None) -> tuple[Array, Residuals]:
    t_x, t_kernel, t_y = _transforms(x.shape[1], x.shape[2], len(kernel))
    x = x.transpose(1, 2, 0, 3)

    def multiply(parts: tuple[Array, Array]) -> Array:
        return t_y.reduce(t_x.expand(parts[0]) @ t_kernel.expand(parts[1]))

    y = t_y.merge(lax.map(multiply, (t_x.split(x), t_kernel.split(kernel))))
    pooled, winner = _pool([y[i::2, j::2] for i in (0, 1) for j in (0, 1)], bias)
    return pooled.transpose(2, 0, 1, 3), (x, kernel, bias, winner)


def _frequencies_backward(residuals: Residuals, grad: Array) -> Gradients:
    x, kernel, bias, winner = residuals
    t_x, t_kernel, t_y = _transforms(x.shape[0], x.shape[1], len(kernel))
    grad = grad.transpose(1, 2, 0, 3)
    grads, d_bias = t_y.split(_unpool(grad, winner)), _bias_gradient(grad, winner, bias)

    def step(carry: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        # Each frequency of x is overwritten by its gradient to save memory, because scratch memory
        # beyond 32 MB is paged in anew at every training step. The next frequency is read one turn
        # early: a read and a write of the same entry in one turn would make XLA copy the array.
        xs, part = carry
        x, kernel, grad = t_x.expand(part), t_kernel.expand(kernels[i]), t_y.expand(grads[i])
        xs = xs.at[i].set(t_x.reduce(jnp.einsum("fno,fco->fnc", grad, kernel)))
        return (xs, xs[(i + 1) % len(xs)]), t_kernel.reduce(jnp.einsum("fnc,fno->fco", x, grad))

    xs, kernels = t_x.split(x), t_kernel.split(kernel)
    (d_x, _), d_kernel = lax.scan(step, (xs, xs[0]), jnp.arange(len(xs)))
    return t_x.merge(d_x).transpose(2, 0, 1, 3), t_kernel.merge(d_kernel), d_bias


_by_frequencies = jax.custom_vjp(conv_pool)
_by_frequencies.defvjp(_frequencies_forward, _frequencies_backward)
