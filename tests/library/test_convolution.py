"""Each form of the product, on random settings, against XLA's convolution and its transpose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import normal

from lipmargin.numerics import backend
from lipmargin.operators.axis import Axis
from lipmargin.operators.linear import Linear

FORMS = {  # Inputs, units, groups, and the largest stride.
    "patches": (2, 3, 1, 3),
    "groups": (2, 6, 2, 3),
    "depthwise": (1, 6, 3, 3),
    "wide": (12, 13, 1, 1),
}


def random_axis(rng, size, largest_stride):
    taps, dilation = rng.integers(1, [4, 3]).tolist()
    stride, spacing = rng.integers(1, largest_stride + 1, 2).tolist()
    padding = (*rng.integers(-1, 4, 2).tolist(), spacing - 1)
    gather = tuple(rng.integers(-1, size, size + 2).tolist()) if rng.random() < 0.4 else None
    return Axis(size, taps, stride, dilation, padding, gather)


def by_xla(operator, kernel, x):
    axes, space = operator.axes, "HWD"[: len(operator.axes)]
    image = jnp.pad(x.reshape(*(a.size for a in axes), -1), [(0, 1)] * len(axes) + [(0, 0)])
    for i, axis in enumerate(axes):
        image = jnp.take(image, np.array(axis.gather or range(axis.size)), axis=i)
    return lax.conv_general_dilated(
        image[None],
        kernel,
        [axis.stride for axis in axes],
        [axis.padding[:2] for axis in axes],
        [axis.padding[2] + 1 for axis in axes],
        [axis.dilation for axis in axes],
        (f"N{space}C", f"{space}IO", f"N{space}C"),
        operator.groups,
        precision="highest",
    ).ravel()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(6))
def test_products_and_adjoints(form, seed):
    check_products(form, seed)


@pytest.mark.parametrize("form", ["depthwise", "wide"])
def test_the_forms_for_accelerators(form, monkeypatch):
    monkeypatch.setattr(backend, "by_platform", lambda *args, cpu, accelerator: accelerator(*args))
    check_products(form, seed=1)


def check_products(form, seed):
    *channels, groups, largest_stride = FORMS[form]
    rng, sizes = np.random.default_rng(seed), [(300,), (22, 23), (9, 10, 11)][seed % 3]
    operator = Linear(*channels, tuple(random_axis(rng, n, largest_stride) for n in sizes), groups)
    kernel = normal(0, *operator.kernel_shape)
    x, y = (normal(1, size) for size in operator.shape)

    @jax.jit
    def both_ways(kernel, x, y):
        image, transpose = jax.vjp(lambda x: by_xla(operator, kernel, x), x)
        return (operator.apply(kernel, x), image), (operator.adjoint(kernel, y), *transpose(y))

    for ours, theirs in both_ways(kernel, x, y):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.parametrize("version", [(0, 10, 2), (0, 12, 2)])
def test_a_dense_layer_in_the_form_for_each_jax(version, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    operator, kernel, x, y = Linear(5, 3), normal(0, 5, 3), normal(1, 5), normal(2, 3)
    np.testing.assert_allclose(operator.apply(kernel, x), x @ kernel, atol=1e-5)
    np.testing.assert_allclose(operator.adjoint(kernel, y), kernel @ y, atol=1e-5)


def test_a_depthwise_kernel_with_nan_gives_nan():
    operator = Linear(1, 2, (Axis(5, 3),), 2)
    kernel = jnp.ones(operator.kernel_shape).at[0, 0, 0].set(np.nan)
    assert np.isnan(operator.apply(kernel, jnp.ones(10))[::2]).all()
