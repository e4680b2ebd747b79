"""Intervals against published methods on ResNet-18, against SVDs on a dense layer, and by depth."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import peer_norms
import resnets
import scipy.sparse.linalg
from absl import flags
from timing import Rows, duration, on_cpu, once, side_by_side

import lipmargin

Convolution = tuple[jax.Array, int, int]


def convolutions(variables: dict) -> dict[str, Convolution]:
    """ResNet-18's raw kernels, each with the side of its input and its stride."""
    found = {"conv1": (variables["params"]["conv1"]["kernel"], 224, 2)}
    for name, params in variables["params"].items():
        if name.startswith("layer") and "kernel" in params:
            stride = params["kernel"].shape[3] // params["kernel"].shape[2]
            found[name] = params["kernel"], 112 * stride // 2 ** int(name[5]), stride
    return found


def measured(layers: list[Convolution], rtol: float) -> Callable[[], np.ndarray]:
    """Both ends for each layer, through `measure` on a model that has them side by side."""

    def model(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
        outputs = []
        for kernel, (_, size, stride) in zip(kernels, layers, strict=True):
            images = x[:, : size * size * kernel.shape[2]].reshape(len(x), size, size, -1)
            padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
            y = jax.lax.conv_general_dilated(
                images, kernel, (stride,) * 2, padding, None, None, layout
            )
            outputs.append(y.reshape(len(x), -1))
        return jnp.concatenate(outputs, axis=1)

    def ends() -> np.ndarray:
        example = jax.ShapeDtypeStruct((1, 56 * 56 * 64), jnp.float32)
        found = lipmargin.measure(model, [layer[0] for layer in layers], example, rtol=rtol)
        return np.array(jax.device_get([norms.spectral for norms in found.layers.values()]), float)

    return ends


def _resnet18() -> Rows:
    variables = resnets.pretrained_resnet18(flags.FLAGS.resnet18)
    layers = list(convolutions(variables).values())
    model, example = resnets.ResNet(), np.zeros((1, 224, 224, 3), np.float32)
    first = once(lambda: lipmargin.measure(model.apply, variables, example))

    tight, loose = measured(layers, 1e-3), measured(layers, 0.085)
    peers = [
        lambda method=method: np.array([method(*layer) for layer in layers])
        for method in (peer_norms.gram_iteration, peer_norms.power_steps)
    ]
    truth = measured(layers, 2e-4)()[:, 0]
    seconds = side_by_side(tight, loose, *peers, rounds=3, pause=0.3)
    values = tight()[:, 1], loose()[:, 0], peers[0](), peers[1]()
    upper, lower, gram, power = (
        f"{np.prod(value / truth):.4f} in {duration(time)}"
        for value, time in zip(values, seconds, strict=True)
    )
    yield (
        "ResNet-18's 20 convolutions, product of upper ends / truth",
        f"{upper}; Gram iteration {gram}: {seconds[2] / seconds[0]:.1f} times as fast",
    )
    yield (
        "The same, lower ends at `rtol=0.085`",
        f"{lower}; 100 power steps {power}: {seconds[3] / seconds[1]:.1f} times faster",
    )
    doubled = jax.tree.map(lambda x: 2 * x, variables)
    second = once(lambda: lipmargin.measure(model.apply, doubled, example))
    yield (
        "`measure` on the whole ResNet-18",
        f"first call {duration(first)}, {first / seconds[2]:.2f} of Gram iteration's time; "
        f"new weights {duration(second)}",
    )


def _dense(name: str, matrix: np.ndarray) -> Rows:
    """`svds` gets the loosest tolerance at which it is as accurate as our lower end."""
    on_device = jnp.asarray(matrix)
    svd = functools.partial((np if on_cpu() else jnp).linalg.svd, compute_uv=False)
    svds = functools.partial(
        scipy.sparse.linalg.svds, matrix, 1, return_singular_vectors=False, rng=0
    )
    full, truth = once(lambda: svd(matrix if on_cpu() else on_device)), svds(tol=1e-6)[0]
    error = max(1 - float(lipmargin.spectral_norm(on_device, rtol=0.03).lower) / truth, 1e-6)
    tolerance = next(
        t for t in (0.5, 0.3, 0.1, 0.03, 0.01, 0) if 1 - svds(tol=t)[0] / truth <= error
    )
    interval, lower, peer = side_by_side(
        lambda: lipmargin.spectral_norm(on_device),
        lambda: lipmargin.spectral_norm(on_device, rtol=0.03),
        lambda: svds(tol=tolerance),
        pause=0.3,
    )
    yield (
        f"Dense 4096x4096, {name}",
        f"interval {duration(interval)}, {full / interval:.0f} times faster than an SVD; lower end "
        f"to {error:.0e} in {duration(lower)}, {peer / lower:.1f} times as fast as `svds`",
    )


def _depths() -> Rows:
    def model(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
        return functools.reduce(lambda h, kernel: h + jax.nn.relu(h @ kernel), kernels, x)

    seconds = []
    for depth in (25, 50, 100, 200):
        jax.clear_caches()
        kernels = list(np.random.default_rng(0).standard_normal((depth, 64, 64), np.float32))
        seconds.append(once(functools.partial(lipmargin.measure, model, kernels, kernels[0])))
    yield "First `measure` of 25, 50, 100, 200 residual layers", ", ".join(map(duration, seconds))


def run() -> Rows:
    yield from _resnet18()
    rng = np.random.default_rng(0)
    random = rng.standard_normal((4096, 4096), np.float32)
    yield from _dense("Gaussian", random)
    left, right = rng.standard_normal((2, 4096, 256), np.float32)
    learned = left * np.arange(1, 257, dtype=np.float32) ** -0.3 @ right.T
    yield from _dense("Gaussian plus a power-law part, as after training", random + learned / 16)
    yield from _depths()
