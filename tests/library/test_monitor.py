import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import Compilations, complexity, mlp, mlp_kernels, normal, spectral

import lipmargin
from lipmargin.numerics import backend

KERNELS, X, LABELS = mlp_kernels(12, 40, 4), normal(5, 32, 12), np.arange(32) % 4
MONITOR = lipmargin.monitor(mlp, X, n=1000, data_norm=110.0)
LOGITS = normal(6, 32, 4) + 2 * np.eye(4, dtype=np.float32)[LABELS]


def assert_same(found, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), found, expected
    )


def test_the_row_matches_worked_formulas():
    state = MONITOR.init(KERNELS)
    new_state, row = MONITOR.update(state, KERNELS, LOGITS, LABELS)
    assert jax.tree.map(jax.typeof, new_state) == jax.tree.map(jax.typeof, state)
    margins = np.asarray(lipmargin.margins(LOGITS, LABELS), float)
    median, lipschitz = np.median(margins), np.prod([*map(spectral, KERNELS)])
    normalizer = complexity(KERNELS) * 110 / 1000
    expected = {
        "error": np.mean(margins <= 0),
        "margin/p10": np.quantile(margins, 0.1),
        "margin/median": median,
        "gamma": median,
        "ramp_loss": np.clip(1 - margins / median, 0, 1).mean(),
        "spectral_norm/1": spectral(KERNELS[1]),
        "log_lipschitz_estimate": np.log(lipschitz),
        "log_complexity_estimate": np.log(complexity(KERNELS)),
        "lipschitz_over_margin": lipschitz / median,
        "log_normalizer": np.log(normalizer),
        "normalized_margin": median / normalizer,
    }
    assert_same({name: row[name] for name in expected}, expected)


def test_bound_estimate_is_the_reports_formula():
    logits = mlp(KERNELS, X)
    labels = np.asarray(logits.argmax(axis=1))
    report = lipmargin.analyze(mlp, KERNELS, X, labels)
    init, update = lipmargin.monitor(
        mlp, X, n=32, data_norm=report.data_norm, gamma=report.bound.gamma
    )
    _, row = update(init(KERNELS), KERNELS, logits, labels)
    assert row["bound_estimate"] == pytest.approx(report.bound.value, rel=2e-3)


def test_masked_examples_do_not_count_and_bad_labels_show():
    state, labels = MONITOR.init(KERNELS), np.where(np.arange(32) < 21, LABELS, 4)
    _, masked = MONITOR.update(state, KERNELS, LOGITS, labels, np.arange(32) < 21)
    margins = lipmargin.margins(LOGITS[:21], LABELS[:21])
    assert_same(
        [masked["margin/median"], masked["error"]], [np.median(margins), np.mean(margins <= 0)]
    )
    _, row = MONITOR.update(state, KERNELS, LOGITS, labels)
    assert np.isnan([row[name] for name in ("error", "margin/p10", "bound_estimate")]).all()


def test_a_median_margin_below_zero_gives_no_small_estimate():
    _, row = MONITOR.update(MONITOR.init(KERNELS), KERNELS, -LOGITS, LABELS)
    assert row["bound_estimate"] == row["lipschitz_over_margin"] == np.inf


def follow(first, *later):
    init, update = lipmargin.monitor(lambda w, x: x @ w, np.ones((1, len(first)), "f"))
    state, norms = init(np.float32(first)), []
    for kernel in (first, *later):
        state, row = update(state, np.float32(kernel))
        norms.append(float(row["spectral_norm/params"]))
    return norms


def test_recovery_from_zero_nan_and_extreme_weights():
    kernel = np.diag([2.0, 1])
    found = follow(0 * kernel, kernel, np.nan * kernel, kernel, 1e-30 * kernel, 1e30 * kernel)
    np.testing.assert_allclose(found, [0, 2, np.nan, 2, 2e-30, 2e30], rtol=1e-5)


def test_recovery_when_an_orthogonal_direction_takes_the_lead():
    before = np.linspace(1, 0, 500) ** 4
    before[0] = 1.5
    after = before.copy()
    after[300] = 1.65
    found = follow(*[np.diag(before)] * 20, *[np.diag(after)] * 5)
    np.testing.assert_allclose([found[19], found[-1]], [1.5, 1.65], rtol=1e-3)


def train(penalty, monitored=True, steps=100):
    @jax.jit
    def step(kernels, state):
        def loss(kernels):
            logits = mlp(kernels, X)
            value = optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()
            if penalty:
                log_complexity, new = lipmargin.complexity_penalty(mlp, kernels, X, state)
                return value + penalty * log_complexity, new
            return value, MONITOR.update(state, kernels, logits, LABELS)[0] if monitored else state

        gradients, state = jax.grad(loss, has_aux=True)(kernels)
        return jax.tree.map(lambda w, g: w - 0.1 * g, kernels, gradients), state

    carry = KERNELS, MONITOR.init(KERNELS)
    for _ in range(steps):
        carry = step(*carry)
    return carry[0]


def test_monitoring_changes_no_weight_and_the_penalty_lowers_complexity():
    plain = train(0, monitored=False)
    jax.tree.map(np.testing.assert_array_equal, train(0), plain)
    assert complexity(train(0.5)) < 0.5 * complexity(plain)


def test_the_penalty_has_the_gradient_of_the_measured_complexity():
    state = MONITOR.init(KERNELS)
    estimated = jax.jit(jax.grad(lambda w: lipmargin.complexity_penalty(mlp, w, X, state)[0]))
    measured = jax.jit(jax.grad(lambda w: lipmargin.measure(mlp, w, X).log_complexity))
    for a, b in zip(estimated(KERNELS), measured(KERNELS), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3)


