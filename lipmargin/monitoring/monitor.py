"""Estimates of the bound's statistics at every training step, for any optax-style loop."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from lipmargin import classification
from lipmargin.bounds import theorem
from lipmargin.monitoring import tracking
from lipmargin.monitoring.tracking import MonitorState
from lipmargin.network.graph import Network, UnsupportedOperation, read_network
from lipmargin.network.measurement import Measurement, Totals, assemble
from lipmargin.network.reading import batch_like
from lipmargin.network.weights import Skeleton, read_reference, replicated, split

Row = dict[str, jax.Array]


class Monitor(NamedTuple):
    init: Callable[..., MonitorState]
    """`init(params, reference=None)` finds the singular vectors to start from."""
    update: Callable[..., tuple[MonitorState, Row]]
    """`update(state, params, logits=None, labels=None, mask=None)` returns `(state, row)`."""


def _weight_row(found: Measurement) -> Row:
    row = {f"spectral_norm/{name}": layer.spectral.lower for name, layer in found.layers.items()}
    row |= {f"group_norm/{name}": layer.group for name, layer in found.layers.items()}
    if found.obstacle is None:
        row["log_lipschitz_estimate"] = found.log_lipschitz
        row["log_complexity_estimate"] = found.log_complexity
    return row


def _from_all_devices(x: jax.Array, axis_name: Any) -> jax.Array:
    """Unlike `all_gather`, a sum is known to be the same on every device."""
    slots = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    return lax.psum(jnp.where(slots[:, None], x[None], 0), axis_name).ravel()


def _margin_row(margins: jax.Array, real: jax.Array, gamma: float | None) -> Row:
    count = jnp.sum(real)
    ordered = jnp.sort(jnp.where(real, margins, jnp.inf))
    poison = jnp.where(jnp.any(real & jnp.isnan(margins)), jnp.nan, 0)

    def quantile(q: float) -> jax.Array:
        below, fraction = jnp.divmod(q * (count - 1).astype(jnp.float32), 1)
        low = ordered[below.astype(int)]
        high = ordered[jnp.minimum(below.astype(int) + 1, count - 1)]
        return low + fraction * (high - low) + poison

    def mean_loss(gamma: ArrayLike) -> jax.Array:
        return jnp.mean(classification.ramp_loss(margins, gamma), where=real)

    row = {"error": mean_loss(0.0), "margin/p10": quantile(0.1), "margin/median": quantile(0.5)}
    row["gamma"] = row["margin/median"] if gamma is None else jnp.float32(gamma)
    return row | {"ramp_loss": mean_loss(row["gamma"])}


def _joint_row(
    network: Network, totals: Totals, row: Row, n: Any, data_norm: Any, delta: float
) -> Row:
    """What needs more than one of the weights, the margins and the training set's size."""
    joint = {}
    if "gamma" in row:
        log_gamma = jnp.log(jnp.maximum(row["gamma"], 0))
        joint["lipschitz_over_margin"] = jnp.exp(totals.lipschitz - log_gamma)
    if n is not None:
        joint["log_normalizer"] = classification.log_normalizer(totals.complexity, n, data_norm)
    if n is not None and "gamma" in row:
        joint["normalized_margin"] = classification.normalized_margins(
            row["margin/median"], totals.complexity, n, data_norm
        )
        sizes = theorem.log_part_sizes(network, totals, jnp.log(data_norm) - jnp.log(n) / 2)
        terms = theorem.our_terms(network, sizes, delta, row["ramp_loss"], log_gamma, jnp.log(n))
        joint["bound_estimate"] = terms.value
    return joint


