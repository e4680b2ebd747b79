"""Soundness: no model gets a Lipschitz bound below its true constant."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from oracles import normal, spectral, steepest_slope, unrolled

import lipmargin

EYE = np.eye(4, dtype=np.float32)


def after_a_layer(function, shape=(4,)):
    def model(w, x):
        return function(x @ w).reshape(len(x), -1)

    return lipmargin.measure(model, EYE, np.ones((1, *shape), "f"))


def gain(function, shape=(4,)):
    return float(np.exp(after_a_layer(function, shape).log_lipschitz))


NAMES = """celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid mish relu relu6
selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus tanh"""
ACTIVATIONS = {name: getattr(nn, name) for name in NAMES.split()} | {
    "exact gelu": functools.partial(nn.gelu, approximate=False),
    "own gelu": lambda x: 0.5 * x * (1 + jnp.tanh(jnp.sqrt(2 / jnp.pi) * (x + 0.044715 * x**3))),
    "own exact gelu": lambda x: x * 0.5 * (1 + lax.erf(x / jnp.sqrt(2.0))),
    "quick gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "steep leaky": functools.partial(nn.leaky_relu, negative_slope=-3.0),
    "own leaky": lambda x: jnp.maximum(0.2 * x, x),
    "own relu": lambda x: jnp.where(x > 0, x, 0),
    "steep elu": functools.partial(nn.elu, alpha=2.5),
    "clipped": lambda x: jnp.clip(x, 0.5, 2),
    **{f.__name__: f for f in (jnp.abs, jnp.sin, jnp.cos, jnp.arctan, jnp.arcsinh, lax.erf)},
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_have_their_steepest_slope_and_their_value_at_zero(name):
    activation = ACTIVATIONS[name]
    with jax.enable_x64():
        grid = np.linspace(-12, 12, 240_001)
        values = np.asarray(jax.jit(activation)(grid))
    slope, at_zero = np.abs(np.diff(values) / 1e-4).max(), abs(values[120_000])
    found = lipmargin.measure(lambda w, x: activation(x @ w) @ w, EYE, np.ones((1, 4), "f"))
    assert slope <= np.exp(found.log_lipschitz) <= 1.01 * slope
    assert np.exp(found.totals.gains.offset[1]) >= 2 * at_zero * (1 - 1e-6)


def pool(operation, start, window, stride, padding="VALID"):
    return lambda x: lax.reduce_window(x, start, operation, (1, *window), (1, *stride), padding)


LINEAR = {
    "times ten": lambda x: x * 10,
    "fixed scales": lambda x: x / np.float32([1, 2, -0.25, 4]),
    "mean": lambda x: x.mean(axis=1),
    "broadcast": lambda x: x[..., None] + jnp.zeros(3),
    "tile": lambda x: jnp.tile(x, 2),
    "stack": lambda x: jnp.stack([x, 2 * x], axis=1),
    "concatenate": lambda x: jnp.concatenate([3 * x, 4 * x], axis=2),
    "skip": lambda x: x + 0.5 * x,
    "slices": lambda x: x[:, ::2, ::-1].swapaxes(1, 2),
    "picks": lambda x: x[..., np.array([0, 0, 0, 2])],
    "mask": lambda x: jnp.where(np.arange(4) > 1, x, 7.0),
    "average pool": lambda x: pool(lax.add, 0.0, (2, 2), (2, 2))(x) / 4,
    "overlapping sums": pool(lax.add, 0.0, (3, 1), (2, 1), "SAME"),
}


@pytest.mark.parametrize("name", LINEAR)
def test_fixed_linear_maps(name):
    truth = spectral(unrolled(LINEAR[name], (16, 4)))
    assert truth <= gain(LINEAR[name], (16, 4)) <= 1.02 * truth


def test_max_pooling_counts_the_windows_that_hold_one_input():
    assert gain(pool(lax.max, -np.inf, (2, 2), (2, 2)), (6, 4)) == pytest.approx(1, rel=1e-4)
    overlapping = pool(lax.max, -np.inf, (3, 3, 1), (2, 2, 1))
    assert gain(overlapping, (7, 7, 4)) == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize("function, constant", [(nn.softmax, 0.5), (nn.log_softmax, 2)])
def test_softmax(function, constant):
    assert gain(lambda x: -function(x)) == pytest.approx(constant, rel=1e-4)
    assert 0.8 * constant < steepest_slope(function, (4,)) <= constant


def test_a_learned_slope_is_a_layer():
    params = {"kernel": EYE, "slope": np.float32([0.1, -3, 0, 1])}
    found = lipmargin.measure(
        lambda p, x: nn.leaky_relu(x @ p["kernel"], p["slope"]), params, np.ones((1, 4), "f")
    )
    assert list(found.layers) == ["kernel", "slope"]
    assert np.exp(found.log_lipschitz) == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize(
    "function, name",
    [
        (lambda x: x * x, "mul"),
        (lambda x: jnp.einsum("ni,nj->nij", x, x), "dot_general"),
        (jnp.exp, "exp"),
        (lambda x: 1 / x, "div"),
        (nn.glu, "mul"),
        (lambda x: jnp.where(x > 1, x, 0), "gt"),
        (lambda x: x * nn.sigmoid(x + 5), "mul"),
        (lambda x: 0.5 * x * (1 + jnp.tanh(0.7978846 * (x + 0.044715 * x**2))), "integer_pow"),
        (lambda x: x.astype(int).astype(float), "convert_element_type"),
        (
            lambda x: lax.fori_loop(0, jnp.int32(3) + jnp.arange(2)[1], lambda _, y: 2 * y, x),
            "while",
        ),
    ],
)
def test_an_operation_without_a_constant_is_named_with_its_place(function, name):
    found = after_a_layer(function)
    assert found.layers["params"].group == 4
    for total in ("log_lipschitz", "log_complexity"):
        with pytest.raises(lipmargin.UnsupportedOperation, match=rf"`{name}`.* at \S+\.py:\d+"):
            getattr(found, total)


def test_a_declared_constant_is_used_under_transformations():
    def bump(x):
        return jnp.exp(-(x**2))

    declared = lipmargin.declare_lipschitz(bump, 0.86)
    np.testing.assert_array_equal(declared(jnp.asarray(EYE)), bump(jnp.asarray(EYE)))
    wrapped = jax.checkpoint(jax.vmap(declared))
    found = lipmargin.measure(lambda w, x: wrapped(x @ w) @ w, EYE, np.ones((1, 4), "f"))
    assert np.exp(found.log_lipschitz) == pytest.approx(0.86, rel=1e-4)
    assert np.exp(found.totals.gains.offset[1]) == pytest.approx(2, rel=1e-4)


def test_a_declared_argument_counts_each_time_that_it_is_used():
    add = lipmargin.declare_lipschitz(jnp.add, 2**0.5)
    assert gain(lambda x: add(x, x)) == pytest.approx(2, rel=1e-4)

    def with_shared_context(x):
        return jax.vmap(add, (1, None), 1)(x[:, 1:], x[:, 0])

    assert gain(with_shared_context, (17, 4)) >= spectral(unrolled(with_shared_context, (17, 4)))


def test_padding_is_not_confused_with_reordered_channels():
    def model(kernel, x):
        both = jnp.concatenate([v.reshape(-1, 1, 4) for v in (x, x.swapaxes(2, 3))], axis=1)
        layout = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(both, kernel, (1,), "VALID", None, None, layout)[:, 0]

    found = lipmargin.measure(model, np.stack([EYE, -0.9 * EYE]), np.ones((1, 1, 2, 2), "f"))
    assert np.exp(found.log_lipschitz) >= 1.9


@pytest.mark.parametrize(
    "constant",
    [
        lambda x: jnp.tile(jnp.arange(4.0), (len(x), 1)),
        lambda x: jnp.repeat(jnp.arange(4.0)[None], len(x), axis=0),
        lambda x: jnp.tanh(jnp.ones_like(x) @ EYE),
        lambda x: jnp.arange(4.0)[jnp.broadcast_to(jnp.arange(4), x.shape)],
    ],
)
def test_a_constant_that_is_the_same_for_all_examples_is_accepted(constant):
    assert gain(lambda x: x + constant(x)) == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(axis=0),
        lambda x: x[::-1],
        lambda x: jnp.roll(x, 1, axis=0),
        lambda x: jnp.cumsum(x, axis=0),
        lambda x: x.T.reshape(x.shape),
        lambda x: x + x[0],
        lambda x: x + x.T,
        lambda x: x.T,
        lambda x: x + jnp.arange(16.0).reshape(4, 4),
        lambda x: x + jnp.tile(jnp.arange(4.0)[:, None], (1, 4)),
        lambda x: x + x.reshape(4, 2, 2).reshape(4, 4, order="F")[:1],
        lambda x: lipmargin.declare_lipschitz(lambda v: jnp.fft.fft(v).real, 2)(x)[::-1],
        lambda x: x @ x.T,
        lambda x: x[np.array([1, 0, 3, 2])],
        lambda x: nn.softmax(x, axis=0),
        lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape),
    ],
)
def test_mixing_examples_is_refused(function):
    with pytest.raises(ValueError, match="mixes the examples"):
        lipmargin.measure(lambda w, x: function(x @ w), EYE, np.ones((4, 4), "f"))


def random_network(seed):
    """A graph of steps on (positions, 4) examples, each on earlier values picked at random."""
    rng = np.random.default_rng(seed)
    activations = list(ACTIVATIONS.values())
    kinds = [
        lambda p, a, b, f: a @ p["w"] + p["c"],
        lambda p, a, b, f: f(a @ p["w"]),
        lambda p, a, b, f: f(a * p["c"]) - 0.7 * b,
        lambda p, a, b, f: jnp.concatenate([a, f(b)], axis=-1) @ jnp.tile(p["w"], (2, 1)),
        lambda p, a, b, f: jnp.maximum(a, b + p["c"]),
        lambda p, a, b, f: a + b.mean(axis=1, keepdims=True),
        lambda p, a, b, f: pool(lax.add, 0.0, (2, 1), (1, 1), "SAME")(f(a)),
        lambda p, a, b, f: jnp.roll(a, 1, axis=1) + a[:, :1],
    ]
    plan = [
        (
            kinds[rng.integers(2 if i == 0 else len(kinds))],
            rng.integers(i + 1),
            rng.choice(activations),
        )
        for i in range(6)
    ]

    def model(params, x):
        values = [x]
        for i, (kind, other, activation) in enumerate(plan):
            values.append(kind(params[i % 4], values[-1], values[other], activation))
        return values[-1].reshape(len(x), -1)

    # Near the identity, the bound is close to the truth, so that a missing factor would show.
    return model, [
        {"w": EYE + normal(seed + i, 4, 4, scale=0.05), "c": 1 + normal(i, 4, scale=0.1)}
        for i in range(4)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_random_architectures(seed):
    model, params = random_network(seed)
    bound = np.exp(lipmargin.measure(model, params, np.ones((1, 3, 4), "f")).log_lipschitz)
    assert bound / 30 < steepest_slope(functools.partial(model, params), (3, 4)) <= bound
