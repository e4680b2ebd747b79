import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Compilations, complexity, group, holds, mlp, mlp_kernels, normal, spectral

import lipmargin

X = np.ones((1, 4), np.float32)
EYE = np.eye(4, dtype=np.float32)


def test_a_chain_has_the_papers_complexity():
    kernels, references = mlp_kernels(50, 40, 40, 40, 3), mlp_kernels(50, 40, 40, 40, 3, seed=9)
    measured = lipmargin.measure(mlp, kernels, np.ones((1, 50), "f"), reference=references)
    assert list(measured.layers) == ["0", "1", "2", "3"]
    for norms, kernel in zip(measured.layers.values(), kernels, strict=True):
        assert holds(norms.spectral, spectral(kernel))
    assert 0 <= measured.log_lipschitz - np.log([*map(spectral, kernels)]).sum() <= 4e-3
    assert 0 <= measured.log_complexity - np.log(complexity(kernels, references)) <= 3e-3


def test_depth_does_not_overflow():
    measured = lipmargin.measure(mlp, [10 * EYE] * 50, X)
    assert measured.log_lipschitz == pytest.approx(115.129, abs=2e-3)
    assert measured.log_complexity == pytest.approx(115.129 + np.log(4 * 50**1.5), abs=2e-3)


def test_gains_through_a_concatenation():
    def model(w, x):
        h = x @ w[0]
        return jnp.concatenate([h @ w[1], h @ w[2]], axis=1)

    measured = lipmargin.measure(model, [2 * EYE, 3 * EYE, 4 * EYE], X)
    assert np.exp(measured.log_lipschitz) == pytest.approx(10, rel=1e-4)
    terms = np.array([1 * 8 * 5, 2 * 12 * 1, 2 * 16 * 1])  # Gain before, (2,1) norm, gain after.
    assert np.exp(measured.log_complexity) == pytest.approx(
        np.sum(terms ** (2 / 3)) ** 1.5, rel=1e-4
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_scanned_layers_equal_a_loop(reverse):
    kernels = normal(0, 3, 4, 4)

    def scanned(kernels, x):
        block = jax.checkpoint(lambda h, w: (h + jnp.tanh(h @ w), h))
        last, earlier = jax.lax.scan(block, x, kernels, reverse=reverse)
        return last + earlier.max(axis=0)

    measured = lipmargin.measure(jax.jit(scanned), kernels, X)
    norms = [spectral(kernel) for kernel in kernels[:: -1 if reverse else 1]]
    assert list(measured.layers) == ["params", "params#2", "params#3"]
    assert all(map(holds, (layer.spectral for layer in measured.layers.values()), norms))
    gains = np.cumprod(np.add([0, *norms], 1))
    expected = gains[-1] + np.linalg.norm(gains[:-1])
    assert np.exp(measured.log_lipschitz) == pytest.approx(expected, rel=1e-4)


def test_zero_and_nan_weights():
    zero = lipmargin.measure(mlp, [EYE, 0 * EYE], X)
    assert zero.log_lipschitz == zero.log_complexity == -np.inf
    assert zero.layers["1"] == ((0, 0), 0)
    scales = np.float32([1, np.nan, *np.ones(4094)])
    assert np.isnan(lipmargin.measure(jnp.multiply, scales, scales[None]).log_lipschitz)
    assert np.isnan(lipmargin.measure(mlp, [np.nan * EYE, 0 * EYE], X).log_lipschitz)


def test_under_jit_vmap_and_grad():
    def log_complexity(kernels):
        return lipmargin.measure(mlp, kernels, X, reference=[EYE, EYE]).log_complexity

    def oracle(kernels):
        s = jnp.array([jnp.linalg.norm(k, 2) for k in kernels])
        b = jnp.array([jnp.linalg.norm(k - EYE, axis=0).sum() for k in kernels])
        return jnp.log(s.prod() * jnp.sum((b / s) ** (2 / 3)) ** 1.5)

    stacked = [np.stack([normal(i, 4, 4), EYE, 0 * EYE]) for i in range(2)]
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(log_complexity)))(stacked)
    value, gradient = jax.jit(jax.value_and_grad(oracle))([stack[0] for stack in stacked])
    assert values[0] == pytest.approx(float(value), abs=1e-4)
    np.testing.assert_allclose(np.array(gradients)[:, 0], gradient, atol=1e-3)
    assert np.isfinite(gradients).all()