def monitor(
    apply_fn: Callable,
    example: Any,
    *,
    n: ArrayLike | None = None,
    data_norm: ArrayLike | None = None,
    gamma: float | None = None,
    delta: float = 0.01,
    steps: int = 3,
    axis_name: Any = None,
) -> Monitor:
    """An `init` and `update` pair that follows a model's norms and margins through training.

    The spectral norms are estimates from below, by Lanczos steps from the last step's vectors, so
    nothing in a row is a bound. `update` takes the logits that its `params` gave, and optionally a
    `mask` of the real examples in a padded batch.

    Args:
      apply_fn: `apply_fn(params, batch)` returns logits, in inference mode.
      example: An array with a leading batch axis. Only its shape and dtype matter.
      n: The number of training examples.
      data_norm: The Frobenius norm of all of them. With `n`, it adds the normalised entries.
      gamma: The ramp loss's margin. By default, each batch's median margin.
      delta: The failure probability in `bound_estimate`.
      steps: Lanczos steps in each update. Take more if you update less often than you train.
      axis_name: Under `pmap` or `shard_map`, the axis that the batch is split over.

    >>> init, update = monitor(lambda w, x: x @ w, jnp.ones((1, 2)))
    >>> kernel = jnp.diag(jnp.array([2.0, 1.0]))
    >>> state, row = update(init(kernel), kernel)
    >>> round(float(row["spectral_norm/params"]), 3)
    2.0
    """
    if (n is None) != (data_norm is None):
        raise ValueError("Give both n and data_norm, or neither.")
    if not (0 < delta < 1 and steps >= 1 and (gamma is None or gamma > 0)):
        raise ValueError(f"Needs 0 < delta < 1, steps >= 1, gamma > 0: {delta}, {steps}, {gamma}.")
    example = batch_like(example)
    n = None if n is None else n * 1.0  # As an integer, it could overflow int32.

    def init(params: Any, reference: Any = None) -> MonitorState:
        network, weights = read_network(apply_fn, params, example)
        if network.obstacle:
            warnings.warn(
                f"Monitoring layers and raw margins only. {network.obstacle}", stacklevel=2
            )
        return tracking.initial_state(network, weights, read_reference(reference, weights))

    @functools.partial(jax.jit, static_argnums=0)
    def step(skeleton: Skeleton, arrays: list, state: MonitorState, batch: tuple) -> tuple:
        network, weights = read_network(apply_fn, skeleton.fill(arrays), example)
        state, layers, totals = tracking.estimate(network, weights, state, steps)
        found = assemble(network, layers, totals)
        row, (logits, labels, mask) = _weight_row(found), batch
        if logits is not None:
            margins = replicated(classification.margins(logits, labels)).ravel()
            real = jnp.ones(margins.shape) if mask is None else replicated(mask).ravel()
            if axis_name is not None:
                margins, real = (_from_all_devices(x, axis_name) for x in (margins, real))
            row |= _margin_row(margins, real != 0, gamma)
        if totals is not None:
            row |= _joint_row(network, totals, row, n, data_norm, delta)
        return state, jax.tree.map(lambda x: x.astype(jnp.float32), row)

    def update(
        state: MonitorState, params: Any, logits: Any = None, labels: Any = None, mask: Any = None
    ) -> tuple[MonitorState, Row]:
        if (logits is None) != (labels is None):
            raise ValueError("Give both logits and labels, or neither.")
        arrays, skeleton = split(params)
        return step(skeleton, arrays, state, (logits, labels, mask))

    return Monitor(init, update)


def complexity_penalty(
    apply_fn: Callable, params: Any, example: Any, state: MonitorState, *, steps: int = 3
) -> tuple[jax.Array, MonitorState]:
    """An estimate of ln R_A to add to any loss, and the state for the next step.

    Its gradient holds the singular vectors fixed. The first `state` is a monitor's `init(params)`.
    A loop that calls `update` inside its loss has the same as `row["log_complexity_estimate"]`.
    """
    network, weights = read_network(apply_fn, params, example)
    state, _, totals = tracking.estimate(network, weights, state, steps)
    if totals is None:
        raise UnsupportedOperation(network.obstacle)
    return totals.complexity, state
