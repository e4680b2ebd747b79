"""A convolution of one flat example with a `(*taps, inputs, units)` kernel, and its adjoint.

The general form is a matrix product with the image's patches, and its adjoint is JAX's transpose of
that. Depthwise kernels have a form of their own. So have two cases on a CPU, where the general form
takes several times as long.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lipmargin.numerics import backend
from lipmargin.operators.axis import MOST_SLICED_TAPS, Axis

Axes = tuple[Axis, ...]
ImageProduct = Callable[[Axes, jax.Array, jax.Array], jax.Array]
"""`(axes, kernel, image) -> outputs`, for an image of shape `(*sizes, channels)`."""

_FEWEST_NATIVE_CHANNELS = 12
_FEWEST_NATIVE_POSITIONS = 256


class _Form(NamedTuple):
    """One way to compute both products. Each takes the kernel and a flat vector."""

    apply: Callable[[jax.Array, jax.Array], jax.Array]
    adjoint: Callable[[jax.Array, jax.Array], jax.Array]


def apply(axes: Axes, groups: int, kernel: jax.Array, x: jax.Array) -> jax.Array:
    """The convolution of a flat input, as a flat output. The arguments are as in `Linear`."""
    cpu, accelerator = _forms(axes, groups, kernel.shape)
    return backend.by_platform(kernel, x, cpu=cpu.apply, accelerator=accelerator.apply)


def adjoint(axes: Axes, groups: int, kernel: jax.Array, y: jax.Array) -> jax.Array:
    """The adjoint of `apply`, from a flat output to a flat input."""
    cpu, accelerator = _forms(axes, groups, kernel.shape)
    return backend.by_platform(kernel, y, cpu=cpu.adjoint, accelerator=accelerator.adjoint)


def _forms(axes: Axes, groups: int, kernel_shape: tuple[int, ...]) -> tuple[_Form, _Form]:
    """The fastest form on a CPU, and the one for accelerators."""
    *taps, inputs, units = kernel_shape
    if groups > 1 and inputs == 1 and math.prod(taps) <= MOST_SLICED_TAPS**2:
        form = functools.partial(_depthwise_form, axes, groups)
        return form(_unfused_sum), form(_shifted_sum)
    general = _general_form(axes, groups)
    if groups == 1 and not axes and backend.cpu_vector_products_are_slow():
        return _TWO_ROW_FORM, general
    if groups == 1 and _suits_native_form(axes, min(inputs, units)):
        return _native_form(axes), general
    return general, general


def _image(axes: Axes, x: jax.Array) -> jax.Array:
    """A flat input in its shape, with the padding that is not zeros."""
    image = x.reshape(*(axis.size for axis in axes), -1)
    for position, axis in enumerate(axes):
        image = axis.gathered(image, position)
    return image


def _transpose(
    function: Callable[[jax.Array], jax.Array], axes: Axes, channels: int, y: jax.Array
) -> jax.Array:
    """The adjoint, at `y`, of a linear function of a flat input with these axes and channels."""
    like = jnp.zeros_like(y, shape=math.prod(axis.size for axis in axes) * channels)
    return jax.linear_transpose(lambda x: function(x).ravel(), like)(y.ravel())[0]


def _backwards(product: ImageProduct, axes: Axes, kernel: jax.Array, y: jax.Array) -> jax.Array:
    """The convolution with the flipped kernel, which leads from outputs back to an `_image`."""
    back = tuple(axis.transposed() for axis in axes)
    return product(back, jnp.flip(kernel, range(len(axes))), _image(back, y))


# The general form.


def _general_form(axes: Axes, groups: int) -> _Form:
    def apply(kernel: jax.Array, x: jax.Array) -> jax.Array:
        image = _image(axes, x)
        if groups == 1:
            return _by_patches(axes, kernel, image).ravel()
        grouped = (
            jnp.moveaxis(a.reshape(*a.shape[:-1], groups, -1), -2, 0) for a in (kernel, image)
        )
        outputs = jax.vmap(functools.partial(_by_patches, axes))(*grouped)
        return jnp.moveaxis(outputs, 0, -2).ravel()

    def adjoint(kernel: jax.Array, y: jax.Array) -> jax.Array:
        return _transpose(functools.partial(apply, kernel), axes, kernel.shape[-2] * groups, y)

    return _Form(apply, adjoint)


def _patches(axes: Axes, image: jax.Array) -> jax.Array:
    for position, axis in reversed(list(enumerate(axes))):
        image = axis.patches(image, position)
    return image


def _by_patches(axes: Axes, kernel: jax.Array, image: jax.Array) -> jax.Array:
    matrix = kernel.reshape(-1, kernel.shape[-1])
    rows = _patches(axes, image).reshape(-1, len(matrix)) if axes else image
    return jnp.dot(rows, matrix, precision=lax.Precision.HIGHEST)


# Depthwise kernels, where each unit reads one channel.


def _depthwise_form(axes: Axes, groups: int, product: ImageProduct) -> _Form:
    def apply(kernel: jax.Array, x: jax.Array) -> jax.Array:
        image = _image(axes, x).repeat(kernel.shape[-1] // groups, axis=-1)
        return product(axes, kernel, image).ravel()

    def adjoint(kernel: jax.Array, y: jax.Array) -> jax.Array:
        image = _backwards(product, axes, kernel, y)
        image = image.reshape(*image.shape[:-1], groups, -1).sum(axis=-1)
        return _transpose(functools.partial(_image, axes), axes, groups, image)

    return _Form(apply, adjoint)


def _shifted_sum(axes: Axes, kernel: jax.Array, image: jax.Array) -> jax.Array:
    """The sum of the image's shifted copies, each times its tap. Each unit has its own channel."""
    shifted = [image]
    for position, axis in enumerate(axes):
        shifted = [part for whole in shifted for part in axis.by_tap(whole, position)]
    taps = kernel.reshape(-1, *(1,) * len(axes), kernel.shape[-1])
    return functools.reduce(jnp.add, map(jnp.multiply, shifted, taps))


