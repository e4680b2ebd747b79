"""`analyze`: from a model and its data to a `Report`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from lipmargin.analysis import passes, summaries
from lipmargin.analysis.report import Report
from lipmargin.bounds import catalog
from lipmargin.bounds.statistics import Missing, Statistics
from lipmargin.classification import Examples
from lipmargin.network.graph import read_network
from lipmargin.network.measurement import measure_network
from lipmargin.norms import intervals

_LAYER_DELTA = 1e-6
_OWN_STREAM = 1  # Weights trained with `measure` in their loss depend on its start vectors.


def analyze(
    apply_fn: Callable,
    params: Any,
    inputs: Any,
    labels: Any = None,
    *,
    mask: Any = None,
    test: Any = None,
    reference: Any = None,
    delta: float = 0.01,
    rounding: bool = True,
    fitted_bits: float = 0,
    input_scale: ArrayLike = 1.0,
    key: jax.Array | None = None,
    rtol: float = 1e-3,
    batch_size: int | None = None,
) -> Report:
    """A trained model's norms, margins, certified radii and generalization bounds."""
    train = Examples(
        inputs if labels is None else (inputs, labels) if mask is None else (inputs, labels, mask)
    )
    held_out = None if test is None else Examples(test)
    size = batch_size or min(max(2**18 // math.prod(train.example.shape[1:]), 8), 512)
    size = -(-size // jax.local_device_count()) * jax.local_device_count()

    def read(examples: Examples) -> Any:
        x = examples.example
        return read_network(
            apply_fn, params, jax.ShapeDtypeStruct((max(size, 2), *x.shape[1:]), x.dtype)
        )

    network, weights = read(train)
    stream = passes.stream_for(network, train, batch_size)
    layer_delta = _layer_delta(delta, len(network.layers))
    randomness = functools.partial(intervals.gaussians, key, stream=_OWN_STREAM)
    measurement = measure_network(network, weights, reference, randomness, rtol, layer_delta)
    predictions, _ = passes.predict(network, weights, stream)
    tested = None
    if held_out:
        test_network, test_weights = read(held_out)
        test_stream = passes.stream_for(test_network, held_out, batch_size)
        tested = passes.predict(test_network, test_weights, test_stream)[0]
    measurement = jax.tree.map(lambda x: x.astype(float), jax.device_get(measurement))
    log_lipschitz = math.inf if network.obstacle else float(measurement.log_lipschitz)
    log_complexity = math.inf if network.obstacle else float(measurement.log_complexity)
    data, scale = predictions.data_norms(), float(np.min(input_scale))
    is_plain = scale == 1 and stream.logits.outputs > 1
    with np.errstate(all="ignore"):
        statistics = Statistics(
            train=predictions.labelled_margins(),
            test=tested and tested.labelled_margins(),
            classes=stream.logits.classes,
            data=data,
            log_lipschitz=log_lipschitz,
            log_complexity=log_complexity,
            names=summaries.part_names(network),
            cover=summaries.cover(network, measurement, data, stream.logits, fitted_bits),
            chain=summaries.chain(network, measurement, data, fitted_bits),
            rounding=Missing(""),
            delta=delta,
            sample_delta=delta - len(network.layers) * layer_delta,
        )
        bounds, missing = catalog.compute_all(statistics)
        return Report(
            layers=jax.tree.map(float, measurement.layers),
            log_lipschitz=log_lipschitz,
            log_complexity=log_complexity,
            data_norm=data.frobenius,
            delta=delta,
            margins=statistics.train.values,
            test_margins=statistics.test and statistics.test.values,
            bounds=bounds,
            missing=missing,
            earlier_bounds=summaries.leading_terms(network, weights, measurement, data),
            obstacle=network.obstacle,
            classes=stream.logits.classes,
            pair_radii=None if is_plain else scale * predictions.radii(log_lipschitz),
            test_pair_radii=None if is_plain else tested and scale * tested.radii(log_lipschitz),
            input_scale=scale,
            loose_bits={"fitted preprocessing": fitted_bits} if fitted_bits else {},
        )


def _layer_delta(delta: float, depth: int) -> float:
    least = 2 * depth * intervals.SMALLEST_DELTA
    if not least <= delta < 1:
        raise ValueError(f"With {depth} layers, delta must be in [{least:g}, 1), but is {delta}.")
    return max(min(_LAYER_DELTA, delta / depth / 2), intervals.SMALLEST_DELTA)
