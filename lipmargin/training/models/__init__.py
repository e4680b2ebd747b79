"""The built-in classifiers: ordinary Flax modules, called as `apply(variables, x, train=...)`."""

from functools import partial
from typing import Any

import flax.linen as nn
from jax import Array

from lipmargin.training.models.conv_pool import fast_conv_pool, inference_conv_pool


class _WithHead(nn.Module):
    """What the built-in models share: their options, and their last, dense layers."""

    num_classes: int
    use_bias: bool = False
    dropout: float = 0.0

    @nn.nowrap
    def head(self, x: Array, hidden: tuple[int, ...], train: bool) -> Array:
        x = x.reshape(len(x), -1)
        for i, features in enumerate(hidden, 1):
            x = nn.relu(nn.Dense(features, use_bias=self.use_bias, name=f"dense{i}")(x))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(self.num_classes, use_bias=self.use_bias, name="logits")(x)


class MLP(_WithHead):
    """`depth` hidden layers of `width` units on the flattened input."""

    width: int = 512
    depth: int = 2

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        return self.head(x, (self.width,) * self.depth, train)


class ConvPool(nn.Module):
    """A 5x5 convolution, 2x2 max pooling and a ReLU, with the parameters of `nn.Conv`."""

    features: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        shape = (5, 5, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, shape[-1:]) if self.use_bias else None
        return (fast_conv_pool if train else inference_conv_pool)(
            x.astype(kernel.dtype), kernel, bias
        )


class AlexNet(_WithHead):
    """`depth` pooled 5x5 convolutions of `width` channels, then 384 and 192 units."""

    width: int = 64
    depth: int = 2

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        _require_images(x, f"an alexnet of depth {self.depth}", side=2**self.depth)
        for i in range(1, self.depth + 1):
            x = ConvPool(self.width, self.use_bias, name=f"conv{i}")(x, train)
        return self.head(x, (384, 192), train)


class ResidualBlock(nn.Module):
    """Two normalised 3x3 convolutions beside a shortcut, which is projected if it has a stride."""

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


class ResNet(_WithHead):
    """Three stages of `depth` residual blocks, with 1, 2 and 4 times `width` channels."""

    width: int = 16
    depth: int = 1

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        _require_images(x, "a resnet", side=1)
        x = nn.relu(_conv_norm(x, "stem", self.width, train))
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
    x = nn.Conv(features, (size, size), stride, use_bias=False, name=name)(x)
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, name=f"{name}_norm")(x)


def _require_images(x: Array, model: str, side: int) -> None:
    if x.ndim != 4:
        raise ValueError(
            f"{model} needs images, but each example has shape {x.shape[1:]}: "
            "use model=mlp, or save the inputs as (n, height, width, channels)"
        )
    if min(x.shape[1:3]) < side:
        raise ValueError(
            f"{model} needs images of at least {side}x{side}, not {x.shape[1]}x{x.shape[2]}: "
            "lower depth, or use model=mlp"
        )


MODELS: dict[str, type[_WithHead]] = {"mlp": MLP, "alexnet": AlexNet, "resnet": ResNet}


def build(config: Any, num_classes: int) -> nn.Module:
    """The model that a checked config names. A `width` or `depth` of 0 means the model's own."""
    if config.model not in MODELS:
        raise ValueError(f"unknown model {config.model!r}: choose from {', '.join(MODELS)}")
    chosen = {name: config[name] for name in ("width", "depth") if config[name]}
    return MODELS[config.model](num_classes, config.use_bias, config.dropout, **chosen)
