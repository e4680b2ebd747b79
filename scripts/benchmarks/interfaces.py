"""Each public function on small and large inputs: its first call, a plain call and a jitted one."""

import functools
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Rows, duration, once, side_by_side

import lipmargin

_RNG = np.random.default_rng(0)


def _normal(*shape: int) -> jax.Array:
    return jnp.asarray(
        _RNG.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[:-1], dtype="f"))
    )


def _mlp(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
    return functools.reduce(lambda h, kernel: jax.nn.relu(h) @ kernel, kernels, x)


def _separable(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
    for depthwise, pointwise in zip(kernels[::2], kernels[1::2], strict=True):
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(
            x, depthwise, (1, 1), "SAME", None, None, layout, x.shape[3]
        )
        x = jax.nn.gelu(x @ pointwise)
    return x.mean((1, 2))


def _row(what: str, function: Callable, *arguments: Any, jit: bool = True) -> tuple[str, str]:
    first = once(lambda: function(*arguments))
    ways = [function, jax.jit(function)][: 1 + jit]
    later = side_by_side(*(functools.partial(way, *arguments) for way in ways), rounds=3)
    return what, " / ".join(map(duration, [first, *later]))


def _python(code: str) -> str:
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def run() -> Rows:
    for n, classes in ((128, 10), (10**6, 10), (50_000, 1000)):
        arguments = _normal(n, classes), jnp.zeros(n, int)
        yield _row(f"`margins`, {n:,} x {classes:,}", lipmargin.margins, *arguments)
    yield _row("`ramp_loss`, 1,000,000", lipmargin.ramp_loss, _normal(10**6), 1.0)
    for shape in ((64, 64), (20_000, 500)):
        matrix, size = _normal(*shape), "{:,} x {:,}".format(*shape)
        twenty_steps = functools.partial(lipmargin.power_iteration, steps=20)
        yield _row(f"`group_norm`, {size}", lipmargin.group_norm, matrix)
        yield _row(f"`power_iteration`, 20 steps, {size}", twenty_steps, matrix, _normal(shape[0]))
        yield _row(f"`spectral_norm`, {size}", lipmargin.spectral_norm, matrix)

    models = {
        "small (64-64-10)": (_mlp, [(64, 64), (64, 10)], (64,)),
        "wide (512-4096-1000)": (_mlp, [(512, 4096), (4096, 1000)], (512,)),
        "deep (100 x 128)": (_mlp, [(128, 128)] * 100, (128,)),
        "depthwise (4 blocks, 28x28x128)": (
            _separable,
            [(3, 3, 1, 128), (128, 128)] * 4,
            (28, 28, 128),
        ),
    }
    for name, (model, shapes, example) in models.items():
        kernels, x = [_normal(*shape) for shape in shapes], _normal(64, *example)
        yield _row(f"`measure`, {name}", functools.partial(lipmargin.measure, model), kernels, x)
        init, update = lipmargin.monitor(model, x, n=1000, data_norm=1.0)
        arguments = init(kernels), kernels, model(kernels, x), jnp.zeros(64, int)
        yield _row(f"`update`, {name}", update, *arguments)
    kernels = [_normal(64, 64), _normal(64, 10)]
    for n in (1000, 10**6):
        arguments = _mlp, kernels, np.asarray(_normal(n, 64)), np.zeros(n, int)
        yield _row(f"`analyze`, small, {n:,} examples", lipmargin.analyze, *arguments, jit=False)

    code = (
        "import jax, timeit; print(timeit.timeit('import lipmargin; lipmargin.analyze', number=1))"
    )
    yield (
        "Importing and loading the library, after jax",
        duration(np.median([float(_python(code)) for _ in range(5)])),
    )
    code = "import lipmargin.cli, sys; sys.argv[1:] = ['--help']; lipmargin.cli.main()"
    yield "`lipmargin --help`", duration(*side_by_side(lambda: _python(code), rounds=3))
