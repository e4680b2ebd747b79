"""Layers as linear operators: products, adjoints and row norms, without unrolling them."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lipmargin.numerics import scaling
from lipmargin.operators import convolution
from lipmargin.operators.axis import Axis


@dataclasses.dataclass(frozen=True)
class Linear:
    """A convolution over `axes`, or a dense layer if there are none.

    Its kernel has shape `(*taps, inputs, units)`. It acts on one flat example, with channels last.
    Its unrolled matrix has a row for each output, as in the paper.

    The norms other than the spectral one square the kernel's entries. Multiply a kernel by
    `scaling.unit_scale` first if those squares might leave float32's range.

    Attributes:
        inputs: The input channels of each group.
        units: The output channels of all groups together.
        axes: The spatial axes.
        groups: How many equal parts the channels are split into, each with its own weights.
        repeats: How many times one example goes through it, as tokens do.

    >>> moving_sum = Linear(1, 1, (Axis(size=4, taps=2),))
    >>> moving_sum.apply(jnp.ones((2, 1, 1)), jnp.arange(4.0)).tolist()
    [1.0, 3.0, 5.0]
    """

    inputs: int
    units: int
    axes: tuple[Axis, ...] = ()
    groups: int = 1
    repeats: int = 1

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        """The shape of its weights."""
        return (*(axis.taps for axis in self.axes), self.inputs, self.units)

    @property
    def shape(self) -> tuple[int, int]:
        """The sizes of its input and its output."""
        return (
            math.prod(axis.size for axis in self.axes) * self.inputs * self.groups,
            math.prod(axis.outputs for axis in self.axes) * self.units,
        )

    @property
    def terms(self) -> int:
        """The most terms that it or its adjoint sums for one output."""
        return math.prod(self.kernel_shape[:-2]) * max(self.inputs, self.units // self.groups)

    @property
    def batches_well(self) -> bool:
        """Whether a CPU does a stack's products faster under `vmap` than one after another."""
        return not self.axes

    def without_repetition(self) -> "Linear":
        """The smallest operator with the same spectral norm, for the same kernel reshaped.

        Where windows do not overlap, as in a 1x1 convolution or a transformer's patches, the
        unrolled matrix only repeats the kernel along its diagonal. That gives a dense layer.

        >>> Linear(3, 8, (Axis(size=32, taps=4, stride=4),)).without_repetition().shape
        (12, 8)
        """
        if not all(axis.has_separate_windows() for axis in self.axes):
            return self
        return Linear(math.prod(self.kernel_shape[:-1]), self.units, groups=self.groups)

    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        """A x, for a flat float32 input."""
        return convolution.apply(self.axes, self.groups, kernel, x)

    def adjoint(self, kernel: jax.Array, y: jax.Array) -> jax.Array:
        """A^T y, for a flat float32 output."""
        return convolution.adjoint(self.axes, self.groups, kernel, y)

    def _row_sums(
        self, kernel: jax.Array, of: Callable[[jax.Array], jax.Array]
    ) -> tuple[jax.Array, np.ndarray]:
        """The sum of `of(entry)` over each distinct row of the unrolled matrix, and row counts.

        A unit's rows differ only near the borders, where some taps read zeros or the same input.
        """

        def along(axis: int, matrix: np.ndarray, x: jax.Array) -> jax.Array:
            return jnp.moveaxis(jnp.tensordot(matrix, x, (1, axis), precision="highest"), 0, axis)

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
        """The unrolled matrix's (2,1) norm: the sum of the l2 norms of its rows."""
        squares, counts = self._row_sums(kernel, jnp.square)
        return jnp.sum(counts * scaling.sqrt(squares))

    def frobenius_norm(self, kernel: jax.Array) -> jax.Array:
        """The l2 norm of all entries of the unrolled matrix."""
        squares, counts = self._row_sums(kernel, jnp.square)
        return scaling.sqrt(jnp.sum(counts * squares))

    def max_row_sum(self, kernel: jax.Array) -> jax.Array:
        """The largest l1 norm of a row of the unrolled matrix."""
        return jnp.max(self._row_sums(kernel, jnp.abs)[0])

    def atom_norm(self, kernel: jax.Array) -> jax.Array:
        """The norm that Maurey's lemma needs when its atoms are the kernel's own entries."""
        rereads = math.prod(axis.rereads() for axis in self.axes)
        return math.sqrt(rereads) * jnp.sum(scaling.sqrt(jnp.sum(jnp.square(kernel), axis=-2)))


def real_float32(weights: ArrayLike) -> jax.Array:
    """The weights as a float32 array. Complex ones raise `ValueError`."""
    weights = jnp.asarray(weights)
    if jnp.iscomplexobj(weights):
        raise ValueError("Complex weights are not supported: pass [[re, im], [-im, re]] instead.")
    return weights.astype(jnp.float32)


def dense(matrix: jax.Array) -> Linear:
    """The operator of an `(in, out)` matrix. Any other shape raises `ValueError`."""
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
    Bartlett, Foster and Telgarsky (2017) write it as the (2,1) norm of `A^T - M^T`.

    Args:
        kernel: A matrix of shape `(in, out)`, as Flax stores a dense layer's weights. For a
            convolution, whose norm depends on its input's size too, use `measure`.
        reference: A matrix of the same shape. By default, zero.

    Returns:
        A float32 scalar. Its gradient is finite even where the two matrices are equal.

    Raises:
        ValueError: If the kernel is not a real matrix, or the reference has another shape.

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
