"""The upper end on each kind of operation, and on random architectures made of them."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from architectures import SHAPE, maxmin, random_network
from jax import lax
from oracles import normal, spectral, steepest_slope, unrolled

import lipmargin
from lipmargin import lipschitz_constant
from lipmargin.lipschitz import linearization
from lipmargin.network.building import read_network

WIDTH = 6


BLOCKS = {
    "relu": lambda h, w: jax.nn.relu(h @ w + 0.3),
    "gelu": lambda h, w: jax.nn.gelu(h @ w),
    "abs": lambda h, w: jnp.abs(h @ w) - h,
    "sigmoid": lambda h, w: 4 * jax.nn.sigmoid(h @ w),
    "learned slopes": lambda h, w: jax.nn.leaky_relu(h, 3 * w[0]),
    "elu": lambda h, w: jax.nn.elu(h, 3 * w[0]),
    "skip": lambda h, w: h - jnp.tanh(h @ w),
    "maximum of branches": lambda h, w: jnp.maximum(h, h @ w),
    "broadcast minimum": lambda h, w: jnp.minimum(h, h @ w[:, :1]),
    "broadcast threshold": lambda h, w: jnp.maximum(h @ w[:, :1], w[:1]),
    "maxmin": lambda h, w: maxmin(h @ w),
    "concatenation": lambda h, w: jnp.concatenate([h[:, :2], jnp.sin(h @ w)[:, 2:]], axis=1),
    "clamped indices": lambda h, w: h[:, np.arange(WIDTH) + jnp.int32(3)] @ w,
    "long maximum": lambda h, w: h - jnp.max(h @ w, axis=1, keepdims=True),
    "pooling": lambda h, w: lax.reduce_window(h @ w, -np.inf, lax.max, (1, 3), (1, 1), "SAME"),
    "wide pooling": lambda h, w: lax.reduce_window(h @ w, np.inf, lax.min, (1, 5), (1, 1), "SAME"),
    "sort": lambda h, w: jnp.sort(h @ w, axis=1),
    "softmax": lambda h, w: h + jax.nn.softmax(h @ w),
    "normalisation": lambda h, w: h * lax.rsqrt(jnp.mean(h * h, axis=1, keepdims=True) + 1) @ w,
    "gate": lambda h, w: jnp.tanh(h) * jax.nn.sigmoid(h @ w),
    "spectrum": lambda h, w: jnp.abs(jnp.fft.fft(h @ w)),
    "declared": lambda h, w: lipmargin.declare_lipschitz(lambda z: jnp.exp(-z * z), 0.86)(h @ w),
}


def chain(names):
    def model(kernels, h):
        for name, kernel in zip(names, kernels, strict=False):
            h = BLOCKS[name](h, kernel)
        return h @ kernels[-1]

    return model


def random_architectures():
    """Each block is in one of them."""
    names = np.random.default_rng(0).permutation(list(BLOCKS))
    return [part.tolist() for part in np.array_split(names, 4)]


@pytest.mark.parametrize("names", random_architectures(), ids=", ".join)
def test_random_architectures(names):
    kernels = [normal(i, WIDTH, WIDTH, scale=WIDTH**-0.5) for i in range(len(names) + 1)]
    model, x = chain(names), normal(9, 16, WIDTH)
    lower, upper = lipschitz_constant(model, kernels, x)
    product = math.exp(lipmargin.measure(model, kernels, x).log_lipschitz)
    assert 0 < lower <= upper < 0.9 * product
    assert steepest_slope(lambda x: model(kernels, x), (WIDTH,)) <= upper


def test_a_random_graph_with_gates_and_joins():
    (model, params), x = random_network(0, depth=4), normal(9, 16, *SHAPE)
    lower, upper = lipschitz_constant(model, params, x)
    assert 0 < lower <= upper < math.exp(lipmargin.measure(model, params, x).log_lipschitz)


@functools.partial(jax.jit, static_argnums=0)
def furthest(relaxation, constants, dx, u):
    """The most that `u . dy` can be, if no unknown feeds another: each is as long as it may be, and
    points along its gradient."""
    gradients = {}

    def keep(index, gradient):
        gradients[index] = gradient
        return jnp.zeros((len(u), *relaxation.unknowns[index].z.shape))

    def longest(index, z):
        axes = tuple(range(1, 1 + relaxation.unknowns[index].joint_axes))
        along, limit = (
            jnp.sqrt(jnp.sum(a * a, axes, keepdims=True)) for a in (gradients[index], z)
        )
        return gradients[index] * limit / (along + 1e-30)

    relaxation.backward(constants, u, keep)
    return jnp.sum(u * relaxation.forward(constants, dx, longest), axis=1)


# In these, unknowns feed one another, or the gains depend on the network's.
@pytest.mark.parametrize("name", sorted(BLOCKS.keys() - {"pooling", "gate"}))
def test_every_change_of_a_block_is_enclosed(name):
    kernel, count = normal(0, WIDTH, WIDTH, scale=WIDTH**-0.5), 4000

    def model(kernel, x):
        return BLOCKS[name](x, kernel)

    network, weights = read_network(model, kernel, np.zeros((2, WIDTH), "f"))
    relaxation, constants = linearization.relax(network, weights, None)
    assert relaxation.depth <= 2
    x, sizes = normal(1, 2 * count, WIDTH, scale=2), np.geomspace(0.03, 3, count, dtype="f")
    dx = normal(2, count, 2 * WIDTH) * sizes[:, None]
    ends = jax.jit(model)(kernel, np.concatenate([x + dx.reshape(x.shape), x]))
    dy = np.subtract(*np.reshape(np.asarray(ends), (2, count, -1)))
    for u in normal(3, *dy.shape), dy:
        assert np.all(
            np.sum(u * dy, axis=1) <= np.asarray(furthest(relaxation, constants, dx, u)) + 1e-3
        )


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv(4, (3, 2), (2, 1), feature_group_count=2, kernel_dilation=(1, 2)), (5, 4, 4)),
        (nn.ConvTranspose(2, (3,), (2,), "CIRCULAR"), (5, 3)),
    ],
)
def test_two_convolutions_in_a_row_get_their_products_norm(layer, shape):
    model = nn.Sequential([layer, lambda h: h.swapaxes(1, -1), nn.Conv(2, (2,), padding="VALID")])
    x = normal(0, 2, *shape)
    params = model.init(jax.random.key(0), x)
    truth = spectral(unrolled(lambda x: model.apply(params, x), shape))
    lower, upper = lipschitz_constant(model.apply, params, x)
    assert 0.99 * truth <= lower <= truth <= upper <= 1.002 * truth


def test_embedded_tokens_beside_a_mask_and_bytes():
    def model(params, batch):
        tokens = params["table"][batch["ids"]] * batch["mask"][..., None]
        return (tokens.sum(axis=1) + batch["bytes"] / 2) @ params["head"]

    params = {"table": normal(0, 7, 4, scale=100), "head": normal(1, 4, 3)}
    batch = {
        "ids": np.arange(6).reshape(2, 3),
        "mask": np.ones((2, 3), bool),
        "bytes": np.ones((2, 4), np.uint8),
    }
    truth = math.sqrt(3 + 1 / 4) * spectral(params["head"])
    lower, upper = lipschitz_constant(model, params, batch)
    assert 0.999 * truth <= lower <= truth <= upper <= 1.003 * truth


def test_half_precision_64_bit_types_and_strict_promotion():
    kernel, x = normal(0, WIDTH, 3), normal(1, 4, WIDTH)

    def model(kernel, x):
        return jax.nn.relu(x.astype(kernel.dtype) @ kernel)

    def holds(kernel):
        lower, upper = lipschitz_constant(model, kernel, x)
        return 0.999 * upper / 1.003 <= lower <= spectral(np.asarray(kernel, float)) <= upper

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert holds(jnp.asarray(kernel, jnp.bfloat16))
    with jax.enable_x64():
        assert holds(kernel.astype(float))
