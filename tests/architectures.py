"""Operations of every kind that has a rule, and random networks made of them.

Each operation maps a batch of (3, 4) examples to another.
"""

import functools

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from oracles import normal

SHAPE = (3, 4)
EYE = np.eye(4, dtype=np.float32)
_NAMES = """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6
selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus tanh"""
ACTIVATIONS = {name: getattr(nn, name) for name in _NAMES.split()} | {
    "exact gelu": functools.partial(nn.gelu, approximate=False),
    "own gelu": lambda x: 0.5 * x * (1 + jnp.tanh(jnp.sqrt(2 / jnp.pi) * (x + 0.044715 * x**3))),
    "own exact gelu": lambda x: x * 0.5 * (1 + lax.erf(x / jnp.sqrt(2.0))),
    "quick gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "steep leaky": functools.partial(nn.leaky_relu, negative_slope=-3.0),
    "own leaky": lambda x: jnp.maximum(0.2 * x, x),
    "own relu": lambda x: jnp.where(x > 0, x, 0),
    "own sigmoid": lambda x: 1 / (1 + jnp.exp(-x)),
    "steep elu": functools.partial(nn.elu, alpha=2.5),
    "clipped": lambda x: jnp.clip(x, 0.5, 2),
    "clamped": lambda x: lax.clamp(x.dtype.type(-1), x, x.dtype.type(2)),
    **{f.__name__: f for f in (jnp.abs, jnp.sin, jnp.cos, jnp.arctan, jnp.arcsinh)},
    **{f.__name__: f for f in (lax.erf, lax.erfc)},
}


def pool(operation, start, window, stride, padding="VALID"):
    return lambda x: lax.reduce_window(x, start, operation, (1, *window), (1, *stride), padding)


def maxmin(x):
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([jnp.maximum(a, b), jnp.minimum(a, b)], axis=-1)


def layer_norm(x, eps=0.1):
    return linen.LayerNorm(eps, use_scale=False, use_bias=False).apply({}, x)


def rms_norm(x, eps=0.1):
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def attention(x):
    h = layer_norm(x).reshape(len(x), 3, 2, 2)
    return nn.dot_product_attention(h, h, h, is_causal=True).reshape(x.shape)


def two_softmaxes(x):
    flat = x.reshape(len(x), -1)
    parts = [nn.log_softmax(flat[:, :2]), nn.log_softmax(flat[:, 2:])]
    return jnp.concatenate(parts, axis=1).reshape(x.shape)


def _spread(smaller):
    return lambda x: jnp.broadcast_to(smaller(x), x.shape)


LINEAR = {
    "negative": lambda x: -2 * x,
    "rounding": lambda x: lax.reduce_precision(x, 11, 52),
    "fixed scales": lambda x: x / np.float32([1, 2, -0.5, 4]),
    "mask": lambda x: jnp.where(np.arange(4) > 1, x, 0),
    "roll": lambda x: jnp.roll(x, 1, axis=1) + x[:, :1],
    "flip": lambda x: x[:, ::-1].swapaxes(1, 2).reshape(x.shape),
    "tile": lambda x: jnp.tile(x[..., :2], 2),
    "stack": lambda x: jnp.stack(jnp.unstack(x, axis=1)[:1] * 3, axis=1),
    "pad": lambda x: jnp.pad(x, ((0, 0), (1, 0), (0, 0)), "edge")[:, :3],
    "zero pad": lambda x: jnp.pad(x, ((0, 0), (0, 0), (1, 1)))[..., 1:5],
    "blur": lambda x: lax.conv(x, jnp.ones((3, 3, 2)), (1,), "SAME"),
    "centre": lambda x: x - x.mean(axis=-1, keepdims=True),
    "sum pool": pool(lax.add, 0.0, (2, 2), (1, 1), "SAME"),
    "cumsum": lambda x: jnp.cumsum(x, axis=-1),
    "fft": lambda x: jnp.fft.ifft(jnp.fft.fft(x).conj() * 1j).imag + jnp.fft.fft(x, axis=1).real,
    "resize": lambda x: jax.image.resize(x[:, :2], x.shape, "bilinear"),
    "indices out of range": lambda x: x[..., np.arange(4) + 2],
    "clipped indices": lambda x: jnp.take(x, jnp.arange(4) - 2, axis=2, mode="clip"),
    "dynamic slice": _spread(lambda x: lax.dynamic_slice_in_dim(x, jnp.arange(9)[7], 1, axis=2)),
    "dynamic update": lambda x: lax.dynamic_update_slice_in_dim(x, x[..., :1], 9, axis=2),
    "set": lambda x: x.at[..., ::2].set(3 * x[..., 1::2]),
    "add at": lambda x: x.at[..., np.array([0, 0, 7])].add(x[..., 1:]),
}

