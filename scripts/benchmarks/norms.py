"""Intervals against published methods on the convolutions of a pretrained ResNet-18."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import peer_norms
import resnets
from absl import flags
from timing import Rows, duration, once, side_by_side

import lipmargin

Convolution = tuple[jax.Array, int, int]


def convolutions(variables: dict) -> dict[str, Convolution]:
    """ResNet-18's raw kernels, each with the side of its input and its stride."""
    layers = {"conv1": (variables["params"]["conv1"]["kernel"], 224, 2)}
    for name, params in variables["params"].items():
        if name.startswith("layer") and "kernel" in params:
            stride = params["kernel"].shape[3] // params["kernel"].shape[2]
            layers[name] = params["kernel"], 112 * stride // 2 ** int(name[5]), stride
    return layers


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
        measurement = lipmargin.measure(model, [layer[0] for layer in layers], example, rtol=rtol)
        intervals = [norms.spectral for norms in measurement.layers.values()]
        return np.array(jax.device_get(intervals), float)

    return ends


def run() -> Rows:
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
    seconds = side_by_side(tight, loose, *peers, rounds=2, pause=0.3)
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
