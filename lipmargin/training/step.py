"""The training step: one update of the weights, and one row of statistics."""

import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

import lipmargin
from lipmargin.training import devices
from lipmargin.training.batches import Layout, Resident, Source
from lipmargin.training.classifier import Classifier, Variables

MAX_ROWS = 512  # The most steps whose rows wait on the device to be fetched together.


class State(NamedTuple):
    """All that changes in training. With the seed, `step` fixes the data order and dropout."""

    step: jax.Array
    variables: Variables
    optimizer: optax.OptState
    monitor: Any
    reference: Variables | None


class Numbers(NamedTuple):
    """What the compiled step takes as arguments, so that runs can differ in it and share one."""

    learning_rate: Any
    momentum: Any
    l2: Any
    penalty: Any
    total_steps: Any
    data_norm: Any
    seed: Any

    @classmethod
    def of(cls, config: ConfigDict, total_steps: int, data_norm: float) -> "Numbers":
        floats = config.learning_rate, config.momentum, config.l2, config.penalty
        arrays = np.array([*floats, total_steps, data_norm], np.float32)
        return cls._make([*arrays, np.uint32(config.seed)])


class Recipe(NamedTuple):
    """The part of a config that decides which code the step runs."""

    optimizer: str | optax.GradientTransformation
    schedule: str
    reference: str
    with_momentum: bool
    with_penalty: bool

    @classmethod
    def of(cls, config: ConfigDict) -> "Recipe":
        named = config.optimizer, config.schedule, config.reference
        return cls(*named, config.momentum > 0, config.penalty > 0)


