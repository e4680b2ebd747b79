"""Arrays in the forms that people save them in, brought to one form or refused."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

_WORDS = {"x": ("x", "images", "data", "inputs", "features"), "y": ("y", "labels", "targets")}
_KEYS = {  # A spelling, in lower case and without separators, and the key that it means.
    spelling: f"{letter}_{split or 'train'}"
    for letter, words in _WORDS.items()
    for word in words
    for split in ("train", "test", "")
    for spelling in (word + split, split + word)
}


class Split(NamedTuple):
    """Finite inputs with their channels last, in their own dtype, and one label for each."""

    x: np.ndarray
    y: np.ndarray


def splits(data: Mapping[str, Any]) -> tuple[Split, Split | None, int]:
    """The training split, the test split if there is one, and the number of classes.

    Labels become int32: each one's place among the training set's distinct labels, sorted.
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
    names, found = list(names), dict[str, str]()
    for name in names:
        if key := _KEYS.get(re.sub(r"[\W_]", "", str(name).lower())):
            if key in found:
                raise ValueError(f"both {found[key]} and {name} could be {key}: keep one of them")
            found[key] = name
    has_test = any("test" in str(name).lower() for name in names)
    for key in ("x_train", "y_train", *(("x_test", "y_test") if has_test else ())):
        if key not in found:
            raise ValueError(
                f"the data has no {key}, only {names}: name the arrays, as in"
                " np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)"
            )
    return found


def _split(data: Mapping[str, Any], x_name: str, y_name: str) -> Split:
    x, y = np.asarray(data[x_name]), np.asarray(data[y_name])
    for name, array in (x_name, x), (y_name, y):
        if array.ndim == 0 or array.size == 0:
            raise ValueError(f"{name} holds no examples: its shape is {array.shape}")
    if len(x) != len(y):
        raise ValueError(
            f"the lengths differ: {x_name} has shape {x.shape} and {y_name} has shape {y.shape};"
            " the first axis of each must count the examples"
        )
    return Split(_inputs(x, x_name), _labels(y, y_name))


def _inputs(x: np.ndarray, name: str) -> np.ndarray:
    if not np.can_cast(x.dtype, np.float64, "same_kind"):
        raise ValueError(f"{name} must hold real numbers, not {x.dtype}")
    if x.ndim == 4 and x.shape[1] <= 4 < min(x.shape[2:]):
        raise ValueError(
            f"{name} has shape {x.shape}, which looks like channels first;"
            f" save {name}.transpose(0, 2, 3, 1), which is (n, height, width, channels)"
        )
    _check_finite(x, name)
    return x[..., None] if x.ndim in (1, 3) else x


def _check_finite(array: np.ndarray, name: str) -> None:
    if array.dtype.kind in "biuUSO" or np.isfinite([array.min(), array.max()]).all():
        return
    bad = np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))
    raise ValueError(
        f"{name} has NaN or infinity in {len(bad)} of its examples, first at index {bad[0]};"
        " drop those examples or fill in the values"
    )


def _labels(y: np.ndarray, name: str) -> np.ndarray:
    """A vector of whole numbers, or of class names."""
    if y.dtype == object and all(isinstance(label, str) for label in y.flat):
        y = y.astype(str)
    if y.dtype.kind not in "biufUS":
        raise ValueError(f"{name} must hold whole numbers or class names, not {y.dtype}")
    _check_finite(y, name)
    if y.size != len(y):
        return _from_one_hot(y, name)
    y = y.reshape(-1)
    if y.dtype.kind == "f" and (fractions := y[y != np.round(y)]).size:
        raise ValueError(f"{name} holds {fractions[0]:g}, but class labels are whole numbers")
    return y.astype(str if y.dtype.kind in "US" else np.int64)


def _from_one_hot(y: np.ndarray, name: str) -> np.ndarray:
    if y.ndim != 2 or not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
        raise ValueError(
            f"{name} has shape {y.shape} but is not one-hot; each example needs exactly one class"
        )
    return y.argmax(axis=1)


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
    (low, high), (other_low, other_high) = sorted(
        ((float(x.min()), float(x.max())) for x in (train.x, test.x)), key=lambda ends: ends[1]
    )
    if low == other_low == 0 and high == 1 and other_high == 255:
        raise ValueError(
            f"one of {names['x_train']} and {names['x_test']} runs from 0 to 1 and the other from"
            " 0 to 255; save both on one scale"
        )


def _numbered(y: np.ndarray, classes: np.ndarray, name: str) -> np.ndarray:
    if (unseen := y[~np.isin(y, classes)] if y.dtype.kind == classes.dtype.kind else y).size:
        raise ValueError(
            f"{name} has the label {unseen[0]}, which no training example has;"
            " label both splits alike, and shuffle the examples before splitting them"
        )
    return np.searchsorted(classes, y).astype(np.int32)
