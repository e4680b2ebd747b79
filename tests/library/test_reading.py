"""What is read as a weight, what it is called, and what is paid for."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from architectures import EYE
from oracles import Compilations, group, holds, mlp, normal, spectral, unrolled

import lipmargin
from lipmargin.network.building import read_network

X = np.ones((2, 4), np.float32)


def loose_bits(apply_fn, params, reference=None):
    network, weights = read_network(apply_fn, params, X)
    return network.loose_bits(weights, reference and read_network(apply_fn, reference, X)[1])


def test_a_fused_kernel_is_named_for_all_its_parts():
    params = {"W": normal(0, 4, 4), "a": normal(1, 4, 1), "b": normal(2, 1, 4)}
    measured = lipmargin.measure(lambda p, x: x @ (p["W"] + p["a"] @ p["b"]), params, X)
    assert sorted(*[name.split("+") for name in measured.layers]) == ["W", "a", "b"]
    (norms,) = measured.layers.values()
    assert holds(norms.spectral, spectral(params["W"] + params["a"] @ params["b"]))


@pytest.mark.parametrize(
    "module, shape",
    [
        (nn.ConvTranspose(2, (3,), (2,), "CIRCULAR"), (4, 3)),
        (nn.ConvTranspose(2, (5, 2), (1, 3), "CIRCULAR", transpose_kernel=True), (3, 2, 2)),
    ],
)
def test_a_circular_transposed_convolution_has_the_modules_norms(module, shape):
    x = np.ones((1, *shape), "f")
    params = jax.jit(module.init)(jax.random.key(0), x)
    measured, matrix = (
        lipmargin.measure(module.apply, params, x),
        unrolled(lambda x: module.apply(params, x), shape),
    )
    (norms,) = measured.layers.values()
    assert holds(norms.spectral, spectral(matrix))
    assert norms.group == pytest.approx(group(matrix), rel=1e-5)
    assert np.exp(measured.log_lipschitz) == pytest.approx(spectral(matrix), rel=1e-3)


def test_a_weight_that_cannot_be_read_is_named():
    params = {"real": EYE, "fourier": 1j * EYE}
    measured = lipmargin.measure(lambda p, x: (x @ p["real"] @ p["fourier"]).imag, params, X)
    assert list(measured.layers) == ["real"] and measured.unread == ("fourier",)
    assert "weights fourier" in measured.obstacle and measured.obstacle in str(measured)


def test_a_learned_constant_that_does_not_matter_is_paid_for():
    def swish(p, x):
        return (x * nn.sigmoid(p["beta"] * x)) @ p["w"]

    params = {"beta": normal(0, 4), "w": EYE}
    measured = lipmargin.measure(swish, params, X)
    assert np.exp(measured.log_lipschitz) == pytest.approx(1.0998, rel=1e-4)
    assert "beta" in str(measured).splitlines()[-1]
    assert loose_bits(swish, params) == {"beta": 128}
    assert loose_bits(swish, params, params) == {"beta": 1}


def test_a_declared_function_may_have_weights():
    layer = lipmargin.declare_lipschitz(lambda w, x: jnp.exp(x @ w), 1.0)
    measured = lipmargin.measure(layer, 5 * EYE, X)
    assert measured.log_lipschitz == pytest.approx(0, abs=1e-6) and measured.unread == ("params",)
    assert loose_bits(layer, 5 * EYE) == {"params": 16 * 32}


def test_all_that_might_have_been_fitted_is_paid_for():
    scale = normal(0, 4)
    assert loose_bits(mlp, [EYE, EYE]) == {}
    assert sum(loose_bits(lambda w, x: (x * scale) @ w, EYE).values()) == 128
    assert sum(loose_bits(lambda w, x: nn.leaky_relu(x @ w, scale), EYE).values()) == 128
    assert loose_bits(lambda w, x: x @ (0.37 * w), EYE) == {"numbers in the code": 32}

    def prelu(p, x):
        return nn.leaky_relu(x @ p["w"], jnp.array(p["slopes"]))

    assert sum(loose_bits(prelu, {"w": EYE, "slopes": [0.1, 0.2, 0.3, 0.4]}).values()) >= 4 * 64


@pytest.mark.parametrize("kind", ["jvp", "vjp", "stop_gradient"])
def test_a_penalty_follows_the_users_derivative(kind):
    def estimator(slope):
        if kind == "stop_gradient":
            return lambda w: slope * w + jax.lax.stop_gradient(jnp.round(w) - slope * w)
        rounded = (jax.custom_jvp if kind == "jvp" else jax.custom_vjp)(lambda w: jnp.round(w))
        if kind == "jvp":
            rounded.defjvp(lambda w, t: (rounded(*w), slope * t[0]))
        else:
            rounded.defvjp(lambda w: (rounded(w), None), lambda _, g: (slope * g,))
        return rounded

    kernel = normal(0, 4, 3, scale=3)
    rounded = np.round(kernel)
    expected = rounded / np.linalg.norm(rounded, axis=0) / group(rounded)
    for slope in (1.0, 2.0):

        def model(w, x, rounded=estimator(slope)):  # noqa: B008
            return x @ rounded(w)

        state = lipmargin.monitor(model, X).init(kernel)
        penalty = jax.grad(lipmargin.complexity_penalty, argnums=1, has_aux=True)
        np.testing.assert_allclose(penalty(model, kernel, X, state)[0], slope * expected, atol=1e-5)


def test_casts_to_half_precision_are_the_identity():
    module = nn.Dense(3, dtype=jnp.bfloat16)
    params = {"params": {"kernel": normal(0, 4, 3), "bias": normal(1, 3)}}
    network, weights = read_network(module.apply, params, X)
    x = normal(2, 6, 4)
    exact = np.float64(x) @ params["params"]["kernel"] + params["params"]["bias"]
    np.testing.assert_allclose(network.model.logits(weights, [x]), exact, atol=1e-6)
    assert 1e-3 < np.abs(network.model.logits(weights, [x], as_run=True) - exact).max() < 0.1
    assert "HIGHEST" in jax.jit(network.model.logits).lower(weights, [x]).as_text()


def test_batch_sizes_share_a_compilation_unless_the_model_depends_on_them():
    def looped(w, x):
        return jax.lax.while_loop(lambda h: h.min() < 0, jnp.abs, x @ w)

    for model, earlier in ((lambda w, x: x.reshape(-1, 4)[:, :3] @ w[:3], 3), (looped, 17)):
        lipmargin.measure(model, EYE, np.ones((earlier, 4), "f"))
        with Compilations() as compiled:
            lipmargin.measure(model, EYE, np.ones((17, 4), "f"))
        assert compiled.count == 0
    for model in (
        lambda w, x: x @ w * len(x),
        lambda w, x: x @ w * jnp.ones(len(x)).sum(),
        lambda w, x: 8 * x.reshape(8, 4) @ w,
    ):
        measured = lipmargin.measure(model, EYE, np.ones((8, 4), "f"))
        assert np.exp(measured.log_lipschitz) == pytest.approx(8, rel=1e-4)


def test_a_model_that_may_mix_examples_is_evaluated_on_each_alone():
    def model(w, x):
        return jax.lax.cond(x[0, 0] > 0, lambda h: h, lambda h: -h, x @ w)

    network, weights = read_network(
        lambda w, x: jax.lax.while_loop(
            lambda c: c[0] < 1, lambda c: (c[0] + 1, model(w, c[1])), (0, x)
        )[1],
        EYE,
        X,
    )
    x = np.float32([[1, 2, 3, 4], [-1, 2, 3, 4]])
    assert "`while`" in network.obstacle and network.unread == ["params"]
    np.testing.assert_array_equal(network.model.logits(weights, [x]), x * [[1], [-1]])


def test_a_recurrence_past_the_limit_is_refused_before_it_is_unrolled():
    model, x = nn.RNN(nn.SimpleCell(3)), jax.ShapeDtypeStruct((2, 10_000, 4), jnp.float32)
    params = jax.jit(model.init)(jax.random.key(0), np.ones((2, 1, 4), "f"))
    with pytest.raises(ValueError, match=r"With its scans unrolled.*shorter sequences"):
        lipmargin.measure(model.apply, params, x)


def test_a_measurement_prints_as_a_table():
    text = str(lipmargin.measure(mlp, [2 * EYE, 3 * EYE], X))
    assert [line.split()[-1] for line in text.splitlines() if line] == [
        *("norm", "8", "12"),
        *("6", "67.88"),
    ]


def test_a_scale_after_a_learned_slope_is_a_layer_of_its_own():
    params = {"slope": np.full(4, 0.01, "f"), "scale": np.full(4, 50, "f")}
    measured = lipmargin.measure(lambda p, x: nn.leaky_relu(x, p["slope"]) * p["scale"], params, X)
    assert np.exp(measured.log_lipschitz) == pytest.approx(50, rel=1e-4)


def test_what_hides_in_branches_callbacks_and_composites_is_paid_for():
    hidden = normal(0, 4, 4)
    inner = jax.jit(lambda h: h @ hidden)

    def branching(w, x):
        return jax.lax.cond(w[0, 0] > 0, inner, lambda h: 0.3 * h, x @ w)

    def calling(w, x):
        return jax.pure_callback(lambda h: h @ hidden, x, x @ w, vmap_method="sequential")

    def pooling(w, x):
        return jnp.sqrt(0.7 * jnp.sum((x @ w) ** 2, axis=1) + 0.2)

    assert sum(loose_bits(branching, EYE).values()) >= 17 * 32
    for model in (calling, lipmargin.declare_lipschitz(calling, 1.0)):
        assert sum(loose_bits(model, EYE).values()) == np.inf
    assert sum(loose_bits(pooling, EYE).values()) >= 2 * 32
    rounded, _ = read_network(lambda w, x: jax.lax.reduce_precision(x @ w, 5, 2), EYE, X)
    assert rounded.model.is_half_precision
