"""The mathematics of each step of the proof, on cases small enough to check by brute force."""

import numpy as np
import pytest
import scipy.integrate
from oracles import complexity, group, mlp_kernels, normal, spectral

from lipmargin.bounds import covering, rademacher


@pytest.mark.parametrize("p, r", [(2, np.inf), (2, 2), (1.5, 3), (1, 1)])
@pytest.mark.parametrize("seed", range(5))
def test_maurey_lands_within_eps_and_inside_the_counted_set(p, r, seed):
    def conjugate(x):
        return np.inf if x == 1 else 1 / (1 - 1 / x)

    (d, m), x, matrix = (6, 4), normal(seed, 10, 6).astype(float), normal(seed + 9, 6, 4)
    a = np.linalg.norm(np.linalg.norm(matrix, conjugate(p), axis=0), conjugate(r))
    b = np.linalg.norm(x.ravel(), p)
    radius, eps = a * b * m ** (1 / r), 0.3 * np.linalg.norm(x @ matrix)
    sparse = covering.maurey_sparsify(matrix, x, eps, radius=radius, seed=seed)
    assert np.linalg.norm(x @ (matrix - sparse)) <= eps
    samples = np.ceil((radius / eps) ** 2) - 1
    counts = sparse * np.linalg.norm(x, axis=0)[:, None] * (samples + 1) / radius
    np.testing.assert_allclose(counts, counts.round(), atol=1e-3)
    assert np.abs(counts).round().sum() <= samples
    log_count = covering.matrix_covering(a, b, eps, d, m, r)
    assert samples * np.log(2 * d * m) <= log_count <= (samples + 1) * np.log(2 * d * m)


def test_maurey_at_the_extremes():
    assert not covering.maurey_sparsify(np.eye(2), np.eye(2), eps=2).any()
    sparse = covering.maurey_sparsify(normal(0, 50, 50), np.eye(50), eps=1000)
    assert 0 < np.count_nonzero(sparse) <= 4
    with pytest.raises(ValueError, match="radius"):
        covering.maurey_sparsify(np.eye(2), np.eye(2), eps=1, radius=1)


@pytest.mark.parametrize("seed", range(5))
def test_the_induction_holds_layer_by_layer(seed):
    kernels, x = mlp_kernels(5, 6, 4, 3, seed=seed), normal(seed, 8, 5).astype(float)
    s, b = np.array([*map(spectral, kernels)]), np.array([*map(group, kernels)])
    before, after, eps = np.cumprod(s) / s, s.prod() / np.cumprod(s), 0.5
    radii = b * before * np.linalg.norm(x)
    sizes = covering.log_maurey_size(np.log(radii), 36)
    layer_eps = eps * covering.shares_of_eps(sizes, np.log(after)) / after
    true, covered, allowed = x, x, 0
    for i, kernel in enumerate(kernels):
        sparse = covering.maurey_sparsify(kernel, covered, layer_eps[i], seed=seed)
        true, covered = np.maximum(true @ kernel, 0), np.maximum(covered @ sparse, 0)
        allowed = s[i] * allowed + layer_eps[i]
        assert np.linalg.norm(true - covered) <= allowed
    assert allowed == pytest.approx(eps)

    def log_count(layer_eps):
        return np.sum((radii / layer_eps) ** 2) * np.log(72)

    total = covering.network_covering(s, b, np.linalg.norm(x), 6, eps)
    assert total == pytest.approx(log_count(layer_eps))
    assert total == pytest.approx(np.sum(x**2) * np.log(72) * complexity(kernels) ** 2 / eps**2)
    for shares in np.random.default_rng(seed).dirichlet([20] * 3, 50):
        assert log_count(eps * shares / after) >= total


@pytest.mark.parametrize("dimension", [1, 2, 3])
@pytest.mark.parametrize("eps", [0.3, 0.6, 0.95])
def test_a_packing_of_a_ball_is_within_its_bound(dimension, eps):
    points, centres = np.random.default_rng(0).uniform(-1, 1, (2000, dimension)), []
    for point in points[np.linalg.norm(points, axis=1) <= 1]:
        if all(np.linalg.norm(point - centre) > eps for centre in centres):
            centres.append(point)
    assert np.log(len(centres)) <= np.exp(2 * covering.log_ball_size(0, dimension)) / eps**2


@pytest.mark.parametrize("size", [0.01, 3, 300])
def test_dudley_is_the_integral_at_its_best_limit(size):
    n = 10_000

    def at(a):
        return 4 * a / n**0.5 + 12 / n * scipy.integrate.quad(lambda e: size / e, a, n**0.5)[0]

    best = min(map(at, np.geomspace(1e-4, n**0.5, 400)))
    assert np.exp(rademacher.log_dudley(np.log(size), np.log(n))) == pytest.approx(best, rel=1e-3)


def monte_carlo_rademacher(values):
    """From each function's values on the sample, one function a row."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (values.shape[1], 300))
    return (values @ signs).max(axis=0).mean() / values.shape[1]


def test_rademacher_complexity_is_between_the_bounds():
    n, angles = 20_000, np.linspace(0, 2 * np.pi, 64, endpoint=False)
    x = normal(0, n, 2).astype(float) / 8
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    networks = [
        (np.stack([w, -w], axis=1) / 2**0.5, np.array([[1], [-1]]) / 2**0.5) for w in directions
    ]
    for layer in networks[3]:
        assert spectral(layer) == pytest.approx(1)
    outputs = np.stack([(np.maximum(x @ first, 0) @ second)[:, 0] for first, second in networks])
    assert monte_carlo_rademacher(outputs) >= rademacher.rademacher_lower_bound(
        1, np.linalg.norm(x), n
    )

    log_count = covering.network_covering([1, 1], [2**0.5, 1], np.linalg.norm(x), 2, eps=1)
    upper = np.exp(rademacher.log_dudley(np.log(log_count) / 2, np.log(n)))
    assert 0 < monte_carlo_rademacher(np.clip(1 - outputs, 0, 1)) <= upper < 1


def test_from_rademacher_complexity_to_error():
    terms = rademacher.error_terms(0.1, np.log(0.05), np.log(800), log_inverse_delta=4)
    assert terms.value == pytest.approx(0.1 + 0.1 + 0.15)
