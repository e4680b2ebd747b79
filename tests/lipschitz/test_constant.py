"""Both ends of the Lipschitz constant, against a solver, brute force and worked values."""

import itertools
import math

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import Compilations, mlp, mlp_kernels, normal, spectral, unrolled

import lipmargin
from lipmargin import lipschitz_constant
from lipmargin.lipschitz import progress

WIDTHS = (5, 4, 4, 3)
INPUTS = normal(9, 8, 5)


def product(apply_fn, params, x):
    return math.exp(lipmargin.measure(apply_fn, params, x).log_lipschitz)


def lipsdp(kernels, low=0.0, high=1.0):
    """The semidefinite program of Fazlyab et al. (2019), on the input and all hidden units."""
    sizes = [len(kernel) for kernel in kernels]
    pick = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
    squared, last = cp.Variable(), kernels[-1].T @ pick[-1]
    form = last.T @ last - squared * (pick[0].T @ pick[0])
    for kernel, before, after in zip(kernels, pick, pick[1:], strict=False):
        z, weights = kernel.T @ before, cp.diag(cp.Variable(len(after), nonneg=True))
        sector = (after - low * z).T @ weights @ (high * z - after)
        form = form + sector + sector.T
    cp.Problem(cp.Minimize(squared), [form << 0]).solve(solver=cp.CLARABEL)
    return math.sqrt(squared.value)


def worst_pattern(kernels):
    """The largest Jacobian norm over all patterns of active units, attainable or not."""
    choices = [itertools.product([0, 1], repeat=len(kernel)) for kernel in kernels[1:]]
    norms = []
    for pattern in itertools.product(*choices):
        masked = (np.array(on)[:, None] * k for on, k in zip(pattern, kernels[1:], strict=True))
        norms.append(spectral(np.linalg.multi_dot([kernels[0], *masked])))
    return max(norms)


@pytest.mark.parametrize("seed", range(0, 60, 10))
def test_the_ends_against_a_solver_and_all_patterns(seed):
    kernels = mlp_kernels(*WIDTHS, seed=seed)
    lower, upper = lipschitz_constant(mlp, kernels, INPUTS)
    assert type(lower) is type(upper) is float
    assert 0 < lower <= worst_pattern(kernels) <= upper
    assert 1 - 1e-6 <= upper / lipsdp(kernels) <= 1.005


def test_both_ends_meet_where_every_pattern_is_attained():
    kernels = [
        np.diag(np.float32([3, 1, 2, 1, 1]))[:, :4],
        np.eye(4, dtype="f"),
        np.eye(4, 3, 0, "f"),
    ]
    lower, upper = lipschitz_constant(mlp, kernels, INPUTS)
    assert 2.999 <= lower <= 3 <= upper <= 3.001


def test_slopes_other_than_a_relus_on_a_network_too_wide_for_the_direct_method():
    def leaky(kernels, x):
        return jax.nn.leaky_relu(jnp.tanh(x @ kernels[0]) @ kernels[1], 0.0) @ kernels[2]

    def gelu(kernels, x):
        return jax.nn.gelu(jax.nn.gelu(x @ kernels[0]) @ kernels[1]) @ kernels[2]

    kernels = mlp_kernels(5, 16, 16, 3)
    for model, slopes in (leaky, (0, 1)), (gelu, (-0.129, 1.129)):
        upper = lipschitz_constant(model, kernels, INPUTS).upper
        assert 1 - 1e-6 <= upper / lipsdp(kernels, *slopes) <= 1.005


def convolve(x, kernel, stride=1):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=layout)


def test_a_convolution_gets_the_solvers_value_for_its_unrolled_matrix():
    def model(params, x):
        return jax.nn.relu(convolve(x, params[0], 2)).reshape(len(x), -1) @ params[1]

    params = normal(0, 3, 3, 1, 3), normal(1, 12, 2)
    matrix = unrolled(lambda x: convolve(x, params[0], 2), (4, 4, 1))
    upper = lipschitz_constant(model, params, normal(2, 4, 4, 4, 1)).upper
    assert 1 - 1e-5 <= upper / lipsdp([matrix, params[1]]) <= 1.005


