"""The monitor on models and data as users have them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import mlp, mlp_kernels, normal, spectral

import lipmargin

X, KERNEL = normal(0, 8, 3), normal(1, 3, 3)
LABELS = np.arange(8) % 3


def row_of(model, params, example, *batch, **settings):
    init, update = lipmargin.monitor(model, example, **settings)
    return jax.tree.map(float, update(init(params), params, *batch)[1])


def times_ten(held):
    held["value"] = held["value"] * 10


def times_ten_in_place(held):
    held["value"] *= 10


@pytest.mark.parametrize(
    "value, change, model",
    [
        (jnp.asarray(KERNEL), times_ten, lambda held, w, x: x @ held @ w),
        (KERNEL.copy(), times_ten_in_place, lambda held, w, x: x @ held @ w),
        (np.array(1, "f"), times_ten_in_place, lambda held, w, x: held * x @ w),
        (jnp.float32(2), times_ten, lambda held, w, x: x @ (held * w)),
        (1.0, times_ten, lambda held, w, x: held * (x @ w)),
        (1.0, times_ten, lambda held, w, x: jax.nn.leaky_relu(x @ w, held)),
        (1.0, times_ten, lambda held, w, x: lipmargin.declare_lipschitz(jnp.sin, held)(x @ w)),
    ],
    ids=["array", "in place", "0-d in place", "0-d", "float", "slope", "declared"],
)
def test_closed_over_weights_are_never_stale(value, change, model):
    held = {"value": value}
    init, update = lipmargin.monitor(lambda w, x: model(held["value"], w, x), X)
    state = init(KERNEL)
    before = float(update(state, KERNEL)[1]["log_lipschitz_estimate"])
    change(held)
    for call in (update, jax.jit(lambda *arguments: update(*arguments))):
        after = float(call(state, KERNEL)[1]["log_lipschitz_estimate"])
        assert np.exp(after - before) == pytest.approx(10, rel=1e-3)


def test_a_model_whose_numbers_are_all_in_params_is_traced_once():
    traces = []

    def model(w, x):
        traces.append(x)
        return jax.nn.gelu(jax.nn.relu(x @ w))

    init, update = lipmargin.monitor(model, X)
    state, count = init(KERNEL), len(traces)
    _, row = update(state, 2 * KERNEL)
    assert len(traces) == count
    assert row["spectral_norm/params"] == pytest.approx(2 * spectral(KERNEL), rel=1e-4)


def test_token_logits_with_each_way_to_mark_padding():
    x, labels = normal(0, 2, 4, 3), np.array([[0, 1, 2, -100], [1, -100, -100, -100]])
    logits, real = x @ KERNEL, labels >= 0
    margins = np.asarray(lipmargin.margins(logits, np.maximum(labels, 0)))
    losses = np.clip(1 - margins / 3, 0, 1)
    expected = np.mean(margins[real] <= 0), np.median(margins[real])
    expected += ((losses[0, :3].mean() + losses[1, 0]) / 2,)
    for batch in [(labels,), (np.maximum(labels, 0), real), (jax.nn.one_hot(labels, 3),)]:
        row = row_of(lambda w, x: x @ w, KERNEL, x, logits, *batch, gamma=3.0)
        assert (row["error"], row["margin/median"], row["ramp_loss"]) == pytest.approx(expected)
    row = row_of(lambda w, x: x @ w, KERNEL, x, logits, labels, [False, True])
    assert row["margin/median"] == pytest.approx(margins[1, 0])
    with pytest.raises(ValueError, match="mask"):
        row_of(lambda w, x: x @ w, KERNEL, x, logits, labels, np.ones(4, bool))


def test_a_final_softmax_and_the_form_of_the_labels_change_nothing():
    sizes = {"n": 100, "data_norm": 9.0, "gamma": 1.0}
    expected = row_of(lambda w, x: x @ w, KERNEL, X, X @ KERNEL, LABELS, **sizes)

    def model(w, x):
        return jax.nn.softmax(x @ w)

    row = row_of(model, KERNEL, X, model(KERNEL, X), np.eye(3)[LABELS].tolist(), **sizes)
    assert row == pytest.approx(expected, rel=1e-4)


def test_bound_estimate_for_one_logit_two_inputs_and_loose_numbers_is_the_reports():
    def model(w, batch):
        return jnp.tanh(0.7 * batch["a"] @ w["hidden"] + batch["b"]) @ w["out"]

    params, batch = {"hidden": KERNEL, "out": KERNEL[0]}, {"a": X, "b": X[::-1]}
    logits = model(params, batch)
    report = lipmargin.analyze(model, params, batch, logits > 0, rounding=False)
    sizes = {"n": 8, "data_norm": report.data_norm, "gamma": report.bound.gamma}
    row = row_of(model, params, batch, logits, logits > 0, **sizes)
    assert row["margin/median"] == pytest.approx(np.median(np.abs(logits)))
    assert row["bound_estimate"] == pytest.approx(report.bound.value, rel=3e-4)


def test_frozen_layers_count_and_a_model_needs_no_trained_one():
    def stretches(x):
        return jnp.tanh(jnp.tanh(x.cumsum(1)).cumsum(1))[:, np.array([0, 0, 2])].cumsum(1)

    ones = np.triu(np.ones((3, 3)))
    gain = spectral(ones) ** 2 * spectral(np.eye(3)[:, [0, 0, 2]] @ ones)
    row = row_of(lambda w, x: stretches(jnp.tanh(x @ w)), KERNEL, X)
    assert np.exp(row["log_lipschitz_estimate"]) == pytest.approx(gain * spectral(KERNEL), 1e-3)
    row = row_of(lambda b, x: jnp.tanh(x + b), KERNEL[0], X, X, LABELS, n=8, data_norm=1.0)
    assert row["log_lipschitz_estimate"] == pytest.approx(0, abs=1e-5)
    assert row["error"] == np.mean(X.argmax(axis=1) != LABELS)


class GPT(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(11, 8)
        x = embed(tokens) + self.param("positions", nn.initializers.normal(), (5, 8))
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(8)(nn.gelu(nn.Dense(8)(nn.LayerNorm()(x))))
        return embed.attend(nn.LayerNorm()(x))


class LSTM(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(11)(nn.RNN(nn.LSTMCell(8))(nn.Embed(11, 8)(tokens)))


@pytest.mark.parametrize("model", [GPT(), LSTM()], ids=["gpt", "lstm"])
def test_rows_and_gradients_are_finite_for_language_models(model):
    tokens = np.arange(10).reshape(2, 5)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)
    params = jax.tree.map(lambda x: normal(x.size, *x.shape, scale=0.3), shapes)
    logits = 3 * np.eye(11, dtype="f")[tokens]
    init, update = lipmargin.monitor(model.apply, tokens, n=100, data_norm=22.0)

    def penalty(params, state):
        _, row = update(state, params, logits, tokens)
        return row["log_complexity_estimate"], row

    gradients, row = jax.jit(jax.grad(penalty, has_aux=True))(params, init(params))
    assert "bound_estimate" not in row  # The theorem covers neither model.
    assert {name for name, value in row.items() if not np.isfinite(value)} == set()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    assert gradients["params"]["Dense_0"]["kernel"].any()


@pytest.mark.parametrize("inside_mesh", [True, False])
def test_explicitly_sharded_weights_state_and_batches(inside_mesh):
    kernels, x = mlp_kernels(4, 4, 4), normal(0, 8, 4)
    batch = mlp(kernels, x), LABELS, np.arange(8) < 7
    expected = row_of(mlp, kernels, x, *batch)
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu")
    )

    def put(tree, *spec):
        return jax.device_put(tree, NamedSharding(mesh, P(*spec)))

    def rows():
        weights = put(kernels, None, "model")
        init, update = lipmargin.monitor(mlp, put(x, "data"))
        state, logits = put(init(weights), "data"), put(batch[0], "data", "model")
        if inside_mesh:  # JAX takes no gradient outside it.
            penalty = jax.grad(lambda w: lipmargin.complexity_penalty(mlp, w, x, state)[0])
            gradient = np.asarray(jax.jit(penalty)(weights)[0])
            assert np.vdot(gradient, kernels[0]) == pytest.approx(1, rel=1e-3)
        return update(state, weights, logits, batch[1], put(batch[2], "data"))[1]

    if inside_mesh:
        with jax.set_mesh(mesh):
            row = rows()
    else:
        row = rows()
    assert jax.tree.map(float, row) == pytest.approx(expected, rel=1e-4, abs=1e-5)
