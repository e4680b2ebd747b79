"""The training step: one update of the weights, and one row of statistics."""

import functools
from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

import lipmargin
from lipmargin.numerics import backend
from lipmargin.training import devices, optimizers, weights
from lipmargin.training.augmentation import Augment
from lipmargin.training.batches import Batching, Resident, Source
from lipmargin.training.classifier import Classifier
from lipmargin.training.weights import Variables

MAX_ROWS = 512  # The most steps whose rows wait on the device to be fetched together.

Row = OrderedDict[str, jax.Array]


class State(NamedTuple):
    """All that changes in training. With the seed, `step` fixes the data order and all noise.

    Attributes:
        step: the number of updates so far.
        variables: the model's variables.
        optimizer: the optimizer's state.
        monitor: the monitor's state.
        reference: the initial variables, if norms are measured from them.
        trainable: what the optimizer works on, if a `Parametrization` makes that differ.
    """

    step: jax.Array
    variables: Variables
    optimizer: optax.OptState
    monitor: lipmargin.MonitorState | None
    reference: Variables | None
    trainable: optax.Params | None


class Scalars(NamedTuple):
    """What the compiled step takes as arguments, so that runs can differ in it and share one."""

    rates: optimizers.Rates
    l2: ArrayLike
    penalty: ArrayLike
    data_norm: ArrayLike
    seed: ArrayLike


class Recipe(NamedTuple):
    """The part of a run that decides which code the step runs."""

    optimizer: optimizers.BuiltIn | optimizers.Own
    augment: Augment | None
    parametrization: weights.Parametrization | None
    frozen: weights.Frozen
    from_init: bool
    with_penalty: bool


