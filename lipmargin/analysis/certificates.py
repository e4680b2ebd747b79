"""A model that is ready for a pass over the data: read, on this process's devices, and measured."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from lipmargin.analysis.passes import Predictions
from lipmargin.classification import Examples, to_numpy
from lipmargin.lipschitz import constant
from lipmargin.lipschitz.pairs import ClassPairs, class_pairs
from lipmargin.network.building import read_network
from lipmargin.network.graph import Network
from lipmargin.network.measurement import Measurement, measure_network
from lipmargin.network.reading import ApplyFn, batch_like
from lipmargin.network.weights import PyTree, Weights, is_array
from lipmargin.norms import intervals
from lipmargin.tables import from_log

_LAYER_DELTA = 1e-6
_OWN_STREAM = 1  # Weights trained with `measure` in their loss depend on its start vectors.


class Settings(NamedTuple):
    """The arguments of `analyze` that say how to measure a network."""

    delta: float
    tight: bool
    key: jax.Array | None
    rtol: float


@dataclasses.dataclass(frozen=True)
class Certificate:
    """A network, and the constants that turn its margins into radii.

    Attributes:
        network: The network.
        weights: Its arrays.
        measurement: Its norms.
        layer_delta: The chance that one of the measurement's intervals fails.
        log_lipschitz: ln of the best Lipschitz constant at hand, or infinity.
        pairs: The constants for each pair of classes, as shares of that one.
        refutation: If the model was seen to be steeper than its constant, a sentence that says so.
    """

    network: Network
    weights: Weights
    measurement: Measurement
    layer_delta: float
    log_lipschitz: float
    pairs: ClassPairs
    refutation: str | None = None

    @property
    def obstacle(self) -> str | None:
        """Why there is no Lipschitz constant, if there is none."""
        return self.refutation or self.network.obstacle

    def checked_against(self, log_slope: float) -> "Certificate":
        """This certificate, without its constant if the model attains a greater slope."""
        if not log_slope > self.log_lipschitz:
            return self
        refutation = (
            f"The model attains a slope of {from_log(log_slope)}, above its upper end of "
            f"{from_log(self.log_lipschitz)}, so that is withdrawn. Check the constants that were "
            "given to declare_lipschitz."
        )
        return dataclasses.replace(self, log_lipschitz=math.inf, refutation=refutation)

    def sample_delta(self, delta: float) -> float:
        """What the measurement's intervals leave of a bound's `delta`."""
        return delta - self.network.measured * self.layer_delta

    def radii(self, predictions: Predictions, scale: float) -> np.ndarray:
        """The certified radius of each labelled prediction, if a unit of input is `scale` long."""
        if self.obstacle:
            return np.zeros(len(predictions.pair_margins))
        radii = predictions.radii(self.log_lipschitz)
        with np.errstate(over="ignore"):
            np.minimum(radii, np.exp(float(self.measurement.totals.log_max_radius)), out=radii)
        radii *= scale
        return radii


def read(
    apply_fn: ApplyFn, params: PyTree, examples: Examples, batch_size: int | None
) -> tuple[Network, Weights]:
    """Reads the model for inputs like these, under whatever mesh the caller has set."""
    # A model that shards its batch needs one that its mesh divides.
    size = max(batch_size, 2) if batch_size else 2 * jax.device_count()
    return read_network(apply_fn, params, batch_like(examples.example, size))


def on_one_device(tree: PyTree) -> PyTree:
    """The tree with its arrays on one of this process's devices, free of any mesh."""

    def moved(leaf: jax.Array) -> jax.Array:
        has_mesh = isinstance(leaf, jax.Array) and hasattr(leaf.sharding, "mesh")
        return jax.device_put(to_numpy(leaf) if has_mesh else leaf)

    return jax.tree.map(lambda leaf: moved(leaf) if is_array(leaf) else leaf, tree)


def certify(
    network: Network, weights: Weights, reference: PyTree, settings: Settings
) -> Certificate:
    """Measures a network, and with `tight` searches for a smaller Lipschitz constant."""
    weights, layer_delta = on_one_device(weights), _layer_delta(settings.delta, network.measured)
    randomness = functools.partial(intervals.gaussians, settings.key, stream=_OWN_STREAM)
    measurement = measure_network(
        network, weights, reference, randomness, settings.rtol, layer_delta
    )
    if network.obstacle:
        log_lipschitz, pairs = math.inf, ClassPairs(())
    elif settings.tight:
        log_lipschitz, pairs = constant.tighten(
            network, weights, measurement, key=settings.key, delta=2 * layer_delta
        )
    else:
        log_lipschitz = float(measurement.log_lipschitz)
        pairs = class_pairs(network, weights, measurement)
    return Certificate(network, weights, measurement, layer_delta, log_lipschitz, pairs)


def _layer_delta(delta: float, count: int) -> float:
    """The chance that one interval fails. All `count` of them use at most half of `delta`."""
    count = max(count, 1)
    least = 2 * count * intervals.SMALLEST_DELTA
    if not least <= delta < 1:
        raise ValueError(f"With {count} layers, delta must be in [{least:g}, 1), but is {delta}.")
    return max(min(_LAYER_DELTA, delta / count / 2), intervals.SMALLEST_DELTA)
