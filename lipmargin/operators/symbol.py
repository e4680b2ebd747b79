"""A convolution with zero padding, seen one frequency at a time.

Splitting the input into its phases turns a strided convolution into one of stride 1 with more
channels: `y[o] = sum_q x[o + q] K_q`, for row vectors x and y. On an endless image, the wave
`x[m] = a exp(i w m)` then gives `y[o] = a F(w) exp(i w o)`, where `F(w) = sum_q K_q exp(i w q)` is
the convolution's symbol. The adjoint has the same form, with offsets -q and transposed matrices.
"""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.operators.axis import Axis
from lipmargin.operators.linear import Linear


def has_symbol(operator: object) -> bool:
    """Whether this is a convolution in one group, padded with zeros at its borders alone."""
    return (
        isinstance(operator, Linear)
        and operator.groups == 1
        and len(operator.axes) > 0
        and all(axis.gather is None and axis.padding[2] == 0 for axis in operator.axes)
    )


@dataclasses.dataclass(frozen=True)
class Symbol:
    """The symbol of a convolution or of its adjoint, whichever has fewer channels to start from.

    Attributes:
        operator: A convolution for which `has_symbol` holds.
    """

    operator: Linear

    @property
    def channels(self) -> int:
        """The size of the Gram matrix `F(w) F(w)^H`."""
        return min(self._input_channels, self.operator.units)

    @property
    def reaches(self) -> list[int]:
        """For each axis, the distance from the first offset q to the last."""
        return [int(np.ptp(_offsets(axis))) for axis in self.operator.axes]

    @property
    def periods(self) -> list[int]:
        """For each axis, the shortest circle that the image fits on without a tap wrapping round.

        The unrolled matrix is then a submatrix of the circular convolution's, whatever factor the
        taps that do wrap round are given.
        """
        periods = []
        for axis in self.operator.axes:
            offsets = _offsets(axis)
            for_inputs = _positions(axis) - min(offsets.min(), 0)
            periods.append(int(max(for_inputs, axis.outputs + max(offsets.max(), 0))))
        return periods

    @functools.cached_property
    def lags(self) -> np.ndarray:
        """All differences of two offsets, of shape `(lags, axes)`."""
        return np.array(list(itertools.product(*(range(-r, r + 1) for r in self.reaches))))

    def gram_coefficients(self, kernel: jax.Array) -> jax.Array:
        """The matrices R_l in `F(w) F(w)^H = sum_l R_l exp(i w l)`, one for each of the `lags`."""
        matrices = self._matrices(kernel)
        offsets = np.array(list(np.ndindex(*matrices.shape[:-2])))
        matrices = matrices.reshape(len(offsets), *matrices.shape[-2:])
        if not self._starts_from_inputs:
            matrices, offsets = matrices.swapaxes(1, 2), -offsets
        pairs = jnp.einsum("pac,qbc->pqab", matrices, matrices, precision="highest")
        has_lag = np.all(offsets[:, None] - offsets[None] == self.lags[:, None, None], axis=-1)
        return jnp.tensordot(has_lag.astype(np.float32), pairs, 2, precision="highest")

    @property
    def sides(self) -> list[int]:
        """The spatial shape of the images that `product` takes."""
        if self._starts_from_inputs:
            return [_positions(axis) for axis in self.operator.axes]
        return [axis.outputs for axis in self.operator.axes]

    def product(self, kernel: jax.Array, image: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The flat vector for an image of shape `(*sides, channels)`, and the product with it."""
        if not self._starts_from_inputs:
            return image.ravel(), self.operator.adjoint(kernel, image.ravel())
        axes = self.operator.axes
        image = image.reshape(*self.sides, *(axis.stride for axis in axes), -1)
        # Each axis of positions is joined with its axis of phases.
        interleaved = [a for i in range(len(axes)) for a in (i, len(axes) + i)]
        image = image.transpose(*interleaved, -1)
        image = image.reshape(*(_positions(axis) * axis.stride for axis in axes), -1)
        x = image[tuple(slice(axis.size) for axis in axes)].ravel()
        return x, self.operator.apply(kernel, x)

    @property
    def _input_channels(self) -> int:
        return self.operator.inputs * math.prod(axis.stride for axis in self.operator.axes)

    @property
    def _starts_from_inputs(self) -> bool:
        return self._input_channels <= self.operator.units

    def _matrices(self, kernel: jax.Array) -> jax.Array:
        """The K_q from the least offset on, of shape `(*offsets, phases * inputs, units)`."""
        axes = self.operator.axes
        padding, split_shape = [], []
        for axis, reach in zip(axes, self.reaches, strict=True):
            before = -axis.padding[0] % axis.stride
            after = (reach + 1) * axis.stride - before - (axis.taps - 1) * axis.dilation - 1
            padding.append((before, after, axis.dilation - 1))
            split_shape += [reach + 1, axis.stride]
        kernel = jax.lax.pad(kernel, jnp.float32(0), [*padding, (0, 0, 0), (0, 0, 0)])
        kernel = kernel.reshape(*split_shape, *kernel.shape[-2:])
        offset_axes, phase_axes = range(0, 2 * len(axes), 2), range(1, 2 * len(axes), 2)
        kernel = kernel.transpose(*offset_axes, *phase_axes, -2, -1)
        return kernel.reshape(*kernel.shape[: len(axes)], -1, self.operator.units)


def _offsets(axis: Axis) -> np.ndarray:
    """Each tap's offset q, in strides."""
    return (axis.dilation * np.arange(axis.taps) - axis.padding[0]) // axis.stride


def _positions(axis: Axis) -> int:
    """The number of inputs in each phase."""
    return -(-axis.size // axis.stride)
