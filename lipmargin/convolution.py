"""A convolution of one flat example with a `(*taps, inputs, units)` kernel, and its adjoint.

It is a matrix product with patches, except where another form is several times faster.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_HIGHEST = lax.Precision.HIGHEST
_MOST_SLICED_TAPS = 11


class Axis(NamedTuple):
    """One spatial axis of a convolution."""

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int, int] = (0, 0, 0)
    """Zeros before, after and between the inputs."""
    gather: tuple[int, ...] | None = None
    """The input that each position holds before that padding, or -1 for a zero."""

    @property
    def outputs(self) -> int:
        low, high, between = self.padding
        held = self.size if self.gather is None else len(self.gather)
        length = low + high + (held - 1) * (between + 1) + 1
        return len(range(0, length - (self.taps - 1) * self.dilation, self.stride))

    def _windows(self) -> np.ndarray:
        """The position in the padded line that each output reads with each tap."""
        return self.stride * np.arange(self.outputs)[:, None] + self.dilation * np.arange(self.taps)

    def reads(self) -> np.ndarray:
        """The input that each output reads with each tap, or -1 for a zero."""
        held = np.arange(self.size) if self.gather is None else np.array(self.gather)
        index, gap = np.divmod(self._windows() - self.padding[0], self.padding[2] + 1)
        inside = (gap == 0) & (index >= 0) & (index < len(held))
        return np.where(inside, held[np.where(inside, index, 0)], -1)

    def row_kinds(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct ways that outputs read the input, and how many outputs read it in each.

        `merge[kind, i, j]` is 1 where tap j reads an input, and tap i is the first to read it.
        """
        reads = self.reads()
        first = np.full(reads.shape, -1)
        for tap in reversed(range(self.taps)):
            first[(reads == reads[:, tap, None]) & (reads >= 0)] = tap
        kinds, counts = np.unique(first, axis=0, return_counts=True)
        merge = kinds[:, None, :] == np.arange(self.taps)[:, None]
        return merge.astype(np.float32), counts

    def rereads(self) -> int:
        """The most times that one tap reads one input."""
        return max(int(np.bincount(tap[tap >= 0]).max(initial=1)) for tap in self.reads().T)

    def by_tap(self, x: jax.Array, axis: int) -> list[jax.Array]:
        """For each tap, what it reads at all outputs along `axis`."""
        line, windows = self._padded(x, axis), self._windows()
        ends = zip(windows[0], windows[-1] + 1, strict=True)
        return [lax.slice_in_dim(line, first, last, self.stride, axis) for first, last in ends]

    def patches(self, x: jax.Array, axis: int) -> jax.Array:
        """What each output along `axis` reads, with the taps joined to the last axis."""
        if self.taps <= _MOST_SLICED_TAPS:
            return jnp.concatenate(self.by_tap(x, axis), axis=-1)
        x = jnp.take(self._padded(x, axis), self._windows(), axis=axis, mode="clip")
        x = jnp.moveaxis(x, axis + 1, -2)
        return x.reshape(*x.shape[:-2], -1)

    def gathered(self, x: jax.Array, axis: int) -> jax.Array:
        if self.gather is None:
            return x
        index = np.array(self.gather)
        return jnp.take(x, np.where(index < 0, self.size, index), axis=axis, fill_value=0)

    def _padded(self, x: jax.Array, axis: int) -> jax.Array:
        padding = [self.padding if a == axis else (0, 0, 0) for a in range(x.ndim)]
        return lax.pad(self.gathered(x, axis), jnp.float32(0), padding)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _by_patches(axes: Sequence[Axis], kernel: jax.Array, image: jax.Array) -> jax.Array:
    rows, matrix = _patches(axes, image), kernel.reshape(-1, kernel.shape[-1])
    if axes:
        return jnp.dot(rows.reshape(-1, len(matrix)), matrix, precision=_HIGHEST)
    if on_cpu() and jax.__version_info__ >= (0, 12):  # Its `dot` is ten times slower on a vector.
        return jnp.sum(rows[:, None] * matrix, axis=0)
    return jnp.dot(rows, matrix, precision=_HIGHEST)


def _patches(axes: Sequence[Axis], image: jax.Array) -> jax.Array:
    for position, axis in reversed(list(enumerate(axes))):
        image = axis.patches(image, position)
    return image


