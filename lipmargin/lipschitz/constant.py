"""`lipschitz_constant`, and the same upper end with its pairs of classes for a tight report."""

import functools
import math
import numbers
import warnings

import jax
import numpy as np

from lipmargin.classification import MARGIN_LIPSCHITZ, SAMPLE_SIZE, LogitShape, to_numpy
from lipmargin.lipschitz import linearization, local, upper
from lipmargin.lipschitz.pairs import ClassPairs, class_pairs
from lipmargin.network.building import read_network
from lipmargin.network.graph import Network
from lipmargin.network.measurement import Measurement, measure_network
from lipmargin.network.reading import ApplyFn
from lipmargin.network.weights import PyTree, Weights
from lipmargin.norms import intervals
from lipmargin.norms.intervals import Interval

# Each interval needs start vectors that its operator does not depend on. The weights may depend on
# those of `measure`, through a penalty, and the scaled operators on those of the layers.
_LAYERS_STREAM, _LOGITS_STREAM, _PAIRS_STREAM = 10, 11, 12
_LAYERS_RTOL = 1e-3
_MOST_WHITENING = 30
"""Whitening magnifies the rounding of the logits by up to this much."""


def _log_upper_end(
    network: Network,
    weights: Weights,
    measurement: Measurement,
    steps: int,
    key: jax.Array | None,
    delta: float,
) -> float:
    """The smaller of the product of norms and the scaled norm's constant."""
    log_product = float(measurement.log_lipschitz)
    if not (math.isfinite(log_product) and steps):
        return log_product
    relaxed = linearization.relax(network, weights, measurement.totals.gains)
    starts = functools.partial(intervals.gaussians, key, stream=_LOGITS_STREAM)
    return min(log_product, upper.log_upper_end(*relaxed, steps, starts, delta))


def tighten(
    network: Network,
    weights: Weights,
    measurement: Measurement,
    *,
    key: jax.Array | None = None,
    delta: float,
) -> tuple[float, ClassPairs]:
    """ln of the upper end of `lipschitz_constant`, and the pairs' constants that go with it.

    Args:
        network: A network with a Lipschitz constant.
        weights: Its arrays.
        measurement: Its norms.
        key: Draws the start vectors.
        delta: The chance that a result is too low although the measurement's intervals hold.
    """
    log_upper = _log_upper_end(network, weights, measurement, local.STEPS, key, delta / 2)
    log_saved = float(measurement.log_lipschitz) - log_upper
    pairs = class_pairs(network, weights, measurement)
    has_one_logit = LogitShape.of(network.model.output.shape).outputs == 1
    if has_one_logit or not (pairs.points and log_saved > 0):
        return log_upper, pairs

    # A second search, for the logits in coordinates that undo the last layer's own stretching.
    rows = np.asarray(pairs.points[0], float)
    basis, stretches, _ = np.linalg.svd(rows, full_matrices=False)
    stretches = np.maximum(stretches / (stretches[0] or 1), 1 / _MOST_WHITENING)
    readout = (basis / stretches).astype(np.float32)
    relaxed = linearization.relax(network, weights, measurement.totals.gains, readout)
    starts = functools.partial(intervals.gaussians, key, stream=_PAIRS_STREAM)
    log_whitened = upper.log_upper_end(*relaxed, local.STEPS, starts, delta / 2)
    with np.errstate(all="ignore"):
        whitened = basis * stretches * np.exp(log_whitened - log_upper) / MARGIN_LIPSCHITZ
        points = (rows * np.exp(log_saved)).astype(np.float32), whitened.astype(np.float32)
    return log_upper, ClassPairs(points)


