"""The rounding bound: theta under attack, what is paid for, and how often the bound fails."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from oracles import mlp, mlp_kernels, normal

import lipmargin
from lipmargin.bounds import rounding
from lipmargin.bounds.rounding import arrays, code, theta
from lipmargin.classification import Examples, LogitShape, Stream
from lipmargin.network.building import read_network
from lipmargin.network.measurement import measure_network
from lipmargin.network.weights import read_reference
from lipmargin.norms import intervals

TOLERANCES = rounding.Tolerances(1e-3, 1e-6, None)


def plan_for(apply_fn, params, data, reference=None, delta=0.01):
    examples = Examples(data)
    network, weights = read_network(apply_fn, params, examples.example)
    randomness = functools.partial(intervals.gaussians, None)
    measured = measure_network(network, weights, None, randomness, *TOLERANCES[:2])
    stream = Stream(examples, LogitShape.of(network.model.output.shape), 256, multiple=2)
    reference = read_reference(reference, weights)
    plan = rounding.Plan(
        network, weights, reference, measured, stream, tolerances=TOLERANCES, delta=delta
    )
    return plan, stream, network, weights, measured


def bound_for(apply_fn, params, x, y, **settings):
    plan, stream, *_ = plan_for(apply_fn, params, (x, y), **settings)
    error = np.mean(~(np.asarray(lipmargin.margins(apply_fn(params, x), y)) > 0))
    return plan.bound(stream.map(*plan.jobs), error, len(y))


def linear(w, x):
    return x @ w


def teacher_data(apply_fn, params, *shape, seed=0):
    x = normal(seed + 100, *shape)
    logits = np.asarray(apply_fn(params, x))
    return x, (logits > 0).astype(int) if logits.ndim == 1 else logits.argmax(-1)


# Theta


def residual_block(p, x):
    """A convolution with a folded batch norm, used twice, beside a skip and a position's bias."""
    for _ in range(2):
        y = jax.lax.conv_general_dilated(
            x, p["conv"], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
        )
        x = x + jnp.tanh((y - p["mean"]) * jax.lax.rsqrt(1 + p["var"] ** 2) * p["scale"])
    return (x + p["places"]).reshape(len(x), -1) @ p["head"]


def low_rank(p, x):
    return jax.nn.gelu(x @ (p["w"] + p["a"] @ p["b"])) @ p["head"]


def after_no_rule(p, x):
    return jnp.concatenate([(x @ p["first"]) ** 3, jnp.tanh(x @ p["side"])], -1) @ p["head"]


def gated(p, x):
    return (jnp.tanh(x @ p["a"]) * jax.nn.sigmoid(x @ p["b"])) @ p["head"] + p["bias"]


def after_a_loop(p, x):
    x = jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, x))[1]
    return x @ p["head"] + p["bias"]


def shaped(**shapes):
    return {name: normal(i, *shape, scale=0.6) for i, (name, shape) in enumerate(shapes.items())}


MODELS = {
    "one logit": (linear, normal(0, 4), (4,), None),
    "tokens": (linear, normal(0, 4, 3), (2, 4), None),
    "mlp": (mlp, mlp_kernels(4, 40, 40, 3), (4,), None),
    "residual block": (
        residual_block,
        shaped(conv=(3, 2, 2), mean=(2,), var=(2,), scale=(2,), places=(4, 2), head=(8, 3)),
        (4, 2),
        None,
    ),
    "low rank": (low_rank, shaped(w=(4, 5), a=(4, 2), b=(2, 5), head=(5, 3)), (4,), None),
    "after no rule": (
        after_no_rule,
        shaped(first=(4, 3), side=(4, 2), head=(5, 3)),
        (4,),
        {"side", "head"},
    ),
    "gated": (gated, shaped(a=(4, 5), b=(4, 5), head=(5, 3), bias=(3,)), (4,), {"head", "bias"}),
    "after a loop": (after_a_loop, shaped(head=(4, 3), bias=(3,)), (4,), None),
}


