from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lipmargin.training import models
from lipmargin.training.config import checked
from lipmargin.training.models import vit
from lipmargin.training.models.conv_pool import fast_conv_pool


@pytest.fixture(autouse=True)
def on_the_cpu():
    """The fast path exists on a CPU alone, and TF32 elsewhere would drown the comparisons."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def build(model, num_classes=10, **fields):
    return models.build(checked(fields, model=model), num_classes)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def shapes(module, *shape):
    return jax.eval_shape(module.init, jax.random.key(0), normal(*shape))


def filled(variables):
    return jax.tree.map(lambda leaf: 0.1 * normal(*leaf.shape), variables)


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


def stock_conv_pool(x, kernel, bias):
    layer = nn.Conv(kernel.shape[-1], kernel.shape[:2], use_bias=bias is not None)
    y = layer.apply({"params": {"kernel": kernel, "bias": bias}}, x)
    return nn.max_pool(nn.relu(y), (2, 2), (2, 2))


def value_and_gradients(function):
    def run(*arguments):
        y, pull_back = jax.vjp(function, *arguments)
        return y, pull_back(normal(*y.shape))

    return jax.jit(run)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((3, 32, 32, 3), 5),
        ((1, 2, 6, 1), 5),
        ((2, 6, 4, 2), 3),
        ((3, 16, 16, 9), 5),
        ((1, 2, 14, 8), 5),
        ((2, 10, 6, 8), 3),
        ((2, 7, 9, 8), 5),
    ],
)
def test_fast_path_and_its_gradients_match_stock_layers(shape, size):
    x, kernel = normal(*shape), normal(size, size, shape[-1], 5)
    bias = 5 * normal(5) - 5 if len(x) > 1 else None
    fast, stock = (
        value_and_gradients(f)(x, kernel, bias) for f in (fast_conv_pool, stock_conv_pool)
    )
    assert_close(fast, stock)


def test_a_tied_window_passes_its_gradient_on_once():
    x, kernel = np.ones((1, 12, 12, 1), np.float32), np.ones((5, 5, 1, 2), np.float32)
    bias = None
    fast, stock = (
        value_and_gradients(f)(x, kernel, bias) for f in (fast_conv_pool, stock_conv_pool)
    )
    assert_close(fast, stock)


@pytest.mark.parametrize("train", [False, True])
def test_alexnet_is_the_network_of_stock_layers(train):
    def stock(variables, x):
        layers = variables["params"]
        for name in "conv1", "conv2":
            x = stock_conv_pool(x, **layers[name])
        x = x.reshape(len(x), -1)
        for name in "dense1", "dense2":
            x = nn.relu(x @ layers[name]["kernel"] + layers[name]["bias"][None])
        return x @ layers["logits"]["kernel"] + layers["logits"]["bias"][None]

    module, x = build("alexnet", width=8, use_bias=True), normal(3, 12, 12, 3)
    variables = filled(shapes(module, *x.shape))
    ours = value_and_gradients(lambda variables, x: module.apply(variables, x, train=train))
    assert_close(ours(variables, x), value_and_gradients(stock)(variables, x))


def alexnet_gradient():
    module = build("alexnet", width=8)
    gradient = jax.grad(lambda variables, x: (module.apply(variables, x, train=True) ** 2).sum())
    return jax.jit(gradient), filled(shapes(module, 8, 12, 12, 3)), normal(8, 12, 12, 3)


def test_a_sharded_batch_stays_sharded_and_gives_the_same_gradient():
    gradient, variables, x = alexnet_gradient()
    mesh = Mesh(jax.devices("cpu"), ("batch",))
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    compiled = gradient.lower(variables, sharded).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(variables, sharded), gradient(variables, x))


@pytest.mark.parametrize(("platform", "convolutions"), [("cpu", 0), ("cuda", 5), ("tpu", 5)])
def test_accelerators_train_with_plain_convolutions(platform, convolutions):
    gradient, *arguments = alexnet_gradient()
    lowered = gradient.trace(*arguments).lower(lowering_platforms=(platform,))
    text = lowered.compile().as_text() if platform == "cpu" else lowered.as_text()
    assert ("while" in text) == (platform == "cpu")
    assert text.count("convolution(") == convolutions


def test_inference_has_no_branch_loop_or_custom_gradient():
    def names(jaxpr):
        return {e.primitive.name for e in jaxpr.eqns}.union(*map(names, subjaxprs(jaxpr)))

    module = build("alexnet", dropout=0.5)
    used = names(jax.make_jaxpr(module.apply)(shapes(module, 1, 8, 8, 1), normal(1, 8, 8, 1)).jaxpr)
    assert "conv_general_dilated" in used
    assert not used & {"cond", "scan", "while", "custom_vjp_call"}


@pytest.mark.parametrize("model", models.MODELS)
@pytest.mark.parametrize("shape", [(8, 8, 1), (28, 28, 1), (32, 32, 3), (9, 15, 2)])
def test_models_take_any_image_and_have_no_bias_by_default(model, shape):
    module = build(model, num_classes=7)
    init = lambda x: module.init_with_output(jax.random.key(0), x, train=True)  # noqa: E731
    logits, variables = jax.eval_shape(init, normal(2, *shape))
    assert logits.shape == (2, 7)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(variables)]
    assert not [path for path in paths if "bias" in path and "norm" not in path]


@pytest.mark.parametrize(
    ("model", "fields", "kernels"),
    [
        ("mlp", {}, [(784, 512), (512, 512), (512, 10)]),
        ("mlp", {"width": 9, "depth": 1}, [(784, 9), (9, 10)]),
        ("alexnet", {}, [(5, 5, 1, 64), (5, 5, 64, 64), (3136, 384), (384, 192), (192, 10)]),
    ],
)
def test_layer_sizes(model, fields, kernels):
    variables = shapes(build(model, **fields), 1, 28, 28, 1)
    assert [leaf.shape for leaf in jax.tree.leaves(variables)] == kernels


def test_resnet_of_depth_3_is_resnet_20_with_two_projections():
    leaves = jax.tree.leaves(shapes(build("resnet", depth=3), 1, 32, 32, 3))
    assert sum(leaf.ndim > 1 for leaf in leaves) == 20 + 2


@pytest.mark.parametrize("model", models.MODELS)
def test_dropout_acts_in_training_alone(model):
    module, x = build(model, width=4, dropout=0.5), normal(4, 8, 8, 1)
    variables = jax.tree.map(jnp.abs, filled(shapes(module, *x.shape)))

    @jax.jit(static_argnums=1)
    def logits(seed, train):
        rngs = {"dropout": jax.random.key(seed)}
        return module.apply(variables, x, train=train, rngs=rngs, mutable="batch_stats")[0]

    assert np.array_equal(logits(0, False), logits(1, False))
    assert not np.allclose(logits(0, True), logits(1, True))


@pytest.mark.parametrize(
    ("model", "fields", "shape", "cause"),
    [
        ("alexnett", {}, (1, 8, 8, 1), "unknown model 'alexnett'.*alexnet"),
        ("mlp", {"width": -1}, (1, 4), "width"),
        ("mlp", {"dropout": 1.0}, (1, 4), "dropout"),
        ("alexnet", {}, (1, 64), r"needs images.*\(64,\).*model=mlp"),
        ("resnet", {}, (1, 64), "needs images"),
        ("alexnet", {"depth": 4}, (1, 8, 8, 1), "at least 16x16, not 8x8"),
    ],
)
def test_mistakes_are_named(model, fields, shape, cause):
    with pytest.raises(ValueError, match=cause):
        shapes(build(model, **fields), *shape)


@pytest.mark.parametrize("model", models.MODELS)
def test_half_precision_is_for_training_and_leaves_weights_and_inference_in_float32(model):
    def product_dtypes(train):
        apply = partial(half.apply, train=train, mutable="batch_stats")
        jaxpr = jax.make_jaxpr(apply)(variables, x)
        assert {value.dtype for value in jaxpr.out_avals} == {np.dtype("float32")}
        products = ("dot_general", "conv_general_dilated")
        return {str(e.outvars[0].aval.dtype) for e in jaxpr.eqns if e.primitive.name in products}

    full, x = build(model, width=4, depth=1, use_bias=True), normal(4, 8, 8, 1)
    half = full.clone(dtype="bfloat16")
    variables = shapes(half, *x.shape)
    assert variables == shapes(full, *x.shape)
    assert product_dtypes(train=True) == {"bfloat16"}
    assert product_dtypes(train=False) == {"float32"}


@pytest.mark.parametrize(
    ("shape", "tokens", "values"),
    [((8, 8, 1), 16, 4), ((28, 28, 1), 49, 16), ((224, 224, 3), 64, 2352), ((9, 1, 2), 5, 8)],
)
def test_vit_cuts_any_image_into_at_most_64_patches(shape, tokens, values):
    params = shapes(build("vit", width=6, depth=1), 1, *shape)["params"]
    assert params["positions"].shape == (1, tokens, 6)
    assert params["patches"]["kernel"].shape == (values, 6)


def test_vit_patches_are_squares_of_neighbouring_pixels():
    image = np.arange(1, 13, dtype=np.float32).reshape(1, 3, 4, 1)
    expected = [[1, 2, 5, 6], [3, 4, 7, 8], [9, 10, 0, 0], [11, 12, 0, 0]]
    assert vit._patches(image).tolist() == [expected]
