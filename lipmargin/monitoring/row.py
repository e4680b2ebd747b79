"""One update of a monitor, compiled: from the weights and a batch to the next state and a row."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from lipmargin.bounds import rows, theorem
from lipmargin.classification import LogitShape
from lipmargin.monitoring import tracking
from lipmargin.monitoring.margins import BatchOutputs, margin_entries
from lipmargin.monitoring.tracking import MonitorState
from lipmargin.network.graph import Network
from lipmargin.network.measurement import Totals
from lipmargin.network.weights import Weights

Row = dict[str, jax.Array]
"""Float32 scalars by name."""


class RowSettings(NamedTuple):
    """The arguments of `monitor` that decide which code runs."""

    delta: float
    steps: int
    axis_name: Hashable | None


class RowScalars(NamedTuple):
    """The arguments of `monitor` that only go into formulas, and may be traced."""

    n: ArrayLike | None
    data_norm: ArrayLike | None
    gamma: ArrayLike | None


@functools.partial(jax.jit, static_argnums=(0, 1))
def observe(
    network: Network,
    settings: RowSettings,
    scalars: RowScalars,
    state: MonitorState,
    weights: Weights,
    batch: BatchOutputs | None,
) -> tuple[MonitorState, Row]:
    """The next state, and every entry that the arguments and the model allow."""
    state, layers, totals = tracking.estimate(network, weights, state, settings.steps)
    # The spectral norms go on with those of the frozen layers, which have no names.
    spectral = dict(zip(network.names, layers.spectral.lower, strict=False))
    row = rows.layer_entries(spectral, dict(zip(network.names, layers.group, strict=True)))
    if batch is not None:
        row |= margin_entries(network.model, batch, scalars.gamma, settings.axis_name)
    if totals is not None:
        row |= _total_entries(network, weights, totals, row, scalars, settings.delta)
    return state, {name: jnp.asarray(value, jnp.float32) for name, value in row.items()}


def _total_entries(
    network: Network,
    weights: Weights,
    totals: Totals,
    row: rows.Row,
    scalars: RowScalars,
    delta: float,
) -> rows.Row:
    """The entries that need a Lipschitz constant, given the `row` of those that do not."""
    n, data_norm, gamma = scalars.n, scalars.data_norm, row.get("gamma")
    entries = rows.joint_entries(
        totals.lipschitz,
        totals.complexity,
        median=row.get(rows.MEDIAN_MARGIN),
        gamma=gamma,
        n=n,
        data_norm=data_norm,
    )
    entries["log_lipschitz_estimate"] = totals.lipschitz
    entries["log_complexity_estimate"] = totals.complexity
    if gamma is None or n is None or data_norm is None or network.outside_theorem:
        return entries
    entries["bound_estimate"] = theorem.estimate(
        network,
        totals,
        ramp_loss=jnp.asarray(row["ramp_loss"]),
        gamma=jnp.asarray(gamma),
        n=jnp.asarray(n),
        data_norm=jnp.asarray(data_norm),
        delta=delta,
        # The state holds the reference's layers alone, so every other number is paid for in full.
        loose_bits=sum(network.loose_bits(weights, None).values()),
        margin_lipschitz=LogitShape.of(network.model.output.shape).margin_lipschitz,
    )
    return entries
