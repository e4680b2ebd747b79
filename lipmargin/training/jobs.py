"""From a config to all that its run needs, sharing what runs have in common."""

import dataclasses
import functools
import math
import threading
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from lipmargin.training import data as datasets
from lipmargin.training import devices
from lipmargin.training.batches import Feed, Layout, place_inputs
from lipmargin.training.classifier import Classifier, classifier_for
from lipmargin.training.step import Numbers, Recipe, Step

T = TypeVar("T")

_step = functools.lru_cache(64)(Step)


@dataclasses.dataclass(frozen=True)
class Job:
    """A run that is ready to start."""

    config: ConfigDict
    data: datasets.Dataset
    step: Step
    feed: Feed
    numbers: Numbers

    @property
    def total_steps(self) -> int:
        return self.config.epochs * self.step.layout.steps_per_epoch


class Workshop:
    """Builds jobs. Runs on the same inputs get one copy of them, on the host and on each device.

    Of data sets it keeps the latest alone, so ask for runs on the same data one after another.

    Args:
        data: the user's own arrays, which stand in for `config.dataset`.
    """

    def __init__(self, data: Mapping[str, Any] | None = None) -> None:
        self._own_data = data
        self._lock = threading.Lock()
        self._latest: tuple[Hashable, datasets.Dataset] | None = None
        self._of_inputs: dict[Hashable, Any] = {}

    def job(self, config: ConfigDict, mesh: Mesh | None = None, *, monitored: bool = True) -> Job:
        """The job for a checked config, on `mesh` or on all devices."""
        mesh = mesh or devices.make_mesh()
        with self._lock:
            data = self.data(config)
            step = step_for(config, data, mesh, monitored=monitored)
            x, layout = data.x_train, step.layout
            placed = _once(self._of_inputs, mesh, lambda: place_inputs(x, mesh))
            norm = _once(self._of_inputs, "norm", lambda: _frobenius(x))
        feed = Feed(x, data.y_train, placed, layout, config.seed, mesh)
        numbers = Numbers.of(config, config.epochs * layout.steps_per_epoch, norm)
        return Job(config, data, step, feed, numbers)

    def data(self, config: ConfigDict) -> datasets.Dataset:
        key = data_key(config)
        if self._latest is None or self._latest[0] != key:
            data = datasets.load(config, self._own_data)
            if self._latest and np.array_equal(data.x_train, self._latest[1].x_train):
                data = data._replace(x_train=self._latest[1].x_train)  # Only the labels differ.
            else:
                self._of_inputs.clear()
            self._latest = key, data
        return self._latest[1]


def step_for(
    config: ConfigDict, data: datasets.Dataset, mesh: Mesh, *, monitored: bool = True
) -> Step:
    """Runs that differ only in numbers get the same object, and so one compilation."""
    n, shape = len(data.x_train), data.x_train.shape[1:]
    classifier = classifier_for(config, shape, data.num_classes)
    layout = Layout(n, min(n, config.batch_size))
    _check_size(classifier, config.epochs * layout.steps_per_epoch, mesh)
    return _step(classifier, Recipe.of(config), layout, mesh, monitored=monitored)


def data_key(config: ConfigDict) -> tuple[Any, ...]:
    """Equal for configs that train on the same data."""
    return tuple(config[name] for name in datasets.FIELDS)


def fingerprint(data: datasets.Dataset, config: ConfigDict) -> dict[str, str]:
    """Each array's shape and checksum. Drawn inputs are left out: machines round them unalike."""
    names = ("y_train", "y_test") + (() if config.random_inputs else ("x_train", "x_test"))
    arrays = {name: np.ascontiguousarray(getattr(data, name)) for name in names}
    return {name: f"{array.shape} {zlib.crc32(array.data):08x}" for name, array in arrays.items()}


def _check_size(classifier: Classifier, total_steps: int, mesh: Mesh) -> None:
    if total_steps >= 2**31:
        raise ValueError(f"epochs is too large: a run counts up to 2**31 steps, not {total_steps}")
    weights = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(classifier.shapes))
    if 2 * weights > (memory := devices.memory_per_device(mesh)):
        raise ValueError(
            f"the model's weights and their gradients take {2 * weights / 1e9:.3g} GB, and a device"
            f" has {memory / 1e9:.3g} GB; lower width or depth"
        )


def _once(kept: dict[Hashable, Any], key: Hashable, make: Callable[[], T]) -> T:
    if key not in kept:
        kept[key] = make()
    return kept[key]


def _frobenius(x: np.ndarray) -> float:
    flat = x.reshape(len(x), -1)
    return math.sqrt(np.einsum("ij,ij->i", flat, flat).sum(dtype=np.float64))
