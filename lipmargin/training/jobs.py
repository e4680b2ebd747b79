"""From a config to all that its run needs, sharing what runs have in common."""

import dataclasses
import functools
import json
import math
import threading
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from lipmargin.training import data as datasets
from lipmargin.training import devices, optimizers, settings, weights
from lipmargin.training.augmentation import augment_for
from lipmargin.training.batches import Batching, Feed, place_inputs
from lipmargin.training.classifier import Classifier, classifier_for
from lipmargin.training.config import check_signature
from lipmargin.training.step import Recipe, Scalars, TrainingStep

# Runs that differ only in their `Scalars` get the same object, and so one compilation.
_shared_step: Callable[..., TrainingStep] = functools.lru_cache(64)(TrainingStep)


class RunPlan(NamedTuple):
    """What a run will do. Making one raises whatever would stop the run from starting.

    Attributes:
        config: the checked config.
        classifier: its model.
        recipe: the rest of what its step computes.
        batching: how its examples are cut into batches.
        read: the fields that the model, the optimizer and the user's other functions read.
        initial: the variables to start from, or None for random ones.
        checksums: of the data, and of the user's `params` and `frozen` where they are given.
    """

    config: ConfigDict
    classifier: Classifier
    recipe: Recipe
    batching: Batching
    read: frozenset[str]
    initial: weights.Variables | None
    checksums: dict[str, str]

    @property
    def settings(self) -> settings.Settings:
        """What `config.json` records."""
        return settings.recorded(self.config, self.read)

    @property
    def total_steps(self) -> int:
        """The number of updates in the whole run."""
        return self.config.epochs * self.batching.steps_per_epoch


@dataclasses.dataclass(frozen=True)
class Job:
    """A run that is ready to start on its devices.

    Attributes:
        plan: what it will do.
        data: its examples, on the host.
        step: its compiled functions.
        feed: its batches.
        scalars: the numbers that the compiled functions take.
    """

    plan: RunPlan
    data: datasets.Dataset
    step: TrainingStep
    feed: Feed
    scalars: Scalars


class JobBuilder:
    """Builds jobs. Runs on the same inputs get one copy of them, on the host and on each device.

    Of data sets it keeps the latest alone, so ask for runs on the same data one after another.
    It tells a user's functions apart by their names, as a sweep does.

    Args:
        data: the user's own arrays, which stand in for `config.dataset`.
        params: the variables that every run starts from.
        frozen: says of a weight's path whether it stays as it is.
    """

    def __init__(
        self,
        data: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        frozen: Callable[[str], bool] | None = None,
    ) -> None:
        self._own_data, self._params, self._frozen = data, params, frozen
        self._lock = threading.Lock()
        self._data_key: Hashable = None
        self._data: datasets.Dataset | None = None
        self._data_checksums: dict[str, str] = {}
        self._data_norm = 0.0
        self._placed: dict[Mesh, jax.Array | None] = {}
        self._recipes: dict[Hashable, Recipe] = {}

    def plan(self, config: ConfigDict) -> RunPlan:
        """The plan for a checked config. It traces the user's functions, and compiles nothing."""
        data, watched = self._load(config), settings.WatchedConfig(config)
        n, shape = len(data.x_train), data.x_train.shape[1:]
        batching = Batching(n, min(n, config.batch_size))
        total_steps = config.epochs * batching.steps_per_epoch
        classifier = classifier_for(watched, shape, data.num_classes)
        _check_size(classifier, total_steps)
        if config.penalty and classifier.obstacle:
            raise ValueError(f"penalty needs a Lipschitz constant. {classifier.obstacle}")
        recipe, read = self._recipe(config, classifier, batching)

        initial, checksums = None, dict(self._data_checksums)
        if self._params is not None:
            initial = weights.initial_variables(self._params, classifier.shapes)
            checksums["params"] = _checksum(*(x.tobytes() for x in jax.tree.leaves(initial)))
        if recipe.frozen:
            checksums["frozen"] = _checksum(repr(sorted(recipe.frozen)).encode())
        return RunPlan(
            config, classifier, recipe, batching, read | watched.read, initial, checksums
        )

    def _recipe(
        self, config: ConfigDict, classifier: Classifier, batching: Batching
    ) -> tuple[Recipe, frozenset[str]]:
        """The recipe, and the fields that its parts read."""
        watched = settings.WatchedConfig(config)
        total_steps = config.epochs * batching.steps_per_epoch
        recipe = Recipe(
            optimizers.optimizer_for(watched, total_steps),
            augment_for(watched, (batching.batch_size, *classifier.example.shape[1:])),
            _parametrization_for(watched),
            weights.frozen_paths(classifier.shapes, self._frozen),
            from_init=config.reference == "init",
            with_penalty=config.penalty > 0,
        )
        functions = config.optimizer, config.augment, config.parametrization
        if any(map(callable, functions)):
            _trace_an_update(classifier, recipe, batching.n)
            # A user's function makes new objects at each call. Runs in which it has read the same
            # values take the first of them, and so share one compilation.
            values = json.dumps(settings.values_of(config, watched.read))
            key = values, classifier, batching, total_steps, recipe.from_init, recipe.with_penalty
            recipe = self._recipes.setdefault(key, recipe)
        if isinstance(config.optimizer, str):
            watched.read.update(settings.OPTIMIZER_FIELDS)
        return recipe, frozenset(watched.read)

    def job(self, config: ConfigDict, mesh: Mesh | None = None, *, monitored: bool = True) -> Job:
        """The job for a checked config, on `mesh` or on all devices."""
        with self._lock:
            plan = self.plan(config)
        return self.job_of(plan, mesh, monitored=monitored)

    def job_of(self, plan: RunPlan, mesh: Mesh | None = None, *, monitored: bool = True) -> Job:
        """Puts a plan's data on `mesh`, or on all devices. Every process of a job must call it."""
        config, mesh = plan.config, mesh or devices.make_mesh()
        with self._lock:
            data = self._load(config)
            if mesh not in self._placed:
                self._placed[mesh] = place_inputs(data.x_train, mesh)
            placed, data_norm = self._placed[mesh], self._data_norm
        step = _shared_step(plan.classifier, plan.recipe, plan.batching, mesh, monitored=monitored)
        feed = Feed(data.x_train, data.y_train, placed, plan.batching, config.seed, mesh)
        scalars = Scalars(
            optimizers.Rates.of(config, plan.batching.steps_per_epoch),
            l2=np.float32(config.l2),
            penalty=np.float32(config.penalty),
            data_norm=np.float32(data_norm),
            seed=np.uint32(config.seed),
        )
        return Job(plan, data, step, feed, scalars)

    def _load(self, config: ConfigDict) -> datasets.Dataset:
        if self._data is None or self._data_key != data_key(config):
            data = datasets.load(config, self._own_data)
            if self._data is not None and np.array_equal(data.x_train, self._data.x_train):
                data = data._replace(x_train=self._data.x_train)  # Only the labels differ.
            else:
                self._placed.clear()
                self._data_norm = _frobenius(data.x_train)
            self._data_key, self._data = data_key(config), data
            self._data_checksums = data_checksums(data, config)
        return self._data


