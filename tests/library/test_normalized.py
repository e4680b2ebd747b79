"""Normalisation, gates, attention, recurrent cells and embeddings."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from architectures import EYE, rms_norm
from oracles import group, holds, normal, spectral

import lipmargin
from lipmargin.network.building import read_network

KEY, X = jax.random.key(0), normal(0, 2, 3, 4)
TOKENS, LENGTHS = np.arange(10).reshape(2, 5) % 7, np.array([5, 3])


def optional(name):
    """Some releases of these libraries do not import on the newest jax."""
    return pytest.importorskip(name, exc_type=(ImportError, AttributeError))


def drawn(shapes):
    """Random arrays in place of initial ones, so that scales and biases matter."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), shapes)


def linen(module, *example):
    return module.apply, drawn(jax.eval_shape(module.init, KEY, *example))


def lipschitz(apply_fn, params, example):
    return float(np.exp(lipmargin.measure(apply_fn, params, example).log_lipschitz))


def haiku(make):
    hk = optional("haiku")
    net = hk.transform(lambda x: make(hk)(x))
    return lambda params, x: net.apply(params, None, x), drawn(jax.eval_shape(net.init, KEY, X))


def equinox(make):
    return lambda layer, x: jax.vmap(layer)(x), drawn(make(optional("equinox").nn))


def nnx(make):
    library = optional("flax.nnx")
    return lambda layer, x: layer(x), drawn(make(library, library.Rngs(0)))


NORMALIZATIONS = {
    "linen layer": lambda: linen(nn.LayerNorm(0.01), X),
    "linen two-pass": lambda: linen(nn.LayerNorm(0.01, use_fast_variance=False), X),
    "linen bfloat16": lambda: linen(nn.LayerNorm(0.01, dtype=jnp.bfloat16), X),
    "linen rms": lambda: linen(nn.RMSNorm(0.01), X),
    "linen group": lambda: linen(nn.GroupNorm(2, epsilon=0.01), X),
    "linen instance": lambda: linen(nn.InstanceNorm(0.01), X),
    "nnx layer": lambda: nnx(lambda nnx, rngs: nnx.LayerNorm(4, epsilon=0.01, rngs=rngs)),
    "nnx group": lambda: nnx(lambda nnx, rngs: nnx.GroupNorm(4, 2, epsilon=0.01, rngs=rngs)),
    "haiku layer": lambda: haiku(lambda hk: hk.LayerNorm(-1, True, True, 0.01)),
    "haiku rms": lambda: haiku(lambda hk: hk.RMSNorm(-1, 0.01)),
    "haiku group": lambda: haiku(lambda hk: hk.GroupNorm(2, eps=0.01)),
    "equinox layer": lambda: equinox(lambda nn: nn.LayerNorm((3, 4), 0.01)),
    "equinox rms": lambda: equinox(lambda nn: nn.RMSNorm((3, 4), 0.01)),
    "equinox group": lambda: equinox(lambda nn: nn.GroupNorm(3, 3, 0.01)),
    "offset last": lambda: (
        lambda p, x: (
            x * (scale := jax.lax.rsqrt(x.var(-1, keepdims=True) + 0.01) * p["scale"])
            + (p["bias"] - x.mean(-1, keepdims=True) * scale)
        ),
        {"scale": normal(1, 4), "bias": normal(2, 4)},
    ),
}


@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_a_normalisation_has_its_largest_scale_over_the_root_of_eps(name):
    apply_fn, params = NORMALIZATIONS[name]()
    leaves = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(params)}
    (scale,) = (x for path, x in leaves.items() if "scale" in path or "weight" in path)
    assert lipschitz(apply_fn, params, X) == pytest.approx(10 * np.abs(scale).max(), rel=1e-4)
    network, weights = read_network(apply_fn, params, X)
    rewritten = jax.jit(network.model.logits)(weights, [X])
    original = jax.jit(apply_fn)(params, X).astype(jnp.float32)
    np.testing.assert_allclose(rewritten, original, atol=0.03 if "bfloat16" in name else 1e-5)


