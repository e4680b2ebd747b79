"""The model of the preset `certified`."""

import functools
from types import ModuleType
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.training.certified import filters, strokes, textures
from lipmargin.training.models.base import BuiltInModel, require_images


class Certified(BuiltInModel):
    """A convolutional network whose filters are fixed, and whose last layer alone is trained.

    Grey images get the features of `strokes`, and all others those of `textures`. The images may
    have any size, and their pixels should run from 0 to 1. The filters are variables in the
    collection "fixed", so with `reference="init"` they cost the rounding bound nothing.

    Attributes:
        width: unused.
        depth: unused.
        search_bits: what the bounds pay because the architecture itself was fitted to data.
    """

    width: int = 0
    depth: int = 0
    # The features were developed on MNIST and CIFAR-10, in under a hundred runs. Later tries built
    # on earlier results, so this is a generous allowance and not a count.
    search_bits: ClassVar[int] = 64

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        """The logits of `(n, height, width, channels)` images."""
        require_images(x, "the model certified")
        front = strokes if x.shape[-1] == 1 else textures
        fixed = self.variable("fixed", "front", _constants, front, x.shape[1:]).value
        x = self.cast(x, train)
        fixed = {
            name: array.astype(x.dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array
            for name, array in fixed.items()
        }
        if "rows" in fixed:
            x = filters.along_sides(x, fixed["rows"], fixed["columns"])
        features = nn.Dropout(self.dropout, deterministic=not train)(front.features(fixed, x))
        kernels = [
            self.param(name, nn.initializers.zeros, (size, self.num_classes))
            for name, size in front.groups().items()
        ]
        logits = (features @ self.cast(jnp.concatenate(kernels), train)).astype(jnp.float32)
        if self.use_bias:
            logits += self.param("bias", nn.initializers.zeros, (self.num_classes,))[None]
        return logits


def _constants(front: ModuleType, shape: tuple[int, int, int]) -> filters.Fixed:
    return jax.tree.map(jnp.asarray, _host_constants(front, shape))


@functools.cache
def _host_constants(front: ModuleType, shape: tuple[int, int, int]) -> dict[str, np.ndarray]:
    height, width, channels = shape
    arrays = front.constants(channels)
    if (height, width) != (front.SIDE, front.SIDE):
        arrays["rows"] = filters.resampling(height, front.SIDE)
        arrays["columns"] = filters.resampling(width, front.SIDE)
    return {
        name: array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        for name, array in arrays.items()
    }
