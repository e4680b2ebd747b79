"""No model gets a Lipschitz bound below its constant, or a radius that a smaller move breaks."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from architectures import ACTIVATIONS, EYE, OPERATIONS, SHAPE, random_network
from oracles import normal

import lipmargin
from lipmargin.network.building import read_network
from lipmargin.tracing import activations, primitives
from lipmargin.tracing.flattening import trace
from lipmargin.tracing.records import Linearity, Record

EXAMPLE = np.ones((2, *SHAPE), "f")
# Tiny inputs find a normalisation's steepest slope, and large ones saturate softmaxes and gates.
POINTS = np.concatenate([normal(i, 24, *SHAPE, scale=s) for i, s in enumerate([1e-3, 0.3, 1, 30])])
CORNERS = 30 * np.sign(np.concatenate([POINTS, EXAMPLE, -EXAMPLE]))


def steepest_slopes(functions):
    """For each function, the largest difference quotient found near the `POINTS`, in float64.

    It goes along the top singular vector of a Jacobian that comes from differences too, since
    derivatives may be overridden.
    """
    run = jax.jit(lambda xs: [f(x).reshape(len(x), -1) for f, x in zip(functions, xs, strict=True)])

    def differences(steps):
        points = POINTS[:, None] + 1e-7 * steps.reshape(len(functions), -1, 13, *SHAPE)
        with jax.enable_x64():
            values = np.array(run(points.reshape(len(functions), -1, *SHAPE)))
        values = values.reshape(len(functions), len(POINTS), 13, -1)
        return (values[:, :, :12] - values[:, :, 12:]) / 1e-7

    directions = np.linalg.svd(differences(np.tile(np.eye(13, 12), (len(functions), 1))))[0].mT
    steps = np.pad(directions, ((0, 0), (0, 0), (0, 1), (0, 0)))
    return np.linalg.norm(differences(steps), axis=3).max(axis=(1, 2)) * (1 - 1e-5)


def side_by_side(functions):
    """A measurement in which each function follows a layer of its own, so that all compile once."""

    def model(kernels, x):
        heads = [f(x @ w).reshape(len(x), -1) for f, w in zip(functions, kernels, strict=True)]
        return jnp.concatenate(heads, axis=1)

    return lipmargin.measure(model, [EYE] * len(functions), EXAMPLE)


def assert_above(names, bounds, truths):
    rows = zip(names, np.exp(np.asarray(bounds, float)), truths, strict=True)
    assert [row for row in rows if not row[1] >= row[2]] == []


def test_the_operations_cover_every_rule():
    programs = [trace(function, EXAMPLE)[0] for function in OPERATIONS.values()]
    used = {op.name for program in programs for op in program.ops}
    ruled = {
        name
        for name, record in primitives.RECORDS.items()
        if not isinstance(record, Record) or record.rule or record.linearity is not Linearity.NONE
    }
    # The first two come only from derivatives, or on weights.
    assert ruled - used <= {"add_any", "stop_gradient", "complex"}


@pytest.mark.parametrize("seed", [None, 0])
def test_each_operation_alone_and_after_another(seed):
    names = list(OPERATIONS)
    firsts = (
        ["negative"] * len(names)
        if seed is None
        else np.random.default_rng(seed).permutation(names)
    )
    pairs = list(zip(firsts, names, strict=True))
    functions = [lambda x, a=a, b=b: OPERATIONS[b](OPERATIONS[a](x)) for a, b in pairs]
    measured = side_by_side(functions)
    # A fixed scale may be folded into the layer before it.
    bounds = measured.totals.gains.after + np.log(measured.upper_ends[: len(pairs)])
    assert_above(pairs, bounds, steepest_slopes(functions))


def test_each_operation_is_no_larger_than_its_sizes():
    """The gain of a product from one factor is the size of the other."""
    names = [name for name in OPERATIONS if name not in ("gate", "square", "glu", "attention")]

    def bounded(name, x):
        return OPERATIONS[name](3 * jnp.tanh(x))

    def both_products(name, x):
        value, other = bounded(name, x), jnp.sin(x)
        return value * other + jnp.einsum("nij,nij->n", value, other)[:, None, None]

    sizes = side_by_side(
        [functools.partial(both_products, name) for name in names]
    ).totals.gains.products[:, 1]
    values = np.array(jax.jit(lambda x: [bounded(name, x) for name in names])(CORNERS), float)
    assert_above(names, sizes[::2], np.abs(values).max(axis=(1, 2, 3)) * (1 - 1e-5))
    assert_above(names, sizes[1::2], np.linalg.norm(values, axis=(2, 3)).max(axis=1) * (1 - 1e-5))


def on_a_grid(functions):
    """Each function's least and greatest slope, its value at zero and its largest value."""
    with jax.enable_x64():
        values = np.array(
            jax.jit(lambda x: [f(x) for f in functions])(np.linspace(-12, 12, 48_001))
        )
    slopes = np.diff(values) / 5e-4
    return slopes.min(axis=1), slopes.max(axis=1), np.abs(values[:, 24_000]), np.abs(values).max(1)