def rounded_coarsely(apply_fn, params, x, y):
    """The names of the arrays that are rounded, the rounded `params`, and theta as a function."""
    plan, _, network, weights, measured = plan_for(apply_fn, params, (x, y))
    places = theta.roundable(network)
    terms = theta.ThetaTerms.of(network, places)
    rounded = plan._with(
        {
            i: arrays.rounded(np.asarray(w), arrays.zeros_like(w), 0.125).array
            for i, w in enumerate(weights.params)
            if i in places
        }
    )
    coefficients = theta.Theta(terms, weights, measured).coefficients(
        rounded, places, plan._upper_ends
    )
    return (
        {network.model.paths[i] for i in places},
        jax.tree.unflatten(jax.tree.structure(params), rounded.params),
        lambda x: theta.margins_and_norms(terms, rounded, [x], y)[1] @ np.float32(coefficients),
    )


@pytest.mark.parametrize("name", MODELS)
def test_theta_holds_under_attack(name):
    apply_fn, params, shape, expected = MODELS[name]
    x, y = teacher_data(apply_fn, params, 64, *shape)
    names, rounded, theta_of = rounded_coarsely(apply_fn, params, x, y)
    assert names == expected if expected else len(names) == len(jax.tree.leaves(params))

    def ratios(x):
        true, other = (lipmargin.margins(apply_fn(p, x), y) for p in (params, rounded))
        return jnp.abs(true - other).reshape(len(x), -1).max(axis=1) / theta_of(x)

    # A random search climbs where there are no gradients too, at scales from 0.01 to 100.
    ratios, rng = jax.jit(ratios), np.random.default_rng(0)
    scales = np.geomspace(0.01, 100, len(x), dtype="f").reshape(-1, *[1] * len(shape))
    x, best = x * scales, np.zeros(len(x))
    for size in np.geomspace(1, 0.01, 300, dtype="f"):
        moved = x + size * scales * rng.standard_normal(x.shape, np.float32)
        is_better = (now := np.asarray(ratios(moved))) > best
        x[is_better], best = moved[is_better], np.maximum(now, best)
    assert (0.88 if name == "one logit" else 0.01) < best.max() <= 1


def test_theta_is_nearly_attained_between_two_classes():
    kernel = np.float32([[1.05, -1.05], [0.53, -0.53]])
    x, y = np.float32([[5, 3], [0, 0]]), np.zeros(2, np.int32)
    _, rounded, theta_of = rounded_coarsely(linear, kernel, x, y)
    moved = 2 * (x @ (kernel - rounded))[0, 0]
    assert 0.88 < moved / theta_of(x)[0] <= 1


def test_theta_holds_for_every_sequence_of_tokens():
    def apply_fn(p, ids):
        return jnp.tanh(p["table"][ids]).sum(axis=1) @ p["head"]

    params, ids = shaped(table=(4, 3), head=(3, 2)), np.indices((4, 4, 4)).reshape(3, -1).T
    y = np.zeros(len(ids), np.int32)
    names, rounded, theta_of = rounded_coarsely(apply_fn, params, ids, y)
    true, other = (lipmargin.margins(apply_fn(p, ids), y) for p in (params, rounded))
    assert names == {"table", "head"}
    assert 0.05 < np.max(np.abs(true - other) / theta_of(ids)) <= 1


def beside_a_frozen_layer(p, x):
    h = jnp.tanh(x @ p["a"]) + p["b"][0]
    return jnp.concatenate([h, h.cumsum(1), jnp.broadcast_to(1000 * p["b"][0], h.shape)], 1)


@pytest.mark.parametrize(
    ("apply_fn", "expected"),
    [
        pytest.param(lambda p, x: jnp.exp(x @ p["a"]) @ p["a"] @ p["b"], {"b"}, id="shared"),
        pytest.param(lambda p, x: (x @ p["a"])[:, p["b"][0].argsort()], {"a"}, id="indices"),
        pytest.param(lambda p, x: jax.nn.leaky_relu(x @ p["a"], p["b"][0]), {"a"}, id="slopes"),
        pytest.param(beside_a_frozen_layer, {"a"}, id="beside a frozen layer"),
        pytest.param(lambda p, x: (x @ p["a"]).astype(jnp.bfloat16) @ p["b"], set(), id="bfloat16"),
    ],
)
def test_arrays_that_theta_does_not_cover_are_never_rounded(apply_fn, expected):
    network, _ = read_network(apply_fn, shaped(a=(3, 3), b=(3, 3)), normal(0, 2, 3))
    assert {network.model.paths[i] for i in theta.roundable(network)} == expected


# The bound


KERNEL = normal(0, 20, 3)


