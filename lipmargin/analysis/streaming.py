"""One pass over a data set in sharded batches, keeping a few numbers for each example."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lipmargin import classification
from lipmargin.bounds.earlier import DataNorms
from lipmargin.network.model import Model, Weights
from lipmargin.numerics import scaling

_BATCHES_IN_FLIGHT = 4
_LARGEST_BATCH = 2048
_BATCH_ENTRIES = {"cpu": 2**18}  # Small batches stay in a CPU's cache.
_ACCELERATOR_BATCH_ENTRIES = 2**23

Batch = tuple[Any, np.ndarray]


def _checked(batch: Any) -> Batch:
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise ValueError("Give inputs and labels as two arrays, or an iterable of (x, y) batches.")
    x, y = (
        batch[0] if isinstance(batch[0], jax.Array) else np.asarray(batch[0]),
        np.asarray(batch[1]),
    )
    if x.ndim == 0 or y.shape != x.shape[:1] or not np.issubdtype(y.dtype, np.integer):
        raise ValueError(
            f"Each example needs one integer label, but the inputs have shape {x.shape} and the "
            f"labels are {y.dtype} of shape {y.shape}."
        )
    return x, y


class Stream(NamedTuple):
    """Checked batches of any sizes, and the first of them."""

    batches: Iterator[Batch]
    first: Batch

    @classmethod
    def of(cls, batches: Iterable) -> "Stream":
        checked = (batch for batch in map(_checked, batches) if len(batch[1]))
        first = next(checked, None)
        if first is None:
            raise ValueError("There are no examples. An iterator can be read only once.")
        return cls(itertools.chain([first], checked), first)

    def example(self, batch_size: int | None, whole: bool) -> jax.ShapeDtypeStruct:
        """The shape of the batches to compute on. `whole` says that the first is all there is."""
        x, devices = self.first[0], jax.local_device_count()
        if batch_size is None:
            entries = _BATCH_ENTRIES.get(jax.default_backend(), _ACCELERATOR_BATCH_ENTRIES)
            batch_size = min(max(entries // max(x[0].size, 1), 8), _LARGEST_BATCH) * devices
            if whole:
                batch_size = -(-len(x) // -(-len(x) // batch_size))
        if batch_size < 1:
            raise ValueError(f"batch_size must be positive, but is {batch_size}.")
        rows = -(-max(batch_size, 2) // devices) * devices
        return jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype)


def _rebatched(batches: Iterator[Batch], shape: tuple[int, ...]) -> Iterator[Batch]:
    """Batches of `shape[0]` examples, and then one of the rest."""
    held: list[Batch] = []
    room = shape[0]
    for x, y in batches:
        if x.shape[1:] != shape[1:]:
            raise ValueError(f"Examples differ in shape: {shape[1:]} and {x.shape[1:]}.")
        start = 0
        while start < len(y):
            part = slice(start, start := min(start + room, len(y)))
            room -= part.stop - part.start
            held.append((x[part], y[part]))
            if room == 0:
                yield _joined(held)
                held, room = [], shape[0]
    if held:
        yield _joined(held)


def _joined(parts: list[Batch]) -> Batch:
    inputs, labels = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else (np.concatenate(inputs), np.concatenate(labels))


@functools.partial(jax.jit, static_argnums=0)
def _per_example(model: Model, weights: Weights, x: jax.Array, labels: jax.Array) -> jax.Array:
    logits = model.evaluation(weights, {model.input: x})[model.output]
    flat = x.reshape(len(x), -1).astype(jnp.float32)
    margins = classification.margins(logits, labels).astype(jnp.float32)
    return jnp.stack([margins, jax.vmap(scaling.norm)(flat), jnp.max(jnp.abs(flat), axis=1)])


def margins_and_norms(
    model: Model, weights: Weights, stream: Stream
) -> tuple[np.ndarray, DataNorms]:
    """Every example's margin, in order, and the norms of the inputs."""
    mesh = Mesh(np.array(jax.local_devices()), "batch")
    split, whole = NamedSharding(mesh, PartitionSpec("batch")), NamedSharding(mesh, PartitionSpec())
    weights, classes = jax.device_put(weights, whole), model.output.shape[1]

    def start(x: Any, y: np.ndarray) -> tuple[jax.Array, int]:
        if y.min() < 0 or y.max() >= classes:
            bad = y[(y < 0) | (y >= classes)][0]
            raise ValueError(f"Label {bad} is outside the model's classes, 0 to {classes - 1}.")
        count, missing = len(y), model.batch_size - len(y)
        if missing:
            x, y = (np.pad(a, [(0, missing)] + [(0, 0)] * (a.ndim - 1)) for a in (x, y))
        x = (
            x.astype(model.input.dtype, copy=False, casting="same_kind")
            if isinstance(x, np.ndarray)
            else x
        )
        return _per_example(model, weights, *jax.device_put((x, y.astype(np.int32)), split)), count

    started = itertools.starmap(start, _rebatched(stream.batches, model.input.shape))
    pending = collections.deque(itertools.islice(started, _BATCHES_IN_FLIGHT))
    margins, squares, longest, largest = [], 0.0, 0.0, 0.0
    while pending:
        result, count = pending.popleft()
        pending.extend(itertools.islice(started, 1))
        margin, length, peak = np.asarray(result)[:, :count]
        margins.append(margin.copy())
        squares += np.sum(np.square(length, dtype=float))
        longest, largest = max(longest, length.max()), max(largest, peak.max())
    if not np.isfinite(squares):
        raise ValueError("The inputs hold NaN or infinity.")
    joined = np.concatenate(margins)
    return joined, DataNorms(joined.size, float(np.sqrt(squares)), float(longest), float(largest))
