"""Plain JAX models of many shapes: each as its function, its kernels' shapes and an input's."""

import functools
import itertools

import jax
import jax.numpy as jnp


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    space = "HWD"[: x.ndim - 2]
    layout, groups = (f"N{space}C", f"{space}IO", f"N{space}C"), x.shape[-1] // kernel.shape[-2]
    return jax.lax.conv_general_dilated(
        x, kernel, [1] * len(space), "SAME", None, None, layout, groups
    )


def mlp(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
    return functools.reduce(lambda h, kernel: jax.nn.relu(h) @ kernel, kernels, x)


def convolutional(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
    x = functools.reduce(lambda h, kernel: jax.nn.gelu(convolve(h, kernel)), kernels, x)
    return x.mean(tuple(range(1, x.ndim - 1)))


def transformer(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
    """Each block has four kernels: into and out of its attention, and into and out of its MLP."""
    for into, out, up, down in zip(*[iter(kernels)] * 4, strict=True):
        heads = (jax.nn.standardize(x) @ into).reshape(*x.shape[:2], 3, 4, -1)
        x += jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2)).reshape(x.shape) @ out
        x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
    return x.mean(axis=1)


MODELS = {
    "Small (64-64-10)": (mlp, [(64, 64), (64, 10)], (64,)),
    "Wide (512-4096-1000)": (mlp, [(512, 4096), (4096, 1000)], (512,)),
    "Deep (100 x 128)": (mlp, [(128, 128)] * 100, (128,)),
    "20 layers of 20 shapes": (mlp, list(itertools.pairwise(range(672, 0, -32))), (672,)),
    "Depthwise (4 blocks, 28x28x128)": (
        convolutional,
        [(3, 3, 1, 128), (1, 1, 128, 128)] * 4,
        (28, 28, 128),
    ),
    "Grouped (32 groups, 28x28x128)": (convolutional, [(3, 3, 4, 128)], (28, 28, 128)),
    "1-d (16,000 x 32)": (convolutional, [(9, 32, 32)], (16_000, 32)),
    "3-d (16x16x16x16)": (convolutional, [(3, 3, 3, 16, 32)], (16, 16, 16, 16)),
    "Transformer (6 blocks, 64 x 128)": (
        transformer,
        [(128, 384), (128, 128), (128, 512), (512, 128)] * 6,
        (64, 128),
    ),
}
