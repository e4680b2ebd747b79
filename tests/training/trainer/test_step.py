import dataclasses
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax
from training.trainer.support import CLOSE, SMALL, on_cpu

from lipmargin.training import batches, devices
from lipmargin.training.config import checked
from lipmargin.training.jobs import JobBuilder
from lipmargin.training.loop import Loop
from lipmargin.training.step import MAX_ROWS


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(10, bias_init=nn.initializers.ones, precision="highest")(
            x.reshape(len(x), -1)
        )


class Regularized(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Conv(4, (3, 3), use_bias=False)(x))
        x = nn.Dropout(0.3, deterministic=not train)(nn.relu(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def make_job(count=None, monitored=True, **fields):
    mesh = devices.make_mesh(jax.devices()[:count])
    return JobBuilder().job(checked(SMALL, **fields), mesh, monitored=monitored)


def train(job, epochs=2):
    """The variables before and after, and the rows by column."""
    rows = []
    loop = Loop(job, lambda _, block: rows.extend(block))
    loop.start()
    before = jax.device_get(loop.state.variables)
    for _ in range(epochs):
        loop.run_epoch()
    loop.drain()
    columns = dict(zip(loop.columns, np.transpose(rows), strict=True))
    return before, jax.device_get(loop.state), columns


def assert_close(one, other):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **CLOSE), one, other)


def by_hand(job, layer, update):
    """Two epochs of softmax regression in float64, in which every example weighs the same."""
    x, y = job.data.x_train.reshape(100, -1).astype(np.float64), job.data.y_train
    weights, losses = np.vstack([layer["kernel"], layer["bias"]]).astype(np.float64), []
    for epoch in range(2):
        order = batches.epoch_order(100, job.plan.config.seed, epoch)
        assert sorted(order) == list(range(100))
        for chosen in np.split(order, [30, 60, 90]):
            inputs = np.column_stack([x[chosen], np.ones(len(chosen))])
            chances, labels = softmax(inputs @ weights, axis=1), np.eye(10)[y[chosen]]
            gradient = inputs.T @ (chances - labels) / 30
            gradient[:-1] += job.plan.config.l2 * weights[:-1]
            weights = weights - update(gradient, len(losses))
            losses.append(-np.log(chances[labels == 1]).mean())
    return {"kernel": weights[:-1], "bias": weights[-1]}, losses


def heavy_ball_on_a_cosine():
    velocity = 0

    def update(gradient, step):
        nonlocal velocity
        velocity = 0.9 * velocity + gradient
        return 0.1 * (1 + np.cos(np.pi * step / 12)) / 2 * velocity

    return update


def adam():
    mean = square = 0

    def update(gradient, step):
        nonlocal mean, square
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        size = np.sqrt(square / (1 - 0.999 ** (step + 1)))
        return 0.1 * mean / (1 - 0.9 ** (step + 1)) / (size + 1e-8)

    return update


@pytest.mark.parametrize(
    ("fields", "make_update"),
    [
        ({"schedule": "cosine"}, heavy_ball_on_a_cosine),
        ({"optimizer": "adam", "momentum": 0}, adam),
        ({"optimizer": optax.sgd(0.3), "momentum": 0}, lambda: lambda gradient, _: 0.3 * gradient),
    ],
    ids=["sgd", "adam", "own"],
)
def test_updates_match_numpy(fields, make_update):
    job = make_job(monitored=False, model=Linear(), l2=0.05, seed=3, **fields)
    before, state, rows = train(job)
    layer, losses = by_hand(job, before["params"]["Dense_0"], make_update())
    assert list(rows) == ["loss"]
    assert_close(list(rows["loss"]), losses)
    assert_close(state.variables["params"]["Dense_0"], layer)


def test_adamw_with_warm_up_matches_optax_and_spares_biases():
    schedule = optax.warmup_cosine_decay_schedule(0, 0.1, warmup_steps=2, decay_steps=12)
    mask = {"Dense_0": {"kernel": True, "bias": False}}
    ours = {"optimizer": "adamw", "weight_decay": 0.5, "warmup_epochs": 0.5, "schedule": "cosine"}
    theirs = {"optimizer": optax.adamw(schedule, weight_decay=0.5, mask=mask)}
    one, other = (
        train(make_job(1, monitored=False, model=Linear(), **fields))[1].variables
        for fields in (ours, theirs)
    )
    assert_close(one, other)