def test_rounding_beats_counting_and_needs_more_bits_for_more_examples():
    x, y = teacher_data(linear, KERNEL, 20_000, 20)
    few, many = (bound_for(linear, KERNEL, x[:n], y[:n]) for n in (2000, 20_000))
    counting = 1 - math.exp(-(60 * 32 * math.log(2) + math.log(100)) / 2000)
    assert many.value < few.value < 0.6 * counting
    assert few.bits_per_weight["params"] < many.bits_per_weight["params"] < 16
    assert 0 < many.margin_loss < few.margin_loss
    assert sum(few.shares.values()) == pytest.approx(1)
    assert few.delta == pytest.approx(0.01 - 2e-6, abs=1e-12)


def test_the_search_is_about_as_good_as_the_best_step():
    x, y = teacher_data(linear, KERNEL, 4000, 20)

    def value_with(step):
        written = arrays.rounded(KERNEL, np.zeros_like(KERNEL), step)
        change = math.sqrt(2) * np.linalg.norm(KERNEL - written.array, 2)
        lost = lipmargin.margins(x @ written.array, y) <= change * np.linalg.norm(x, axis=1)
        parts = {"": (written.bits + 16) * math.log(2)}
        return rounding.RoundingBound(float(lost.mean()), 4000, 0.01, 3, parts, {}).value

    best = min(value_with(2.0**-k) for k in range(16))
    assert bound_for(linear, KERNEL, x, y).value == pytest.approx(best, rel=0.05)


@pytest.mark.parametrize(
    "hidden_in", ["params", "closure", "python numbers", "signs of zeros", "reciprocals", "branch"]
)
def test_memorised_coin_flips_never_get_a_value_below_chance(hidden_in):
    n = 64
    y = np.random.default_rng(0).integers(2, size=n)
    signs, x, one = np.float32(2 * y - 1), np.eye(n, dtype=np.float32), np.ones(1, np.float32)
    apply_fn, params, reference = {
        "params": (linear, signs, None),
        "closure": (lambda w, x: (x @ signs)[:, None] @ w, one, one),
        "python numbers": (
            lambda w, x: sum(x[:, i, None] * s for i, s in enumerate(signs.tolist())) @ w,
            one,
            one,
        ),
        "signs of zeros": (lambda w, x: x @ jnp.copysign(1.0, w), 0 * signs, None),
        "reciprocals": (lambda w, x: x @ jnp.tanh(jnp.divide(1, w)), 0 * signs, None),
        "branch": (
            lambda w, x: jax.lax.cond(w[0] > 0, *[jax.jit(lambda x: x @ signs)] * 2, x) * w,
            one,
            one,
        ),
    }[hidden_in]
    bound = bound_for(apply_fn, params, x, y, reference=reference)
    assert bound.margin_loss == 0
    assert bound.value >= 0.5
    assert bound.vacuous


def test_it_fails_no_more_often_than_delta():
    """A direction that is fitted to two Gaussians has a known true error."""
    rng, centre, delta, trials = np.random.default_rng(0), np.float32([1.5, 0, 0]), 0.2, 40
    failures, values, optimistic = 0, [], 0
    for _ in range(trials):
        y = rng.integers(2, size=256)
        x = np.float32((2 * y[:, None] - 1) * centre + rng.standard_normal((256, 3)))
        w = np.float32(np.mean((2 * y[:, None] - 1) * x, axis=0))
        true_error = scipy.stats.norm.cdf(-w @ centre / np.linalg.norm(w))
        bound = bound_for(linear, w, x, y, delta=delta)
        failures += bound.value < true_error
        optimistic += np.mean((x @ w > 0) != y) < true_error
        values.append(bound.value)
    assert failures <= delta * trials < optimistic
    assert np.median(values) < 0.35


def test_a_frozen_backbone_is_free_and_needs_no_rule():
    def apply_fn(p, x):
        return jnp.sin(jnp.exp(x @ p["backbone"] / 8)) @ p["head"]

    params = shaped(backbone=(200, 8), head=(8, 3), unused=(50,))
    x, y = teacher_data(apply_fn, params, 2000, 200)
    frozen = bound_for(apply_fn, params, x, y, reference=params | {"head": np.zeros((8, 3))})
    assert frozen.sizes == {"head": 24}
    assert frozen.bits_per_weight["head"] < 16
    assert frozen.value < 0.2
    learned = bound_for(apply_fn, params, x, y)
    assert learned.bits_per_weight["backbone"] >= 32
    assert learned.vacuous
    assert learned.samples_needed == pytest.approx(1624 * 32 * math.log(2, 3), rel=0.01)


