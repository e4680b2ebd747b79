"""From a config to the arrays that a run trains on."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from lipmargin.training.data import forms, inputs, sources
from lipmargin.training.data.forms import Split

FIELDS = (
    "dataset",
    "data_dir",
    "train_size",
    "validation_size",
    "preprocess",
    "label_noise",
    "random_inputs",
    "data_seed",
)
_TEST_SHARE = 0.2  # Of data that comes without a test split.


class Dataset(NamedTuple):
    """The arrays that a run trains and is evaluated on.

    Attributes:
        x_train: preprocessed float32 inputs, (n, height, width, channels) or (n, features).
        y_train: int32 labels from 0 to `num_classes - 1`, (n,).
        x_test: the test inputs, or the held-out ones, preprocessed like `x_train`.
        y_test: their labels, which are never redrawn.
        corrupted: which training labels were redrawn, (n,). One may have come out as it was.
        num_classes: the number of distinct training labels.
        unavoidable_errors: the fewest training errors that any classifier can make.
        input_shift: a number, or one for each channel. The model's input is
            `(x - input_shift) / input_scale`, for `x` in the data's own units, in which pixels
            run from 0 to 1.
        input_scale: a positive number, or one for each channel.
        fitted_bits: the bits of all numbers that preprocessing fitted to the training examples.
            A generalization bound has to pay for them.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    corrupted: np.ndarray
    num_classes: int
    unavoidable_errors: int
    input_shift: np.ndarray | float
    input_scale: np.ndarray | float
    fitted_bits: int


def load(config: ConfigDict, data: Mapping[str, ArrayLike] | None = None) -> Dataset:
    """Reads, splits and preprocesses the data set that the `FIELDS` of `config` describe.

    Args:
        config: a run's config, such as `default_config()` with some fields changed.
        data: arrays under the keys of an `.npz`, which stand in for `config.dataset`.

    Returns:
        The arrays that a run with this config trains on. `data` itself is never changed.

    Raises:
        ValueError: a field or an array is wrong or ambiguous.
        OSError: the data cannot be read or downloaded.

    Example:
        >>> from lipmargin.training import default_config
        >>> digits = load(default_config())
        >>> digits.x_train.shape, digits.num_classes
        ((1437, 8, 8, 1), 10)
    """
    if config.preprocess not in inputs.METHODS:
        raise ValueError(
            f"preprocess must be one of {', '.join(inputs.METHODS)}, not {config.preprocess!r}"
        )
    if data is None:
        data = sources.read(config.dataset, config.data_dir, config.train_size)
    train, test, num_classes = forms.splits(data)
    # Each has its own stream, so that changing one field leaves the other draws as they were.
    order_rng, label_rng, input_rng = np.random.default_rng(config.data_seed).spawn(3)
    chosen, held_out = _choose(order_rng.permutation(len(train.y)), config, test is not None)
    if test is None or len(held_out):
        test = Split(train.x[held_out], train.y[held_out])
    labels, corrupted = _redraw(train.y, config.label_noise, num_classes, label_rng)
    x_train = train.x if len(chosen) == len(train.x) else train.x[chosen]
    x_train, x_test, affine = inputs.preprocess(x_train, test.x, config.preprocess)
    if config.random_inputs:
        inputs.replace_by_gaussians(x_train, x_test, input_rng)
    white = inputs.white_level(train.x)
    return Dataset(
        x_train,
        labels[chosen],
        x_test,
        test.y,
        corrupted[chosen],
        num_classes,
        unavoidable_errors(x_train, labels[chosen]),
        input_shift=affine.shift / white,
        input_scale=affine.scale / white,
        fitted_bits=affine.fitted_bits,
    )


def unavoidable_errors(x: np.ndarray, y: np.ndarray) -> int:
    """The fewest errors that any classifier can make: it gives identical inputs one label.

    Example:
        >>> unavoidable_errors(np.array([[1.0], [1.0], [1.0], [2.0]]), np.array([0, 1, 1, 0]))
        1
    """
    # Hashes stand for the inputs, so that the data is not held twice.
    counts = Counter(zip((hash(example.tobytes()) for example in x), y.tolist(), strict=True))
    # Where an input has several labels, the last one to be stored is its most frequent.
    most_frequent = {example: count for (example, _), count in reversed(counts.most_common())}
    return len(y) - sum(most_frequent.values())


def _choose(order: np.ndarray, config: ConfigDict, has_test: bool) -> tuple[np.ndarray, np.ndarray]:
    """The places of the examples to train on, and of those that stand in for the test set.

    The first come from the front of the shuffled `order` and the second from its back, so that
    training sets are nested across `train_size` and share their held-out examples.
    """
    total = len(order)
    test_size = 0 if has_test else max(1, round(_TEST_SHARE * total))
    pool = order[: total - test_size]
    available = len(pool) - config.validation_size
    if available < 1:
        raise ValueError(
            f"validation_size={config.validation_size} leaves none of {len(pool)} training examples"
        )
    if config.train_size > available:
        held = f" once {total - available} are held out" if available < total else ""
        raise ValueError(
            f"train_size is {config.train_size}, but there are {available} training examples{held}"
        )
    if not has_test:
        logging.getLogger(__name__).warning(
            "The data has no test split: %d of its %d examples are held out.", test_size, total
        )
    held_out = pool[available:] if config.validation_size else order[len(pool) :]
    return np.sort(pool[: config.train_size or available]), np.sort(held_out)


def _redraw(
    labels: np.ndarray, probability: float, num_classes: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The labels, each redrawn uniformly with this probability, and which of them were.

    The draws do not depend on `probability`, so a higher one only redraws further labels.
    """
    corrupted = rng.random(len(labels)) < probability
    drawn = rng.integers(num_classes, size=len(labels), dtype=np.int32)
    return np.where(corrupted, drawn, labels), corrupted