def _unfused_sum(axes: Axes, kernel: jax.Array, image: jax.Array) -> jax.Array:
    """`_shifted_sum` for a CPU. Padding first spares the sum a test of each index at each tap."""
    image = lax.pad(image, jnp.float32(0), [*(axis.padding for axis in axes), (0, 0, 0)])
    sizes = zip(axes, image.shape[:-1], strict=True)
    unpadded = tuple(Axis(size, axis.taps, axis.stride, axis.dilation) for axis, size in sizes)
    return backend.unfused(functools.partial(_shifted_sum, unpadded), kernel, image)


# XLA's own convolution. On a CPU it is fast in one or two dimensions, with channels last and no
# stride. So it takes the last two axes, and the others become a batch of patches.


def _suits_native_form(axes: Axes, channels: int) -> bool:
    return (
        all(axis.stride == 1 and axis.padding[2] == 0 for axis in axes[-2:])
        and channels >= _FEWEST_NATIVE_CHANNELS
        and math.prod(axis.outputs for axis in axes) >= _FEWEST_NATIVE_POSITIONS
    )


def _native_form(axes: Axes) -> _Form:
    @jax.custom_jvp
    def apply(kernel: jax.Array, x: jax.Array) -> jax.Array:
        return _native(axes, kernel, _image(axes, x)).ravel()

    # Inside the branch for a platform, the gradient of XLA's convolution is many times slower.
    by_patches = _general_form(axes, groups=1).apply
    apply.defjvps(
        lambda change, _, kernel, x: by_patches(change, x),
        lambda change, _, kernel, x: by_patches(kernel, change),
    )

    def adjoint(kernel: jax.Array, y: jax.Array) -> jax.Array:
        image = _backwards(_native, axes, kernel.swapaxes(-1, -2), y)
        return _transpose(functools.partial(_image, axes), axes, kernel.shape[-2], image)

    return _Form(apply, adjoint)


def _native(axes: Axes, kernel: jax.Array, image: jax.Array) -> jax.Array:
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
        precision=lax.Precision.HIGHEST,
    )


# A dense layer without a product of a vector and a matrix.


def _two_row_apply(kernel: jax.Array, x: jax.Array) -> jax.Array:
    rows = jnp.pad(x[None], ((0, 1), (0, 0)))
    return jnp.dot(rows, kernel, precision=lax.Precision.HIGHEST).sum(axis=0)


_TWO_ROW_FORM = _Form(_two_row_apply, lambda kernel, y: jnp.sum(kernel * y[None], axis=1))
