"""A model near a few examples, as the searches from below see it: outputs and gradients.

The searches themselves run in NumPy, so all of them together compile the model just once.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from lipmargin.classification import PADDING, LogitShape
from lipmargin.lipschitz.contest import Contest
from lipmargin.network.model import Model
from lipmargin.network.weights import Weights
from lipmargin.numerics import backend

_ROWS, _FEW_ROWS = 16, 8
_LARGE_EXAMPLE = 2**17


def lengths(rows: np.ndarray) -> np.ndarray:
    """Each row's l2 norm, as a float64 column."""
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=float))[:, None]


@np.errstate(all="ignore")
def unit(rows: np.ndarray, otherwise: ArrayLike = 0) -> np.ndarray:
    """Each row's direction in float32, and `otherwise` where it has none."""
    norms = lengths(rows)
    return np.where(np.isfinite(norms) & (norms > 0), rows / norms, otherwise).astype(np.float32)


def rows_for(model: Model) -> int:
    """How many examples a probe holds: an even number, and a multiple of the batch size."""
    entries = sum(value.size for value in (*model.sources, model.output)) // model.batch_size
    wanted, multiple = (
        _FEW_ROWS if entries > _LARGE_EXAMPLE else _ROWS,
        math.lcm(model.batch_size, 2),
    )
    return math.ceil(wanted / multiple) * multiple


def _without_stops(model: Model) -> Model:
    """`stop_gradient`, as around a frozen backbone, would hide slopes that the model has."""
    ops = [
        dataclasses.replace(op, function=lambda x: [x]) if op.name == "stop_gradient" else op
        for op in model.program.ops
    ]
    return dataclasses.replace(model, program=model.program.with_ops(ops))


def _widths(model: Model) -> list[int]:
    """How many entries of each source belong to one example."""
    return [source.size // model.batch_size for source in model.sources]


@functools.partial(jax.jit, static_argnums=0)
def _points(model: Model, weights: Weights, leaves: Sequence[jax.Array]) -> jax.Array:
    sources = zip(model.values(weights, leaves, model.sources), _widths(model), strict=True)
    parts = [rows[:, :width].astype(jnp.float32) for rows, width in sources]
    return jnp.concatenate([jnp.zeros((len(leaves[0]), 0), jnp.float32), *parts], axis=1)


@functools.partial(backend.jit_without_tuning, static_argnums=0)
def _outputs_and_gradients(
    model: Model,
    weights: Weights,
    leaves: Sequence[jax.Array],
    shifts: jax.Array,
    cotangents: jax.Array,
    labels: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The gradients are of the products with `cotangents`, plus the least gaps of any labels."""

    def outputs(parts: list[jax.Array]) -> jax.Array:
        logits = _without_stops(model).logits(weights, leaves, parts)
        return logits.reshape(len(shifts), -1).astype(jnp.float32)

    parts = list(jax.lax.split(shifts, _widths(model), axis=1)) if model.sources else []
    try:
        values, pull_back = jax.vjp(outputs, parts)
        # Choosing the rivals here saves a second call, and a second compilation too.
        contest = Contest(LogitShape.of(model.output.shape).outputs, labels)
        cotangents += contest.cotangents(contest.gaps(values).argmin(axis=1))
        return values, jnp.concatenate([shifts[:, :0], *pull_back(cotangents)[0]], axis=1)
    except (ValueError, NotImplementedError):  # It has no derivative, as a `while_loop` has none.
        return outputs(parts), jnp.full_like(shifts, np.nan)
    except TypeError:  # It also does integer arithmetic on its input, which therefore cannot move.
        return outputs([]), jnp.full_like(shifts, np.nan)


class Probe:
    """A model around `rows_for(model)` examples, whose tokens, lengths and masks are held fixed.

    A point is a row with all the entries of the model's sources.

    Attributes:
        points: `(rows, entries)`, the examples' own points.
        rows: The number of examples.
        logits_per_position: The number of logits at each position.
        output_size: The number of logits of one example.
    """

    def __init__(self, model: Model, weights: Weights, leaves: Sequence[np.ndarray]) -> None:
        self._model, self._weights, self._leaves = model, weights, leaves
        self.points = np.asarray(_points(model, weights, leaves))
        self.rows = len(self.points)
        self.logits_per_position = LogitShape.of(model.output.shape).outputs
        self.output_size = model.output.size // model.batch_size

    @property
    def scale(self) -> float:
        """The length of a typical point. Inputs of zeros are taken to have entries of size 1."""
        typical = math.sqrt(np.mean(lengths(self.points) ** 2))
        return typical or math.sqrt(self.points.shape[1])

    def of(self, rows: np.ndarray) -> "Probe":
        """The probe for another choice among these examples."""
        return Probe(self._model, self._weights, [leaf[rows] for leaf in self._leaves])

    def __call__(self, points: np.ndarray, cotangents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat logits at these points, and the gradients of their products with `cotangents`.

        The gradients are NaN if JAX cannot differentiate the model.
        """
        no_labels = np.full((self.rows, self.output_size // self.logits_per_position), PADDING)
        return self._evaluate(points, cotangents, no_labels)

    def of_least_gaps(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat logits at the examples, and the gradient of each one's least margin."""
        no_cotangents = np.zeros((self.rows, self.output_size), np.float32)
        return self._evaluate(self.points, no_cotangents, labels.reshape(self.rows, -1))

    def _evaluate(
        self, points: np.ndarray, cotangents: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        arguments = self._leaves, points - self.points, cotangents, labels.astype(np.int32)
        return jax.device_get(_outputs_and_gradients(self._model, self._weights, *arguments))

    def outputs(self, points: np.ndarray) -> np.ndarray:
        """The flat logits at these points."""
        return self(points, np.zeros((self.rows, self.output_size), np.float32))[0]
