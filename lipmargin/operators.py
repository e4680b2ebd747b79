"""Layers as linear operators: products, adjoints and row norms, without unrolling them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from lipmargin import scaling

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
        return len(self._windows())

    def _windows(self) -> np.ndarray:
        """The position in the padded line that each output reads with each tap."""
        low, high, between = self.padding
        held = self.size if self.gather is None else len(self.gather)
        length = low + high + (held - 1) * (between + 1) + 1
        offsets = np.arange(self.taps) * self.dilation
        return np.arange(0, length - offsets[-1], self.stride)[:, None] + offsets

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

    def _padded(self, x: jax.Array, axis: int) -> jax.Array:
        if self.gather is not None:
            index = np.array(self.gather)
            x = jnp.take(x, np.where(index < 0, self.size, index), axis=axis, fill_value=0)
        padding = [self.padding if a == axis else (0, 0, 0) for a in range(x.ndim)]
        return lax.pad(x, jnp.float32(0), padding)


def _convolve(x: jax.Array, kernel: jax.Array, lines: Sequence[tuple[int, ...]]) -> jax.Array:
    """A plain 2-d convolution of a flat image. `lines` has each axis's size and two paddings."""
    image, padding = x.reshape(1, lines[0][0], lines[1][0], -1), [(p, q) for _, p, q in lines]
    layout = ("NHWC", "HWIO", "NHWC")  # In any other, a CPU is many times slower inside a loop.
    return lax.conv_general_dilated(
        image, kernel, (1, 1), padding, dimension_numbers=layout, precision=_HIGHEST
    ).ravel()


