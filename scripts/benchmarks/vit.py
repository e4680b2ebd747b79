"""The first `measure` of a ViT-B/16, in a process of its own, with its peak memory."""

import resource
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from timing import Rows, duration, once

import lipmargin


class ViTBase(nn.Module):
    """Twelve blocks of twelve heads, on patches of 16x16 pixels and a class token."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(768, (16, 16), 16)(images).reshape(len(images), -1, 768)
        token = self.param("token", nn.initializers.zeros, (1, 1, 768))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x += self.param("positions", nn.initializers.zeros, (1, *x.shape[1:]))
        for _ in range(12):
            x += nn.MultiHeadAttention(12)(nn.LayerNorm()(x))
            x += nn.Dense(768)(nn.gelu(nn.Dense(3072)(nn.LayerNorm()(x))))
        return nn.Dense(1000)(nn.LayerNorm()(x)[:, 0])


def _measured() -> tuple[float, float, float]:
    """Gaussian weights are the hard case: their singular values crowd together at the top."""
    model, images = ViTBase(), jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda like: jnp.asarray(0.02 * rng.standard_normal(like.shape, np.float32)),
        jax.eval_shape(model.init, jax.random.key(0), images),
    )
    first, later = (
        once(lambda: lipmargin.measure(model.apply, params, images).log_lipschitz) for _ in range(2)
    )
    return first, later, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def run() -> Rows:
    first, later, gigabytes = map(
        float, subprocess.check_output([sys.executable, __file__]).split()
    )
    yield (
        "`measure` on a ViT-B/16: first call, then again; the process's peak memory",
        f"{duration(first)}, {duration(later)}; {gigabytes:.1f} GB",
    )


if __name__ == "__main__":
    print(*_measured())
