"""The pass over a data set that gives each example's margin, radius and size."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin import classification
from lipmargin.bounds.statistics import DataNorms, Margins
from lipmargin.classification import Examples, LogitShape, PerExample, Stream
from lipmargin.lipschitz.pairs import ClassPairs, pair_margins
from lipmargin.network.graph import Network
from lipmargin.network.weights import Weights
from lipmargin.numerics import scaling

Array: TypeAlias = np.ndarray | jax.Array

_LOGIT_ROUNDING = 2.0**-20
"""The relative error allowed for a float32 logit."""

_WIDTH_DISCOUNT = 16
"""A batch is sized for its inputs, unless a hidden value is over this many times as large."""


class BatchResults(NamedTuple):
    """What is computed for one batch. The first five are shaped like its labels, `(n, *tokens)`.

    Attributes:
        is_labelled: False for padding.
        margins: Of the real-valued function.
        pair_margins: Margins rescaled for each pair of classes, for the radii.
        logit_sizes: The size of the label's logit, which sets how finely a margin is computed.
        margins_as_run: In the model's own dtypes, or None if that is no different.
        lengths: Each input's l2 norm, `(n,)`.
        peaks: Each input's largest entry in absolute value, `(n,)`.
    """

    is_labelled: Array
    margins: Array
    pair_margins: Array
    logit_sizes: Array
    margins_as_run: Array | None
    lengths: Array
    peaks: Array


class Predictions(NamedTuple):
    """What a pass keeps of its `BatchResults`.

    Attributes:
        margins: One for each labelled prediction, with their count for each example.
        pair_margins: One for each labelled prediction.
        logit_sizes: One for each labelled prediction.
        margins_as_run: One for each labelled prediction, or None if they are no different.
        is_finite: For each example, whether its input is.
        input_sizes: For each batch, the sum of its inputs' squared lengths, the greatest length
            and the largest entry, `(batches, 3)`.
    """

    margins: Margins
    pair_margins: np.ndarray
    logit_sizes: np.ndarray
    margins_as_run: np.ndarray | None
    is_finite: np.ndarray
    input_sizes: np.ndarray

    @staticmethod
    def of(batch: BatchResults) -> "Predictions":
        """Those of one batch: its padding is dropped, and its inputs' sizes are summed up."""

        def labelled(values: Array) -> np.ndarray:
            return np.asarray(values)[batch.is_labelled]

        lengths, as_run = np.asarray(batch.lengths, float), batch.margins_as_run
        has_tokens = batch.margins.ndim > 1
        counts = np.reshape(batch.is_labelled, (len(lengths), -1)).sum(axis=1)
        return Predictions(
            margins=Margins(labelled(batch.margins), counts if has_tokens else None),
            pair_margins=labelled(batch.pair_margins),
            logit_sizes=labelled(batch.logit_sizes),
            margins_as_run=None if as_run is None else labelled(as_run),
            is_finite=np.isfinite(batch.peaks),
            input_sizes=np.array([[np.sum(lengths**2), lengths.max(), batch.peaks.max()]]),
        )

    def as_run(self) -> Margins:
        """The margins of the model as it runs."""
        if self.margins_as_run is None:
            return self.margins
        return self.margins._replace(values=self.margins_as_run)

    def data_norms(self) -> DataNorms:
        """The sizes of all the inputs."""
        squares, longest, largest = self.input_sizes.T
        frobenius = float(np.sqrt(squares.sum()))
        return DataNorms(self.margins.n, frobenius, float(longest.max()), float(largest.max()))

    @np.errstate(all="ignore")
    def radii(self, log_lipschitz: float) -> np.ndarray:
        """The certified radius of each labelled prediction, in float64.

        On a linear classifier these are the exact distances, so the rounding of a small margin
        would show. Each margin first gives up what float32 may have added to it. A logit that is
        small by cancellation is no finer than a typical one.
        """
        typical = np.median(np.nan_to_num(self.logit_sizes), overwrite_input=True)
        radii = np.empty(len(self.pair_margins))
        for block in classification.blocks(len(radii)):
            margins, pair_margins, sizes = (
                values[block].astype(float)
                for values in (self.margins.values, self.pair_margins, self.logit_sizes)
            )
            sure_share = 1 - _LOGIT_ROUNDING * np.maximum(sizes, typical) / margins
            sure = np.where(margins > 0, pair_margins * sure_share, margins)
            radii[block] = classification.certified_radii(sure, log_lipschitz)
        return radii


def stream_for(network: Network, examples: Examples, batch_size: int | None) -> Stream:
    """The examples in batches that suit this network."""
    model = network.model
    return Stream(
        examples,
        LogitShape.of(model.output.shape),
        batch_size,
        multiple=model.batch_size * jax.local_device_count(),
        entries=network.width // _WIDTH_DISCOUNT,
    )


def predict(
    network: Network,
    weights: Weights,
    pairs: ClassPairs,
    stream: Stream,
    other_jobs: Sequence[PerExample] = (),
) -> tuple[Predictions, list[Any]]:
    """Makes one pass, and returns its `Predictions` and the results of the other jobs in it.

    Raises:
        ValueError: If an input is not finite.
    """
    own_job = PerExample(functools.partial(of_batch, network), weights, pairs, keep=Predictions.of)
    predictions, *others = stream.map(own_job, *other_jobs)
    if (bad := np.flatnonzero(~predictions.is_finite)).size:
        raise ValueError(
            f"The inputs hold NaN or infinity in {bad.size} examples, first at index {bad[0]}."
        )
    return predictions, others


@functools.partial(jax.jit, static_argnums=0)
def of_batch(
    network: Network,
    weights: Weights,
    pairs: ClassPairs,
    leaves: list[jax.Array],
    labels: jax.Array,
) -> BatchResults:
    """The results of one batch, as JAX arrays."""
    model = network.model

    def logits_of(as_run: bool) -> jax.Array:
        return model.logits(weights, leaves, as_run=as_run).reshape(*labels.shape, -1)

    def margins_of(logits: jax.Array) -> jax.Array:
        return classification.margins(logits, labels).astype(jnp.float32)

    logits = logits_of(as_run=False)
    own_logits = jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")[..., 0]
    peaks = jnp.zeros(len(labels), jnp.float32)
    for value, leaf in zip(model.inputs, leaves, strict=True):
        if value in model.continuous_inputs:
            peaks = jnp.maximum(peaks, jax.vmap(scaling.peak)(leaf.astype(jnp.float32)))
    return BatchResults(
        is_labelled=labels != classification.PADDING,
        margins=margins_of(logits),
        pair_margins=pair_margins(pairs, logits, labels),
        logit_sizes=jnp.abs(own_logits),
        margins_as_run=margins_of(logits_of(as_run=True)) if model.is_half_precision else None,
        lengths=network.input_norms(leaves),
        peaks=peaks,
    )
