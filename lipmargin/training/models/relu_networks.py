"""The built-in ReLU networks: an MLP, the paper's AlexNet and a ResNet."""

from functools import partial

import flax.linen as nn
from jax import Array

from lipmargin.training.models.base import BuiltInModel, require_images
from lipmargin.training.models.conv_pool import fast_conv_pool, inference_conv_pool


class MLP(BuiltInModel):
    """Dense ReLU layers on the flattened input.

    Attributes:
        width: the units of each hidden layer.
        depth: the number of hidden layers.
    """

    width: int = 512
    depth: int = 2

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        return self.head(self.cast(x, train), (self.width,) * self.depth, train)


class ConvPool(nn.Module):
    """A 5x5 convolution, 2x2 max pooling and a ReLU, with the parameters of `nn.Conv`.

    Attributes:
        features: the output's channels.
        use_bias: whether the convolution adds a bias.
    """

    features: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        shape = (5, 5, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape).astype(x.dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        conv_pool = fast_conv_pool if train else inference_conv_pool
        return conv_pool(x, kernel, bias)


class AlexNet(BuiltInModel):
    """Pooled 5x5 convolutions, then dense layers of 384 and 192 units.

    Attributes:
        width: the channels of each convolution.
        depth: the number of convolutions. Each halves the image's sides.
    """

    width: int = 64
    depth: int = 2

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        require_images(x, f"an alexnet of depth {self.depth}", side=2**self.depth)
        x = self.cast(x, train)
        for i in range(1, self.depth + 1):
            x = ConvPool(self.width, self.use_bias, name=f"conv{i}")(x, train)
        return self.head(x, (384, 192), train)


class ResidualBlock(nn.Module):
    """Two normalised 3x3 convolutions beside a shortcut.

    Attributes:
        features: the output's channels.
        stride: that of the first convolution. Above 1, the shortcut is a 1x1 convolution.
    """

    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        layer = partial(_conv_norm, features=self.features, train=train)
        y = nn.relu(layer(x, "conv1", stride=self.stride))
        y = layer(y, "conv2")
        if self.stride > 1:
            x = layer(x, "shortcut", size=1, stride=self.stride)
        return nn.relu(x + y)


class ResNet(BuiltInModel):
    """Three stages of residual blocks with batch norm (He et al. 2016, for CIFAR-10).

    Attributes:
        width: the first stage's channels. Each later stage doubles them.
        depth: the blocks in each stage. 3 gives ResNet-20.
    """

    width: int = 16
    depth: int = 1

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        require_images(x, "a resnet")
        x = nn.relu(_conv_norm(self.cast(x, train), "stem", self.width, train))
        for stage in range(3):
            for i in range(self.depth):
                stride = 2 if stage > 0 and i == 0 else 1
                name = f"block{stage * self.depth + i + 1}"
                x = ResidualBlock(self.width * 2**stage, stride, name=name)(x, train)
        x = nn.Dropout(self.dropout, deterministic=not train)(x.mean((1, 2)))
        return self.head(x, (), train)


def _conv_norm(
    x: Array, name: str, features: int, train: bool, size: int = 3, stride: int = 1
) -> Array:
    x = nn.Conv(features, (size, size), stride, use_bias=False, dtype=x.dtype, name=name)(x)
    return nn.BatchNorm(
        use_running_average=not train, momentum=0.9, dtype=x.dtype, name=f"{name}_norm"
    )(x)
