"""Radii for pairs of classes, local margins and the attack, against exact distances."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import mlp, mlp_kernels, normal, spectral

import lipmargin
from lipmargin.lipschitz import constant, local, pairs
from lipmargin.network.building import read_network


def radii(model, params, x, labels, tight=False):
    network, weights = read_network(model, params, x)
    measurement = lipmargin.measure(model, params, x)
    if tight:
        log_lipschitz, known = constant.tighten(network, weights, measurement, delta=1e-6)
    else:
        log_lipschitz = float(measurement.log_lipschitz)
        known = pairs.class_pairs(network, weights, measurement)
    scaled = pairs.pair_margins(known, model(params, x), labels)
    return lipmargin.certified_radii(np.asarray(scaled), log_lipschitz)


def explore(model, params, x, labels, **options):
    return local.explore(*read_network(model, params, x), [x], labels, **options)


def exact_distances(function, x):
    """For an affine function: its predictions, and the distance to the nearest change of each."""
    logits = np.asarray(function(x), float)
    rows = np.asarray(jax.jacobian(function)(x[:1]), float).reshape(*logits.shape[1:], -1)
    labels, distances = logits.argmax(axis=-1), np.zeros(logits.shape[:-1])
    for index in np.ndindex(labels.shape):
        own, rivals = labels[index], np.arange(logits.shape[-1]) != labels[index]
        slopes = np.linalg.norm(rows[index[1:]][own] - rows[index[1:]][rivals], axis=1)
        distances[index] = np.min((logits[index][own] - logits[index][rivals]) / slopes)
    return labels, distances


def linear(kernel, x):
    return x @ kernel + kernel[0]


@pytest.mark.parametrize("tight", [False, True])
def test_a_linear_classifier_of_100_classes_gets_its_exact_distances(tight):
    kernel, x = normal(0, 40, 100), normal(1, 200, 40)
    labels, exact = exact_distances(lambda x: linear(kernel, x), x)
    certified = radii(linear, kernel, x, labels, tight)
    assert np.all(certified <= exact + 1e-6)
    np.testing.assert_allclose(certified, exact, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "is_exact"),
    [
        (lambda w, x: (x @ w).mean(axis=1) / 0.1, True),
        (lambda w, x: x @ w, True),
        (lambda w, x: (x[:, 0] @ w) * w[0], True),
        (lambda w, x: (x[:, 0] @ w)[:, ::-1], False),
        (lambda w, x: jnp.cumsum(x[:, 0] @ w, axis=1), False),
        (lambda w, x: (x[:, 0] @ w) * jnp.arange(1.0, 5), False),
        (lambda w, x: x[:, 0] @ w + 5 * x[:, 1], False),
        (lambda w, x: (x @ w).swapaxes(1, 2), False),
    ],
    ids=["pooled", "tokens", "scaled", "reversed", "mixed", "weighted", "skip", "transposed"],
)
def test_whatever_follows_the_last_layer(model, is_exact):
    kernel, x = normal(0, 4, 4), normal(1, 100, 4, 4)
    kernel[:, 1] = kernel[:, 0] + 0.05  # A wrong choice of rows would claim a huge radius.
    labels, exact = exact_distances(lambda x: model(kernel, x), x)
    certified = radii(model, kernel, x, labels)
    assert np.all((certified > 0) & (certified <= exact * (1 + 1e-4) + 1e-5))
    assert not is_exact or np.allclose(certified, exact, rtol=0.03, atol=1e-5)


def test_one_logit():
    kernel, x, labels = (
        np.float32([3, 4]),
        np.float32([[1, 0], [0, -1], [1, 0]]),
        np.array([1, 0, 0]),
    )
    model = lambda w, x: x @ w  # noqa: E731
    np.testing.assert_allclose(radii(model, kernel, x, labels), [0.6, 0.8, 0], rtol=1e-4)
    around = explore(model, kernel, x, labels, tight=True)
    np.testing.assert_allclose(around.local_margins, [0.6, 0.8, -0.6], rtol=1e-5)
    np.testing.assert_allclose(around.attack_distances, [0.6, 0.8, 0], rtol=1e-3)
    assert 4.999 < math.exp(around.log_lipschitz_lower) <= 5


def test_memory_does_not_grow_with_the_square_of_the_classes():
    classes, shape = 100_000, jax.ShapeDtypeStruct
    known = pairs.ClassPairs((shape((classes, 8), "float32"),))
    lowered = pairs.pair_margins.lower(known, shape((4, classes), "float32"), shape((4,), "int32"))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 200 * classes


def test_radii_grow_with_each_method_and_stay_below_the_attack():
    kernels, x = mlp_kernels(5, 16, 16, 3), normal(7, 100, 5)
    labels = np.array(mlp(kernels, x).argmax(axis=1))
    labels[0] = (labels[0] + 1) % 3
    margins = np.asarray(lipmargin.margins(mlp(kernels, x), labels))
    plain = lipmargin.certified_radii(margins, math.log(math.prod(map(spectral, kernels))))
    by_pairs, tight = (radii(mlp, kernels, x, labels, tight) for tight in (False, True))
    attacked = explore(mlp, kernels, x, labels, tight=True).attack_distances
    assert plain[0] == by_pairs[0] == tight[0] == attacked[0] == 0
    assert np.all((plain < by_pairs)[1:] & (1.2 * by_pairs < tight)[1:] & (tight < attacked)[1:])
    assert np.isfinite(attacked).all()


def test_with_two_classes_the_tight_radii_use_the_gaps_own_constant():
    kernels, x = mlp_kernels(5, 16, 16, 2), normal(7, 20, 5)
    logits = np.asarray(mlp(kernels, x))
    gap = lipmargin.lipschitz_constant(mlp, [*kernels[:2], np.diff(kernels[2])], x).upper
    certified = radii(mlp, kernels, x, logits.argmax(axis=1), tight=True)
    np.testing.assert_allclose(certified, np.abs(np.diff(logits)).ravel() / gap, rtol=3e-3)


def test_the_attack_and_local_margins_of_a_linear_classifier():
    kernel, x = normal(0, 10, 4), normal(1, 37, 10)
    labels, exact = exact_distances(lambda x: linear(kernel, x), x)
    around = explore(linear, kernel, x, labels, tight=True)
    assert np.all(
        (exact - 1e-6 <= around.attack_distances) & (around.attack_distances <= 1.002 * exact)
    )
    logits = np.asarray(linear(kernel, x))
    second, first = np.argsort(logits, axis=1).T[-2:]
    slopes = np.linalg.norm(kernel[:, first] - kernel[:, second], axis=0)
    np.testing.assert_allclose(around.local_margins, np.diff(np.sort(logits))[:, -1] / slopes, 1e-3)
    assert explore(linear, kernel, x, labels).attack_distances is None


def test_an_example_with_tokens_is_as_weak_as_its_weakest_real_token():
    kernel, x = normal(0, 4, 2), normal(1, 5, 3, 4)
    labels, exact = exact_distances(lambda x: x @ kernel, x)
    labels[:, 1] = -1
    around = explore(lambda w, x: x @ w, kernel, x, labels, tight=True)
    np.testing.assert_allclose(around.local_margins, exact[:, ::2].min(axis=1), rtol=1e-3)
    np.testing.assert_allclose(around.attack_distances, exact[:, ::2].min(axis=1), rtol=2e-3)


def test_an_attack_on_a_curved_boundary_and_on_none():
    def ellipse(axes, x):
        return 1 - jnp.sum((x @ axes) ** 2, axis=1)

    axes, x, labels = np.diag(np.float32([1, 0.5])), np.float32([[0.05, 0.1]]), np.array([1])
    angles = np.linspace(0, 2 * np.pi, 10_000)
    exact = np.hypot(np.cos(angles) - 0.05, 2 * np.sin(angles) - 0.1).min()
    (distance,) = explore(ellipse, axes, x, labels, tight=True).attack_distances
    assert exact - 1e-5 <= distance <= 1.02 * exact
    never_wrong = explore(lambda w, x: 2 + jnp.tanh(x @ w[0]), axes, x, labels, tight=True)
    assert never_wrong.attack_distances.tolist() == [math.inf]
