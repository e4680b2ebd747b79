import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import Compilations, holds, normal, spectral, unrolled, with_spectrum

from lipmargin import group_norm, power_iteration, spectral_norm
from lipmargin.numerics import scaling

SIZE = 96  # Large enough for the randomised method.
SPECTRA = {
    "small gap": 1 - 0.01 * np.arange(SIZE),
    "tiny gap": np.r_[1, 1 - 1e-4, np.linspace(0.9, 0, SIZE - 2)],
    "just above a cluster": np.r_[1, np.full(SIZE - 1, 0.995)],
    "just above a band": np.r_[1, np.linspace(0.97, 0, SIZE - 1)],
    "near the identity": np.r_[1, np.full(SIZE - 1, 1 - 1e-4)],
    "rank one": np.r_[1, np.zeros(SIZE - 1)],
    "orthogonal": np.ones(SIZE),
    "zero": np.zeros(SIZE),
}


@pytest.mark.parametrize("name", SPECTRA)
def test_hard_spectra(name):
    for matrix in (with_spectrum(SPECTRA[name]), np.diag(np.float32(SPECTRA[name]))):
        assert holds(spectral_norm(matrix), spectral(matrix))


@jax.jit
def loose_intervals(matrix, keys):
    return jax.vmap(lambda key: spectral_norm(matrix, key=key, rtol=0.002, delta=0.1))(keys)


@pytest.mark.parametrize("name", SPECTRA)
def test_upper_end_misses_no_more_often_than_delta(name):
    matrix, trials = with_spectrum(SPECTRA[name]), 2000
    lower, upper = loose_intervals(matrix, jax.random.split(jax.random.key(0), trials))
    withdrawn = np.isinf(upper)  # Misses that the steps themselves brought to light.
    misses = np.mean((np.asarray(upper, float) < spectral(matrix)) | withdrawn)
    assert misses <= 0.1 + 3 * np.sqrt(0.09 / trials)
    assert np.all(lower <= spectral(matrix)) and np.all(lower <= upper)
    assert np.all((upper <= 1.002 * lower) | withdrawn)
    if name == "just above a cluster":
        assert misses > 0  # So this test can see a miss.
    if name == "small gap":
        assert withdrawn.any()  # And ends that would have crossed.


@pytest.mark.parametrize("shape", [(SIZE, SIZE), (7, 3)])
@pytest.mark.parametrize("scale", [1e-34, 1e-20, 1e-10, 1, 1e20, 1e37])
def test_any_scale(shape, scale):
    matrix = normal(0, *shape, scale=scale)
    assert holds(spectral_norm(matrix), spectral(matrix))
    estimate, _ = power_iteration(matrix, np.ones(shape[0]), steps=300)
    assert estimate == pytest.approx(spectral(matrix), rel=1e-3, abs=0)
    expected = np.linalg.norm(matrix[:, :2].astype(float), axis=0).sum()
    assert group_norm(matrix[:, :2]) == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("scale", [1e-30, 3e38])
def test_any_scale_when_the_compiler_knows_the_entries(scale):
    rows = jnp.array([[scale], [0.2]])
    np.testing.assert_allclose(jax.jit(lambda: jax.vmap(scaling.norm)(rows))(), [scale, 0.2], 1e-6)


def test_small_cases():
    assert holds(spectral_norm(np.array([[1e-5]])), 1e-5, 3e-5)
    for dtype in (jnp.float16, jnp.bfloat16):
        column = jnp.array([[600], [800]], dtype)
        assert holds(spectral_norm(column), 1000)
        assert holds(spectral_norm(lambda x, w=column: x @ w, jnp.ones(2, dtype)), 1000)
        assert group_norm(column) == 1000
    assert group_norm([[3, 0], [4, 0]]) == 5
    assert group_norm([[3, 1], [4, 0]], reference=[[3, 0], [0, 0]]) == 5


def test_a_tolerance_out_of_reach_gives_a_wider_valid_interval():
    matrix = normal(0, SIZE, SIZE)
    assert holds(spectral_norm(matrix, rtol=1e-9), spectral(matrix), 1e-4)


def test_weights_drawn_from_the_same_key_do_not_hide_the_norm():
    key = jax.random.key(0)
    start = jax.random.normal(key, (SIZE,))
    matrix = np.eye(SIZE) - 0.5 * np.outer(start, start) / (start @ start)
    assert holds(spectral_norm(matrix, key=key), 1)


