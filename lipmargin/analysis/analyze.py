"""`analyze`: from a model and its training set to a `Report`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from lipmargin.analysis import streaming
from lipmargin.analysis.report import Report
from lipmargin.bounds import covering, earlier, selection, theorem
from lipmargin.network.graph import Network, UnsupportedOperation, read_network
from lipmargin.network.measurement import Measurement, measure_network
from lipmargin.norms import intervals
from lipmargin.numerics import log_space

_LAYER_DELTA = 1e-6
_OWN_STREAM = 1  # Weights trained with `measure` in their loss depend on its start vectors.


def _shares(names: list[str], log_sizes: np.ndarray) -> dict[str, float]:
    shares = dict.fromkeys(names, 0.0)
    for name, share in zip(names, covering.shares_of_eps(log_sizes, 0).tolist(), strict=True):
        shares[name] += share
    return shares


def _paper_bound(
    network: Network, found: Measurement, margins: np.ndarray, log_rms: float, delta: float
) -> selection.Bound | None:
    gains, layers = found.totals.gains, found.layers.values()
    if not network.is_chain or not log_space.is_zero(gains.largest_constant) or len(margins) < 2:
        return None
    chain = theorem.Chain(
        spectral=np.array([layer.spectral.upper for layer in layers]),
        group=np.array([layer.group for layer in layers]),
        log_rho=float(gains.fixed - gains.before[0]),
        width=network.width,
        log_rms=float(log_rms + gains.before[0]),
    )
    terms = functools.partial(theorem.paper_terms, chain, delta)
    shares = _shares(network.names, theorem.log_paper_parts(chain))
    return selection.at_best_gamma(terms, margins, shares)


def _our_bound(
    network: Network, sizes: np.ndarray, margins: np.ndarray, delta: float
) -> selection.Bound:
    shares = _shares([*network.names, *(bias.name for bias in network.biases)], sizes)
    terms = functools.partial(theorem.our_terms, network, sizes, delta)
    return selection.at_best_gamma(terms, margins, shares)


def _layer_delta(delta: float, depth: int) -> float:
    least = 2 * depth * intervals.SMALLEST_DELTA
    if not least <= delta < 1:
        raise ValueError(f"With {depth} layers, delta must be in [{least:g}, 1), but is {delta}.")
    return max(min(_LAYER_DELTA, delta / depth / 2), intervals.SMALLEST_DELTA)


def _stream(data: Any) -> tuple[streaming.Stream, bool]:
    """A pair of arrays or an iterable of such pairs, and whether it is the former."""
    whole = isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[0], "shape")
    return streaming.Stream.of([data] if whole else data), whole


def analyze(
    apply_fn: Callable,
    params: Any,
    inputs: Any,
    labels: Any = None,
    *,
    test: Any = None,
    reference: Any = None,
    delta: float = 0.01,
    key: jax.Array | None = None,
    rtol: float = 1e-3,
    batch_size: int | None = None,
) -> Report:
    """A trained model's norms, margins, certified radii and generalization bounds.

    Args:
      apply_fn: `apply_fn(params, batch)` returns logits, in inference mode.
      params: Any pytree, batch statistics included.
      inputs: The whole training set: an array, or an iterable of `(x, y)` batches of any sizes.
      labels: Class indices, if `inputs` is an array.
      test: A pair of arrays `(x, y)`, or an iterable of them.
      reference: As in `measure`.
      delta: Each bound fails with at most this probability, its norms' intervals included.
      key, rtol: As in `spectral_norm`.
      batch_size: How many examples to compute at once, over all of this process's devices.
    """
    train, whole = _stream(inputs if labels is None else (inputs, labels))
    held_out = None if test is None else _stream(test)[0]
    network, weights = read_network(apply_fn, params, train.example(batch_size, whole))
    if network.obstacle:
        raise UnsupportedOperation(network.obstacle)
    layer_delta = _layer_delta(delta, len(network.layers))
    sample_delta = delta - len(network.layers) * layer_delta

    randomness = functools.partial(intervals.gaussians, key, stream=_OWN_STREAM)
    found = measure_network(network, weights, reference, randomness, rtol, layer_delta)
    margins, data = streaming.margins_and_norms(network.model, weights, train)
    test_margins = held_out and streaming.margins_and_norms(network.model, weights, held_out)[0]
    found = jax.tree.map(lambda x: x.astype(float), jax.device_get(found))

    with np.errstate(all="ignore"):
        log_rms = np.log(data.frobenius / math.sqrt(data.n))
        sizes = theorem.log_part_sizes(network, found.totals, log_rms)
        return Report(
            layers=jax.tree.map(float, found.layers),
            log_lipschitz=float(found.log_lipschitz),
            log_complexity=float(found.log_complexity),
            data_norm=data.frobenius,
            delta=delta,
            margins=margins,
            test_margins=test_margins,
            bound=_our_bound(network, sizes, margins, sample_delta),
            paper_bound=_paper_bound(network, found, margins, log_rms, sample_delta),
            earlier_bounds=earlier.log_leading_terms(network, weights, found, sizes, data),
        )
