"""Passes over a data set in sharded batches of one size, keeping a few numbers for each example."""

import collections
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lipmargin.classification.examples import Batch, Examples
from lipmargin.classification.margin import LogitShape
from lipmargin.numerics import backend

SAMPLE_SIZE = 128
"""The most examples in `Stream.sample`."""

_BATCHES_IN_FLIGHT = 4
_SMALLEST_BATCH, _LARGEST_BATCH = 8, 2048
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class PerExample:
    """A computation for `Stream.map`.

    Attributes:
        function: A jitted `function(*arguments, leaves, labels)` of one `Batch`. It returns a
            pytree of arrays with the batch's examples on axis 0.
        arguments: Pytrees of arrays, such as weights. They go to the devices once for each pass.
        keep: Takes one batch's results, as NumPy arrays without the rows that filled it up, and
            returns the pytree of arrays to keep. By default that is all of them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        keep: Callable[[Any], Any] = lambda results: results,
    ) -> None:
        self.function, self.arguments, self.keep = function, arguments, keep


class Stream:
    """A data set, cut into batches of one shape so that each computation compiles once.

    Args:
        examples: The data.
        logits: What the model predicts for one example.
        batch_size: How many examples to compute at once, over all of this process's devices.
        multiple: The batch size is rounded up to a multiple of this.
        entries: About how many numbers one example takes in the model, if more than its inputs
            and logits do. It lowers the default batch size.

    Attributes:
        logits: As given.
        batch_size: The size of every batch that a computation sees. The last is padded.
        repeatable: Whether `map` may be called more than once. A loader may shuffle between
            passes, so only the results of one call are sure to be in the same order.
        n: The number of examples. For an iterable it is None until the first pass has ended.
        sample: After the first pass, up to `SAMPLE_SIZE` examples spread evenly over the data.
        sample_indices: Their places in that pass.

    Raises:
        ValueError: If `batch_size` is not positive, or no example has a label.
    """

    def __init__(
        self,
        examples: Examples,
        logits: LogitShape,
        batch_size: int | None = None,
        *,
        multiple: int = 1,
        entries: int = 0,
    ) -> None:
        if batch_size is None:
            batch_size = _default_batch_size(examples, logits, entries)
        if batch_size < 1:
            raise ValueError(f"batch_size must be positive, but is {batch_size}.")
        self.logits, self.repeatable, self._examples = logits, examples.repeatable, examples
        self.batch_size = _round_up(batch_size, math.lcm(multiple, jax.local_device_count()))
        batches = examples.batches(logits)
        first = next(batches, None)
        if first is None:
            raise ValueError("There are no examples with a label: all are masked or padding.")
        self._begin(first, None if examples.length else batches)

    def over(self, batch: Batch) -> "Stream":
        """A repeatable stream of these examples, such as `sample`, in batches of the same shape."""
        stream = copy.copy(self)
        stream.repeatable = True
        stream._begin(batch, None)
        return stream

    def spread(self, count: int) -> Batch:
        """Up to `count` examples, without using up a pass.

        They are spread evenly over whole arrays. Of an iterable they are among the first, which are
        held for the first pass.
        """
        if self._rest is not None:
            missing = count - sum(batch.size for batch in self._held)
            while missing > 0 and (batch := next(self._rest, None)) is not None:
                self._held.append(batch)
                missing -= batch.size
        held = Batch.join(self._held)
        rows = np.linspace(0, held.size - 1, min(count, held.size)).round().astype(int)
        return self._examples.cast(held.take(rows))

    def map(self, *jobs: PerExample) -> list[Any]:
        """Runs all `jobs` in one pass over the data.

        Returns:
            For each job, what it keeps of all batches, joined along axis 0. By default that is its
            pytree of results as NumPy arrays with `n` rows.

        Raises:
            ValueError: If the data is malformed, or cannot be read again.
        """
        mesh = Mesh(np.array(jax.local_devices()), "batch")
        split, whole = (
            NamedSharding(mesh, spec) for spec in (PartitionSpec("batch"), PartitionSpec())
        )
        arguments = jax.device_put([job.arguments for job in jobs], whole)

        def start(batch: Batch) -> tuple[list[Any], int]:
            leaves, labels = jax.device_put(batch.padded(self.batch_size), split)
            pairs = zip(jobs, arguments, strict=True)
            return [job.function(*own, leaves, labels) for job, own in pairs], batch.size

        # A few batches are started ahead, so that the devices work while the host reads.
        started = map(start, self._one_pass())
        pending = collections.deque(itertools.islice(started, _BATCHES_IN_FLIGHT))
        pieces = collections.defaultdict(list)
        while pending:
            results, size = pending.popleft()
            pending.extend(itertools.islice(started, 1))
            results = jax.tree.map(lambda x, size=size: np.asarray(x)[:size].copy(), results)
            kept = [job.keep(own) for job, own in zip(jobs, results, strict=True)]
            arrays, structure = jax.tree.flatten(kept)
            for place, array in enumerate(arrays):
                pieces[place].append(array)
        # Each array's pieces are freed before the next is joined, so only one is ever held twice.
        joined = [np.concatenate(pieces.pop(place)) for place in list(pieces)]
        return jax.tree.unflatten(structure, joined)

    def _begin(self, first: Batch, rest: Iterator[Batch] | None) -> None:
        """`rest` follows `first` in the first pass. It is None if `first` holds all examples."""
        self._held, self._rest, self._is_whole = [first], rest, rest is None
        self.n = first.size if self._is_whole else None
        self.sample, self.sample_indices = first.take(slice(0)), np.zeros(0, int)

    def _read(self) -> Iterable[Batch]:
        if self._is_whole:
            return self._held
        if self._rest is not None:
            rest, self._rest = self._rest, None
            return itertools.chain(self._held, rest)
        if not self.repeatable:
            raise ValueError("These examples can be read only once.")
        return self._examples.batches(self.logits)

    def _one_pass(self) -> Iterator[Batch]:
        pieces = map(self._examples.cast, _in_pieces(self._read(), self.batch_size))
        sampler = None if self.sample.size else _Sampler()
        count = 0
        for batch in _joined(pieces, self.batch_size):
            count += batch.size
            if sampler:
                sampler.add(batch)
            yield batch
        if self.n not in (None, count):
            raise ValueError(
                f"The data gave {self.n} examples, and then {count} when it was read again. "
                "Pass iter(data) to have it read only once."
            )
        self.n = count
        if sampler:
            self.sample, self.sample_indices = sampler.result()


class _Sampler:
    """Keeps the examples whose index times the golden ratio has the smallest fractional part.

    Those are spread evenly over data of any length, sorted by class or not, and they do not depend
    on how the data is cut into batches.
    """

    def __init__(self) -> None:
        self._seen = 0
        self._kept: list[Batch] = []
        self._indices = np.zeros(0, int)
        self._cutoff = 1.0

    def add(self, batch: Batch) -> None:
        indices = self._seen + np.arange(batch.size)
        self._seen += batch.size
        chosen = indices * _GOLDEN_RATIO % 1 <= self._cutoff
        if chosen.any():
            self._kept.append(batch.take(chosen))
            self._indices = np.concatenate([self._indices, indices[chosen]])
        if len(self._indices) > 2 * SAMPLE_SIZE:
            self._thin()

    def result(self) -> tuple[Batch, np.ndarray]:
        self._thin()
        return self._kept[0], self._indices

    def _thin(self) -> None:
        fractions = self._indices * _GOLDEN_RATIO % 1
        rows = np.sort(np.argsort(fractions)[:SAMPLE_SIZE])
        self._kept, self._indices = [Batch.join(self._kept).take(rows)], self._indices[rows]
        self._cutoff = fractions[rows].max()


def _default_batch_size(examples: Examples, logits: LogitShape, entries: int) -> int:
    inputs = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(examples.example))
    entries = max(entries, inputs, math.prod(logits.positions) * logits.outputs, 1)
    size = min(max(backend.batch_entries() // entries, _SMALLEST_BATCH), _LARGEST_BATCH)
    size *= jax.local_device_count()
    if examples.length is None:
        return size
    # Short arrays get a power of four, so that arrays of many lengths share a few compilations.
    return min(size, 4 ** max(math.ceil(math.log2(examples.length) / 2), 2))


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _in_pieces(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """The batches, cut wherever the count of examples so far reaches a multiple of `size`."""
    room = size
    for batch in batches:
        start = 0
        while start < batch.size:
            piece = batch.take(slice(start, start + room))
            start += piece.size
            room = room - piece.size or size
            yield piece


def _joined(pieces: Iterable[Batch], size: int) -> Iterator[Batch]:
    """From `_in_pieces`: batches of `size` examples, and then one of the rest."""
    held: list[Batch] = []
    count = 0
    for piece in pieces:
        held.append(piece)
        count += piece.size
        if count == size:
            yield Batch.join(held)
            held, count = [], 0
    if held:
        yield Batch.join(held)