def _starting_examples(inputs: PyTree) -> PyTree:
    """An even spread of the inputs, as NumPy arrays."""
    leaves, structure = jax.tree.flatten(inputs)
    leaves = [to_numpy(leaf) for leaf in leaves]
    if not all(np.can_cast(leaf.dtype, np.float64, "same_kind") for leaf in leaves):
        raise ValueError("The inputs must be arrays of real numbers: the search starts from them.")
    counts = {len(leaf) if leaf.ndim else 0 for leaf in leaves}
    if len(counts) != 1 or not (count := counts.pop()):
        raise ValueError(
            "The inputs must hold at least one example, on a leading axis that all their arrays "
            f"share, but have shapes {[leaf.shape for leaf in leaves]}."
        )
    rows = np.linspace(0, count - 1, min(count, SAMPLE_SIZE)).astype(int)
    leaves = [leaf[rows].astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves]
    if not all(np.isfinite(leaf).all() for leaf in leaves):
        raise ValueError("The inputs hold NaN or infinity.")
    return jax.tree.unflatten(structure, leaves)


def lipschitz_constant(
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree,
    *,
    steps: int = local.STEPS,
    key: jax.Array | None = None,
    delta: float = 1e-6,
) -> Interval:
    """An interval around a model's Lipschitz constant, in l2, from one example to its logits.

    The lower end is a slope that the model attains. The upper end is proved: it reaches the value
    of the semidefinite program LipSDP without forming a matrix, so it covers convolutions, pooling
    and skips too. It is never above the product of norms that `measure` gives.

    This is a search on the host, and does not work under `jit`. A long one shows its progress.

    Args:
        apply_fn: `apply_fn(params, batch)` returns logits, in inference mode, as in `measure`.
        params: Any pytree, batch statistics included.
        inputs: An array of shape `(n, ...)`, or a pytree of them. The search from below starts at
            up to 128 of these examples. The upper end holds for all inputs of their shape. Only
            where a gate or attention reads raw embeddings must those stay near their table.
        steps: The most steps of each search. Both ends are valid after any number.
        key: Draws the start vectors. By default they are one fixed draw.
        delta: The chance, over `key`, that a given norm's upper end is too low. There is one norm
            for each layer, and one for the whole network.

    Returns:
        An `Interval` of Python floats. Its upper end is infinite if no constant is known, and
        `measure(...).obstacle` then says why. It is infinite too, with a warning, if the lower
        end refutes a declared constant, and NaN if the weights hold NaN.

    Raises:
        ValueError: If `steps` or `delta` is out of range, if the inputs are empty or not finite, or
            if `measure` would refuse the model.

    References:
        Fazlyab, Robey, Hassani, Morari and Pappas, Efficient and accurate estimation of Lipschitz
        constants for deep neural networks, NeurIPS 2019.

    Here the product of norms is 4, and the constant is 2:

    >>> import jax.numpy as jnp
    >>> kernels = [jnp.diag(jnp.array([2.0, 1.0])), jnp.diag(jnp.array([1.0, 2.0]))]
    >>> model = lambda kernels, x: jax.nn.relu(x @ kernels[0]) @ kernels[1]
    >>> [round(end, 2) for end in lipschitz_constant(model, kernels, jnp.ones((1, 2)))]
    [2.0, 2.0]
    """
    if not (isinstance(steps, numbers.Integral) and steps >= 0):
        raise ValueError(f"steps must be a whole number, 0 or more, but is {steps!r}.")
    intervals.check_tolerances(_LAYERS_RTOL, delta)
    examples = _starting_examples(inputs)
    network, weights = read_network(apply_fn, params, inputs)
    lower = local.lower_end(network, weights, jax.tree.leaves(examples), steps, key)
    if network.obstacle:
        return Interval(lower, math.inf)
    starts = functools.partial(intervals.gaussians, key, stream=_LAYERS_STREAM)
    measurement = measure_network(network, weights, None, starts, _LAYERS_RTOL, delta)
    with np.errstate(over="ignore"):
        upper_end = float(np.exp(_log_upper_end(network, weights, measurement, steps, key, delta)))
    if lower > upper_end:
        warnings.warn(
            f"The model attains a slope of {lower:.6g}, above its upper end of {upper_end:.6g}, so "
            "that is withdrawn. Check the constants that were given to declare_lipschitz.",
            stacklevel=2,
        )
        upper_end = math.inf
    return Interval(lower, upper_end)
