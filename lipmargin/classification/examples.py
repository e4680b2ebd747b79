"""A data set as the user gives it, read as checked batches of NumPy arrays."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from lipmargin.classification.arrays import is_array_like, to_numpy
from lipmargin.classification.labels import PADDING, read_labels
from lipmargin.classification.margin import LogitShape

_FORMS = "Give inputs and labels as two arrays, or an iterable of (x, y) batches."


class Batch(NamedTuple):
    """Some examples.

    Attributes:
        leaves: The arrays of the inputs' pytree, flattened. Each has the examples on axis 0.
        labels: int32 class indices, `(examples, *tokens)`, with `PADDING` where nothing counts.
    """

    leaves: list[np.ndarray]
    labels: np.ndarray

    @property
    def size(self) -> int:
        """The number of examples."""
        return len(self.labels)

    def take(self, rows: slice | np.ndarray) -> "Batch":
        """The examples that a slice, a mask or an array of indices picks."""
        return Batch([leaf[rows] for leaf in self.leaves], self.labels[rows])

    def padded(self, size: int) -> "Batch":
        """This batch, filled up with copies of its last input that are labelled `PADDING`."""
        if size == self.size:
            return self
        padded = self.take(np.minimum(np.arange(size), self.size - 1))
        padded.labels[self.size :] = PADDING
        return padded

    @staticmethod
    def join(batches: list["Batch"]) -> "Batch":
        """The examples of all these batches, in order."""
        if len(batches) == 1:
            return batches[0]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


class _Unread(NamedTuple):
    """A batch whose labels can be read only once the shape of the logits is known."""

    leaves: list[np.ndarray]
    structure: jax.tree_util.PyTreeDef
    labels: np.ndarray
    mask: np.ndarray | None


class Examples:
    """Labelled inputs: `(x, y)`, `(x, y, mask)`, or an iterable of such batches of any sizes.

    `x` is a pytree of arrays with the examples on axis 0, `y` is in any form that `read_labels`
    takes, and `mask` is true for the examples or tokens that count.

    Attributes:
        example: The inputs' pytree, with the shape and dtype of a batch of two in each leaf.
        length: The number of examples if they came as whole arrays, and otherwise None.
        repeatable: Whether they can be read more than once. Only arrays, and iterables that have
            a length and are not iterators, are trusted to be.

    Raises:
        ValueError: If there are no examples, or `data` has none of these forms.
    """

    def __init__(self, data: Any) -> None:
        self._is_whole = _is_batch(data)
        if not self._is_whole and (hasattr(data, "shape") or not _is_iterable(data)):
            raise ValueError(_FORMS)
        self._source: Iterable = [data] if self._is_whole else data
        self.repeatable = isinstance(self._source, Sized) and not isinstance(data, Iterator)

        unread = self._unread_batches()
        first = next(unread, None)
        if first is None:
            raise ValueError("There are no examples. An iterator can be read only once.")
        self._begun: Iterator[_Unread] | None = itertools.chain([first], unread)
        self._structure = first.structure
        self._types = [
            jax.ShapeDtypeStruct((2, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
            for x in first.leaves
        ]
        self.example = first.structure.unflatten(self._types)
        self.length = len(first.labels) if self._is_whole else None

    def batches(self, logits: LogitShape) -> Iterator[Batch]:
        """One pass over the examples that have a label, for a model with these logits."""
        unread, self._begun = self._begun or self._unread_batches(), None
        class_indices = _ClassIndices(logits)
        for batch in unread:
            self._check_like_first(batch)
            read = Batch(batch.leaves, class_indices(batch.labels, batch.mask))
            has_label = (read.labels != PADDING).reshape(read.size, -1).any(axis=1)
            if has_label.any():
                yield read if has_label.all() else read.take(has_label)

    def cast(self, batch: Batch) -> Batch:
        """The batch in the dtypes of `example`. Nothing may be lost but float64's last digits."""
        pairs = zip(batch.leaves, self._types, strict=True)
        return batch._replace(leaves=[_cast(leaf, like.dtype) for leaf, like in pairs])

    def _unread_batches(self) -> Iterator[_Unread]:
        # A loader may fill the same buffer again while its last batch is still in use here.
        read = to_numpy if self._is_whole else lambda x: to_numpy(x).copy()
        for batch in self._source:
            if not _is_batch(batch):
                raise ValueError(_FORMS)
            inputs = dict(batch[0]) if _is_opaque_mapping(batch[0]) else batch[0]
            leaves, structure = jax.tree.flatten(inputs, is_leaf=is_array_like)
            leaves, labels = [read(leaf) for leaf in leaves], read(batch[1])
            if labels.ndim == 0 or {leaf.shape[:1] for leaf in leaves} != {labels.shape[:1]}:
                shapes = " and ".join(str(leaf.shape) for leaf in leaves[:4])
                raise ValueError(
                    f"Each example needs one label, but the inputs have shape {shapes} and the "
                    f"labels have shape {labels.shape}. Axis 0 of each must count the examples."
                )
            for leaf in leaves:
                _check_real(leaf)
            if len(labels):
                yield _Unread(leaves, structure, labels, read(batch[2]) if batch[2:] else None)

    def _check_like_first(self, batch: _Unread) -> None:
        if batch.structure != self._structure:
            raise ValueError(f"Batches differ in structure: {self._structure}, {batch.structure}.")
        for leaf, like in zip(batch.leaves, self._types, strict=True):
            if leaf.shape[1:] != like.shape[1:]:
                raise ValueError(
                    f"Examples differ in shape: {like.shape[1:]} and {leaf.shape[1:]}. "
                    "Pad sequences to one length."
                )