@pytest.mark.parametrize("window", [2, 3, 6])
def test_pooling_holds_for_every_choice_of_winners(window):
    def model(params, x):
        h = x @ params[0]
        return lax.reduce_window(h, -np.inf, lax.max, (1, window), (1, 2), "SAME") @ params[1]

    first, last = params = normal(0, 5, 6), normal(1, 3, 2)
    left = (window - 2) // 2
    windows = [range(max(2 * i - left, 0), min(2 * i - left + window, 6)) for i in range(3)]
    worst = max(spectral(first[:, winners] @ last) for winners in itertools.product(*windows))
    lower, upper = lipschitz_constant(model, params, INPUTS)
    assert lower <= worst <= upper < 0.9 * product(model, params, INPUTS)


def test_any_number_of_steps_is_valid_and_never_above_the_product():
    kernels = mlp_kernels(*WIDTHS)
    truth, ceiling = lipsdp(kernels), product(mlp, kernels, INPUTS)
    uppers = [lipschitz_constant(mlp, kernels, INPUTS, steps=n).upper for n in (0, 1, 2, 4, 8, 30)]
    assert all(truth <= upper <= ceiling * (1 + 1e-6) for upper in uppers)
    assert uppers[0] == pytest.approx(ceiling) and uppers[-1] < 1.02 * truth


@pytest.mark.parametrize("scales", [(1e-9, 1, 1e-9), (1e12, 1e12, 1), (1e20, 1e-20, 1)])
def test_any_scale(scales):
    kernels = mlp_kernels(*WIDTHS)
    scaled = [np.float32(scale) * kernel for scale, kernel in zip(scales, kernels, strict=True)]
    lower, upper = np.divide(lipschitz_constant(mlp, scaled, INPUTS), math.prod(scales))
    assert 0 < lower <= worst_pattern(kernels)
    assert 1 - 1e-6 <= upper / lipsdp(kernels) <= 1.01


@pytest.mark.parametrize("scales", [(1e30, 1e30, 1), (1e-25, 1e-25, 1e30), (1e-30, 1e-30, 1e-30)])
def test_beyond_float32s_range_the_upper_end_still_holds(scales):
    kernels = mlp_kernels(*WIDTHS)
    scaled = [np.float32(scale) * kernel for scale, kernel in zip(scales, kernels, strict=True)]
    lower, upper = np.divide(lipschitz_constant(mlp, scaled, INPUTS), math.prod(scales))
    assert lower <= worst_pattern(kernels) <= upper <= 1.001 * product(mlp, kernels, INPUTS)


def test_dead_units_cost_nothing():
    kernels = mlp_kernels(*WIDTHS)
    kernels[0][:, 0] = kernels[1][1] = kernels[1][:, 2] = kernels[2][2] = 0
    assert 1 - 1e-4 <= lipschitz_constant(mlp, kernels, INPUTS).upper / lipsdp(kernels) <= 1.005


def test_zero_and_nan_weights():
    first, second, last = mlp_kernels(*WIDTHS)
    assert lipschitz_constant(mlp, [first, 0 * second, last], INPUTS) == (0, 0)
    assert math.isnan(lipschitz_constant(mlp, [first, np.nan * second, last], INPUTS).upper)


def test_a_branch_that_starts_at_zero_costs_nothing():
    def model(params, x):
        return (x @ params[0] + mlp(params[1:4], x)) @ params[4]

    first, *branch, last = normal(7, 5, 3), *mlp_kernels(*WIDTHS), normal(8, 3, 3)
    for zeroed in range(3):
        params = [first, *(0 * k if i == zeroed else k for i, k in enumerate(branch)), last]
        lower, upper = lipschitz_constant(model, params, INPUTS)
        assert lower <= spectral(first @ last) <= upper <= 1.005 * lower


def test_lora_gets_the_merged_matrixs_norm():
    # Flax can lag behind the newest JAX, and then fails at import.
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    layer = nnx.LoRALinear(40, 40, lora_rank=4, rngs=nnx.Rngs(0))
    layer.lora.lora_b[...] = normal(1, 4, 40, scale=0.1)
    structure, state = nnx.split(layer)
    merged = spectral(layer.kernel[...] + layer.lora.lora_a[...] @ layer.lora.lora_b[...])
    ends = lipschitz_constant(lambda s, x: nnx.merge(structure, s)(x), state, normal(2, 4, 40))
    assert ends.lower <= merged <= ends.upper <= 1.003 * ends.lower