@pytest.mark.parametrize(
    "function, constant",
    [
        (lambda h: jnp.tanh(h) * nn.sigmoid(h), 1 + 1 / 4),
        (lambda h: (2 * jnp.sin(h)) ** 2, 2 * 2 * 2),
        # The entries of the normalised value are at most 2, and its gain is 1 / sqrt(0.25).
        (lambda h: rms_norm(h, 0.25) * nn.hard_sigmoid(h), 2 + 2 / 6),
        # Both factors have 12 entries of at most 1.
        (lambda h: jnp.tanh(h) @ jnp.sin(h).mT, 2 * 12**0.5),
    ],
)
def test_worked_products(function, constant):
    assert lipschitz(lambda w, x: function(x @ w), EYE, X) == pytest.approx(constant, rel=2e-4)


@pytest.mark.parametrize("look_up", [lambda t, i: t[i], lambda t, i: nn.one_hot(i, 7) @ t])
def test_an_embedding_is_a_layer_and_distances_start_after_it(look_up):
    params = {"table": normal(0, 7, 4), "head": normal(1, 4, 3)}
    measured = lipmargin.measure(lambda p, i: look_up(p["table"], i) @ p["head"], params, TOKENS)
    (s, b), (head_s, head_b) = ((spectral(w), 5 * group(w)) for w in params.values())
    assert holds(measured.layers["table"].spectral, s)
    assert np.exp(measured.log_lipschitz) == pytest.approx(head_s, rel=1e-4)
    complexity = ((b * head_s) ** (2 / 3) + (s * head_b) ** (2 / 3)) ** 1.5
    assert np.exp(measured.log_complexity) == pytest.approx(complexity, rel=1e-4)
    assert "in the embedded tokens" in str(measured) and measured.totals.log_max_radius == np.inf


def test_a_gate_on_raw_embeddings_has_a_constant_near_the_table():
    table = np.float32([[3, 4], [0, 1]])
    measured = lipmargin.measure(lambda t, i: (h := t[i]) * jnp.tanh(h), table, TOKENS)
    assert np.exp(measured.log_lipschitz) == pytest.approx(1 + 2 * 5, rel=1e-4)
    assert np.exp(measured.totals.log_max_radius) == pytest.approx(5, rel=1e-4)


@pytest.mark.parametrize(
    "pooled, constant",
    [
        (lambda h, n: h[jnp.arange(len(h)), n - 1], 1),
        (lambda h, n: jnp.take_along_axis(h, n[:, None, None] - 1, axis=1), 1),
        (lambda h, n: jax.vmap(lambda h, n: h[jnp.minimum(jnp.arange(3), n)])(h, n), 3**0.5),
        (lambda h, n: (h * (jnp.arange(3) < n[:, None])[..., None]).sum(1) / n[:, None], 3**0.5),
    ],
)
def test_lengths_are_held_fixed(pooled, constant):
    gain = lipschitz(lambda w, x: pooled(x[0] @ w, x[1]), EYE, (X, LENGTHS))
    assert gain == pytest.approx(constant, rel=1e-4)


