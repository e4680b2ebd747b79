"""Each kind of layer against the float64 SVD of its unrolled matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import group, holds, normal, spectral, unrolled

import lipmargin


def conv(strides, padding="SAME", mode=None, layout=None, pad=1, **settings):
    space = "HWD"[: len(strides)]
    layout = layout or (f"N{space}C", f"{space}IO", f"N{space}C")

    def layer(kernel, x):
        if mode:
            widths = [(0, 0) if axis in "NC" else (pad, pad) for axis in layout[0]]
            x = jnp.pad(x, widths, mode)
        edges = "VALID" if mode else padding
        return lax.conv_general_dilated(
            x, kernel, strides, edges, dimension_numbers=layout, **settings
        )

    return layer


def transposed(strides, padding):
    return lambda kernel, x: lax.conv_transpose(x, kernel, strides, padding)


def only_layer(layer, kernel, shape, reference=None):
    def model(kernel, x):
        return layer(kernel, x).reshape(len(x), -1)

    measured = lipmargin.measure(model, kernel, np.zeros((1, *shape), "f"), reference=reference)
    (norms,) = measured.layers.values()
    return norms, float(np.exp(measured.log_lipschitz))


@pytest.mark.parametrize(
    "layer, kernel, shape, norm",
    [
        (conv((1, 1)), np.ones((3, 3, 1, 1)), (8, 8, 1), 8.290859),
        (conv((1, 1), mode="wrap"), np.ones((3, 3, 1, 1)), (8, 8, 1), 9),
        (conv((1,)), np.reshape([1, 0, -1], (3, 1, 1)), (6, 1), 1.801938),
        (conv((1,), mode="wrap"), np.reshape([1, 0, -1], (3, 1, 1)), (6, 1), 1.732051),
        (transposed((2,), "VALID"), np.ones((3, 1, 1)), (2, 1), 2),
        (conv((1, 1), feature_group_count=2), np.reshape([3, 4], (1, 1, 1, 2)), (3, 3, 2), 4),
    ],
)
def test_worked_spectral_norms(layer, kernel, shape, norm):
    assert holds(only_layer(layer, np.float32(kernel), shape)[0].spectral, norm)


def test_worked_group_norm():
    norms, _ = only_layer(conv((1,)), np.ones((3, 1, 1), "f"), (4, 1))
    assert norms.group == pytest.approx(6.292529)


def per_example(layer):
    return lambda kernel, x: jax.vmap(lambda one: layer(kernel, one[None])[0])(x)


CHANNELS_FIRST = ("NCHW", "OIHW", "NCHW")
LAYERS = {
    "tokens": (lambda w, x: x @ w, (4, 3), (5, 4)),
    "from the left": (lambda w, x: (w @ x.T).T, (3, 4), (4,)),
    "merged batch": (lambda w, x: x.reshape(-1, 4) @ w, (4, 3), (5, 4)),
    "two axes": (lambda w, x: jnp.einsum("nthd,dkhe->ntke", x, w), (2, 3, 4, 2), (3, 4, 2)),
    "per head": (lambda w, x: jnp.einsum("nthd,hde->nthe", x, w), (3, 2, 4), (2, 3, 2)),
    "scale": (lambda w, x: x * w, (4,), (3, 4)),
    "strided": (conv((2, 3)), (3, 2, 3, 5), (7, 8, 3)),
    "wide and large": (conv((1, 1), [(2, 0), (1, 1)]), (3, 2, 16, 17), (16, 15, 16)),
    "wide and long": (conv((1,), [(-1, 7)], rhs_dilation=(3,)), (3, 12, 13), (256, 12)),
    "wide in 3-d": (conv((2, 1, 1)), (3, 2, 3, 12, 12), (5, 9, 10, 12)),
    "wide and circular": (conv((1, 1), mode="wrap"), (3, 3, 12, 12), (16, 16, 12)),
    "dilated": (conv((1, 2), rhs_dilation=(2, 3)), (3, 2, 2, 2), (5, 6, 2)),
    "cropped": (conv((1,), [(-1, 4)]), (3, 2, 2), (7, 2)),
    "long kernel": (conv((2,)), (13, 2, 3), (20, 2)),
    "3-d": (conv((1, 2, 1)), (2, 3, 2, 2, 2), (3, 4, 2, 2)),
    "pointwise": (conv((2, 2), [(1, 1), (0, 0)]), (1, 1, 3, 4), (5, 5, 3)),
    "patches": (conv((2, 3), "VALID"), (2, 3, 2, 5), (5, 6, 2)),
    "patches along one axis": (conv((2, 1), feature_group_count=2), (2, 3, 2, 4), (4, 3, 4)),
    "grouped": (conv((1, 1), feature_group_count=2), (2, 2, 3, 4), (3, 3, 6)),
    "depthwise": (conv((2, 1), feature_group_count=3), (3, 3, 1, 6), (3, 3, 3)),
    "transposed": (transposed((2, 3), "SAME"), (3, 4, 2, 2), (3, 3, 2)),
    "reflect": (conv((1, 2), mode="reflect", layout=CHANNELS_FIRST), (3, 2, 3, 3), (2, 3, 5)),
    "symmetric": (conv((1,), mode="symmetric", pad=2), (5, 2, 2), (4, 2)),
    "edge": (conv((1, 1), mode="edge", pad=2), (3, 3, 1, 2), (4, 3, 1)),
    "zeros by pad": (conv((1,), mode="constant"), (3, 2, 2), (4, 2)),
    "wraps twice": (conv((1,), mode="wrap", pad=3), (7, 2, 2), (2, 2)),
    "under vmap": (per_example(conv((1, 1), mode="wrap")), (3, 3, 2, 2), (2, 4, 2)),
    "upsampled": (lambda w, x: conv((1,))(w, jnp.repeat(x, 2, axis=1)), (3, 2, 2), (4, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_against_the_unrolled_matrix(name):
    layer, kernel_shape, shape = LAYERS[name]
    kernel, reference = normal(0, *kernel_shape), normal(1, *kernel_shape)
    matrix, from_reference = (
        unrolled(lambda x, k=k: layer(k, x), shape) for k in (kernel, kernel - reference)
    )
    norms, lipschitz = only_layer(layer, kernel, shape, reference)
    assert holds(norms.spectral, spectral(matrix))
    assert spectral(matrix) <= lipschitz <= 1.002 * spectral(matrix)
    assert norms.group == pytest.approx(group(from_reference), rel=1e-5)


def batch_norm(params, x):
    return (x - params["mean"]) * lax.rsqrt(params["var"]) * params["scale"] + params["shift"]


def test_batch_norm_alone_has_its_largest_gain():
    params = {"mean": [1, 2], "var": [1, 4], "scale": [1, -6], "shift": [0, 1]}
    params = {name: np.float32(value) for name, value in params.items()}
    measured = lipmargin.measure(batch_norm, params, np.ones((1, 2), "f"))
    assert np.exp(measured.log_lipschitz) == pytest.approx(3, rel=1e-4)


def test_batch_norm_and_its_reference_fold_with_their_own_statistics():
    def layer(params, x):
        return batch_norm(params, conv((1,))(params["kernel"], x))

    def draw(seed):
        statistics = zip(("mean", "var", "scale", "shift"), np.exp(normal(seed, 4, 3)), strict=True)
        return {"kernel": normal(seed, 3, 2, 3), **dict(statistics)}

    params, reference = draw(0), draw(1)
    matrix, origin = (unrolled(lambda x, p=p: layer(p, x), (5, 2)) for p in (params, reference))
    norms, _ = only_layer(layer, params, (5, 2), reference)
    assert holds(norms.spectral, spectral(matrix))
    assert norms.group == pytest.approx(group(matrix - origin), rel=1e-5)


def test_what_is_closed_over_is_a_layer_but_never_a_reference():
    kernel, scale, x = normal(0, 4, 3), normal(1, 3), np.ones((1, 4), "f")
    (norms,) = lipmargin.measure(lambda _, x: x @ kernel, (), x, reference=()).layers.values()
    assert norms.group == pytest.approx(group(kernel))
    update = np.zeros_like(kernel)
    norms, _ = only_layer(lambda w, x: x @ (kernel + w), update, (4,), reference=update)
    assert norms.group == pytest.approx(group(kernel))
    norms, _ = only_layer(lambda w, x: x @ w * scale, kernel, (4,), reference=kernel)
    assert norms.group == pytest.approx(group(kernel * scale - kernel))


@pytest.mark.parametrize("name", ["patches", "strided", "two axes", "tokens"])
def test_a_closed_over_scale_for_each_input_channel_is_folded_in(name):
    plain, kernel_shape, shape = LAYERS[name]
    scale = np.exp(normal(1, shape[-1]))

    def layer(kernel, x):
        return plain(kernel, x / scale)

    kernel, reference = normal(0, *kernel_shape), normal(2, *kernel_shape)
    norms, lipschitz = only_layer(layer, kernel, shape, reference)
    truth = spectral(unrolled(lambda x: layer(kernel, x), shape))
    assert holds(norms.spectral, truth) and truth <= lipschitz <= 1.002 * truth
    moved = unrolled(lambda x: layer(kernel - reference, x), shape)
    assert norms.group == pytest.approx(group(moved), rel=1e-5)
