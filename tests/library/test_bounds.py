import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from oracles import complexity, group, mlp, mlp_kernels, normal, spectral, unrolled

import lipmargin

KERNELS, X = mlp_kernels(6, 8, 3), normal(7, 500, 6)
LABELS = np.argmax(np.maximum(X @ KERNELS[0], 0) @ KERNELS[1], axis=1)
DATA_NORM = np.linalg.norm(X.astype(float))


def ramp(margins, gamma):
    return np.clip(1 - margins.astype(float) / gamma, 0, 1).mean()


def papers_lemma(margins, gamma, n, rho=1.0):
    s, b = np.array([*map(spectral, KERNELS)]), np.array([*map(group, KERNELS)])
    data = DATA_NORM * np.sqrt(n / 500)
    total = sum(((0.5 + b[i]) * (0.5 + s[1 - i])) ** (2 / 3) for i in range(2)) ** 1.5
    logs = (
        np.log(2 * n / gamma / (0.01 - 2e-6))
        + 2 * np.log([2 + data, *(2 + 2 * b), *(2 + 2 * s)]).sum()
    )
    main = 144 * np.log(n) * np.log(16) / (gamma * n) * rho * (1 + data) * total
    return ramp(margins, gamma) + 8 / n + main + np.sqrt(9 / (2 * n) * logs)


def our_theorem(sizes, numbers, margins, gamma, n=500):
    size = np.sum(np.power(sizes, 2 / 3)) ** 1.5 * np.sqrt(n / 500) * np.sqrt(2) / gamma
    main = 24 * size / n * (1 + max(0, np.log(n / (3 * size))))
    return ramp(margins, gamma) + main + 3 * np.sqrt(np.log(2.0 ** (31 * numbers) / 0.01) / (2 * n))


def test_paper_bound_is_the_lemma():
    report = lipmargin.analyze(mlp, KERNELS, X, LABELS)
    bound = report.paper_bound
    assert bound.vacuous
    assert bound.value == pytest.approx(papers_lemma(report.margins, bound.gamma, 500), rel=1e-4)
    assert papers_lemma(report.margins, bound.gamma, bound.samples_needed) == pytest.approx(
        1, abs=1e-4
    )
    tripled = lipmargin.analyze(lambda w, x: 3 * mlp(w, x), KERNELS, X, LABELS)
    expected = papers_lemma(tripled.margins, tripled.paper_bound.gamma, 500, rho=3)
    assert tripled.paper_bound.value == pytest.approx(expected, rel=1e-4)


def test_bound_is_the_theorem_at_the_gamma_that_needs_fewest_samples():
    report = lipmargin.analyze(mlp, KERNELS, X, LABELS)
    sizes = [
        DATA_NORM
        * group(KERNELS[i])
        * spectral(KERNELS[1 - i])
        * np.log(2 * KERNELS[i].size) ** 0.5
        for i in range(2)
    ]
    bound, needed = report.bound, report.bound.samples_needed
    assert bound.value == pytest.approx(
        our_theorem(sizes, 5, report.margins, bound.gamma), rel=1e-4
    )
    assert our_theorem(sizes, 5, report.margins, bound.gamma, needed) == pytest.approx(1, abs=1e-4)
    for gamma in np.geomspace(1e-3, 1e3, 60):
        assert our_theorem(sizes, 5, report.margins, gamma, needed) > 1 - 1e-3
    assert needed < report.paper_bound.samples_needed / 1000
    rescaled = lipmargin.analyze(mlp, [KERNELS[0] * 1e4, KERNELS[1] / 1e4], X, LABELS)
    assert rescaled.bound.value == pytest.approx(bound.value, rel=1e-3)


def test_bound_covers_kernel_entries_biases_offsets_and_skips():
    kernel, bias, head = normal(0, 3, 2, 2), normal(1, 2), KERNELS[0][:, :3]

    def convolve(kernel, x):
        x = jnp.pad(x.reshape(-1, 3, 2), ((0, 0), (1, 1), (0, 0)), "reflect")
        return jax.lax.conv_general_dilated(
            x, kernel, (1,), "VALID", None, None, ("NWC", "WIO", "NWC")
        )

    def model(params, x):
        hidden = jax.nn.sigmoid(convolve(params["conv"], x) + params["bias"])
        return (x + hidden.reshape(x.shape)) @ params["head"]

    report = lipmargin.analyze(model, {"conv": kernel, "bias": bias, "head": head}, X, LABELS)
    s, after = spectral(unrolled(lambda x: convolve(kernel, x), (6,))), spectral(head) / 4
    bias_norm, root_n = 3**0.5 * np.linalg.norm(bias), 500**0.5
    into_head = DATA_NORM * (1 + s / 4) + root_n * (bias_norm / 4 + 0.5 * 6**0.5)
    sizes = [
        after * DATA_NORM * 2**0.5 * np.linalg.norm(kernel, axis=1).sum() * np.log(24) ** 0.5,
        into_head * group(head) * np.log(36) ** 0.5,
        after * root_n * bias_norm * (2 * np.log(3)) ** 0.5,
    ]
    expected = our_theorem(sizes, 6, report.margins, report.bound.gamma)
    assert report.bound.value == pytest.approx(expected, rel=2e-4)
    shares = np.power(sizes, 2 / 3) / np.power(sizes, 2 / 3).sum()
    assert report.bound.shares == pytest.approx(
        dict(zip(["conv", "head", "conv bias"], shares, strict=True)), rel=1e-3
    )
    assert report.paper_bound is None and list(report.earlier_bounds) == ["lipmargin"]