class _ClassIndices:
    """Turns the labels of one pass into class indices, batch by batch."""

    def __init__(self, logits: LogitShape) -> None:
        self._logits = logits
        self._names_of_class_0: set[int] = set()

    def __call__(self, labels: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        positions, classes = self._logits.positions, self._logits.classes
        shape = (len(labels), *positions)
        if labels.shape[: len(shape)] != shape:
            raise ValueError(
                f"The model has logits for each token, so the labels need shape {shape}, but they "
                f"have shape {labels.shape}."
            )
        counts = np.ones(shape, bool) if mask is None else _read_mask(mask, shape)
        indices = np.full(shape, PADDING)
        if positions:
            indices = read_labels(labels, token_axes=len(positions))
        elif counts.any():
            counted = read_labels(labels[counts])
            indices = indices.astype(counted.dtype)
            indices[counts] = counted
        if indices.dtype.kind == "U":
            raise ValueError(
                "The labels are class names, and the model does not say which logit has which "
                "name. Give each label's index among the logits."
            )
        if positions:
            counts &= indices >= 0
        elif classes == 2:
            indices = self._without_signs(indices, counts)
        if (outside := indices[counts & ((indices < 0) | (indices >= classes))]).size:
            raise ValueError(
                f"Label {outside[0]} is outside the model's classes, 0 to {classes - 1}."
            )
        return np.where(counts, indices, PADDING).astype(np.int32)

    def _without_signs(self, indices: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Two classes may be called -1 and 1."""
        self._names_of_class_0 |= {name for name in (-1, 0) if name in indices[counts]}
        if len(self._names_of_class_0) > 1:
            raise ValueError(
                "Label -1 is outside the model's classes, since 0 is a label too. If it means "
                "unlabelled, drop or mask those examples."
            )
        return np.where(indices == -1, 0, indices)


def _read_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if mask.shape not in (shape, (*shape, 1)) or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"The mask must have shape {shape} and hold only booleans, or 0 and 1. It is "
            f"{mask.dtype} of shape {mask.shape}."
        )
    return mask.reshape(shape) != 0


def _is_batch(data: object) -> bool:
    return (
        isinstance(data, tuple | list)
        and len(data) in (2, 3)
        and all(is_array_like(part) for part in data[1:])
    )


def _is_iterable(data: object) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _is_opaque_mapping(inputs: object) -> bool:
    """Whether it is a mapping that JAX does not look into, as tokenizers return."""
    return isinstance(inputs, Mapping) and jax.tree_util.all_leaves([inputs])


def _check_real(leaf: np.ndarray) -> None:
    if leaf.dtype.kind == "c":
        raise ValueError("Complex inputs are not supported: stack their real and imaginary parts.")
    if not np.can_cast(leaf.dtype, np.float64, "same_kind"):
        raise ValueError(f"The inputs must hold real numbers, not {leaf.dtype}.")


@np.errstate(over="ignore", invalid="ignore")
def _cast(leaf: np.ndarray, dtype: np.dtype) -> np.ndarray:
    cast = leaf.astype(dtype, copy=False)
    only_rounds = leaf.dtype == np.float64 and dtype == np.float32
    if not (cast is leaf or only_rounds or np.array_equal(cast, leaf, equal_nan=True)):
        raise ValueError(
            f"Some inputs are {leaf.dtype}, with values that change as {dtype}, which is how the "
            "model receives the first batch. Give all batches one dtype that holds their values."
        )
    return cast
