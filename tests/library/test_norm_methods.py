"""The methods behind an interval, each against the SVD of the unrolled matrix."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import holds, normal, spectral, unrolled
from scipy.sparse.linalg import LinearOperator, svds

from lipmargin.norms import choice, estimates, fourier, intervals
from lipmargin.numerics import backend
from lipmargin.operators.axis import Axis
from lipmargin.operators.linear import Linear
from lipmargin.operators.symbol import Symbol


def by_xla(operator, kernel, images):
    axes, space = operator.axes, "HW"[: len(operator.axes)]
    return jax.lax.conv_general_dilated(
        images,
        kernel,
        [axis.stride for axis in axes],
        [axis.padding[:2] for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=operator.groups,
    )


def image_shape(operator):
    return (*(axis.size for axis in operator.axes), operator.inputs * operator.groups)


def true_norm(operator, kernel):
    return spectral(unrolled(lambda x: by_xla(operator, kernel, x), image_shape(operator)))


def interval(operator, kernels, rtol=1e-3):
    randomness = intervals.gaussians(None, [operator])
    return intervals.of_stacks([operator], [kernels], randomness, rtol, 1e-6)[0]


@pytest.mark.parametrize(
    "operator, size",
    [
        (Linear(3, 5, (Axis(7, 1, 2), Axis(6, 1))), 3),
        (Linear(2, 6, (Axis(9, 3, 3, padding=(1, 1, 0)),), groups=2), 12),
        (Linear(2, 3, (Axis(4, 2, dilation=2),)), 4),
        (Linear(2, 3, (Axis(2, 3, 3, padding=(1, 0, 0)),)), 4),  # No window is whole.
        (Linear(2, 3, (Axis(6, 3, 2),)), 12),  # The windows overlap.
    ],
)
def test_windows_that_do_not_overlap_are_measured_as_a_matrix(operator, size):
    kernels = normal(0, 1, *operator.kernel_shape)
    assert estimates.vector_shapes([operator], [kernels]) == [(1, size)]
    ends = jax.jit(interval, static_argnums=0)(operator, kernels)
    assert holds([end[0] for end in ends], true_norm(operator, kernels[0]))


SYMBOLS = [
    Linear(2, 3, (Axis(7, 3, padding=(1, 1, 0)), Axis(6, 3, padding=(2, 0, 0)))),
    Linear(2, 3, (Axis(9, 4, 2, padding=(3, 2, 0)), Axis(7, 2, 3, 2, padding=(-1, 4, 0)))),
    Linear(1, 4, (Axis(41, 5, 3, 2, padding=(0, 7, 0)),)),
]


@pytest.mark.parametrize("operator", SYMBOLS)
def test_the_test_at_each_frequency_passes_no_limit_below_the_norm(operator):
    """Images this small leave no room for a mistake at the borders, on either grid."""
    symbol = Symbol(operator)

    @jax.jit
    def passes(kernel, peak, limit):
        return fourier._is_below(symbol, symbol.gram_coefficients(kernel), peak, limit**2)

    images = np.eye(operator.shape[0], dtype="f").reshape(-1, *image_shape(operator))
    for seed in range(20):
        kernel = normal(seed, *operator.kernel_shape) + np.float32(seed % 3)
        truth = spectral(np.reshape(by_xla(operator, kernel, images), operator.shape))
        peak = normal(seed, len(operator.axes))
        assert not passes(kernel, peak, np.float32(truth * (1 - 1e-4)))
        assert passes(kernel, peak, np.float32(truth * 2))


@pytest.mark.parametrize("size", [5, 64])
def test_one_negative_eigenvalue_or_nan_is_noticed(size):
    check = jax.jit(backend.are_positive_definite)
    matrices = np.tile(np.eye(size, dtype=np.complex64), (3, 1, 1))
    assert check(matrices)
    for i, j, entry in [(0, 0, -1), (2, 2, -1), (0, size - 1, 1.01j), (1, 3, 1.01), (1, 2, np.nan)]:
        changed = matrices.copy()
        changed[1, i, j], changed[1, j, i] = entry, np.conj(entry)
        assert not check(changed)


def test_a_large_convolution_is_settled_by_its_frequencies_or_else_by_lanczos_steps():
    operator = Linear(3, 48, (Axis(200, 7, 2, padding=(3, 3, 0)),) * 2)
    assert fourier.METHOD in choice.methods_for(operator)
    smooth = np.abs(normal(0, *operator.kernel_shape))
    alternating = smooth * np.float32([1, 1, -1, -1, 1, 1, -1])[:, None, None]
    kernels = np.stack([smooth, 1e25 * alternating, 0 * smooth, np.nan * smooth])

    def both(kernels):
        shortcut = jax.lax.map(lambda k: fourier._interval(Symbol(operator), 1e-3, k), kernels)
        return shortcut.upper, interval(operator, kernels)

    shortcut, ends = jax.jit(both)(kernels)
    assert np.isfinite(shortcut).tolist() == [True, True, False, False]
    for i, (kernel, scale) in enumerate([(smooth, 1), (alternating, 1e25)]):
        image = jnp.zeros((1, *image_shape(operator)))
        apply = jax.jit(
            lambda x, k=kernel, a=image: by_xla(operator, k, x.reshape(a.shape)).ravel()
        )
        adjoint = jax.jit(lambda y, f=apply, a=image: jax.linear_transpose(f, a.ravel())(y)[0])
        matrix = LinearOperator(
            operator.shape[::-1],
            lambda x, f=apply: f(np.float32(x).ravel()),
            lambda y, f=adjoint: f(np.float32(y).ravel()),
            dtype=np.float32,
        )
        truth = scale * float(svds(matrix, 1, tol=1e-2, return_singular_vectors=False, rng=0)[0])
        assert holds([end[i] for end in ends], truth)
    assert ends.upper[2] == 0 and np.isnan(ends.upper[3])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_frequencies_lower_for_accelerators_batched_and_under_strict_promotion(platform):
    operator = Linear(64, 64, (Axis(56, 3, padding=(1, 1, 0)),) * 2)
    kernels = jax.ShapeDtypeStruct((2, 1, *operator.kernel_shape), np.float32)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        traced = jax.jit(jax.vmap(lambda k: interval(operator, k))).trace(kernels)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert "complex<f32>" in text and all("HIGHEST" in line for line in products)


@dataclasses.dataclass(frozen=True)
class Clamped:
    """Reads `x[min(i + 4, size - 1)]`. A wrong adjoint drops the reads that were out of range."""

    size: int
    has_right_adjoint: bool
    terms = 5
    batches_well = False

    @property
    def shape(self):
        return self.size, self.size

    def apply(self, weights, x):
        return x.at[jnp.arange(self.size) + 4].get(mode="clip")

    def adjoint(self, weights, y):
        mode = "clip" if self.has_right_adjoint else "drop"
        return jnp.zeros_like(y).at[jnp.arange(self.size) + 4].add(y, mode=mode)


@pytest.mark.parametrize("size", [8, 5000])
def test_an_adjoint_that_is_not_the_adjoint_gives_nan(size):
    right, wrong = jax.jit(lambda: [interval(Clamped(size, flag), []) for flag in (True, False)])()
    assert holds([end[0] for end in right], np.sqrt(5))
    assert np.isnan(wrong).all()