class Jittery(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        logits = nn.Dense(10)(x.reshape(len(x), -1))
        return logits + jax.random.normal(self.make_rng("jitter"), (10,)) if train else logits


@pytest.mark.parametrize("fields", [{"model": Jittery()}, {"augment": "crop_flip"}])
def test_other_random_streams_draw_afresh_at_each_step(fields):
    job = make_job(1, monitored=False, learning_rate=1e-30, batch_size=100, **fields)
    assert np.abs(np.diff(train(job, epochs=4)[2]["loss"])).min() > 1e-4


@dataclasses.dataclass(frozen=True)
class Doubled:
    """The weights are twice what is trained, and the loss pulls on that."""

    pull: float

    def init(self, params):
        return jax.tree.map(lambda leaf: leaf / 2, params)

    def training(self, trainable, key, progress, n):
        return self.final(trainable), self.pull * (trainable["Dense_0"]["kernel"] ** 2).sum()

    def final(self, trainable):
        return jax.tree.map(lambda leaf: 2 * leaf, trainable)


def test_a_parametrization_trains_its_own_numbers_and_adds_its_term():
    fields = {"model": Linear(), "monitored": False, "momentum": 0}
    doubled = {"parametrization": lambda config: Doubled(0.4), "learning_rate": 0.025}
    one, other = (train(make_job(1, **fields | own))[1].variables for own in (doubled, {"l2": 0.2}))
    assert_close(one, other)


def test_measuring_changes_no_weight():
    assert_close(train(make_job())[1].variables, train(make_job(monitored=False))[1].variables)


def test_one_and_four_devices_agree_with_batch_norm_and_dropout():
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    before, one, rows = train(make_job(1, model=Regularized()))
    _, four, other_rows = train(make_job(4, model=Regularized()))
    assert_close((one, rows), (four, other_rows))
    means = [v["batch_stats"]["BatchNorm_0"]["mean"] for v in (before, one.variables)]
    assert not np.allclose(*means)


def test_dropout_draws_afresh_at_each_step():
    job = make_job(monitored=False, dropout=0.5, learning_rate=1e-30, batch_size=100)
    losses = train(job, epochs=4)[2]["loss"]
    assert np.abs(np.diff(losses)).min() > 1e-4


def test_streaming_gives_the_same_run(monkeypatch):
    resident = train(make_job())
    monkeypatch.setattr(batches, "RESIDENT_SHARE", 0)
    job = make_job()
    source, _ = next(job.feed.sources(0, 1))
    assert source.x.addressable_data(0).shape[0] == -(-30 // jax.device_count())
    assert_close(train(job), resident)


def test_rows_stay_in_order_beyond_the_buffer():
    job = make_job(
        1,
        monitored=False,
        model=Linear(),
        train_size=1300,
        batch_size=1,
        momentum=0,
        learning_rate=1e-30,
    )
    before, _, rows = train(job, epochs=1)
    order = batches.epoch_order(1300, 0, 0)
    logits = Linear().apply(before, job.data.x_train[order])
    assert len(order) > 2 * MAX_ROWS
    assert_close(
        rows["loss"], -jax.nn.log_softmax(logits)[np.arange(1300), job.data.y_train[order]]
    )


def test_the_penalty_adds_the_gradient_of_the_log_complexity():
    def log_complexity(params):
        kernels = jax.tree.leaves(params)
        spectral = jnp.array([jnp.linalg.norm(kernel, 2) for kernel in kernels])
        group = jnp.array([jnp.linalg.norm(kernel, axis=0).sum() for kernel in kernels])
        return jnp.log(spectral).sum() + 1.5 * jnp.log(((group / spectral) ** (2 / 3)).sum())

    def one_step(penalty):
        job = make_job(1, batch_size=100, momentum=0, learning_rate=1.0, penalty=penalty)
        before, state, _ = train(job, epochs=1)
        return before["params"], state.variables["params"]

    (before, light), (_, heavy) = one_step(0.5), one_step(1.5)
    expected = jax.tree.leaves(jax.jit(jax.grad(log_complexity))(before))
    for a, b, gradient in zip(*map(jax.tree.leaves, (light, heavy)), expected, strict=True):
        assert np.linalg.norm(a - b - gradient) < 0.05 * np.linalg.norm(gradient)


def step_arguments(job):
    loop = Loop(job, print)
    rows = devices.replicate(np.zeros((MAX_ROWS, len(loop.columns)), np.float32), job.step.mesh)
    return loop.shapes, rows, next(job.feed.sources(0, 1))[0], job.scalars


def test_an_unpenalised_step_holds_no_gradient_of_the_norms():
    def products(job):
        return job.step.advance.lower(*step_arguments(job)).as_text().count("dot_general")

    assert products(make_job(1, batch_size=100, momentum=0)) < products(
        make_job(1, batch_size=100, momentum=0, penalty=0.5)
    )


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators_with_its_norms_at_highest_precision(platform):
    @jax.default_matmul_precision("default")
    def products(job):
        arguments = *step_arguments(job), np.int32(1)
        text = jax.export.export(job.step.advance_by, platforms=[platform])(
            *arguments
        ).mlir_module()
        lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        return len(lines), sum("HIGHEST" not in line for line in lines)

    with_norms, rough = products(make_job(model=Regularized()))
    without, rough_without = products(make_job(model=Regularized(), monitored=False))
    assert with_norms > without
    assert rough == rough_without == without


@on_cpu
def test_a_cpu_keeps_convolutions_out_of_device_loops():
    assert Loop(make_job(), print).loops_on_device
    assert not Loop(make_job(model=Regularized()), print).loops_on_device