class TrainingStep:
    """The compiled functions of a run. With `monitored=False`, a row holds the loss alone.

    Attributes:
        update: `(state, source, scalars) -> (state, row)`, one step.
        advance: `(state, rows, source, scalars) -> (state, rows)`. It also packs the row into
            `rows[step % MAX_ROWS]`, and uses up the `state` and `rows` that it is given.
        advance_by: the same with a last argument `count`: that many steps in one call.
        count_errors: `(variables, source, step) -> int`, for that step's batch at inference.
    """

    def __init__(
        self,
        classifier: Classifier,
        recipe: Recipe,
        batching: Batching,
        mesh: Mesh,
        *,
        monitored: bool = True,
    ) -> None:
        self.classifier, self.recipe, self.batching, self.mesh = classifier, recipe, batching, mesh
        self.monitored = monitored
        jit = functools.partial(jax.jit, out_shardings=devices.replicated(mesh))
        options = backend.step_compiler_options(mesh)
        in_place = functools.partial(jit, donate_argnums=(0, 1), compiler_options=options)
        self._start_training = jax.jit(self._first_trainable)
        self.update = jax.jit(self._update)
        self.advance, self.advance_by = in_place(self._advance), in_place(self._advance_by)
        self.count_errors = jit(self._count_errors)

    def init(self, scalars: Scalars, variables: Variables | None = None) -> State:
        """The first state, from these `variables` or from random ones.

        Its parts are compiled apart, so that more runs can share them.
        """
        variables = variables or self.classifier.init(_keys(scalars.seed)[0])
        variables, optimizer, trainable = self._start_training(scalars, variables)
        reference = variables if self.recipe.from_init else None
        monitor = self.init_monitor(scalars, variables, reference)
        return State(jnp.zeros((), jnp.int32), variables, optimizer, monitor, reference, trainable)

    def init_monitor(
        self, scalars: Scalars, variables: Variables, reference: Variables | None
    ) -> lipmargin.MonitorState | None:
        """A monitor state for these weights, or None for a step that is not monitored."""
        return self._monitor(scalars).init(variables, reference) if self.monitored else None

    def _first_trainable(
        self, scalars: Scalars, variables: Variables
    ) -> tuple[Variables, optax.OptState, optax.Params | None]:
        optimizer = self.recipe.optimizer.at(0, scalars.rates)
        params = weights.moving(variables["params"], self.recipe.frozen)
        if self.recipe.parametrization is None:
            return variables, optimizer.init(params), None
        trainable = self.recipe.parametrization.init(params)
        final = {"params": self.recipe.parametrization.final(trainable)}
        return weights.merged(variables, final), optimizer.init(trainable), trainable

    def _update(self, state: State, source: Source, scalars: Scalars) -> tuple[State, Row]:
        recipe, parametrization = self.recipe, self.recipe.parametrization
        trainable = state.trainable
        if parametrization is None:
            trainable = weights.moving(state.variables["params"], recipe.frozen)
        gradients, (statistics, monitor, row) = jax.grad(self._objective, has_aux=True)(
            trainable, state, source, scalars
        )
        optimizer = recipe.optimizer.at(state.step, scalars.rates)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, trainable)
        trainable = optax.apply_updates(trainable, updates)
        changes = {name: weights.moving(new, recipe.frozen) for name, new in statistics.items()}
        changes["params"] = parametrization.final(trainable) if parametrization else trainable
        after = state._replace(
            step=state.step + 1,
            variables=weights.merged(state.variables, changes),
            optimizer=optimizer_state,
            monitor=monitor,
            trainable=trainable if parametrization else None,
        )
        return after, row

    def _objective(
        self, trainable: optax.Params, state: State, source: Source, scalars: Scalars
    ) -> tuple[jax.Array, tuple[Variables, lipmargin.MonitorState | None, Row]]:
        """What a step minimises; and the new batch statistics, the monitor's state and the row."""
        recipe = self.recipe
        x, y, mask = self._batch(source, state.step)
        dropout_key = jax.random.fold_in(_keys(scalars.seed)[1], state.step)
        augment_key, weights_key, streams_key = jax.random.split(dropout_key, 3)
        if recipe.augment:
            x = recipe.augment(augment_key, x)
        params, own_term = trainable, jnp.zeros(())
        if recipe.parametrization:
            progress = state.step / scalars.rates.total_steps
            params, own_term = recipe.parametrization.training(
                trainable, weights_key, progress, self.batching.n
            )
        variables = weights.merged(state.variables, {"params": params})
        logits, statistics = self.classifier.train(variables, x, dropout_key, streams_key)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), y)
        # A short batch takes a shorter step, or its noise would precede every evaluation.
        total = losses.sum(where=mask) / len(mask) + own_term
        total += 0.5 * scalars.l2 * weights.squared_kernels(params)

        monitor, row = state.monitor, OrderedDict(loss=losses.mean(where=mask))
        if monitor is not None:
            # Without a penalty the monitor reads weights that are not being differentiated.
            watched = variables if recipe.with_penalty else state.variables
            monitor, estimates = self._monitor(scalars).update(
                monitor, watched, jax.lax.stop_gradient(logits), y, mask
            )
            row.update(estimates)
        if recipe.with_penalty:
            total += scalars.penalty * row["log_complexity_estimate"]
        return total, (statistics, monitor, row)

    def _advance(
        self, state: State, rows: jax.Array, source: Source, scalars: Scalars
    ) -> tuple[State, jax.Array]:
        after, row = self.update(state, source, scalars)
        packed = jnp.stack(list(row.values()), dtype=rows.dtype)
        return after, jax.lax.dynamic_update_index_in_dim(rows, packed, state.step % MAX_ROWS, 0)

    def _advance_by(
        self, state: State, rows: jax.Array, source: Resident, scalars: Scalars, count: jax.Array
    ) -> tuple[State, jax.Array]:
        return jax.lax.fori_loop(
            0,
            count,
            lambda _, carry: self._advance(carry[0], carry[1], source, scalars),
            (state, rows),
        )

    def _count_errors(self, variables: Variables, source: Source, step: jax.Array) -> jax.Array:
        x, y, mask = self._batch(source, step)
        is_right = lipmargin.margins(self.classifier.apply_fn(variables, x), y) > 0
        return jnp.sum(mask & ~is_right)

    def _batch(self, source: Source, step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        places, mask = self.batching.places(step)
        batch = (*source.batch(places), mask)
        return jax.lax.with_sharding_constraint(batch, devices.by_example(self.mesh))

    def _monitor(self, scalars: Scalars) -> lipmargin.Monitor:
        apply_fn, example = self.classifier.apply_fn, self.classifier.example
        return lipmargin.monitor(apply_fn, example, n=self.batching.n, data_norm=scalars.data_norm)


@functools.partial(backend.jit_without_tuning, optimize=False)
def _keys(seed: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """One key for the initial weights, and one for all the noise of training."""
    initial, noise = jax.random.split(jax.random.key(seed))
    return initial, noise