@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map", "varying shard_map", "pmap"])
def test_several_devices_agree_with_one(way):
    def model(kernels, x):
        return jax.nn.gelu(x @ (0.5 * kernels[0])) @ kernels[1]

    def build(**settings):
        return lipmargin.monitor(model, X, n=1000, data_norm=110.0, **settings)

    state, devices = build().init(KERNELS), jax.devices("cpu")
    expected = build().update(state, KERNELS, LOGITS, LABELS)
    state, update = jax.device_get(state), build(axis_name="batch").update
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=devices)
    if way == "pmap":
        mapped = jax.pmap(
            update, "batch", in_axes=(None, None, 0, 0), out_axes=None, devices=devices
        )
        found = mapped(state, KERNELS, LOGITS.reshape(4, 8, 4), LABELS.reshape(4, 8))
    elif way == "shard_map":
        specs = (P(), P(), P("batch"), P("batch"))
        mapped = jax.shard_map(update, mesh=mesh, in_specs=specs, out_specs=P())
        found = jax.jit(mapped)(state, KERNELS, LOGITS, LABELS)
    elif way == "varying shard_map":

        def own_weights(kernels, *batch):
            return jax.tree.map(lambda x: x[None], update(state, kernels, *batch))

        mapped = jax.shard_map(own_weights, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
        found = jax.jit(mapped)([np.tile(k, (4, 1)) for k in KERNELS], LOGITS, LABELS)
        found = jax.tree.map(lambda x: np.asarray(x)[3], found)
    else:
        sharded = jax.device_put((KERNELS, LOGITS, LABELS), NamedSharding(mesh, P("batch")))
        with jax.set_mesh(mesh):
            found = jax.jit(build().update)(build().init(sharded[0]), *sharded)
            measured = lipmargin.measure(model, sharded[0], X).log_lipschitz
        assert float(measured) == pytest.approx(
            float(expected[1]["log_lipschitz_estimate"]), abs=1e-3
        )
    assert_same(jax.device_get(found), jax.device_get(expected))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_all_products_lower_at_the_highest_precision(platform):
    def model(params, x):
        x = jax.lax.conv(x, params[0], (1, 1), "SAME")
        return jnp.tanh(x).reshape(len(x), -1) @ params[1]

    params, x = [normal(0, 32, 32, 3, 3), normal(1, 32 * 256, 3)], np.ones((1, 32, 16, 16), "f")
    init, update = lipmargin.monitor(model, x)

    def everything(params):
        function = lipmargin.spectral_norm(lambda v: v @ params[1], np.ones(32 * 256, "f"))
        return update(init(params), params), lipmargin.measure(model, params, x).layers, function

    exported = jax.export.export(
        jax.jit(lambda p: jax.tree.leaves(everything(p))), platforms=[platform]
    )
    products = re.findall(
        r"stablehlo\.(?:dot_general|convolution).*", exported(params).mlir_module()
    )
    assert products and all("HIGHEST" in line for line in products)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="both n and data_norm"):
        lipmargin.monitor(mlp, X, n=3)
    with pytest.raises(ValueError, match="another model"):
        MONITOR.update(MONITOR.init(KERNELS), mlp_kernels(12, 8, 4))


def test_a_second_plain_call_of_the_penalty_compiles_nothing():
    gradient = jax.grad(lambda k, s: lipmargin.complexity_penalty(mlp, k, X, s), has_aux=True)
    _, state = gradient(KERNELS, MONITOR.init(KERNELS))
    with Compilations() as compiled:
        gradient([2 * kernel for kernel in KERNELS], state)
    assert compiled.count == 0


def convolutional(kernels, x):
    for kernel in kernels:
        groups, layout = x.shape[-1] // kernel.shape[-2], ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, groups)
    return x.mean((1, 2))


IMAGE = np.ones((1, 16, 16, 12), np.float32)
CONVOLUTIONS = [normal(i, 3, 3, inputs, 12) for i, inputs in enumerate([12, 12, 3, 3, 1, 1])]


def test_the_forms_for_accelerators_agree_with_the_cpus(monkeypatch):
    def row():
        jax.clear_caches()
        init, update = lipmargin.monitor(convolutional, IMAGE)
        return update(init(CONVOLUTIONS), CONVOLUTIONS)[1]

    on_cpu = row()
    monkeypatch.setattr(backend, "by_platform", lambda *args, cpu, accelerator: accelerator(*args))
    assert_same(row(), on_cpu)
    jax.clear_caches()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_an_export_holds_its_own_platforms_forms(platform):
    init, update = lipmargin.monitor(convolutional, IMAGE)
    state = jax.eval_shape(init, CONVOLUTIONS)
    traced = jax.jit(update).trace(state, CONVOLUTIONS)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("stablehlo.convolution" in text) == (platform == "cpu")
    assert ("stablehlo.while" in text) == (platform == "cpu")


def test_gradients_pass_through_stacks_of_each_kind_of_convolution():
    """R_A is proportional to each kernel, so by Euler's theorem <gradient, kernel> is 1."""
    state = lipmargin.monitor(convolutional, IMAGE).init(CONVOLUTIONS)
    for log_complexity in (
        lambda kernels: lipmargin.complexity_penalty(convolutional, kernels, IMAGE, state)[0],
        lambda kernels: lipmargin.measure(convolutional, kernels, IMAGE).log_complexity,
    ):
        gradients = jax.grad(log_complexity)(CONVOLUTIONS)
        np.testing.assert_allclose(list(map(np.vdot, gradients, CONVOLUTIONS)), 1, rtol=5e-3)