@pytest.mark.parametrize("size", [3, SIZE])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_weights_never_give_a_small_number(size, bad):
    matrix = np.eye(size, dtype=np.float32)
    matrix[1, 2] = bad
    assert not np.isfinite(spectral_norm(matrix).upper)
    assert not np.isfinite(power_iteration(matrix, np.ones(size), steps=300)[0])


def test_a_half_precision_convolution_as_a_function():
    def convolve(x, kernel):
        return lax.conv(x, kernel, (2, 1), "SAME")

    kernel, example = jnp.asarray(normal(0, 4, 3, 3, 3), jnp.bfloat16), jnp.ones((1, 3, 6, 5))
    truth = spectral(unrolled(lambda x: convolve(x, kernel.astype("float32")), (3, 6, 5)))
    example = example.astype(jnp.bfloat16)
    assert holds(spectral_norm(lambda x: convolve(x, kernel), example), truth)
    with Compilations() as compiled:
        doubled = np.asarray(kernel) * np.asarray(2, kernel.dtype)
        assert holds(spectral_norm(lambda x: convolve(x, doubled), example), 2 * truth)
    assert compiled.count == 0
    estimate, vector = power_iteration(lambda x: convolve(x, kernel), example, steps=200)
    assert estimate == pytest.approx(truth, rel=1e-3) and vector.shape == example.shape


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((np.array([[1, 1j], [1j, -1]]),), "Complex"),
        ((np.ones((3, 3, 1, 1)),), "convolution"),
        ((jnp.cumsum,), "example"),
        ((jax.nn.relu, np.ones(3)), "not linear"),
        ((lambda x: x * x, np.ones(3)), "not linear"),
        ((lambda x: x + 1, np.ones(3)), "affine"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        spectral_norm(*arguments)


def test_a_traced_bias_gives_nan():
    assert np.isnan(jax.jit(lambda b: spectral_norm(lambda x: x + b, np.ones(3)).upper)(1.0))


def test_gradients_are_the_singular_vectors():
    matrix = with_spectrum(np.r_[1, np.linspace(0.9, 0, SIZE - 1)])[:, :40]
    u, _, vt = np.linalg.svd(matrix.astype(float))

    @jax.jit
    def gradients(a):
        norms = [
            lambda a: spectral_norm(a).upper,
            lambda a: power_iteration(a, np.ones(SIZE), steps=300)[0],
            lambda a: power_iteration(a, np.ones(40), steps=300)[0],
            lambda a: group_norm(a, reference=matrix),
        ]
        return [jax.grad(norm)(a) for norm in norms]

    for gradient in gradients(matrix)[:3]:
        np.testing.assert_allclose(gradient, np.outer(u[:, 0], vt[0]), atol=1e-3)
    for special in (matrix, np.eye(SIZE, 40, dtype=np.float32), 0 * matrix):
        assert np.isfinite(gradients(special)).all()


def test_power_iteration_rises_from_below_and_restarts_from_zero():
    matrix, vector, estimates = normal(0, 30, 20), np.zeros(30, np.float32), []
    _, vector = power_iteration(0 * matrix, vector, steps=1)
    for _ in range(200):
        estimate, vector = power_iteration(matrix, vector, steps=1)
        estimates.append(float(estimate))
    assert np.all(np.diff(estimates) > -1e-5)
    assert estimates[0] < estimates[-1] == pytest.approx(spectral(matrix), rel=1e-5)


@pytest.mark.parametrize("shape", [(6, 3), (50, 40)])
def test_terms_that_cancel_widen_the_interval(shape):
    @jax.jit
    def ends(a, b):
        return spectral_norm(lambda x: x @ a - x @ b, jnp.ones(shape[0]), rtol=1e-4)

    rng = np.random.default_rng(0)
    for gap in np.geomspace(1e-2, 1e-7, 40):
        a = rng.standard_normal(shape, np.float32)
        b = a + np.float32(gap) * rng.standard_normal(shape, np.float32)
        lower, upper = ends(a, b)
        assert lower <= np.linalg.norm(a.astype(float) - b, 2) <= upper < 1e-4 + 1.01 * lower