class Step:
    """The compiled functions of a run. With `monitored=False`, a row holds the loss alone.

    Attributes:
        update: `(state, source, numbers) -> (state, row)`, one step.
        advance: `(state, rows, source, numbers) -> (state, rows)`. It also packs the row into
            `rows[step % MAX_ROWS]`, and uses up the `state` and `rows` that it is given.
        advance_by: the same with a last argument `count`: that many steps in one call.
        has_errors: `(variables, source, step) -> bool`, for that step's batch at inference.
    """

    def __init__(
        self,
        classifier: Classifier,
        recipe: Recipe,
        layout: Layout,
        mesh: Mesh,
        *,
        monitored: bool = True,
    ) -> None:
        self.classifier, self.recipe, self.layout, self.mesh = classifier, recipe, layout, mesh
        self.monitored = monitored
        jit = functools.partial(jax.jit, out_shardings=devices.replicated(mesh))
        self._init_optimizer = jax.jit(
            lambda numbers, params: self._optimizer(numbers, 0).init(params)
        )
        self.update = jax.jit(self._update)
        in_place = functools.partial(jit, donate_argnums=(0, 1), compiler_options=_options(mesh))
        self.advance, self.advance_by = in_place(self._advance), in_place(self._advance_by)
        self.has_errors = jit(self._has_errors)

    def init(self, numbers: Numbers) -> State:
        """The first state. Its parts are compiled apart, so that more runs can share them."""
        variables = self.classifier.init(_keys(numbers.seed)[0])
        reference = variables if self.recipe.reference == "init" else None
        monitor = self._monitor(numbers).init(variables, reference) if self.monitored else ()
        optimizer = self._init_optimizer(numbers, variables["params"])
        return State(jnp.zeros((), jnp.int32), variables, optimizer, monitor, reference)

    def _update(
        self, state: State, source: Source, numbers: Numbers
    ) -> tuple[State, OrderedDict[str, jax.Array]]:
        x, y, mask = self._batch(source, state.step)
        key = jax.random.fold_in(_keys(numbers.seed)[1], state.step)

        def observe(variables: Variables, logits: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
            if not self.monitored:
                return state.monitor, {}
            return self._monitor(numbers).update(state.monitor, variables, logits, y, mask)

        def objective(params: Any) -> tuple[jax.Array, Any]:
            variables = {**state.variables, "params": params}
            logits, statistics = self.classifier.train(variables, x, key)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y)
            loss = losses.mean(where=mask)
            # A short batch takes a shorter step, or its noise would precede every evaluation.
            total = losses.sum(where=mask) / len(mask) + 0.5 * numbers.l2 * _squared_kernels(params)
            # Without a penalty the monitor reads weights that are not being differentiated.
            watched = variables if self.recipe.with_penalty else state.variables
            monitor, row = observe(watched, jax.lax.stop_gradient(logits))
            if self.recipe.with_penalty:
                total += numbers.penalty * row["log_complexity_estimate"]
            return total, (statistics, monitor, OrderedDict(loss=loss, **row))

        params = state.variables["params"]
        gradients, (statistics, monitor, row) = jax.grad(objective, has_aux=True)(params)
        updates, optimizer = self._optimizer(numbers, state.step).update(
            gradients, state.optimizer, params
        )
        variables = state.variables | statistics | {"params": optax.apply_updates(params, updates)}
        return State(state.step + 1, variables, optimizer, monitor, state.reference), row

    def _advance(
        self, state: State, rows: jax.Array, source: Source, numbers: Numbers
    ) -> tuple[State, jax.Array]:
        after, row = self.update(state, source, numbers)
        packed = jnp.stack(list(row.values()), dtype=rows.dtype)
        return after, jax.lax.dynamic_update_index_in_dim(rows, packed, state.step % MAX_ROWS, 0)

    def _advance_by(
        self, state: State, rows: jax.Array, source: Resident, numbers: Numbers, count: jax.Array
    ) -> tuple[State, jax.Array]:
        return jax.lax.fori_loop(
            0,
            count,
            lambda _, carry: self._advance(carry[0], carry[1], source, numbers),
            (state, rows),
        )

    def _has_errors(self, variables: Variables, source: Source, step: jax.Array) -> jax.Array:
        x, y, _ = self._batch(source, step)
        return ~jnp.all(lipmargin.margins(self.classifier.apply_fn(variables, x), y) > 0)

    def _batch(self, source: Source, step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        places, mask = self.layout.places(step)
        batch = (*source.batch(places), mask)
        return jax.lax.with_sharding_constraint(batch, devices.by_example(self.mesh))

    def _monitor(self, numbers: Numbers) -> Any:
        apply_fn, example = self.classifier.apply_fn, self.classifier.example
        return lipmargin.monitor(apply_fn, example, n=self.layout.n, data_norm=numbers.data_norm)

    def _optimizer(self, numbers: Numbers, step: jax.Array | int) -> optax.GradientTransformation:
        recipe, rate = self.recipe, numbers.learning_rate
        if not isinstance(recipe.optimizer, str):
            return _with_plain_state(recipe.optimizer)
        if recipe.schedule == "cosine":
            rate *= optax.cosine_decay_schedule(1.0, 1)(step / numbers.total_steps)
        if recipe.optimizer == "adam":
            return optax.adam(rate, numbers.momentum if recipe.with_momentum else 0.9)
        return optax.sgd(rate, numbers.momentum if recipe.with_momentum else None)


def _options(mesh: Mesh) -> dict[str, str]:
    """On one GPU, the monitor's many small kernels may run beside the step's own.

    Capturing convolutions in the same CUDA graph is faster still, but fails with some of cuDNN's
    algorithms.
    """
    one_gpu = mesh.size == 1 and mesh.local_devices[0].platform == "gpu"
    return {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"} if one_gpu else {}


def _with_plain_state(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Keeps the random keys in an optimizer's state as integers, which the host can hold."""

    def is_key(leaf: Any) -> bool:
        return jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)

    def plain(state: Any) -> Any:
        return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, state)

    def keyed(leaf: Any, like: Any) -> Any:
        return (
            jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like)) if is_key(like) else leaf
        )

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        state = jax.tree.map(keyed, state, optimizer.init(params))
        updates, state = optimizer.update(gradients, state, params)
        return updates, plain(state)

    return optax.GradientTransformation(lambda params: plain(optimizer.init(params)), update)


@jax.jit
def _keys(seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One key for the initial weights and one for dropout."""
    weights, dropout = jax.random.split(jax.random.key(seed))
    return weights, dropout


def _squared_kernels(params: Any) -> jax.Array:
    """The sum of squares of all weights but biases and a normalisation's scales."""
    return sum(
        (
            jnp.square(leaf.astype(jnp.float32)).sum()
            for path, leaf in jax.tree.leaves_with_path(params)
            if leaf.ndim >= 2
            and jax.tree_util.keystr(path[-1:], simple=True) not in ("bias", "scale")
        ),
        start=jnp.zeros(()),
    )
