"""One spatial axis of a convolution: which inputs each output reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MOST_SLICED_TAPS = 11
"""Up to this many taps, a slice for each is fastest. More would take long to compile."""


class Axis(NamedTuple):
    """One spatial axis of a convolution.

    The input is first gathered, then padded with zeros, and then read through a sliding window.

    Attributes:
        size: The number of inputs.
        taps: The kernel's size.
        stride: The distance from one window to the next.
        dilation: The distance from one tap to the next.
        padding: The zeros before, after and between the inputs. A negative number crops.
        gather: The input that each position holds before that padding, or -1 for a zero. It
            expresses circular, reflected and edge padding. `None` leaves the input as it is.

    >>> Axis(size=3, taps=2, padding=(1, 0, 0)).reads().tolist()
    [[-1, 0], [0, 1], [1, 2]]
    """

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int, int] = (0, 0, 0)
    gather: tuple[int, ...] | None = None

    @property
    def outputs(self) -> int:
        """The number of windows."""
        before, after, _ = self.padding
        return len(range(0, before + self._span + after + 1 - self._reach, self.stride))

    def transposed(self) -> "Axis":
        """The adjoint's axis, for the flipped kernel. It leads back to the `gathered` input."""
        before, _, between = self.padding
        after = self._span + before - (self.outputs - 1) * self.stride
        padding = self._reach - before, after, self.stride - 1
        return Axis(self.outputs, self.taps, between + 1, self.dilation, padding)

    def reads(self) -> np.ndarray:
        """The input that each output reads with each tap, or -1 for a zero: `(outputs, taps)`."""
        held = np.arange(self.size) if self.gather is None else np.array(self.gather)
        index, gap = np.divmod(self._windows() - self.padding[0], self.padding[2] + 1)
        inside = (gap == 0) & (index >= 0) & (index < len(held))
        return np.where(inside, held[np.where(inside, index, 0)], -1)

    def has_separate_windows(self) -> bool:
        """Whether no input is read twice, and at least one window holds no padding."""
        reads = self.reads()
        is_input = reads >= 0
        return bool(is_input.all(axis=1).any() and np.bincount(reads[is_input]).max() == 1)

    def row_kinds(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct ways in which outputs read the input.

        Returns:
            `merge`, of shape `(kinds, taps, taps)`, and the number of outputs of each kind.
            `merge[kind, i, j]` is 1 where tap j reads an input, and tap i is the first to read it.
        """
        reads = self.reads()
        first_reader = np.full(reads.shape, -1)
        for tap in reversed(range(self.taps)):
            first_reader[(reads == reads[:, tap, None]) & (reads >= 0)] = tap
        kinds, counts = np.unique(first_reader, axis=0, return_counts=True)
        merge = kinds[:, None, :] == np.arange(self.taps)[:, None]
        return merge.astype(np.float32), counts

    def rereads(self) -> int:
        """The most times that one tap reads one input."""
        return max(int(np.bincount(tap[tap >= 0]).max(initial=1)) for tap in self.reads().T)

    def gathered(self, x: jax.Array, axis: int) -> jax.Array:
        """`x` with `gather` applied along its axis `axis`."""
        if self.gather is None:
            return x
        index = np.array(self.gather)
        return jnp.take(x, np.where(index < 0, self.size, index), axis=axis, fill_value=0)

    def by_tap(self, x: jax.Array, axis: int) -> list[jax.Array]:
        """For each tap, what it reads of a `gathered` input at all outputs along `axis`."""
        line, windows = self._padded(x, axis), self._windows()
        ends = zip(windows[0], windows[-1] + 1, strict=True)
        return [lax.slice_in_dim(line, first, last, self.stride, axis) for first, last in ends]

    def patches(self, x: jax.Array, axis: int) -> jax.Array:
        """What each output along `axis` reads of a `gathered` input, joined to the last axis."""
        if self.taps <= MOST_SLICED_TAPS:
            return jnp.concatenate(self.by_tap(x, axis), axis=-1)
        x = jnp.take(self._padded(x, axis), self._windows(), axis=axis, mode="clip")
        x = jnp.moveaxis(x, axis + 1, -2)
        return x.reshape(*x.shape[:-2], -1)

    @property
    def _reach(self) -> int:
        """The distance from a window's first tap to its last."""
        return (self.taps - 1) * self.dilation

    @property
    def _span(self) -> int:
        """The distance from the first gathered input to the last, with the zeros between them."""
        held = self.size if self.gather is None else len(self.gather)
        return (held - 1) * (self.padding[2] + 1)

    def _windows(self) -> np.ndarray:
        """The position in the padded line that each output reads with each tap."""
        return self.stride * np.arange(self.outputs)[:, None] + self.dilation * np.arange(self.taps)

    def _padded(self, x: jax.Array, axis: int) -> jax.Array:
        padding = [self.padding if a == axis else (0, 0, 0) for a in range(x.ndim)]
        return lax.pad(x, jnp.float32(0), padding)