@dataclasses.dataclass(frozen=True)
class Linear:
    """A convolution over `axes`, or a dense layer if there are none.

    Its kernel has shape `(*taps, inputs, units)`. Each of the `groups` has `inputs` channels of its
    own, and an equal share of the units. One example goes through it `repeats` times, as tokens do.
    """

    inputs: int
    units: int
    axes: tuple[Axis, ...] = ()
    groups: int = 1
    repeats: int = 1

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return (*(axis.taps for axis in self.axes), self.inputs, self.units)

    @property
    def shape(self) -> tuple[int, int]:
        return (
            math.prod(axis.size for axis in self.axes) * self.inputs * self.groups,
            math.prod(axis.outputs for axis in self.axes) * self.units,
        )

    @property
    def terms(self) -> int:
        return math.prod(self.kernel_shape[:-2]) * max(self.inputs, self.units // self.groups)

    @property
    def convolves_on_cpu(self) -> bool:
        return bool(self.axes) and jax.default_backend() == "cpu"

    @property
    def _convolves_natively(self) -> bool:
        """Where XLA's convolution is faster than a matrix product with patches."""
        plain = all(a == Axis(a.size, a.taps, padding=(*a.padding[:2], 0)) for a in self.axes)
        wide = self.groups == 1 and min(self.inputs, self.units) >= 16
        return (
            self.convolves_on_cpu
            and plain
            and wide
            and len(self.axes) == 2
            and self.shape[1] >= 256 * self.units
        )

    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        if self._convolves_natively:
            return _convolve(x, kernel, [(axis.size, *axis.padding[:2]) for axis in self.axes])
        x = x.reshape(*(axis.size for axis in self.axes), -1)
        if (
            self.inputs == 1
            and self.groups > 1
            and math.prod(kernel.shape[:-2]) <= _MOST_SLICED_TAPS**2
        ):
            return self._depthwise(kernel, x)
        for position, axis in reversed(list(enumerate(self.axes))):
            x = axis.patches(x, position)
        if self.groups == 1:
            x = x.reshape(-1, x.shape[-1]) if self.axes else x
            return jnp.dot(x, kernel.reshape(-1, self.units), precision=_HIGHEST).ravel()
        kernel = kernel.reshape(-1, self.inputs, self.groups, self.units // self.groups)
        x = x.reshape(-1, len(kernel), self.groups, self.inputs)
        return jnp.einsum("ptgi,tigo->pgo", x, kernel, precision=_HIGHEST).ravel()

    def _depthwise(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        shifted = [jnp.repeat(x, self.units // self.groups, axis=-1)]
        for position, axis in enumerate(self.axes):
            shifted = [part for whole in shifted for part in axis.by_tap(whole, position)]
        taps = kernel.reshape(-1, *(1,) * len(self.axes), self.units)
        return functools.reduce(jnp.add, map(jnp.multiply, shifted, taps)).ravel()

    def adjoint(self, kernel: jax.Array, y: jax.Array) -> jax.Array:
        if self._convolves_natively:
            flipped = jnp.flip(kernel, range(len(self.axes))).swapaxes(-1, -2)
            lines = [(a.outputs, *(a.taps - 1 - p for p in a.padding[:2])) for a in self.axes]
            return _convolve(y, flipped, lines)
        like = jnp.zeros_like(y, shape=self.shape[0])
        return jax.linear_transpose(lambda x: self.apply(kernel, x), like)(y)[0]

    def _row_sums(self, kernel: jax.Array, of: Callable) -> tuple[jax.Array, np.ndarray]:
        """The sum of `of(entry)` over each distinct row of the unrolled matrix, and row counts."""

        def along(axis: int, matrix: np.ndarray, x: jax.Array) -> jax.Array:
            return jnp.moveaxis(jnp.tensordot(matrix, x, (1, axis), precision=_HIGHEST), 0, axis)

        counts, selections = np.array(self.repeats, np.float32), []
        for position, axis in enumerate(self.axes):
            merge, count = axis.row_kinds()
            counts = np.multiply.outer(counts, np.float32(count))
            if merge.sum(axis=2).max() > 1:  # Taps that read one input are one entry of the row.
                kernel = along(position, merge.reshape(-1, axis.taps), kernel)
                selections.append(np.repeat(np.eye(len(merge), dtype=np.float32), axis.taps, 1))
            else:
                selections.append(merge.sum(axis=1))
        sums = jnp.sum(of(kernel), axis=-2)
        for position, selection in enumerate(selections):
            sums = along(position, selection, sums)
        return sums, counts[..., None]

    def group_norm(self, kernel: jax.Array) -> jax.Array:
        """The unrolled matrix's (2,1) norm. Like the next three, it needs a moderate scale."""
        squares, counts = self._row_sums(kernel, jnp.square)
        return jnp.sum(counts * scaling.sqrt(squares))

    def frobenius_norm(self, kernel: jax.Array) -> jax.Array:
        squares, counts = self._row_sums(kernel, jnp.square)
        return scaling.sqrt(jnp.sum(counts * squares))

    def max_row_sum(self, kernel: jax.Array) -> jax.Array:
        return jnp.max(self._row_sums(kernel, jnp.abs)[0])

    def atom_norm(self, kernel: jax.Array) -> jax.Array:
        """The norm that Maurey's lemma needs when its atoms are the kernel's own entries."""
        rereads = math.prod(axis.rereads() for axis in self.axes)
        return math.sqrt(rereads) * jnp.sum(scaling.sqrt(jnp.sum(jnp.square(kernel), axis=-2)))


@dataclasses.dataclass(frozen=True)
class Diagonal(Linear):
    """A learned scale for each unit or, if `one_sided`, a learned slope for negative inputs."""

    one_sided: bool = False

    def spectral_norm(self, kernel: jax.Array) -> jax.Array:
        return jnp.maximum(scaling.peak(kernel), float(self.one_sided))

    def atom_norm(self, kernel: jax.Array) -> jax.Array:
        return scaling.sqrt(jnp.sum(jnp.square(kernel)))


def real_float32(weights: ArrayLike) -> jax.Array:
    weights = jnp.asarray(weights)
    if jnp.iscomplexobj(weights):
        raise ValueError("Complex weights are not supported: pass [[re, im], [-im, re]] instead.")
    return weights.astype(jnp.float32)


def dense(matrix: jax.Array) -> Linear:
    """The operator of an `(in, out)` matrix."""
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(
            f"Expected a matrix with entries, but got shape {matrix.shape}. A convolution's norms "
            "depend on its input too: use measure, or give spectral_norm a function and an example."
        )
    return Linear(matrix.shape[0], matrix.shape[1])


@jax.jit
def group_norm(kernel: ArrayLike, reference: ArrayLike | None = None) -> jax.Array:
    """The (2,1) norm of an `(in, out)` kernel minus `reference`.

    It is the l2 norm of each output unit's incoming weights, summed over the output units.

    >>> float(group_norm(jnp.array([[3.0, 0.0], [4.0, 0.0]])))
    5.0
    """
    kernel = real_float32(kernel)
    if reference is not None:
        reference = real_float32(reference)
        if reference.shape != kernel.shape:
            raise ValueError(f"The reference has shape {reference.shape}, not {kernel.shape}.")
        kernel -= reference
    scale = scaling.unit_scale(kernel)
    return dense(kernel).group_norm(kernel * scale) / scale