def test_held_indices_have_no_size_and_may_not_depend_on_the_place_in_the_batch():
    def by_rank(w, x):
        return x[0] @ w * jax.lax.top_k(x[1].astype("f"), 1)[1][..., None].astype("f")

    def by_place(w, x):
        rows = jnp.arange(len(x))[:, None]
        return (x[:, 0] @ w)[rows, jnp.arange(3)[None] // (rows + 1)]

    assert "size is not known" in read_network(by_rank, EYE, (X, TOKENS > 3))[0].obstacle
    with pytest.raises(ValueError, match="treats them unequally"):
        read_network(by_place, EYE, X)


def test_a_declared_function_of_three_bounded_values_is_bounded():
    total = lipmargin.declare_lipschitz(lambda a, b, c: (a + b + c) / 3**0.5, 1.0)

    def model(w, x):
        h = x @ w
        return total(jnp.tanh(h), jnp.sin(h), 0.8 * jnp.tanh(h)) * jnp.sin(h)

    gains = lipmargin.measure(model, EYE[:, :1], X[:, 0]).totals.gains
    assert np.exp(gains.products[0, 1]) >= 2.8 / 3**0.5


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, batch):
        tokens, lengths = batch
        embed, is_real = nn.Embed(7, 4), jnp.arange(5) < lengths[:, None]
        mask = nn.combine_masks(
            nn.make_causal_mask(tokens), nn.make_attention_mask(is_real, is_real)
        )
        x = embed(tokens) + self.param("places", nn.initializers.zeros, (5, 4))
        x += nn.MultiHeadAttention(2, name="attention")(nn.LayerNorm(1.0)(x), mask=mask)
        gate, value = jnp.split(nn.Dense(8)(nn.RMSNorm(1.0)(x)), 2, axis=-1)
        return embed.attend(x + nn.silu(gate) * value)


class Recurrent(nn.Module):
    cell: type

    @nn.compact
    def __call__(self, batch):
        tokens, lengths = batch
        return nn.RNN(self.cell(4), reverse=True)(nn.Embed(7, 4)(tokens), seq_lengths=lengths)


@pytest.mark.parametrize(
    "module",
    [Transformer(), Recurrent(nn.OptimizedLSTMCell), Recurrent(nn.GRUCell)],
    ids=["transformer", "lstm", "gru"],
)
def test_sequence_models_have_a_constant_and_a_penalty(module):
    batch = TOKENS, LENGTHS
    apply_fn, params = linen(module, batch)
    state = lipmargin.monitor(apply_fn, batch).init(params)
    penalty = jax.value_and_grad(lipmargin.complexity_penalty, argnums=1, has_aux=True)
    (estimate, _), gradient = penalty(apply_fn, params, batch, state)
    measured = lipmargin.measure(apply_fn, params, batch)
    assert estimate == pytest.approx(float(measured.log_complexity), abs=0.01)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))

    @jax.jit
    def logits(table):
        return apply_fn({"params": params["params"] | {"Embed_0": {"embedding": table}}}, batch)

    # The first example's tokens all differ, so moving the table moves each of them on its own.
    table = params["params"]["Embed_0"]["embedding"]
    if not isinstance(module, Transformer):  # Its table is also its head.
        jacobian = jax.jacfwd(lambda table: logits(table)[0].ravel())(table).reshape(-1, table.size)
        assert spectral(jacobian) <= np.exp(measured.log_lipschitz) < np.inf
    network, weights = read_network(apply_fn, params, batch)
    rewritten = jax.jit(network.model.logits)(weights, list(batch))
    np.testing.assert_allclose(rewritten, logits(table), atol=1e-4)
    assert network.outside_theorem and np.isfinite(measured.log_lipschitz)


def test_a_state_before_the_first_input_is_not_a_weight():
    model = nn.RNN(nn.GRUCell(4))
    measured = lipmargin.measure(model.apply, jax.jit(model.init)(KEY, X), X)
    recurrent = [norms for name, norms in measured.layers.items() if name.startswith("cell/h")]
    assert len(recurrent) == 6 and all(holds(norms.spectral, 1) for norms in recurrent)


def test_fused_gates_are_named_for_all_of_them():
    apply_fn, params = linen(nn.RNN(nn.OptimizedLSTMCell(4)), X)
    assert read_network(apply_fn, params, X)[0].names[:2] == [
        "cell/ii+if+ig+io",
        "cell/hi+hf+hg+ho",
    ]


def test_an_nnx_gru_does_not_mix_examples():
    library = optional("flax.nnx")
    cell = library.GRUCell(4, 4, rngs=library.Rngs(0))
    network, _ = read_network(lambda cell, x: cell(jnp.zeros((len(x), 4)), x)[1], cell, X[:, 0])
    assert network.obstacle is None
