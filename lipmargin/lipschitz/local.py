"""What a model does around a sample of its inputs: its slopes, and how near its errors lie."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from lipmargin.lipschitz import attack, lower
from lipmargin.lipschitz.probe import Probe, rows_for
from lipmargin.lipschitz.progress import progress_bar
from lipmargin.network import sizes
from lipmargin.network.graph import Network
from lipmargin.network.weights import Weights

STEPS = 150
"""The default length of each search in `lipschitz_constant`."""

_QUICK_STEPS = 8


class Local(NamedTuple):
    """The results of `explore`.

    Attributes:
        log_lipschitz_lower: ln of a slope that the model attains.
        local_margins: For each example, its margin over the norm of that margin's gradient.
        attack_distances: For each example, the distance to a wrongly classified input: 0 if it is
            one itself, and infinity if none was found. None if there was no attack.
    """

    log_lipschitz_lower: float
    local_margins: np.ndarray
    attack_distances: np.ndarray | None


class _Sample:
    """Some examples of a model's input, taken one probe at a time."""

    def __init__(self, network: Network, weights: Weights, leaves: Sequence[np.ndarray]) -> None:
        self._network, self._leaves = network, [np.asarray(leaf) for leaf in leaves]
        self._weights = jax.device_put(weights)
        self._rows, self.size = rows_for(network.model), len(self._leaves[0])

    def _probe(self, indices: np.ndarray) -> Probe:
        return Probe(self._network.model, self._weights, [leaf[indices] for leaf in self._leaves])

    def _chunks(self) -> Iterator[np.ndarray]:
        """The examples' indices. The last chunk is filled up from the start."""
        for start in range(0, self.size, self._rows):
            yield np.arange(start, start + self._rows) % self.size

    def margins_and_slopes(self, labels: np.ndarray | None) -> np.ndarray:
        parts = [
            attack.margins_and_slopes(self._probe(rows), None if labels is None else labels[rows])
            for rows in self._chunks()
        ]
        return np.concatenate(parts, axis=1)[:, : self.size]

    def attack_distances(self, labels: np.ndarray) -> np.ndarray:
        chunks, parts = list(self._chunks()), []
        with progress_bar("Attack", len(chunks)) as bar:
            for rows in chunks:
                parts.append(attack.attack_distances(self._probe(rows), labels[rows]))
                bar.update()
        return np.concatenate(parts)[: self.size]

    def _reach(self) -> float:
        """How far from an example the upper end holds. The lower end must stay that close too."""
        if not self._network.is_confined:
            return math.inf
        values = self._network.model.evaluation(self._weights)
        return math.exp(sizes.longest_rows(self._network, values).min())

    def steepest_slope(self, slopes: np.ndarray, steps: int, key: jax.Array | None) -> float:
        """The lower end, from the examples with the largest of these slopes."""
        starts = self._probe(np.resize(np.argsort(-slopes), self._rows))
        seed = 0 if key is None else np.asarray(jax.random.bits(key, (4,), np.uint32))
        return lower.steepest_slope(starts, steps, self._reach(), np.random.default_rng(seed))


def lower_end(
    network: Network,
    weights: Weights,
    leaves: Sequence[np.ndarray],
    steps: int,
    key: jax.Array | None,
) -> float:
    """A slope that the model attains, from a search that starts at examples without labels."""
    sample = _Sample(network, weights, leaves)
    _, slopes = sample.margins_and_slopes(None)
    return sample.steepest_slope(slopes, steps, key)


def explore(
    network: Network,
    weights: Weights,
    leaves: Sequence[np.ndarray],
    labels: np.ndarray,
    *,
    tight: bool = False,
    key: jax.Array | None = None,
) -> Local:
    """The lower end of the Lipschitz constant, local margins and, if `tight`, an attack.

    It works for any model, whether or not it has a Lipschitz constant.

    Args:
        network: The model.
        weights: Its weights.
        leaves: The flattened inputs of one example or more.
        labels: Their class indices, `(examples, *tokens)`. Negative ones do not count.
        tight: Whether to search for as long as `lipschitz_constant` does, and to attack.
        key: Draws the search's first directions.
    """
    sample, labels = _Sample(network, weights, leaves), np.asarray(labels)
    margins, slopes = sample.margins_and_slopes(labels)
    steepest = sample.steepest_slope(slopes, STEPS if tight else _QUICK_STEPS, key)
    distances = sample.attack_distances(labels) if tight else None
    with np.errstate(divide="ignore", invalid="ignore"):
        return Local(
            float(np.log(steepest)), np.where(margins == 0, 0, margins / slopes), distances
        )