def test_activations_have_their_steepest_slope_and_their_value_at_zero():
    lows, highs, at_zero, _ = on_a_grid(ACTIVATIONS.values())
    gains = side_by_side([lambda x, f=f: f(x) @ EYE for f in ACTIVATIONS.values()]).totals.gains
    slopes, bounds = np.maximum(-lows, highs) * (1 - 1e-7), np.exp(gains.after[::2])
    assert np.all((slopes <= bounds) & (bounds <= 1.01 * slopes))
    assert np.all(np.exp(gains.offset[1::2]) >= 12**0.5 * at_zero * (1 - 1e-6))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_each_spelling_of_an_activation_is_found_and_obeys_its_rule(dtype):
    functions, rules = [], []
    for activation in activations.ACTIVATIONS:
        for spelling in activation.spellings:
            constants = (0.25, 1.5)[: len(inspect.signature(spelling).parameters) - 1]
            functions.append(lambda x, f=spelling, c=constants: f(x, *c))
            network, _ = read_network(
                lambda w, x: functions[-1]((x @ w).astype(dtype)), EYE, EXAMPLE
            )
            (*_, last) = network.steps.values()
            assert (last.op.name, network.obstacle) == (activation.name, None)
            rules.append(last.op.record.rule)
    for rule, low, high, at_zero, peak in zip(rules, *on_a_grid(functions), strict=True):
        assert rule.slopes[0] - 1e-7 <= low and high <= rule.slopes[1] + 1e-7
        assert at_zero <= rule.at_zero + 1e-7 and peak <= rule.max_entry


@pytest.mark.parametrize("seed", range(5))
def test_random_architectures_under_attack(seed):
    model, params = random_network(seed)
    logits = jax.jit(functools.partial(model, params))
    labels = np.argmax(logits(POINTS), axis=1)
    report = lipmargin.analyze(model, params, POINTS, labels, rounding=False)
    assert_above([seed], [report.log_lipschitz], steepest_slopes([lambda x: model(params, x)]))

    radii = np.float32(report.certified_radii)[:, None, None]

    def lengths(x):
        return jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-30

    @jax.jit
    def step(shift):
        margins, back = jax.vjp(lambda s: lipmargin.margins(logits(POINTS + s), labels), shift)
        gradient = jnp.nan_to_num(back(jnp.ones_like(margins))[0])
        shift -= 0.3 * radii * gradient / lengths(gradient)
        return shift * jnp.minimum(1, radii / lengths(shift)), margins

    shift, is_certified = np.zeros_like(POINTS), report.margins > 1e-4
    assert np.all(report.certified_radii[is_certified] > 0) and is_certified.any()
    for _ in range(20):
        shift, margins = step(shift)
        assert np.all(margins[is_certified] > 0)
