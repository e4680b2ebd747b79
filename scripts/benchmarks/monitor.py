"""What statistics at every step cost, and the trainer's step against stock Flax and PyTorch."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peer_steps
import resnets
from ml_collections import ConfigDict
from timing import Rows, alexnet, duration, mlp, on_cpu, side_by_side

import lipmargin
from lipmargin.runs import RunWriter
from lipmargin.training.jobs import JobBuilder
from lipmargin.training.loop import Loop


def epochs(config: ConfigDict, folder: Path, *, monitored: bool) -> tuple[Callable[[], None], int]:
    """An epoch of the trainer's loop with its rows written to disk, and its number of steps."""
    job = JobBuilder().job(config, monitored=monitored)
    loop = Loop(job, lambda step, rows: writer.add_steps(step, rows))
    folder.mkdir()
    writer = RunWriter.create(folder, {}, loop.columns, job.data.corrupted)
    loop.start()

    def epoch() -> None:
        loop.run_epoch()
        loop.drain()

    return epoch, job.step.batching.steps_per_epoch


def _repeated(step: Callable[[], None], count: int) -> Callable[[], list]:
    return lambda: [step() for _ in range(count)]


def _overhead(ours: float, without: float) -> str:
    return f"{duration(ours)} against {duration(without)} without: {ours / without - 1:+.1%}"


def _trainer(name: str, config: ConfigDict) -> Rows:
    with tempfile.TemporaryDirectory() as scratch:
        full, steps = epochs(config, Path(scratch, "full"), monitored=True)
        bare, _ = epochs(config, Path(scratch, "bare"), monitored=False)
        ours, without = side_by_side(full, bare, rounds=15) / steps
        yield f"{name}: a step with statistics", _overhead(ours, without)
        peers = {"stock Flax": peer_steps.flax_step, "PyTorch": peer_steps.torch_step}
        for peer, make in peers.items() if config.model == "alexnet" else ():
            theirs = _repeated(make(config.width, config.batch_size), steps)
            ours, seconds = side_by_side(full, theirs, rounds=5, pause=0.3) / steps
            yield (
                f"{name}: against a bare step in {peer}",
                f"{seconds / ours:.2f} times as fast as its {duration(seconds)}",
            )


def resnet50_steps(batch_size: int, *, monitored: bool) -> Callable[[], jax.Array]:
    """Five steps of a user's own loop."""
    model, optimizer = resnets.ResNet((3, 4, 6, 3), True, jnp.bfloat16), optax.sgd(0.01, 0.9)
    x = jax.random.normal(jax.random.key(0), (batch_size, 224, 224, 3), jnp.bfloat16)
    labels, variables = np.arange(batch_size), jax.jit(model.init)(jax.random.key(1), x[:1])
    monitor = lipmargin.monitor(model.apply, x, n=1_281_167, data_norm=4.4e5)

    @jax.jit(donate_argnums=0)
    def step(carry: tuple, x: jax.Array) -> tuple[tuple, dict]:
        variables, moments, state = carry

        def loss(params: dict) -> tuple:
            logits, new = model.apply(
                variables | {"params": params}, x, True, mutable="batch_stats"
            )
            value = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            return value, (logits, new)

        gradients, (logits, new) = jax.grad(loss, has_aux=True)(variables["params"])
        state, row = monitor.update(state, variables, logits, labels) if monitored else ((), {})
        updates, moments = optimizer.update(gradients, moments)
        return (
            new | {"params": optax.apply_updates(variables["params"], updates)},
            moments,
            state,
        ), row

    carry = (
        variables,
        optimizer.init(variables["params"]),
        monitor.init(variables) if monitored else (),
    )

    def steps() -> jax.Array:
        nonlocal carry
        for _ in range(5):
            carry, _ = step(carry, x)
        return carry

    return steps


def run() -> Rows:
    size = 1280 if on_cpu() else 6400  # Short epochs let the contenders take turns often.
    for width in (32, 64):
        yield from _trainer(f"AlexNet {width}", alexnet(width, train_size=size))
    yield from _trainer("AlexNet 32 at batch 256", alexnet(32, train_size=size, batch_size=256))
    yield from _trainer("MLP 784-512-512-10", mlp(train_size=12_800))
    vit = alexnet(64, train_size=size // 4)
    vit.model = "vit"
    yield from _trainer("ViT of width 64 and depth 2", vit)
    if not on_cpu():
        ours, without = side_by_side(*(resnet50_steps(256, monitored=m) for m in (True, False))) / 5
        yield "ResNet-50, bfloat16, batch 256: a step with statistics", _overhead(ours, without)
