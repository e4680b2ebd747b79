"""`analyze` against the work that it cannot avoid, and its bounds on trained networks."""

import contextlib
import io
import tempfile

import jax
import numpy as np
from ml_collections import ConfigDict
from timing import Rows, alexnet, duration, mlp, side_by_side

import lipmargin
from lipmargin.training import data, load_model, train_and_evaluate

N = 60_000


def _trained(name: str, config: ConfigDict, bare_batch_sizes: list[int], rounds: int) -> Rows:
    quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
    with tempfile.TemporaryDirectory() as folder, quiet[0], quiet[1]:
        run = train_and_evaluate(config, folder)
        apply_fn, variables = load_model(folder)
    row = run.evaluation()
    needed = (
        f"{row[column]:.1e} for `{bound}`"
        for bound in ("rounding_bound", "bound", "paper_bound")
        if (column := f"{bound}/samples_needed") in row
    )
    yield (
        f"{name}, {config.epochs} epochs, test error {row['test_error']:.1%}: `samples_needed`",
        ", ".join(needed),
    )

    dataset, variables, forward = data.load(config), jax.device_put(variables), jax.jit(apply_fn)
    x, y = (np.resize(a, (N, *a.shape[1:])) for a in (dataset.x_train, dataset.y_train))

    def bare(batch_size: int) -> tuple:
        norms = lipmargin.measure(apply_fn, variables, x[:1])
        return norms, [forward(variables, x[i : i + batch_size]) for i in range(0, N, batch_size)]

    without_rounding, default, *bares = side_by_side(
        lambda: lipmargin.analyze(apply_fn, variables, x, y, rounding=False),
        lambda: lipmargin.analyze(apply_fn, variables, x, y),
        *(lambda size=size: bare(size) for size in bare_batch_sizes),
        rounds=rounds,
    )
    for call, seconds in ("analyze(rounding=False)", without_rounding), ("analyze", default):
        ratio = seconds / min(bares)
        yield (
            f"{name}: `{call}` on {N:,} examples",
            f"{duration(seconds)}, {ratio:.2f} times a jitted forward pass plus `measure`",
        )


def run() -> Rows:
    yield from _trained("MLP on MNIST", mlp(epochs=5), [50, 250, 2000], rounds=3)
    config = alexnet(32, epochs=10, eval_every=10)
    yield from _trained("AlexNet 32 on CIFAR-10", config, [50], rounds=1)