def test_a_positional_embedding_is_covered_and_an_offset_is_outside_the_lemma():
    params = {"place": normal(0, 6), "head": KERNELS[0]}
    report = lipmargin.analyze(lambda p, x: (x + p["place"]) @ p["head"], params, X, LABELS)
    assert report.bound.shares["place"] > 0 and report.paper_bound is None
    shifted = lipmargin.analyze(lambda w, x: jax.nn.softplus(x @ w[0]) @ w[1], KERNELS, X, LABELS)
    assert shifted.paper_bound is None


def test_a_closed_over_scale_that_fits_coin_flips_is_paid_for():
    rng = np.random.default_rng(0)
    labels, x = rng.integers(2, size=4000), np.eye(4000, 8000, dtype=np.float32)
    scale = np.float32(np.concatenate([2 * labels - 1, np.zeros(4000)]))
    kernel = np.float32([[-1, 1]] * 8000)
    report = lipmargin.analyze(lambda w, x: (x * scale) @ w, kernel, x, labels, reference=kernel)
    assert report.train_error == 0 and min(b.value for b in report.bounds.values()) >= 0.5


def test_loose_numbers_and_fitted_bits_join_the_union():
    def nats_in_union(bound, constant=0.0):
        return 2 * 500 * ((bound.confidence_term - constant) / 3) ** 2

    def model(params, x):
        hidden = x @ params["kernels"][0]
        return (jax.nn.relu(hidden) + params["slope"] * jnp.minimum(hidden, 0)) @ params["kernels"][
            1
        ]

    plain = lipmargin.analyze(mlp, KERNELS, X, LABELS)
    fitted = lipmargin.analyze(mlp, KERNELS, X, LABELS, fitted_bits=1000)
    extra = nats_in_union(fitted.bound) - nats_in_union(plain.bound)
    assert extra == pytest.approx(1000 * np.log(2), rel=1e-4)
    extra = nats_in_union(fitted.paper_bound, 8 / 500) - nats_in_union(plain.paper_bound, 8 / 500)
    assert extra == pytest.approx(1000 * np.log(2), rel=1e-2)

    sloped = lipmargin.analyze(model, {"kernels": KERNELS, "slope": 0.137}, X, LABELS)
    bits = sum(sloped.loose_bits.values())
    assert bits >= 32
    assert nats_in_union(sloped.bound) == pytest.approx(
        (155 + bits) * np.log(2) + np.log(100), 1e-4
    )


def test_with_enough_samples_the_bound_is_below_one_and_above_the_true_error():
    def batches():
        for seed in range(20):
            labels = np.arange(100_000) % 2
            yield (
                normal(seed, 100_000, 2, scale=0.4) + np.float32([[-1, 0], [1, 0]])[labels],
                labels,
            )

    report = lipmargin.analyze(mlp, [np.float32([[-1, 1], [0, 0]])], batches(), batch_size=50_000)
    true_error = scipy.stats.norm.cdf(-1 / 0.4)
    assert true_error < report.bound.value < 0.6
    assert not report.bound.vacuous and report.bound.samples_needed < report.n == 2_000_000


def test_earlier_bounds_match_their_formulas():
    report = lipmargin.analyze(mlp, KERNELS, X, LABELS)
    s, f = np.array([*map(spectral, KERNELS)]), np.array([np.linalg.norm(k) for k in KERNELS])
    longest, rows = np.linalg.norm(X, axis=1).max(), [np.abs(k).sum(axis=0).max() for k in KERNELS]
    expected = [
        4 * np.prod(rows) * np.abs(X).max() / 500**0.5,
        2 * f.prod() * longest / 500**0.5,
        longest * 2 * np.sqrt(8) * s.prod() * np.sqrt(np.sum(f**2 / s**2) / 500),
        (np.sqrt(4 * np.log(2)) + 1) * f.prod() * DATA_NORM / 500,
        complexity(KERNELS) * DATA_NORM / 500,
        complexity(KERNELS) * DATA_NORM / 500,  # On dense chains, our term is the paper's.
    ]
    np.testing.assert_allclose(np.exp([*report.earlier_bounds.values()]), expected, rtol=1e-4)


def test_no_prediction_changes_inside_a_certified_radius():
    @jax.jit
    def train(kernels):
        def loss(w):
            penalty = 0.02 * sum(jnp.sum(k**2) for k in w)
            return penalty - jax.nn.log_softmax(mlp(w, X))[np.arange(500), LABELS].mean()

        def step(_, w):
            return jax.tree.map(lambda k, g: k - 0.3 * g, w, jax.grad(loss)(w))

        return jax.lax.fori_loop(0, 300, step, kernels)

    kernels = train(mlp_kernels(6, 8, 3, seed=3))

    @jax.jit
    def attacked_margins(radii):
        def margins(shift):
            return lipmargin.margins(mlp(kernels, X + shift), LABELS)

        def step(_, shift):
            gradient = jax.grad(lambda s: margins(s).sum())(shift)
            shift -= (
                0.2 * radii * gradient / (jnp.linalg.norm(gradient, axis=1, keepdims=True) + 1e-12)
            )
            return shift * jnp.minimum(
                1, radii / (jnp.linalg.norm(shift, axis=1, keepdims=True) + 1e-12)
            )

        return margins(jax.lax.fori_loop(0, 50, step, jnp.zeros_like(X)))

    with jax.default_matmul_precision("highest"):
        radii = lipmargin.analyze(mlp, kernels, X, LABELS).certified_radii
        inside, outside = (np.asarray(attacked_margins(k * radii[:, None])) for k in (1, 3))
    assert np.mean(radii > 0) > 0.7 and np.all(inside[radii > 0] > 0)
    assert np.mean(outside[radii > 0] <= 0) > 0.5  # The search is strong enough to mean something.
