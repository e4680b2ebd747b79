"""Each public function on small and large inputs: its first call, a plain call and a jitted one."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import networks
import numpy as np
from timing import Rows, duration, once, side_by_side

import lipmargin

_RNG = np.random.default_rng(0)
_SEARCHED = "Small", "Deep", "Grouped", "Transformer"  # The others would take many minutes.


def _normal(*shape: int) -> jax.Array:
    return jnp.asarray(
        _RNG.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[:-1], dtype="f"))
    )


def _row(what: str, function: Callable, *arguments: Any, jit: bool = True) -> tuple[str, str]:
    jax.clear_caches()
    first = once(lambda: function(*arguments))
    ways = [function, jax.jit(function)][: 1 + jit]
    later = side_by_side(*(functools.partial(way, *arguments) for way in ways), rounds=3)
    return what, " / ".join(map(duration, [first, *later]))


def _of_margins() -> Rows:
    for n, classes in ((128, 10), (10**6, 10), (50_000, 1000)):
        arguments = _normal(n, classes), jnp.zeros(n, int)
        yield _row(f"`margins`, {n:,} x {classes:,}", lipmargin.margins, *arguments)
    for n in (128, 10**6):
        margins, radii = _normal(n), jnp.linspace(0, 1, 100)
        for name, *arguments in [
            ("ramp_loss", 1.0),
            ("normalized_margins", 5.0, n, 30.0),
            ("certified_radii", 2.0),
            ("certified_accuracy", radii),
        ]:
            yield _row(f"`{name}`, {n:,}", getattr(lipmargin, name), margins, *arguments)


def _of_operators() -> Rows:
    for shape in ((64, 64), (20_000, 500)):
        matrix, size = _normal(*shape), "{:,} x {:,}".format(*shape)
        twenty_steps = functools.partial(lipmargin.power_iteration, steps=20)
        yield _row(f"`group_norm`, {size}", lipmargin.group_norm, matrix)
        yield _row(f"`power_iteration`, 20 steps, {size}", twenty_steps, matrix, _normal(shape[0]))
        yield _row(f"`spectral_norm`, {size}", lipmargin.spectral_norm, matrix)
        gradient = jax.grad(lipmargin.code_length)
        yield _row(f"The gradient of `code_length`, {size}", gradient, matrix, 0.01)

    def of_function(kernel: jax.Array, x: jax.Array) -> lipmargin.Interval:
        return lipmargin.spectral_norm(lambda x: networks.convolve(x, kernel), x)

    arguments = _normal(3, 3, 32, 32), _normal(1, 32, 32, 32)
    yield _row("`spectral_norm`, a convolution as a function, 32x32x32", of_function, *arguments)


def _of_model(name: str, model: Callable, shapes: list[tuple], example: tuple) -> Rows:
    kernels, x = [_normal(*shape) for shape in shapes], _normal(8, *example)
    init, update = lipmargin.monitor(model, x, n=1000, data_norm=1.0)
    yield _row(f"{name}: `measure`", functools.partial(lipmargin.measure, model), kernels, x)
    yield _row(f"{name}: `init`", init, kernels)
    state, batch = init(kernels), (model(kernels, x), jnp.zeros(len(x), int))
    yield _row(f"{name}: `update`", update, state, kernels, *batch)
    penalty = functools.partial(lipmargin.complexity_penalty, model)
    gradient = jax.grad(penalty, has_aux=True)
    yield _row(f"{name}: the gradient of `complexity_penalty`", gradient, kernels, x, state)


def _of_searches(name: str, model: Callable, shapes: list[tuple], example: tuple) -> Rows:
    """These run on the host and take seconds, so each is called twice, and never jitted."""
    kernels, x = [_normal(*shape) for shape in shapes], np.asarray(_normal(256, *example))
    labels = np.argmax(model(kernels, x), axis=1)
    calls = {
        "`analyze`": lambda: lipmargin.analyze(model, kernels, x, labels),
        "`lipschitz_constant`": lambda: lipmargin.lipschitz_constant(model, kernels, x),
        "`analyze(tight=True)`": lambda: lipmargin.analyze(model, kernels, x, labels, tight=True),
    }
    for what, call in calls.items():
        jax.clear_caches()
        yield f"{name}: {what}, 256 examples", f"{duration(once(call))} / {duration(once(call))}"


def _of_reports() -> Rows:
    kernels = [_normal(64, 64), _normal(64, 10)]
    for n in (1000, 10**6):
        arguments = networks.mlp, kernels, np.asarray(_normal(n, 64)), np.zeros(n, int)
        yield _row(f"`analyze`, {n:,} examples", lipmargin.analyze, *arguments, jit=False)
        report = lipmargin.analyze(*arguments)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "report.npz")
            calls = {"Printing": report.__repr__, "Saving": functools.partial(report.save, path)}
            calls["Loading"] = functools.partial(lipmargin.Report.load, path)
            for action, call in calls.items():
                yield _row(f"{action} that report", call, jit=False)


def run() -> Rows:
    yield from _of_margins()
    yield from _of_operators()
    for name, model in networks.MODELS.items():
        yield from _of_model(name, *model)
        if name.startswith(_SEARCHED):
            yield from _of_searches(name, *model)
    yield from _of_reports()
