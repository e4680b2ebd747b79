"""Models from other libraries, unchanged."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import group, holds, normal, spectral, steepest_slope, unrolled

import lipmargin

KEY = jax.random.key(0)
IMAGES, LABELS = normal(0, 16, 4, 4, 2), np.arange(16) % 3


def optional(name):
    """Some releases of these libraries do not import on the newest jax."""
    return pytest.importorskip(name, exc_type=(ImportError, AttributeError))


def shaken(params):
    """Positive entries that differ, so that scales and statistics matter."""
    rng = np.random.default_rng(0)

    def shake(x):
        is_weight = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
        return rng.uniform(0.2, 2, x.shape).astype(x.dtype) if is_weight else x

    return jax.tree.map(shake, params)


def assert_is_one_exact_layer(apply_fn, params, shape, name):
    measured = lipmargin.measure(apply_fn, params, np.ones((1, *shape), "f"))
    matrix = unrolled(lambda x: apply_fn(params, x), shape)
    assert list(measured.layers) == [name]
    assert holds(measured.layers[name].spectral, spectral(matrix))
    assert measured.layers[name].group == pytest.approx(group(matrix), rel=1e-4)
    assert np.exp(measured.log_lipschitz) == pytest.approx(spectral(matrix), rel=1e-3)


def flat(x):
    return x.reshape(len(x), -1)


@pytest.mark.parametrize("padding", ["SAME", "CIRCULAR", "REFLECT"])
def test_linen(padding):
    normalize, drop = nn.BatchNorm(use_running_average=True), nn.Dropout(0.5, deterministic=True)
    model = nn.Sequential([nn.Conv(2, (3, 3), padding=padding), normalize, drop, flat])
    params = shaken(model.init(KEY, IMAGES))
    assert_is_one_exact_layer(model.apply, params, (4, 4, 2), "layers_0")


def test_nnx():
    nnx = optional("flax.nnx")
    rngs = nnx.Rngs(0)
    parts = (
        nnx.Conv(2, 2, (3, 3), rngs=rngs),
        nnx.BatchNorm(2, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    model = nnx.Sequential(*parts, flat)
    model.eval()
    graph, state = nnx.split(model)
    state = shaken(state)
    assert_is_one_exact_layer(lambda s, x: nnx.merge(graph, s)(x), state, (4, 4, 2), "layers/0")
    assert_is_one_exact_layer(lambda m, x: m(x), nnx.merge(graph, state), (4, 4, 2), "layers/0")


def test_equinox():
    eqx = optional("equinox")
    convolution = eqx.nn.Conv2d(2, 2, 3, padding=1, padding_mode="REFLECT", key=KEY)
    model = eqx.nn.Sequential(
        [convolution, eqx.nn.Dropout(inference=True), eqx.nn.Lambda(jnp.ravel)]
    )
    assert_is_one_exact_layer(lambda m, x: jax.vmap(m)(x), model, (2, 4, 4), "layers/0")

    mlp = eqx.nn.MLP(4, 3, 5, 1, activation=jax.nn.gelu, key=KEY)
    init, update = lipmargin.monitor(lambda m, x: jax.vmap(m)(x), np.ones((1, 4), "f"))
    _, row = eqx.filter_jit(update)(init(mlp), mlp)
    expected = 1.129 * np.prod([spectral(layer.weight) for layer in mlp.layers])
    assert np.exp(row["log_lipschitz_estimate"]) == pytest.approx(expected, rel=1e-3)


def test_haiku():
    hk = optional("haiku")

    @hk.transform_with_state
    def model(x, training=False):
        return flat(hk.BatchNorm(True, True, 0.9)(hk.Conv2D(2, 3)(x), training))

    params = shaken(model.init(KEY, IMAGES, True))
    assert_is_one_exact_layer(
        lambda p, x: model.apply(*p, None, x)[0], params, (4, 4, 2), "0/conv2_d"
    )


def test_a_recurrent_network_has_a_layer_for_each_use():
    model, x = nn.Sequential([nn.RNN(nn.SimpleCell(3)), lambda h: h[:, -1]]), normal(0, 2, 3, 4)
    params = jax.jit(model.init)(KEY, x)
    measured = lipmargin.measure(model.apply, params, x)
    assert len(measured.layers) == 5  # The first recurrent product does not see the input.
    slope = steepest_slope(lambda x: model.apply(params, x), (3, 4))
    assert slope <= np.exp(measured.log_lipschitz) < 10 * slope


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        def block(x, **settings):
            x = nn.Conv(4, (3, 3), use_bias=False, dtype=jnp.bfloat16)(x)
            return nn.BatchNorm(not train, momentum=0.9, dtype=jnp.bfloat16, **settings)(x)

        x = nn.max_pool(nn.relu(block(x)), (3, 3), padding="SAME")
        x = nn.relu(x + block(nn.relu(block(x)), scale_init=nn.initializers.zeros))
        return nn.Dense(3, dtype=jnp.bfloat16)(x.mean(axis=(1, 2))).astype(jnp.float32)


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def assert_agrees_with_analyze(row, apply_fn, params):
    report = lipmargin.analyze(apply_fn, params, IMAGES, LABELS)
    for name, norms in report.layers.items():
        assert row[f"spectral_norm/{name}"] == pytest.approx(norms.spectral.lower, rel=2e-3)
        assert row[f"group_norm/{name}"] == pytest.approx(norms.group, rel=2e-3)
    assert row["log_lipschitz_estimate"] == pytest.approx(report.log_lipschitz, abs=6e-3)
    assert report.paper_bound is None
    return report


def test_monitor_in_a_bfloat16_resnet_step_with_changing_statistics():
    model, optimizer = ResNet(), optax.sgd(0.05, momentum=0.9)
    variables = jax.jit(model.init)(KEY, IMAGES)
    monitor = lipmargin.monitor(model.apply, IMAGES)

    @jax.jit
    def step(variables, optimizer_state, state):
        def loss(params):
            logits, new = model.apply(variables | params, IMAGES, True, mutable="batch_stats")
            return cross_entropy(logits), (logits, new)

        params = {"params": variables["params"]}
        gradients, (logits, statistics) = jax.grad(loss, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        state, row = monitor.update(state, variables, logits, LABELS)
        return (optax.apply_updates(params, updates) | statistics, optimizer_state, state), row

    carry = variables, optimizer.init({"params": variables["params"]}), monitor.init(variables)
    for _ in range(100):
        variables = carry[0]
        carry, row = step(*carry)
    report = assert_agrees_with_analyze(row, model.apply, variables)
    assert list(report.layers) == ["Conv_0", "Conv_1", "Conv_2", "Dense_0"]


def test_monitor_in_an_nnx_loop():
    nnx = optional("flax.nnx")
    rngs = nnx.Rngs(0)
    hidden = flat, nnx.Linear(32, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.9, rngs=rngs), nnx.relu
    model = nnx.Sequential(*hidden, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(8, 3, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    def apply_fn(model, x):
        model.eval()
        return model(x)

    monitor = lipmargin.monitor(apply_fn, IMAGES)

    @nnx.jit
    def step(model, optimizer, state):
        optimizer.update(model, nnx.grad(lambda m: cross_entropy(m(IMAGES)))(model))
        return monitor.update(state, model)

    state = monitor.init(model)
    for _ in range(100):
        state, row = step(model, optimizer, state)
    assert not model.layers[2].use_running_average
    assert_agrees_with_analyze(row, apply_fn, model)
