"""A Lipschitz constant for the gap between each pair of classes, and the margins that follow.

`docs/lipschitz.md` has the argument.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.classification import MARGIN_LIPSCHITZ, LogitShape, margins
from lipmargin.network.graph import Network
from lipmargin.network.layers import TrainedLayer
from lipmargin.network.measurement import Measurement
from lipmargin.network.model import Model
from lipmargin.network.weights import Weights
from lipmargin.numerics import scaling
from lipmargin.operators.linear import Linear
from lipmargin.tracing.program import Op

_LEAST_SQUARE = 1e-20
"""Is added to each squared distance, in case it has underflowed."""


class ClassPairs(NamedTuple):
    """The pairs' constants, as shares of the `sqrt(2) * Lipschitz` that holds for all. A pytree.

    Attributes:
        points: Any number of `(classes, size)` arrays. In each, the distance between two classes'
            rows is a valid share for that pair.
    """

    points: tuple[jax.Array | np.ndarray, ...]


def _keeps_classes_apart(model: Model, op: Op, place: int, axis: int) -> bool:
    """Whether an operation's linear part is the same for each position along an operand's axis."""
    if op.name in ("mul", "div"):
        factor = op.inputs[1 - place]
        is_linear = op.name == "mul" or place == 0
        return is_linear and factor not in model.data and axis not in model.varying_axes(factor)
    is_plain_move = op.record.only_moves and len(op.inputs) == 1
    return is_plain_move or op.name in ("add", "sub", "neg", "reduce_sum")


def _head(network: Network) -> TrainedLayer | None:
    """The last layer, if it is dense, gives all the logits, and has one unit for each class."""
    model = network.model
    if not network.layers or len(model.output.shape) < 2:
        return None
    layer, classes = network.layers[-1], model.output.shape[-1]
    operator, value = layer.operator, layer.output
    is_dense = isinstance(operator, Linear) and not operator.axes and operator.groups == 1
    if not (is_dense and operator.units == classes > 1 and len(layer.unit_axes) == 1):
        return None
    axis: int | None = layer.unit_axes[0]
    while value != model.output and axis is not None:
        op, *others = model.program.consumers[value]
        place, moving = op.inputs.index(value), [x for x in op.inputs if x in model.moving]
        if (
            others
            or moving[1:]
            or op.outputs[1:]
            or not _keeps_classes_apart(model, op, place, axis)
        ):
            return None
        assert op.record.axes is not None
        (value,), axis = op.outputs, op.record.axes(op, place, axis)
        if axis is not None and value.shape[axis] != classes:
            return None
    return layer if axis == len(model.output.shape) - 1 else None


@functools.partial(jax.jit, static_argnums=0)
def _points(network: Network, weights: Weights, upper_ends: jax.Array) -> tuple[jax.Array, ...]:
    if LogitShape.of(network.model.output.shape).outputs == 1:
        # A single logit is the gap itself, so it needs no factor of sqrt(2).
        return (jnp.array([[0], [1 / MARGIN_LIPSCHITZ]], jnp.float32),)
    if (head := _head(network)) is None:
        return ()
    # The head's norm is one factor of the product. For a pair, the rows' distance takes its place.
    rows = head.kernel(network.model.evaluation(weights)).T
    centred = rows - rows.mean(axis=0, keepdims=True)
    return (centred / (MARGIN_LIPSCHITZ * upper_ends[len(network.layers) - 1]),)


def class_pairs(network: Network, weights: Weights, measurement: Measurement) -> ClassPairs:
    """The pairs' constants, as shares of those that `measurement.log_lipschitz` gives."""
    return ClassPairs(_points(network, weights, jnp.asarray(measurement.upper_ends, jnp.float32)))


def _distances(points: jax.Array, labels: jax.Array) -> jax.Array:
    """From each label's row to all rows, rounded up. Memory grows with labels times classes."""
    squares = jnp.sum(jnp.square(points), axis=1)
    own = jnp.take(points, labels, axis=0, mode="clip")
    sums = jnp.take(squares, labels, mode="clip")[:, None] + squares[None]
    products = jnp.inner(own, points, precision="highest")
    slack = scaling.rounding_allowance(points.shape[1])
    return jnp.sqrt((1 + slack) * sums - 2 * products + _LEAST_SQUARE)


@jax.jit
def pair_margins(pairs: ClassPairs, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Margins in which each gap is divided by its pair's share of the constant.

    `certified_radii(pair_margins, log_lipschitz)` then gives the radii, even for a single logit.

    Args:
        pairs: From `class_pairs`, or from `tighten` for the constant that it gives.
        logits: Shape `(..., classes)`, or `(..., 1)` or `(...)` for a single logit.
        labels: Class indices, of shape `(...)`.

    Returns:
        Shape `(...)`. Where the plain margin is positive it is at least that, and elsewhere equal.
    """
    logits, shape = logits.reshape(labels.size, -1).astype(jnp.float32), labels.shape
    labels = labels.ravel()
    if logits.shape[1] == 1:
        logits = jnp.concatenate([jnp.zeros_like(logits), logits], axis=1)
    shares = jnp.ones_like(logits)
    for points in pairs.points:
        shares = jnp.fmin(shares, _distances(jnp.asarray(points), labels))  # It passes over NaN.
    is_own = labels[:, None] == jnp.arange(logits.shape[1], dtype=labels.dtype)[None]
    gaps = jnp.sum(jnp.where(is_own, logits, 0), axis=1, keepdims=True) - logits
    scaled = jnp.min(jnp.where(is_own, jnp.inf, gaps / shares), axis=1)
    plain = margins(logits, labels)
    return jnp.where(plain > 0, scaled, plain).reshape(shape)
