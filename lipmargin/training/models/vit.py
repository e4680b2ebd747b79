"""A small vision transformer, made of stock Flax layers."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from lipmargin.training.models.base import BuiltInModel, require_images

_PATCHES_PER_SIDE = 8  # At most, so that attention costs the same on large images.


class EncoderBlock(nn.Module):
    """Self-attention and then a GELU MLP, each after a layer norm and beside a shortcut.

    It has four heads, or two or one where four does not divide the tokens' width.

    Attributes:
        use_bias: whether the dense layers add a bias.
        dropout: the share of each branch's outputs that training drops.
    """

    use_bias: bool
    dropout: float

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        width = x.shape[-1]
        dropout = nn.Dropout(self.dropout, deterministic=not train)

        y = nn.LayerNorm(dtype=x.dtype, name="norm1")(x)
        y = nn.MultiHeadDotProductAttention(
            math.gcd(width, 4), dtype=x.dtype, use_bias=self.use_bias, name="attention"
        )(y)
        x = x + dropout(y)

        y = nn.LayerNorm(dtype=x.dtype, name="norm2")(x)
        y = nn.gelu(nn.Dense(4 * width, self.use_bias, x.dtype, name="dense1")(y))
        y = nn.Dense(width, self.use_bias, x.dtype, name="dense2")(y)
        return x + dropout(y)


class ViT(BuiltInModel):
    """A vision transformer (Dosovitskiy et al. 2021) that classifies the mean of its tokens.

    The patches are squares of at least 2x2 pixels, at most eight to a side: 16 tokens for the
    8x8 digits, 49 for MNIST and 64 for CIFAR.

    Attributes:
        width: the size of each token.
        depth: the number of encoder blocks.
    """

    width: int = 64
    depth: int = 2

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        require_images(x, "a vit")
        x = _patches(self.cast(x, train))
        x = nn.Dense(self.width, self.use_bias, x.dtype, name="patches")(x)
        positions = self.param("positions", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        x = x + positions.astype(x.dtype)
        for i in range(1, self.depth + 1):
            x = EncoderBlock(self.use_bias, self.dropout, name=f"block{i}")(x, train)
        x = nn.LayerNorm(dtype=x.dtype, name="norm")(x)
        return self.head(x.mean(axis=1), (), train)


def _patches(images: Array) -> Array:
    """Cuts images into (n, patches, values), with zeros where a patch overhangs the edge."""
    n, height, width, channels = images.shape
    side = max(2, math.ceil(max(height, width) / _PATCHES_PER_SIDE))
    rows, columns = math.ceil(height / side), math.ceil(width / side)
    if height % side or width % side:
        images = jnp.pad(images, ((0, 0), (0, -height % side), (0, -width % side), (0, 0)))
    grid = images.reshape(n, rows, side, columns, side, channels).swapaxes(2, 3)
    return grid.reshape(n, rows * columns, side * side * channels)
