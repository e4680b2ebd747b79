"""Arrays in the forms that people save them in, brought to one form or refused."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lipmargin.classification import read_labels, to_numpy

CHANNELS_KEY = "channels"  # Holds "first" or "last", where the shape of the images does not tell.

_WORDS = {"x": ("x", "images", "data", "inputs", "features"), "y": ("y", "labels", "targets")}
_KEYS = {  # A spelling, in lower case and without separators, and the key that it means.
    spelling: f"{letter}_{split or 'train'}"
    for letter, words in _WORDS.items()
    for word in words
    for split in ("train", "test", "")
    for spelling in (word + split, split + word)
}


class Split(NamedTuple):
    """The training or the test examples.

    Attributes:
        x: finite inputs with their channels last, in the dtype that they were saved in.
        y: one label for each, (n,).
    """

    x: np.ndarray
    y: np.ndarray


def splits(data: Mapping[str, ArrayLike]) -> tuple[Split, Split | None, int]:
    """The training split, the test split if there is one, and the number of classes.

    Labels become int32: each one's place among the training set's distinct labels, sorted.

    Raises:
        ValueError: an array is missing, wrong or ambiguous. The message names it, and the remedy.
    """
    if not isinstance(data, Mapping):
        raise ValueError(
            f"data must map x_train and y_train to arrays; it is {type(data).__name__}"
        )
    names = find_keys(data)
    train = _split(data, names["x_train"], names["y_train"])
    classes = _classes(train.y, names["y_train"])
    test = None
    if "x_test" in names:
        test = _split(data, names["x_test"], names["y_test"])
        _check_alike(train, test, names)
        test = test._replace(y=_numbered(test.y, classes, names["y_test"]))
    return train._replace(y=_numbered(train.y, classes, names["y_train"])), test, len(classes)


def find_keys(names: Iterable[str]) -> dict[str, str]:
    """Which of `names` mean x_train, y_train and, if they are there, x_test and y_test."""
    names, meanings = list(names), dict[str, str]()
    for name in names:
        if key := _KEYS.get(re.sub(r"[\W_]", "", str(name).lower())):
            if key in meanings:
                raise ValueError(
                    f"both {meanings[key]} and {name} could be {key}: keep one of them"
                )
            meanings[key] = name
    required = ["x_train", "y_train"]
    if any("test" in str(name).lower() for name in names):
        required += ["x_test", "y_test"]
    for key in required:
        if key not in meanings:
            raise ValueError(
                f"the data has no {key}, only {names}: name the arrays, as in"
                " np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)"
            )
    return meanings


def _split(data: Mapping[str, ArrayLike], x_name: str, y_name: str) -> Split:
    x, y = to_numpy(data[x_name]), to_numpy(data[y_name])
    for name, array in (x_name, x), (y_name, y):
        if array.ndim == 0 or array.size == 0:
            raise ValueError(f"{name} holds no examples: its shape is {array.shape}")
    if len(x) != len(y):
        raise ValueError(
            f"the lengths differ: {x_name} has shape {x.shape} and {y_name} has shape {y.shape};"
            " the first axis of each must count the examples"
        )
    return Split(_inputs(x, x_name, str(data.get(CHANNELS_KEY))), read_labels(y, name=y_name))


def _inputs(x: np.ndarray, name: str, channels: str) -> np.ndarray:
    """`x` with a last axis of channels or features. `channels` is what the data says of them."""
    if not np.can_cast(x.dtype, np.float64, "same_kind"):
        raise ValueError(f"{name} must hold real numbers, not {x.dtype}")
    _check_finite(x, name)
    if x.ndim != 4:
        return x[..., None] if x.ndim in (1, 3) else x
    if channels == "first":
        return x.transpose(0, 2, 3, 1)
    if channels != "last" and not _looks_channels_last(*x.shape[1:]):
        raise ValueError(
            f"{name} has shape {x.shape}, which is ambiguous: it may be channels first. Say where"
            ' the channels are, by saving channels="first" or channels="last" beside the arrays'
        )
    return x


def _looks_channels_last(height: int, width: int, channels: int) -> bool:
    """Whether images, read this way, are grey or square, or have the few channels of most."""
    if channels == 1 or height == width:
        return True
    square_if_channels_first = width == channels
    return not square_if_channels_first and channels <= max(4, min(height, width))


def _check_finite(array: np.ndarray, name: str) -> None:
    if array.dtype.kind in "biu" or np.isfinite([array.min(), array.max()]).all():
        return
    bad = np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))
    raise ValueError(
        f"{name} has NaN or infinity in {len(bad)} of its examples, first at index {bad[0]};"
        " drop those examples or fill in the values"
    )


def _classes(y: np.ndarray, name: str) -> np.ndarray:
    classes = np.unique(y)
    if len(classes) < 2:
        raise ValueError(f"{name} has one class alone, {classes[0]}; a margin needs at least two")
    if y.dtype.kind == "i" and classes[0] < 0 and classes.tolist() != [-1, 1]:
        raise ValueError(
            f"{name} holds {classes[0]}, which may mean unlabelled;"
            " drop those examples, or number the classes from 0"
        )
    return classes


def _check_alike(train: Split, test: Split, names: Mapping[str, str]) -> None:
    if train.x.shape[1:] != test.x.shape[1:]:
        raise ValueError(
            f"the examples of {names['x_train']} have shape {train.x.shape[1:]},"
            f" but those of {names['x_test']} have shape {test.x.shape[1:]}"
        )
    extremes = {names["x_train"]: _extremes(train.x), names["x_test"]: _extremes(test.x)}
    first, second = extremes.values()
    if _on_another_scale(first, second) or _on_another_scale(second, first):
        ranges = [f"{name} from {e.min():.3g} to {e.max():.3g}" for name, e in extremes.items()]
        raise ValueError(
            f"the splits seem to be scaled differently, {' but '.join(ranges)};"
            " save both on one scale"
        )


def _extremes(x: np.ndarray) -> np.ndarray:
    """The lowest and the highest value of evenly spread examples: (2, examples)."""
    sample = x[:: 1 + len(x) // 2000]
    axes = tuple(range(1, x.ndim))
    return np.array([sample.min(axes), sample.max(axes)], float)


def _on_another_scale(extremes: np.ndarray, other: np.ndarray) -> bool:
    """Whether nearly every example of one split is unlike nearly every example of the other.

    That is, it is several times as large, or has negative values where the other has none. A few
    outliers decide nothing, since honest splits of heavy-tailed data differ in theirs.
    """
    small_peak = np.quantile(np.abs(extremes).max(axis=0), 0.05)
    other_large_peak = np.quantile(np.abs(other).max(axis=0), 0.95)
    centred_alone = np.mean(extremes[0] < 0) > 0.95 and other.min() >= 0
    return bool(other_large_peak > 0 and (small_peak > 4 * other_large_peak or centred_alone))


def _numbered(y: np.ndarray, classes: np.ndarray, name: str) -> np.ndarray:
    """Each label's place among the sorted `classes`. A name never equals a number."""
    unseen = y[~np.isin(y, classes)] if y.dtype.kind == classes.dtype.kind else y
    if unseen.size:
        raise ValueError(
            f"{name} has the label {unseen[0]}, which no training example has;"
            " label both splits alike, and shuffle the examples before splitting them"
        )
    return np.searchsorted(classes, y).astype(np.int32)
