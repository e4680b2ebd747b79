"""`lipschitz_constant` against published bounds, and against the product of norms."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import peer_constants
import resnets
from absl import flags
from ml_collections import ConfigDict
from timing import Rows, alexnet, duration, mlp, once

import lipmargin
from lipmargin.training import data, models

_MLPS = [(2, 100, 5), (3, 100, 5), (8, 32, 5), (8, 128, 5), (8, 128, 30)]
"""Hidden layers, their width, and epochs."""
_TIMED = 3, 100
_MOST_UNITS_FOR_THE_SOLVER = 300
_SOLVER_SECONDS = 60


def _trained(config: ConfigDict, optimizer: optax.GradientTransformation, steps: int) -> tuple:
    """A model's function, its weights after these many steps, and some of its inputs."""
    dataset, model = data.load(config), models.build(config, 10)
    variables = model.init(jax.random.key(0), dataset.x_train[:1])

    @jax.jit
    def step(variables: Any, state: Any, x: jax.Array, y: jax.Array) -> tuple:
        def loss(variables: Any) -> jax.Array:
            logits = model.apply(variables, x, train=True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        updates, state = optimizer.update(jax.grad(loss)(variables), state)
        return optax.apply_updates(variables, updates), state

    state = optimizer.init(variables)
    for rows in np.random.default_rng(0).integers(
        len(dataset.y_train), size=(steps, config.batch_size)
    ):
        variables, state = step(variables, state, dataset.x_train[rows], dataset.y_train[rows])
    return model.apply, jax.block_until_ready(variables), dataset.x_train[:128]


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def _against_peers(depth: int, width: int, epochs: int) -> Rows:
    config = mlp()
    config.depth, config.width = depth, width
    apply_fn, variables, x = _trained(config, optax.adam(1e-3), steps=epochs * 469)
    ours = functools.partial(lipmargin.lipschitz_constant, apply_fn, variables, x)
    (lower, upper), first = _timed(ours)
    later = once(ours)

    layers = lipmargin.measure(apply_fn, variables, x).layers
    matrices = [np.asarray(variables["params"][name]["kernel"], float) for name in layers]
    peers = {
        "product": peer_constants.product(matrices),
        "LipLT": peer_constants.liplt(matrices),
        "ECLipsE-Fast": peer_constants.eclipse_fast(matrices),
    }
    name = f"MNIST MLP, {depth} hidden layers of {width}, {epochs} epochs"
    shares = ", ".join(f"{upper / value:.3f} of {peer}" for peer, value in peers.items())
    yield name, f"{lower:.4g} to {upper:.4g}: {shares}"

    if depth * width > _MOST_UNITS_FOR_THE_SOLVER:
        return
    for reduced in (True, False) if (depth, width) == _TIMED else (True,):
        # The solver may stop once it is clearly ten times slower than we are.
        limit = _SOLVER_SECONDS if reduced else 12 * first
        solve = functools.partial(peer_constants.lipsdp, matrices, limit, reduced=reduced)
        solved, seconds = _timed(solve)
        verdict = f"{upper / solved:.4f} of its value" if solved else "stopped unfinished"
        yield (
            f"{name}: LipSDP through cvxpy, {'on a reduced input' if reduced else 'as published'}",
            f"{verdict}; it took {duration(seconds)}, {seconds / first:.3g} times our first call "
            f"and {seconds / later:.3g} times a later one",
        )


def _against_the_product(name: str, apply_fn: Callable, variables: Any, x: np.ndarray) -> Rows:
    (lower, upper), seconds = _timed(lambda: lipmargin.lipschitz_constant(apply_fn, variables, x))
    product = math.exp(lipmargin.measure(apply_fn, variables, x).log_lipschitz)
    yield (
        name,
        f"{lower:.3g} to {upper:.3g}, {product / upper:.3g} times below the product; first call "
        f"{duration(seconds)}",
    )


def run() -> Rows:
    for shape in _MLPS:
        yield from _against_peers(*shape)
    apply_fn, variables, x = _trained(alexnet(32), optax.sgd(0.01, 0.9), steps=900)
    yield from _against_the_product("AlexNet 32 on CIFAR-10", apply_fn, variables, x)
    pretrained = resnets.pretrained_resnet18(flags.FLAGS.resnet18)
    yield from _against_the_product(
        "Pretrained ResNet-18 at 32x32", resnets.ResNet().apply, pretrained, x
    )
