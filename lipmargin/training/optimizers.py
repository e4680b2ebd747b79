"""The built-in optimizers and their schedules, and what makes a user's own fit the trainer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from lipmargin.training import weights
from lipmargin.training.config import check_signature


class Rates(NamedTuple):
    """A built-in optimizer's numbers. The compiled step takes them as float32 arguments."""

    learning_rate: ArrayLike
    momentum: ArrayLike
    weight_decay: ArrayLike
    warmup_steps: ArrayLike
    total_steps: ArrayLike

    @classmethod
    def of(cls, config: ConfigDict, steps_per_epoch: int) -> "Rates":
        """The numbers of a checked config."""
        steps = config.warmup_epochs * steps_per_epoch, config.epochs * steps_per_epoch
        values = config.learning_rate, config.momentum, config.weight_decay, *steps
        return cls._make(np.array(values, np.float32))


class BuiltIn(NamedTuple):
    """The part of a built-in optimizer that decides which code the step runs."""

    name: str
    schedule: str
    with_momentum: bool

    def at(self, step: ArrayLike, rates: Rates) -> optax.GradientTransformation:
        """The optimizer for one step. Its state has the same form at every step."""
        rate = rates.learning_rate * self._share_of_rate(jnp.asarray(step), rates)
        if self.name == "sgd":
            return optax.sgd(rate, rates.momentum if self.with_momentum else None)
        decay = rates.momentum if self.with_momentum else 0.9
        if self.name == "adam":
            return optax.adam(rate, decay)
        return optax.adamw(rate, decay, weight_decay=rates.weight_decay, mask=weights.kernel_mask)

    def _share_of_rate(self, step: jax.Array, rates: Rates) -> jax.Array:
        """Rises in a line from 0 to 1 during the warm-up, and then follows the schedule."""
        warmup, share = jnp.asarray(rates.warmup_steps), jnp.ones((), jnp.float32)
        if self.schedule == "cosine":
            progress = (step - warmup) / jnp.maximum(rates.total_steps - warmup, 1)
            share = jnp.asarray(optax.cosine_decay_schedule(1.0, 1)(progress))
        return jnp.where(step < warmup, step / jnp.maximum(warmup, 1), share)


class Own(NamedTuple):
    """A user's optimizer. Random keys in its state are kept as integers, which a host can hold."""

    optimizer: optax.GradientTransformation

    def at(self, step: ArrayLike, rates: Rates) -> optax.GradientTransformation:
        """The same optimizer at every step: it has its own rates, and counts for itself."""
        return optax.GradientTransformation(self._init, self._update)

    def _init(self, params: optax.Params) -> optax.OptState:
        return jax.tree.map(_without_key, self.optimizer.init(params))

    def _update(
        self, gradients: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        state = jax.tree.map(_with_key, state, self.optimizer.init(params))
        updates, state = self.optimizer.update(gradients, state, params)
        return updates, jax.tree.map(_without_key, state)


def optimizer_for(config: ConfigDict, total_steps: int) -> BuiltIn | Own:
    """What `config.optimizer` stands for: a name, an optax optimizer, or a function for one."""
    optimizer = config.optimizer
    if isinstance(optimizer, str):
        return BuiltIn(optimizer, config.schedule, config.momentum > 0)
    if not hasattr(optimizer, "update"):
        check_signature(optimizer, "optimizer", "config", "total_steps")
        optimizer = optimizer(config, total_steps)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(
            "optimizer must be a name, an optax optimizer, or a function (config, total_steps)"
            f" that returns one; it gives a {type(optimizer).__name__}"
        )
    return Own(optimizer)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _without_key(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _with_key(leaf: jax.Array, like: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like)) if _is_key(like) else leaf
