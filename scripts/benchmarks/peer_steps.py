"""Bare SGD steps of the built-in AlexNet, written with stock Flax layers and in PyTorch.

Each function takes `(width, batch_size)` and returns a callable that runs one step on a fixed
CIFAR-shaped batch, on the default device, and waits for it. Neither computes any statistics.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

LEARNING_RATE = 0.01
NUM_CLASSES = 10


class StockAlexNet(nn.Module):
    """The function of `lipmargin.training.models.AlexNet`, as Flax's examples would write it."""

    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.Conv(self.width, (5, 5), use_bias=False)(x))
            x = nn.max_pool(x, (2, 2), strides=(2, 2))
        x = x.reshape(len(x), -1)
        for features in (384, 192):
            x = nn.relu(nn.Dense(features, use_bias=False)(x))
        return nn.Dense(NUM_CLASSES, use_bias=False)(x)


def random_batch(batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    images = rng.standard_normal((batch_size, 32, 32, 3), dtype=np.float32)
    return images, rng.integers(NUM_CLASSES, size=batch_size)


def linen_step(model: nn.Module, batch_size: int) -> Callable[[], None]:
    """The bare step of any linen model without batch statistics."""
    images, labels = jax.device_put(random_batch(batch_size))
    params = jax.jit(model.init)(jax.random.key(0), images)

    def loss(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model.apply(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit(donate_argnums=0)
    def update(params: Any, images: jax.Array, labels: jax.Array) -> Any:
        grads = jax.grad(loss)(params, images, labels)
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, grads)

    def step() -> None:
        nonlocal params
        params = jax.block_until_ready(update(params, images, labels))

    return step


def flax_step(width: int, batch_size: int) -> Callable[[], None]:
    """One step with `nn.Conv`, `nn.max_pool` and `nn.Dense`."""
    return linen_step(StockAlexNet(width), batch_size)


def torch_step(width: int, batch_size: int) -> Callable[[], None]:
    """One eager PyTorch step, channels last."""
    import torch
    from torch import nn as layers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # as JAX does
    model: Any = layers.Sequential(
        layers.Conv2d(3, width, 5, padding=2, bias=False),
        layers.ReLU(inplace=True),
        layers.MaxPool2d(2),
        layers.Conv2d(width, width, 5, padding=2, bias=False),
        layers.ReLU(inplace=True),
        layers.MaxPool2d(2),
        layers.Flatten(),
        layers.Linear(8 * 8 * width, 384, bias=False),
        layers.ReLU(inplace=True),
        layers.Linear(384, 192, bias=False),
        layers.ReLU(inplace=True),
        layers.Linear(192, NUM_CLASSES, bias=False),
    )
    model = model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    images, labels = (torch.from_numpy(array).to(device) for array in random_batch(batch_size))
    images = images.permute(0, 3, 1, 2)  # NHWC memory is what channels last means

    def step() -> None:
        optimizer.zero_grad()
        layers.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return step
