"""Worked values for the rules, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from architectures import maxmin, pool
from jax import lax, nn
from oracles import group, normal, spectral, steepest_slope, unrolled

import lipmargin

EYE = np.eye(4, dtype=np.float32)


def after_a_layer(function, shape=(4,)):
    def model(w, x):
        return function(x @ w).reshape(len(x), -1)

    return lipmargin.measure(model, EYE, np.ones((1, *shape), "f"))


def gain(function, shape=(4,)):
    return float(np.exp(after_a_layer(function, shape).log_lipschitz))


ANGLES = np.outer(np.arange(16), [1, 0.1, 1, 0.1]).astype("f")
SCALES = np.float32([100, 0.01, 1, 1])


def turned(x):
    return jnp.concatenate([-x[..., 2:], x[..., :2]], axis=-1)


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
    "overlapping sums": pool(lax.add, 0.0, (3, 3), (2, 1), "SAME"),
    "centred": lambda x: x - x.mean(axis=1, keepdims=True),
    "pixel unshuffle": lambda x: jnp.concatenate(
        [x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], axis=-1
    ),
    "running sums": lambda x: jnp.cumsum(x, axis=-1),
    "clamped indices": lambda x: x[:, np.arange(16) + 12],
    "resized": lambda x: jax.image.resize(x, (len(x), 24, 6), "bicubic"),
    "Fourier mixing": lambda x: jnp.fft.fft2(x).real,
    "rotary positions": lambda x: x * jnp.cos(ANGLES) + turned(x) * jnp.sin(ANGLES),
    "undone scales": lambda x: (x / SCALES) @ np.diag(SCALES),
}


@pytest.mark.parametrize("name", LINEAR)
def test_fixed_linear_maps(name):
    truth = spectral(unrolled(LINEAR[name], (16, 4)))
    assert truth <= gain(LINEAR[name], (16, 4)) <= 1.002 * truth


def test_worked_norms_of_linear_primitives():
    assert gain(lambda x: jnp.cumsum(x, axis=1)) == pytest.approx(2.879385, rel=1e-4)
    clamped, eye = (lambda h: h[:, np.arange(8) + 4]), np.eye(8, dtype="f")
    measured = lipmargin.measure(lambda w, x: clamped(x @ w), eye, np.ones((1, 8), "f"))
    assert np.exp(measured.log_lipschitz) == pytest.approx(5**0.5, rel=1e-4)
    for example in (jnp.ones((1, 8)), jnp.ones((9, 8))):
        lower, upper = lipmargin.spectral_norm(clamped, example)
        assert lower <= 5**0.5 <= upper < 1.002 * lower


def test_a_fixed_matrix_is_no_layer():
    kernel = normal(0, 64, 3)

    def model(w, x):
        return jax.image.resize(x, (len(x), 8, 8), "bilinear").reshape(len(x), -1) @ w

    measured = lipmargin.measure(model, kernel, np.ones((1, 4, 4), "f"))
    assert list(measured.layers) == ["params"]
    assert np.exp(measured.log_complexity) == pytest.approx(2 * group(kernel), rel=1e-3)


def test_several_inputs_are_one_vector():
    def model(w, x):
        return jnp.concatenate([x["a"], x["b"].reshape(-1, 2) / 2], axis=1) @ w

    example = {"a": np.ones((3, 2), "f"), "b": np.ones((3, 1, 2), "f")}
    assert np.exp(lipmargin.measure(model, EYE, example).log_lipschitz) == pytest.approx(1, 1e-4)


def interleaved(x):
    larger, smaller = jnp.maximum(x[:, ::2], x[:, 1::2]), jnp.minimum(x[:, 1::2], x[:, ::2])
    return jnp.stack([larger, smaller], axis=-1)


def by_reductions(x):
    pairs = x.reshape(-1, 2, 2)
    return jnp.concatenate([pairs.min(axis=2), pairs.max(axis=2)], axis=1)


def written_in_place(x):
    a, b = x[:, ::2], x[:, 1::2]
    return jnp.zeros_like(x).at[:, ::2].set(jnp.maximum(a, b)).at[:, 1::2].set(jnp.minimum(a, b))


@pytest.mark.parametrize(
    "function",
    [
        maxmin,
        interleaved,
        by_reductions,
        written_in_place,
        lambda x: -jnp.sort(-x.reshape(-1, 2, 2), descending=True),
        lambda x: jnp.maximum(*jnp.split(x, 2, axis=1)),
        lambda x: 2 * jnp.sqrt(pool(lax.add, 0.0, (4,), (4,))(x * x) / 4 + 1e-6),
        lambda x: jnp.linalg.norm(x.reshape(-1, 2, 2), axis=-1),
    ],
)
def test_sorting_and_l2_pooling_keep_distances(function):
    assert gain(function) == pytest.approx(1, rel=1e-4)


def test_max_pooling_counts_the_windows_that_hold_one_input():
    assert gain(pool(lax.max, -np.inf, (2, 2), (2, 2)), (6, 4)) == pytest.approx(1, rel=1e-4)
    overlapping = pool(lax.max, -np.inf, (3, 3, 1), (2, 2, 1))
    assert gain(overlapping, (7, 7, 4)) == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize("function, constant", [(nn.softmax, 0.5), (nn.log_softmax, 2)])
def test_softmax(function, constant):
    assert gain(lambda x: -function(x)) == pytest.approx(constant, rel=1e-4)
    assert 0.8 * constant < steepest_slope(function, (4,)) <= constant


@pytest.mark.parametrize(
    "function, constant",
    [
        (lambda x: jnp.exp(x) / jnp.exp(x).sum(axis=-1)[:, None], 0.5),
        (lambda x: (e := jnp.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True), 0.5),
        (lambda x: jnp.exp(nn.log_softmax(x)), 0.5),
        (lambda x: x - nn.logsumexp(x, axis=1, keepdims=True), 2),
        (lambda x: jnp.log(nn.softmax(x)), 2),
    ],
)
def test_other_spellings_of_softmax(function, constant):
    assert gain(lambda x: -function(x)) == pytest.approx(constant, rel=1e-4)


def test_each_softmax_has_the_rule_of_its_own_length():
    def model(w, x):
        return jnp.concatenate([nn.log_softmax(x @ w[0]), nn.log_softmax(x @ w[1])], axis=1)

    kernels = [np.eye(100, 2, dtype="f"), np.eye(100, dtype="f")]
    measured = lipmargin.measure(model, kernels, np.ones((1, 100), "f"))
    assert np.exp(measured.log_lipschitz) == pytest.approx(102**0.5, rel=2e-3)


@pytest.mark.parametrize(
    "final", [nn.softmax, nn.log_softmax, lambda x: nn.softmax(x[:, None]).astype(jnp.bfloat16)]
)
def test_a_final_softmax_is_seen_through(final):
    assert gain(final) == pytest.approx(1, rel=1e-4)


def test_a_final_sigmoid_is_seen_through_only_for_one_logit():
    assert gain(lambda x: nn.sigmoid(x[:, 0])) == pytest.approx(1, rel=1e-4)
    assert gain(nn.sigmoid) == pytest.approx(0.25, rel=1e-4)


def falsely_shifted(x):
    shift = 100 * x
    z = 101 * x - shift
    return z - (jnp.log(jnp.exp(z).sum(axis=1, keepdims=True)) + shift)


def test_a_learned_slope_is_a_layer():
    params = {"kernel": EYE, "slope": np.float32([0.1, -3, 0, 1])}
    measured = lipmargin.measure(
        lambda p, x: nn.leaky_relu(x @ p["kernel"], p["slope"]), params, np.ones((1, 4), "f")
    )
    assert list(measured.layers) == ["kernel", "slope"]
    assert np.exp(measured.log_lipschitz) == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize(
    "function, name",
    [
        (lambda x: x * x, "mul"),
        (lambda x: jnp.einsum("ni,nj->nij", x, x), "dot_general"),
        (jnp.exp, "exp"),
        (lambda x: jnp.exp(x) / jnp.exp(2 * x).sum(axis=1, keepdims=True), "exp"),
        (lambda x: (e := jnp.exp(x.reshape(-1, 2, 2))) / e.sum(axis=2)[:, None], "exp"),
        (lambda x: x * lax.rsqrt(x.var(axis=1, keepdims=True) + 1e-3), "square"),
        (lambda x: x * lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True)), "mul"),
        (lambda x: x[:, ::-1] * lax.rsqrt(jnp.mean((x * x)[:, :2], 1, keepdims=True) + 1), "mul"),
        (lambda x: (y := x.reshape(-1, 2, 2)) / jnp.sqrt((y * y).sum(2)[:, None] + 1), "div"),
        (lambda x: x * lax.rsqrt((1e6 * (x * x).sum(1, keepdims=True) - 0.99) + 1), "mul"),
        (lambda x: x * lax.rsqrt((x * x).sum(1)[:, None] + (1e-9 / (x - 5))[:, :1] + 1), "mul"),
        (lambda x: x.at[:, 0].apply(lambda v: 100 * v), "scatter"),
        (falsely_shifted, "exp"),
        (lambda x: jnp.tanh(jnp.fft.fft(x)).real, "tanh"),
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
    measured = after_a_layer(function)
    assert measured.layers["params"].group == 4
    for total in ("log_lipschitz", "log_complexity"):
        with pytest.raises(
            lipmargin.UnsupportedOperation, match=rf"`{name}`.* at \S+\.py:\d+.* has no rule"
        ):
            getattr(measured, total)


def test_a_declared_constant_is_used_under_transformations():
    def bump(x):
        return jnp.exp(-(x**2))

    declared = lipmargin.declare_lipschitz(bump, 0.86)
    np.testing.assert_array_equal(declared(jnp.asarray(EYE)), bump(jnp.asarray(EYE)))
    wrapped = jax.checkpoint(jax.vmap(declared))
    measured = lipmargin.measure(lambda w, x: wrapped(x @ w) @ w, EYE, np.ones((1, 4), "f"))
    assert np.exp(measured.log_lipschitz) == pytest.approx(0.86, rel=1e-4)
    assert np.exp(measured.totals.gains.offset[1]) == pytest.approx(2, rel=1e-4)


def test_a_declared_argument_counts_each_time_that_it_is_used():
    add = lipmargin.declare_lipschitz(jnp.add, 2**0.5)
    assert gain(lambda x: add(x, x)) == pytest.approx(2, rel=1e-4)

    def with_shared_context(x):
        return jax.vmap(add, (1, None), 1)(x[:, 1:], x[:, 0])

    assert gain(with_shared_context, (17, 4)) >= spectral(unrolled(with_shared_context, (17, 4)))


def test_a_declaration_that_cannot_be_used_is_named():
    def leaky(x):
        return lipmargin.declare_lipschitz(lambda h: h + x, 1.0)(jnp.tanh(x))

    assert "`declared`" in after_a_layer(leaky).obstacle


def test_padding_is_not_confused_with_reordered_channels():
    def model(kernel, x):
        both = jnp.concatenate([v.reshape(-1, 1, 4) for v in (x, x.swapaxes(2, 3))], axis=1)
        layout = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(both, kernel, (1,), "VALID", None, None, layout)[:, 0]

    measured = lipmargin.measure(model, np.stack([EYE, -0.9 * EYE]), np.ones((1, 1, 2, 2), "f"))
    assert np.exp(measured.log_lipschitz) >= 1.9


@pytest.mark.parametrize(
    "constant",
    [
        lambda x: jnp.tile(jnp.arange(4.0), (len(x), 1)),
        lambda x: jnp.repeat(jnp.arange(4.0)[None], len(x), axis=0),
        lambda x: jnp.tanh(jnp.ones_like(x) @ EYE),
        lambda x: jnp.split(jnp.broadcast_to(jnp.arange(8.0), (len(x), 8)), 2, axis=-1)[0],
        lambda x: jnp.unstack(jnp.stack([jnp.broadcast_to(jnp.arange(4.0), x.shape)] * 2))[1],
        lambda x: jnp.pad(jnp.broadcast_to(jnp.arange(3.0), (len(x), 3)), ((0, 0), (1, 0))).cumsum(
            1
        ),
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