NONLINEAR = {
    "softmax": nn.softmax,
    "softmax over two axes": lambda x: nn.softmax(3 * x, axis=(1, 2)),
    "masked softmax": lambda x: nn.softmax(x, where=np.arange(4) > 1),
    "log softmax": lambda x: nn.log_softmax(x, axis=1),
    "two softmaxes": two_softmaxes,
    "max pool": pool(lax.max, -np.inf, (2, 2), (1, 1), "SAME"),
    "min pool": pool(lax.min, np.inf, (3, 1), (1, 1), "SAME"),
    "max": _spread(lambda x: x.max(axis=1, keepdims=True)),
    "min": _spread(lambda x: x.min(axis=2, keepdims=True)),
    "maxout": lambda x: jnp.tile(jnp.maximum(x[..., :2], x[..., 1:3]), 2),
    "sort": jnp.sort,
    "top k": lambda x: jnp.tile(lax.top_k(x, 2)[0], 2),
    "maxmin": maxmin,
    "l2 pool": lambda x: jnp.sqrt(pool(lax.add, 0.0, (2, 2), (1, 1), "SAME")(x**2) / 4 + 0.01),
    "magnitudes": lambda x: jnp.abs(jnp.fft.fft(x + 0.1)),
    "set twice": lambda x: x.at[..., np.array([0, 3])].set(jnp.tanh(x[..., 1:3])),
    "offset": lambda x: jnp.where(np.arange(4) > 1, x, 7.0) - 1,
    "layer norm": layer_norm,
    "rms norm": rms_norm,
    "group norm": lambda x: linen.GroupNorm(2, epsilon=0.1, use_scale=False, use_bias=False).apply(
        {}, x
    ),
    "gate": lambda x: jnp.tanh(x) * nn.sigmoid(2 * x[:, :1]),
    "square": lambda x: jnp.sin(x) ** 2,
    "glu": lambda x: jnp.tile(nn.glu(2 * rms_norm(x) + 1), 2),
    "attention": attention,
}

OPERATIONS = ACTIVATIONS | LINEAR | NONLINEAR

_JOINS = [
    lambda p, a, b, f: a @ p["w"] + p["c"],
    lambda p, a, b, f: f(a @ p["w"]),
    lambda p, a, b, f: f(a * p["c"]) - 0.7 * b,
    lambda p, a, b, f: jnp.concatenate([a, f(b)], axis=-1) @ jnp.tile(p["w"], (2, 1)),
    lambda p, a, b, f: jnp.maximum(f(a), b + p["c"]),
    lambda p, a, b, f: f(a) + b.mean(axis=1, keepdims=True),
    lambda p, a, b, f: f(jnp.tanh(a) @ p["w"] + p["c"]) * nn.sigmoid(b),
    lambda p, a, b, f: a + nn.softmax(rms_norm(a) @ jnp.sin(b).mT) @ f(rms_norm(b) * p["c"]),
]


def random_network(seed, depth=6):
    """A model and its params: steps on (3, 4) examples, each on earlier values picked at random."""
    rng = np.random.default_rng(seed)
    kinds = [list(kind.values()) for kind in (ACTIVATIONS, LINEAR, NONLINEAR)]
    plan = [
        (rng.choice(_JOINS if i else _JOINS[:2]), rng.integers(i + 1), rng.choice(kinds[i % 3]))
        for i in range(depth)
    ]

    def model(params, x):
        values = [x]
        for i, (join, other, operation) in enumerate(plan):
            values.append(join(params[i % 4], values[-1], values[other], operation))
        return 1.0 * values[-1].reshape(len(x), -1)

    # Near the identity, the bound is close to the truth, so that a missing factor would show.
    return model, [
        {"w": EYE + normal(seed + i, 4, 4, scale=0.05), "c": 1 + normal(i, 4, scale=0.1)}
        for i in range(4)
    ]