def data_key(config: ConfigDict) -> tuple[Any, ...]:
    """Equal for configs that train on the same data."""
    return tuple(config[name] for name in datasets.FIELDS)


def data_checksums(data: datasets.Dataset, config: ConfigDict) -> dict[str, str]:
    """Each array's shape and checksum. Drawn inputs are left out: machines round them unalike."""
    names = ("y_train", "y_test") + (() if config.random_inputs else ("x_train", "x_test"))
    arrays = {name: np.ascontiguousarray(getattr(data, name)) for name in names}
    return {name: f"{array.shape} {_checksum(array.data)}" for name, array in arrays.items()}


def _checksum(*parts: bytes | memoryview) -> str:
    return f"{functools.reduce(lambda value, part: zlib.crc32(part, value), parts, 0):08x}"


def _parametrization_for(config: ConfigDict) -> weights.Parametrization | None:
    if isinstance(config.parametrization, str):
        return None
    check_signature(config.parametrization, "parametrization", "config")
    parametrization = config.parametrization(config)
    if not isinstance(parametrization, weights.Parametrization):
        raise ValueError(
            "parametrization must return a hashable object with the methods init, training and"
            f" final; it returns a {type(parametrization).__name__}"
        )
    return parametrization


def _trace_an_update(classifier: Classifier, recipe: Recipe, n: int) -> None:
    """A schedule, for one, may read the config only when it is called."""

    def update(variables: weights.Variables, key: jax.Array, progress: jax.Array) -> None:
        trainable = weights.moving(variables["params"], recipe.frozen)
        if recipe.parametrization:
            trainable = recipe.parametrization.init(trainable)
            recipe.parametrization.training(trainable, key, progress, n)
            recipe.parametrization.final(trainable)
        if isinstance(recipe.optimizer, optimizers.Own):
            optimizer = recipe.optimizer.optimizer
            optimizer.update(trainable, optimizer.init(trainable), trainable)

    jax.eval_shape(update, classifier.shapes, jax.eval_shape(jax.random.key, 0), np.float32(0))


def _check_size(classifier: Classifier, total_steps: int) -> None:
    if total_steps >= 2**31:
        raise ValueError(f"epochs is too large: a run counts up to 2**31 steps, not {total_steps}")
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(classifier.shapes))
    if 2 * size > (memory := devices.memory_per_device(devices.make_mesh())):
        raise ValueError(
            f"the model's weights and their gradients take {2 * size / 1e9:.3g} GB, and a device"
            f" has {memory / 1e9:.3g} GB; lower width or depth"
        )


def _frobenius(x: np.ndarray) -> float:
    flat = x.reshape(len(x), -1)
    return math.sqrt(np.einsum("ij,ij->i", flat, flat).sum(dtype=np.float64))
