"""The entries of a monitor's row that come from one batch's logits and labels."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from lipmargin import classification
from lipmargin.bounds import rows
from lipmargin.network.model import Model
from lipmargin.network.weights import replicated


class BatchOutputs(NamedTuple):
    """The arguments of `update` that describe a batch."""

    outputs: jax.Array
    labels: jax.Array
    mask: jax.Array | None


def margin_entries(
    model: Model, batch: BatchOutputs, gamma: ArrayLike | None, axis_name: Hashable | None
) -> rows.Row:
    """`error`, the margins' quantiles, `gamma` and `ramp_loss`, as a `Report` would count them.

    Args:
        model: The model that gave the outputs.
        batch: The outputs, labels and mask.
        gamma: The ramp loss's margin, or `None` for the median margin.
        axis_name: The mapped axis that the batch is split over, if there is one.

    Raises:
        ValueError: If the labels or the mask do not fit the outputs.
    """
    # Sorting needs the margins whole. The logits, which may be large, stay where they are.
    labels = replicated(batch.labels)
    margins = replicated(classification.margins(model.to_logits(batch.outputs), labels))
    margins = jnp.atleast_1d(margins).astype(jnp.float32)
    counts = _unmasked(batch.mask, margins.shape)
    if classification.LogitShape.of(model.output.shape).positions:
        counts &= _has_label(labels, margins.shape)
        # The bounds count examples, and an example's loss is the mean over its tokens.
        token_axes = tuple(range(1, margins.ndim))
        tokens = jnp.sum(counts, token_axes, jnp.float32, keepdims=True)
        weights = jnp.where(counts, 1 / tokens, 0)
    else:
        weights = counts.astype(jnp.float32)

    margins, weights = margins.ravel(), weights.ravel()
    if axis_name is not None:
        margins, weights = (_from_all_devices(x, axis_name) for x in (margins, weights))
    counts = weights > 0
    row = {"error": jnp.mean(classification.ramp_loss(margins, 0.0), where=counts)}
    quantiles = rows.margin_entries(margins, counts)
    gamma = quantiles[rows.MEDIAN_MARGIN] if gamma is None else jnp.float32(gamma)
    losses = weights * classification.ramp_loss(margins, gamma)
    ramp_loss = jnp.sum(losses, where=counts) / jnp.sum(weights)
    return {**row, **quantiles, "gamma": gamma, "ramp_loss": ramp_loss}


def _unmasked(mask: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    """Booleans of the margins' shape, from a mask for each margin or for each example."""
    if mask is None:
        return jnp.ones(shape, bool)
    if mask.shape not in (shape, (*shape, 1), shape[:1]):
        raise ValueError(
            f"The mask needs an entry for each margin, {shape}, or for each example, but has shape "
            f"{mask.shape}."
        )
    aligned = replicated(mask).reshape((*mask.shape, *(1,) * len(shape))[: len(shape)])
    return jnp.broadcast_to(aligned != 0, shape)


def _has_label(labels: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Which tokens are no padding. Padding has a negative label, or a one-hot row of zeros."""
    by_token = labels.reshape(*shape, -1).astype(jnp.float32)
    if by_token.shape[-1] > 1:
        return jnp.any(by_token != 0, axis=-1)
    return ~(by_token[..., 0] < 0)  # A label of NaN is a mistake, and must show.


def _from_all_devices(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """`all_gather`, as a sum: unlike the former, that is known to be the same on every device."""
    is_own_slot = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    return lax.psum(jnp.where(is_own_slot[:, None], x[None], 0), axis_name).ravel()