def test_quantized_weights_are_written_exactly_without_a_pass():
    kernel = np.float32(0.9) * np.round(KERNEL / 1.5)
    x, y = teacher_data(linear, kernel, 2000, 20)
    assert plan_for(linear, kernel, (x, y))[0].jobs == []
    assert bound_for(linear, kernel, x, y).bits_per_weight["params"] < 2.5


def test_an_iterable_that_can_be_read_once_gets_nearly_the_same_bound():
    x, y = teacher_data(linear, KERNEL, 6000, 20)
    plan, stream, *_ = plan_for(linear, KERNEL, zip(np.split(x, 60), np.split(y, 60), strict=True))
    assert len(plan.jobs) <= 2
    once = plan.bound(stream.map(*plan.jobs), 0.0, stream.n)
    assert once.n == 6000
    assert once.value == pytest.approx(bound_for(linear, KERNEL, x, y).value, rel=0.1)


def test_an_examples_loss_is_the_mean_over_its_labelled_tokens():
    margins, norms = jnp.array([[3.0, 1.0, np.nan], [2.0, np.nan, 9.0]]), jnp.ones((2, 2))
    labels = jnp.array([[0, 0, -1], [0, 0, 0]])
    losses = theta._losses(jnp.array([1.5, 0.5]), margins, norms, labels)
    assert losses.tolist() == pytest.approx([1 / 2, 2 / 3])


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf, 1e20, 1e-20])
def test_extreme_weights_give_a_valid_number(value):
    x, y = teacher_data(linear, KERNEL, 2000, 20)
    bound = bound_for(linear, KERNEL * np.float32(value), x, y)
    assert bound.value < 0.35 if 0 < value < np.inf else bound.value == pytest.approx(1, abs=0.2)


def test_a_tiny_delta_leaves_all_arrays_exact():
    x, y = teacher_data(linear, KERNEL, 2000, 20)
    bound = bound_for(linear, KERNEL, x, y, delta=1e-6)
    assert (bound.delta, bound.margin_loss) == (1e-6, 0)


def test_analyze_counts_examples_and_pays_for_fitted_preprocessing():
    x, y = teacher_data(linear, KERNEL, 1000, 4, 20)
    plain, fitted = (lipmargin.analyze(linear, KERNEL, x, y, fitted_bits=b) for b in (0, 64))
    assert plain.rounding_bound.n == 1000
    assert fitted.rounding_bound.parts["(fitted)"] == pytest.approx(64 * math.log(2))
    assert plain.rounding_bound.value < fitted.rounding_bound.value < 0.5
    assert plain.rounding_bound.delta == pytest.approx(0.01 - 3e-6, abs=1e-12)
    assert "bits a weight" in plain.details()


def test_theta_has_a_flag_for_the_layers_that_are_not_rounded_too():
    params = [*mlp_kernels(20, 20, 20, 20)[:-1], KERNEL]
    x, y = teacher_data(mlp, params, 2000, 20)
    plan, *_ = plan_for(mlp, params, (x, y), reference=[*params[:-1], 0 * KERNEL])
    ((coefficient, constant),) = (job.arguments[1].tolist() for job in plan.jobs)
    one_flag_of_four = -math.log2((1 / 2) * (1 / 4) * (3 / 6) * (5 / 8))
    assert constant == 0
    assert plan._copies[0].parts["(theta)"] / math.log(2) == pytest.approx(
        1 + one_flag_of_four + code.number_bits(coefficient)
    )


def test_a_model_that_calls_unseen_code_gets_the_value_one():
    def apply_fn(w, x):
        like = jax.ShapeDtypeStruct((len(x), 3), x.dtype)
        return w * jax.pure_callback(lambda x: x @ KERNEL, like, x, vmap_method="sequential")

    x, y = teacher_data(linear, KERNEL, 300, 20)
    one = np.ones(1, np.float32)
    bound = bound_for(apply_fn, one, x, y, reference=one)
    assert (bound.value, bound.samples_needed, bound.shares["(closed over)"]) == (1, math.inf, 1)