def test_a_model_without_a_constant_has_a_lower_end():
    lower, upper = lipschitz_constant(lambda w, x: (x @ w) ** 2, np.eye(5, dtype="f"), INPUTS)
    assert 2 * np.abs(INPUTS).max() <= lower < upper == math.inf


def test_whole_numbers_that_cannot_move_give_the_trivial_interval():
    model, pixels = lambda w, x: (x + x // 2 * 1.0) @ w, np.ones((3, 5), np.uint8)
    assert lipschitz_constant(model, np.eye(5, dtype="f"), pixels) == (0, math.inf)


@jax.custom_jvp
def exaggerated(x):
    return jnp.tanh(x)


exaggerated.defjvp(lambda primals, tangents: (jnp.tanh(*primals), 100 * tangents[0]))


def halved_thrice(x):
    return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] / 2), (0, x))[1]


@pytest.mark.parametrize(
    ("function", "constant", "least"),
    [
        (lambda h: jnp.abs(h) - jnp.abs(-h) + h / 4, 0.25, 0.249),  # At 0, autodiff gives 2.25.
        (lambda h: lax.cond(h.size > 0, exaggerated, jnp.tanh, h), 1, 0.5),
        (lax.stop_gradient, 1, 0.999),
        (lambda h: (h + 1e4) - 1e4, 1, 0.999),
        (halved_thrice, 1 / 8, 0.124),
    ],
    ids=["kink", "custom derivative", "stop_gradient", "cancellation", "while_loop"],
)
def test_the_lower_end_is_not_misled(function, constant, least):
    eye, zeros = np.eye(5, dtype="f"), np.zeros((1, 5), "f")
    lower, _ = lipschitz_constant(lambda w, x: function(x @ w), eye, zeros, steps=0)
    assert least <= lower <= constant


def test_a_false_declaration_is_not_passed_on():
    model = lambda w, x: lipmargin.declare_lipschitz(jnp.tanh, 0.1)(x) @ w  # noqa: E731
    with pytest.warns(UserWarning, match="declare_lipschitz"):
        lower, upper = lipschitz_constant(model, np.eye(5, dtype="f"), INPUTS, steps=0)
    assert 0.1 < lower <= 1 and upper == math.inf


def test_new_weights_compile_nothing():
    lipschitz_constant(mlp, mlp_kernels(*WIDTHS), INPUTS)
    with Compilations() as compilations:
        lipschitz_constant(mlp, mlp_kernels(*WIDTHS, seed=5), normal(0, 300, 5), steps=7)
    assert compilations.count == 0


def test_only_long_searches_show_progress(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e9)
    lipschitz_constant(mlp, mlp_kernels(*WIDTHS), INPUTS)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    lipschitz_constant(mlp, mlp_kernels(*WIDTHS), INPUTS)
    out, err = capsys.readouterr()
    assert out == "" and "from above" in err and "from below" in err


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (INPUTS, {"steps": -1}, "steps"),
        (INPUTS, {"steps": 2.5}, "steps"),
        (INPUTS, {"delta": 0}, "delta"),
        (INPUTS[:0], {}, "at least one example"),
        (np.nan * INPUTS, {}, "NaN"),
        (jax.ShapeDtypeStruct((2, 5), "float32"), {}, "real numbers"),
    ],
)
def test_refusals(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        lipschitz_constant(mlp, mlp_kernels(*WIDTHS), inputs, **options)


@pytest.mark.parametrize("gap", [1e-3, 1e-4, 1e-5, 1e-6, 1e-7])
def test_both_ends_hold_where_branches_cancel(gap):
    rng = np.random.default_rng(0)
    for _ in range(3):
        a, change, x = rng.standard_normal((3, 6, 6), np.float32)
        b = a + np.float32(gap) * change
        lower, upper = lipmargin.lipschitz_constant(
            lambda w, x: x @ w[0] - x @ w[1], [a, b], x, steps=20
        )
        assert lower <= np.linalg.norm(a.astype(float) - b, 2) <= upper < 1e-4 + 1.01 * lower