def _by_groups(axes: Sequence[Axis], groups: int, kernel: jax.Array, image: jax.Array) -> jax.Array:
    kernel, image = (x.reshape(*x.shape[:-1], groups, -1) for x in (kernel, image))
    first = (jnp.moveaxis(x, -2, 0) for x in (kernel, image))
    return jnp.moveaxis(jax.vmap(functools.partial(_by_patches, axes))(*first), 0, -2)


def _depthwise(axes: Sequence[Axis], kernel: jax.Array, image: jax.Array) -> jax.Array:
    units = kernel.shape[-1]
    shifted = [jnp.repeat(image, units // image.shape[-1], axis=-1)]
    for position, axis in enumerate(axes):
        shifted = [part for whole in shifted for part in axis.by_tap(whole, position)]
    taps = kernel.reshape(-1, *(1,) * len(axes), units)
    return functools.reduce(jnp.add, map(jnp.multiply, shifted, taps))


# XLA's own convolution is fast on a CPU in one or two dimensions, with channels last and no stride.
# So it takes the last two axes, and the others become a batch of patches.


def _is_native(axes: Sequence[Axis], groups: int, kernel: jax.Array) -> bool:
    plain = all(axis.stride == 1 and axis.padding[2] == 0 for axis in axes[-2:])
    wide = groups == 1 and min(kernel.shape[-2:]) >= 12
    return on_cpu() and plain and wide and math.prod(axis.outputs for axis in axes) >= 256


def _planes(axes: Sequence[Axis], x: jax.Array) -> jax.Array:
    image = _patches(axes[:-2], _as_image(axes, x))
    for position, axis in list(enumerate(axes))[-2:]:
        image = axis.gathered(image, position)
    return image.reshape(-1, *image.shape[len(axes[:-2]) :])


def _plane_kernel(axes: Sequence[Axis], kernel: jax.Array) -> jax.Array:
    taps = [axis.taps for axis in axes[-2:]]
    kernel = jnp.moveaxis(kernel.reshape(-1, *taps, *kernel.shape[-2:]), 0, len(taps))
    return kernel.reshape(*taps, -1, kernel.shape[-1])


def _native(axes: Sequence[Axis], kernel: jax.Array, planes: jax.Array, padding: list) -> jax.Array:
    space = "HW"[: len(padding)]
    return lax.conv_general_dilated(
        planes,
        kernel,
        window_strides=[1] * len(padding),
        padding=padding,
        rhs_dilation=[axis.dilation for axis in axes[-2:]],
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        precision=_HIGHEST,
    )


def _as_image(axes: Sequence[Axis], x: jax.Array) -> jax.Array:
    return x.reshape(*(axis.size for axis in axes), -1)


def apply(axes: Sequence[Axis], groups: int, kernel: jax.Array, x: jax.Array) -> jax.Array:
    if _is_native(axes, groups, kernel):
        padding = [axis.padding[:2] for axis in axes[-2:]]
        return _native(axes, _plane_kernel(axes, kernel), _planes(axes, x), padding).ravel()
    image = _as_image(axes, x)
    if groups == 1:
        return _by_patches(axes, kernel, image).ravel()
    if kernel.shape[-2] == 1 and math.prod(kernel.shape[:-2]) <= _MOST_SLICED_TAPS**2:
        return _depthwise(axes, kernel, image).ravel()
    return _by_groups(axes, groups, kernel, image).ravel()


def adjoint(axes: Sequence[Axis], groups: int, kernel: jax.Array, y: jax.Array) -> jax.Array:
    size = math.prod(axis.size for axis in axes) * kernel.shape[-2] * groups
    like = jnp.zeros_like(y, shape=size)
    if not _is_native(axes, groups, kernel):
        return jax.linear_transpose(functools.partial(apply, axes, groups, kernel), like)(y)[0]
    # JAX's own transpose has another layout, which is many times slower inside a loop.
    last = axes[-2:]
    flipped = jnp.flip(_plane_kernel(axes, kernel), range(len(last))).swapaxes(-1, -2)
    padding = [tuple((a.taps - 1) * a.dilation - p for p in a.padding[:2]) for a in last]
    outputs = y.reshape(-1, *(axis.outputs for axis in last), kernel.shape[-1])
    planes = _native(axes, flipped, outputs, padding)
    return jax.linear_transpose(functools.partial(_planes, axes), like)(planes)[0]
