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
    def _reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def _span(self) -> int:
        """From the first position that is held to the last, with the zeros between them."""
        held = self.size if self.gather is None else len(self.gather)
        return (held - 1) * (self.padding[2] + 1)

    @property
    def outputs(self) -> int:
        return len(range(0, sum(self.padding[:2]) + self._span + 1 - self._reach, self.stride))

    def transposed(self) -> "Axis":
        """The adjoint's axis, for the flipped kernel. It leads back to the `gathered` input."""
        low, _, between = self.padding
        high = self._span + low - (self.outputs - 1) * self.stride
        padding = self._reach - low, high, self.stride - 1
        return Axis(self.outputs, self.taps, between + 1, self.dilation, padding)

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
        """For each tap, what it reads of a `gathered` input at all outputs along `axis`."""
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
        return lax.pad(x, jnp.float32(0), padding)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _by_patches(axes: Sequence[Axis], kernel: jax.Array, image: jax.Array) -> jax.Array:
    rows, matrix = _patches(axes, image), kernel.reshape(-1, kernel.shape[-1])
    return jnp.dot(rows.reshape(-1, len(matrix)) if axes else rows, matrix, precision=_HIGHEST)


def _avoids_vector_dot(axes: Sequence[Axis], groups: int) -> bool:
    """On a CPU, jax 0.12 takes about ten times as long for a vector as for a matrix of two rows."""
    return not axes and groups == 1 and on_cpu() and jax.__version_info__ >= (0, 12)


def _patches(axes: Sequence[Axis], image: jax.Array) -> jax.Array:
    for position, axis in reversed(list(enumerate(axes))):
        image = axis.patches(image, position)
    return image


def _by_groups(axes: Sequence[Axis], groups: int, kernel: jax.Array, image: jax.Array) -> jax.Array:
    kernel, image = (x.reshape(*x.shape[:-1], groups, -1) for x in (kernel, image))
    first = (jnp.moveaxis(x, -2, 0) for x in (kernel, image))
    return jnp.moveaxis(jax.vmap(functools.partial(_by_patches, axes))(*first), 0, -2)


def _is_depthwise(groups: int, kernel: jax.Array) -> bool:
    few_taps = math.prod(kernel.shape[:-2]) <= _MOST_SLICED_TAPS**2
    return groups > 1 and kernel.shape[-2] == 1 and few_taps


def _shifted_sum(axes: Sequence[Axis], kernel: jax.Array, image: jax.Array) -> jax.Array:
    shifted = [image]
    for position, axis in enumerate(axes):
        shifted = [part for whole in shifted for part in axis.by_tap(whole, position)]
    taps = kernel.reshape(-1, *(1,) * len(axes), kernel.shape[-1])
    return functools.reduce(jnp.add, map(jnp.multiply, shifted, taps))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _depthwise(axes: Sequence[Axis], kernel: jax.Array, image: jax.Array) -> jax.Array:
    """`_shifted_sum`, for an image with a channel for each unit.

    On a CPU, only a branch keeps XLA from fusing it with its neighbours, which is ten times slower.
    """
    if not on_cpu():
        return _shifted_sum(axes, kernel, image)

    def all_nan(kernel: jax.Array, image: jax.Array) -> jax.Array:
        shape = (*(axis.outputs for axis in axes), image.shape[-1])
        return jnp.broadcast_to(kernel.ravel()[0] * image.ravel()[0], shape)

    summed = functools.partial(_shifted_sum, axes)
    return lax.cond(jnp.isnan(kernel.ravel()[0]), all_nan, summed, kernel, image)


@_depthwise.defjvp
def _depthwise_jvp(axes: Sequence[Axis], primals: tuple, tangents: tuple) -> tuple:
    """Without the branch, which cannot be transposed once `vmap` has made it a selection."""
    return jax.jvp(functools.partial(_shifted_sum, axes), primals, tangents)


# XLA's own convolution is fast on a CPU in one or two dimensions, with channels last and no stride.
# So it takes the last two axes, and the others become a batch of patches.


def _is_native(axes: Sequence[Axis], groups: int, kernel: jax.Array) -> bool:
    plain = all(axis.stride == 1 and axis.padding[2] == 0 for axis in axes[-2:])
    wide = groups == 1 and min(kernel.shape[-2:]) >= 12
    return on_cpu() and plain and wide and math.prod(axis.outputs for axis in axes) >= 256


def _native(axes: Sequence[Axis], kernel: jax.Array, image: jax.Array) -> jax.Array:
    leading, last = axes[:-2], axes[-2:]
    planes, space = _patches(leading, image), "HW"[: len(last)]
    taps = kernel.shape[len(leading) : -2]
    kernel = jnp.moveaxis(kernel.reshape(-1, *taps, *kernel.shape[-2:]), 0, len(taps))
    return lax.conv_general_dilated(
        planes.reshape(-1, *planes.shape[len(leading) :]),
        kernel.reshape(*taps, -1, kernel.shape[-1]),
        window_strides=[1] * len(last),
        padding=[axis.padding[:2] for axis in last],
        rhs_dilation=[axis.dilation for axis in last],
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        precision=_HIGHEST,
    )


def _image(axes: Sequence[Axis], x: jax.Array) -> jax.Array:
    """A flat input in its shape, and with the padding that is not zeros."""
    image = x.reshape(*(axis.size for axis in axes), -1)
    for position, axis in enumerate(axes):
        image = axis.gathered(image, position)
    return image


def apply(axes: Sequence[Axis], groups: int, kernel: jax.Array, x: jax.Array) -> jax.Array:
    if _avoids_vector_dot(axes, groups):
        return _by_patches(axes, kernel, jnp.pad(x[None], ((0, 1), (0, 0)))).sum(axis=0)
    image = _image(axes, x)
    if _is_native(axes, groups, kernel):
        return _native(axes, kernel, image).ravel()
    if _is_depthwise(groups, kernel):
        return _depthwise(axes, kernel, image.repeat(kernel.shape[-1] // groups, axis=-1)).ravel()
    if groups > 1:
        return _by_groups(axes, groups, kernel, image).ravel()
    return _by_patches(axes, kernel, image).ravel()


def adjoint(axes: Sequence[Axis], groups: int, kernel: jax.Array, y: jax.Array) -> jax.Array:
    """JAX's own transpose of `apply`, except where that is several times slower."""
    if _avoids_vector_dot(axes, groups):
        return jnp.sum(kernel * y[None], axis=1)
    size = math.prod(axis.size for axis in axes) * kernel.shape[-2] * groups
    like, back = jnp.zeros_like(y, shape=size), tuple(axis.transposed() for axis in axes)
    flipped = jnp.flip(kernel, range(len(axes)))
    if _is_native(axes, groups, kernel):
        image = _native(back, flipped.swapaxes(-1, -2), _image(back, y))
    elif _is_depthwise(groups, kernel):
        image = _depthwise(back, flipped, _image(back, y))
        image = image.reshape(*image.shape[:-1], groups, -1).sum(axis=-1)
    else:
        return jax.linear_transpose(functools.partial(apply, axes, groups, kernel), like)(y)[0]
    return jax.linear_transpose(lambda x: _image(axes, x).ravel(), like)(image.ravel())[0]