def test_new_weights_compile_nothing_and_are_never_stale():
    closed_over = [normal(0, 4, 4)]

    def model(_, x):
        return x @ closed_over[0]

    lipmargin.measure(model, None, X)
    closed_over[0] = normal(1, 4, 4)
    with Compilations() as compiled:
        (norms,) = lipmargin.measure(model, None, X).layers.values()
    assert compiled.count == 0
    assert norms.group == pytest.approx(group(closed_over[0]))


def test_a_gpus_compiler_options_are_known_and_only_outermost(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def scaled(factor):
        return factor * lipmargin.measure(mlp, [2 * EYE], X).log_lipschitz

    for function in (scaled, jax.jit(scaled), jax.grad(scaled)):
        assert float(function(1.0)) == pytest.approx(np.log(2), abs=1e-4)


def test_under_strict_promotion():
    kernels = mlp_kernels(40, 40, 2)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        measured = lipmargin.measure(mlp, kernels, np.ones((1, 40), "f"))
    assert measured.log_complexity == pytest.approx(np.log(complexity(kernels)), abs=2e-3)


def test_with_64_bit_types():
    kernels = [np.float64(kernel) for kernel in mlp_kernels(40, 40, 2)]
    with jax.enable_x64():
        report = lipmargin.analyze(mlp, kernels, np.ones((3, 40)), np.zeros(3, int))
        init, update = lipmargin.monitor(mlp, np.ones((1, 40)), n=3, data_norm=1.0)
        _, row = update(init(kernels), kernels, np.eye(2), np.zeros(2, int))
    for measured in (report.log_complexity, float(row["log_complexity_estimate"])):
        assert measured == pytest.approx(np.log(complexity(kernels)), abs=2e-3)


@pytest.mark.parametrize(
    "model, message",
    [
        (lambda w, x: (x @ w).sum(), r"shape \(n, classes\)"),
        (lambda w, x: (x @ w, w), r"shape \(n, classes\)"),
        (lambda w, x: jnp.tanh(x), "no layers"),
        (lambda w, x: x @ (1j * w), "no layers"),
        (lambda w, x: jax.lax.scan(lambda h, _: (h @ w, None), x, length=10**7)[0], "operations"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(ValueError, match=message):
        lipmargin.measure(model, EYE, X)


def test_a_reference_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="same structure and shapes"):
        lipmargin.measure(mlp, [EYE], X, reference=[EYE[:2]])


def test_layers_that_are_measured_together_leave_each_other_alone():
    scales = [1, 0, 1e-30, np.nan, 1e30, 1]
    widths = [300, 40, 40, 40, 40, 3]
    kernels = [normal(i, 50, widths[i], scale=scale) for i, scale in enumerate(scales)]

    def side_by_side(kernels, x):
        return jnp.concatenate([x @ kernel for kernel in kernels], axis=1)

    x = np.ones((1, 50), "f")
    measured = lipmargin.measure(side_by_side, kernels, x)
    init, update = lipmargin.monitor(side_by_side, x)
    _, row = update(init(kernels), kernels)
    for name, kernel in zip(measured.layers, kernels, strict=True):
        ends, estimate = measured.layers[name].spectral, row[f"spectral_norm/{name}"]
        if np.isnan(kernel).any():
            assert np.isnan([*ends, estimate]).all()
        else:
            assert holds(ends, spectral(kernel))
            assert estimate == pytest.approx(spectral(kernel), rel=1e-3, abs=0)


def test_biases_of_any_sizes_keep_their_own_norms():
    widths = [4, 300, 5, 20, 300, 2]
    kernels, biases = mlp_kernels(*widths), [normal(n, n) * i for i, n in enumerate(widths[1:], 1)]

    def model(layers, x):
        for kernel, bias in layers:
            x = jax.nn.relu(x @ kernel + bias)
        return x

    measured = lipmargin.measure(model, list(zip(kernels, biases, strict=True)), X)
    after = np.cumprod([1, *map(spectral, kernels[:0:-1])])[::-1]
    expected = after * [np.linalg.norm(bias) for bias in biases]
    np.testing.assert_allclose(np.exp(measured.totals.gains.biases), expected, rtol=2e-3)
