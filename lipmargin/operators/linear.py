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
from lipmargin.operators.convolution import Axis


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
    def batches_well(self) -> bool:
        return not (self.axes and convolution.on_cpu())

    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        return convolution.apply(self.axes, self.groups, kernel, x)

    def adjoint(self, kernel: jax.Array, y: jax.Array) -> jax.Array:
        return convolution.adjoint(self.axes, self.groups, kernel, y)

    def _row_sums(self, kernel: jax.Array, of: Callable) -> tuple[jax.Array, np.ndarray]:
        """The sum of `of(entry)` over each distinct row of the unrolled matrix, and row counts."""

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
