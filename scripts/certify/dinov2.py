"""The frozen backbone `facebook/dinov2-small` (Oquab et al. 2023), for small images."""

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

PATCH, GRID, WIDTH, HEADS, BLOCKS = 14, 11, 384, 6, 12
_PIXEL_MEAN, _PIXEL_DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

Weights = dict[str, jax.Array]


def load() -> Weights:
    """The published weights, with matrices as `(in, out)` and positions for the smaller grid."""
    stored = load_file(hf_hub_download("facebook/dinov2-small", "model.safetensors"))
    positions = stored.pop("embeddings.position_embeddings")[0]
    side = round((len(positions) - 1) ** 0.5)
    grid = positions[1:].reshape(side, side, WIDTH)
    grid = jax.image.resize(grid, (GRID, GRID, WIDTH), "bicubic", antialias=False)
    stored["positions"] = np.concatenate([positions[:1], grid.reshape(-1, WIDTH)])
    name = "embeddings.patch_embeddings.projection.weight"
    stored[name] = stored[name].transpose(0, 2, 3, 1).reshape(WIDTH, -1)
    return {
        name: jnp.asarray(array.T, jnp.bfloat16)
        if name.endswith("weight") and array.ndim == 2
        else jnp.asarray(array)
        for name, array in stored.items()
    }


def _dense(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    """Products in bfloat16 take half the time on a CPU that has them."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.bfloat16)
    y = jnp.dot(rows, weights[f"{name}.weight"], preferred_element_type=jnp.float32)
    return (y + weights[f"{name}.bias"]).reshape(*x.shape[:-1], -1)


def _norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-6) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _block(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    h = _norm(weights, f"{name}.norm1", x)
    query, key, value = (
        _dense(weights, f"{name}.attention.attention.{part}", h).reshape(*x.shape[:2], HEADS, -1)
        for part in ("query", "key", "value")
    )
    h = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
    x += weights[f"{name}.layer_scale1.lambda1"] * _dense(
        weights, f"{name}.attention.output.dense", h
    )
    h = jax.nn.gelu(_dense(weights, f"{name}.mlp.fc1", _norm(weights, f"{name}.norm2", x)))
    return x + weights[f"{name}.layer_scale2.lambda1"] * _dense(weights, f"{name}.mlp.fc2", h)


@jax.jit
def features(weights: Weights, images: jax.Array) -> jax.Array:
    """The class token, `(n, WIDTH)`, for RGB images from 0 to 1. They are read at 154 pixels."""
    n, side = len(images), GRID * PATCH
    x = jax.image.resize((images - _PIXEL_MEAN) / _PIXEL_DEVIATION, (n, side, side, 3), "bicubic")
    x = x.reshape(n, GRID, PATCH, GRID, PATCH * 3).swapaxes(2, 3).reshape(n, GRID * GRID, -1)
    x = _dense(weights, "embeddings.patch_embeddings.projection", x)
    first = jnp.broadcast_to(weights["embeddings.cls_token"], (n, 1, WIDTH))
    x = jnp.concatenate([first, x], axis=1) + weights["positions"]
    for i in range(BLOCKS):
        x = _block(weights, f"encoder.layer.{i}", x)
    return _norm(weights, "layernorm", x[:, 0])
