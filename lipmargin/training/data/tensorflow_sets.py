"""Image classification sets from TensorFlow Datasets, which is imported only to convert one."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from lipmargin import files
from lipmargin.training.data import npz

if TYPE_CHECKING:
    import tensorflow as tf
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo

SIDE = 64  # Images that differ in size are cropped to a square and resized to this.
_BATCH_SIZE = 1024
_TEST_SPLITS = ("test", "validation", "val")


def is_installed() -> bool:
    """Whether the extra `tfds` is there. Imports nothing."""
    return all(map(importlib.util.find_spec, ("tensorflow", "tensorflow_datasets")))


def names() -> list[str]:
    """The sets whose builders are registered. Asks no server."""
    return _tfds().list_builders(with_community_datasets=False)


def exists(dataset: str, data_dir: Path) -> bool:
    """Whether TFDS can build this set, or finds it prepared."""
    return _is_prepared(dataset, _root(dataset, data_dir)) or _base_name(dataset) in names()


def decode(dataset: str, data_dir: Path) -> dict[str, np.ndarray]:
    """The set's arrays, under the keys of an `.npz`. Downloads it unless it is prepared.

    Raises:
        ValueError: TFDS has no such set, it is not one of labelled images, or it is too large.
        OSError: it cannot be downloaded.
    """
    builder = _builder(dataset, data_dir)
    keys = _image_and_label(builder.info, dataset)
    _prepare(builder, dataset, data_dir)
    splits = builder.info.splits
    if "train" not in splits:
        raise ValueError(f"{dataset} has no train split, only {', '.join(splits)}")
    shape = _image_shape(builder.info.features[keys[0]].shape, dataset)
    dtype = np.dtype(builder.info.features[keys[0]].np_dtype)
    test_splits = [name for name in _TEST_SPLITS if name in splits]
    sizes = [splits[name].num_examples for name in ["train", *test_splits[:1]]]
    npz.require_memory([((size, *shape), dtype) for size in sizes], dataset, train_size=1)
    arrays = dict[str, np.ndarray]()
    arrays["x_train"], arrays["y_train"] = _decode_split(builder, "train", keys, shape, dtype)
    for name in test_splits:
        x, y = _decode_split(builder, name, keys, shape, dtype)
        if y.min() >= 0:  # A test split whose labels are secret has -1 for each.
            return arrays | {"x_test": x, "y_test": y}
    return arrays


def _tfds() -> ModuleType:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Leave the GPU's memory to JAX.
    import tensorflow_datasets

    return tensorflow_datasets


def _base_name(dataset: str) -> str:
    """Without the config and the version of, say, `emnist/letters:3.0.0`."""
    return re.split("[/:]", dataset)[0]


def _is_prepared(dataset: str, root: Path) -> bool:
    name = _base_name(dataset)
    return name.isidentifier() and any((root / name).glob("**/dataset_info.json"))


def _root(dataset: str, data_dir: Path) -> Path:
    """Where TFDS keeps its own files: `data_dir` if it has the set, or else its usual folder."""
    if _is_prepared(dataset, data_dir):
        return data_dir
    usual = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    return files.local_path(usual, "TFDS_DATA_DIR")


def _builder(dataset: str, data_dir: Path) -> DatasetBuilder:
    root = _root(dataset, data_dir)
    try:
        return _tfds().builder(dataset, data_dir=root)
    except (AssertionError, ValueError) as error:  # An unknown version, or an unknown config.
        raise ValueError(f"TensorFlow Datasets has no {dataset}: {_one_line(error)}") from None


def _image_and_label(info: DatasetInfo, dataset: str) -> tuple[str, str]:
    kinds = _tfds().features
    features = dict(info.features.items())
    for image, label, *_ in filter(None, [info.supervised_keys, ("image", "label")]):
        pair = features.get(str(image)), features.get(str(label))
        if isinstance(pair[0], kinds.Image) and isinstance(pair[1], kinds.ClassLabel):
            return image, label
    raise ValueError(f"{dataset} is no image classification set: it has {', '.join(features)}")


def _prepare(builder: DatasetBuilder, dataset: str, data_dir: Path) -> None:
    import requests
    from tensorflow_datasets.core.download import downloader

    downloader.MAX_RETRIES = 3  # Its own 10 take minutes to report no network.
    try:
        if not builder.is_prepared():
            builder.download_and_prepare()
    except (requests.RequestException, _tfds().download.DownloadError) as error:
        raise OSError(
            f"cannot download {dataset}; without a network, convert it on another machine and copy"
            f" its .npz into {data_dir} ({_one_line(error)})"
        ) from None
    except AssertionError as error:  # How TFDS asks for a download by hand.
        raise OSError(f"cannot prepare {dataset}: {_one_line(error)}") from None


def _image_shape(declared: tuple[int | None, ...], dataset: str) -> tuple[int, ...]:
    height, width, channels = declared
    if height and width:
        return height, width, channels or 3
    logging.getLogger(__name__).warning(
        "The images of %s differ in size: each is cropped and resized to %d pixels.", dataset, SIDE
    )
    return SIDE, SIDE, channels or 3


def _decode_split(
    builder: DatasetBuilder,
    split: str,
    keys: tuple[str, str],
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> tuple[np.ndarray, np.ndarray]:
    import tensorflow as tf

    def fitted(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if not image.shape[:2].is_fully_defined():
            side = tf.reduce_min(tf.shape(image)[:2])
            square = tf.image.resize_with_crop_or_pad(image, side, side)
            image = tf.cast(tf.round(tf.image.resize(square, shape[:2], "area")), image.dtype)
        return tf.broadcast_to(image, shape), label

    size = builder.info.splits[split].num_examples
    x, y = np.empty((size, *shape), dtype), np.empty(size, np.int64)
    batches = _examples(builder, split, keys).map(fitted).batch(_BATCH_SIZE)
    for i, (images, labels) in enumerate(batches.as_numpy_iterator()):
        rows = slice(i * _BATCH_SIZE, (i + 1) * _BATCH_SIZE)
        x[rows], y[rows] = images, labels
    return x, y


def _examples(builder: DatasetBuilder, split: str, keys: tuple[str, str]) -> tf.data.Dataset:
    """The split's pairs of an image and a label, whichever file format it was prepared in."""
    import tensorflow as tf

    image, label = keys
    if builder.info.file_format != _tfds().core.FileFormat.ARRAY_RECORD:
        examples = builder.as_dataset(split, read_config=_tfds().ReadConfig(try_autocache=False))
        return examples.map(lambda example: (example[image], example[label]))
    # TensorFlow has no reader for these files, so it is handed the examples one by one.
    source, features = builder.as_data_source(split), builder.info.features
    return tf.data.Dataset.from_generator(
        lambda: ((example[image], example[label]) for example in source),
        output_signature=tuple(features[key].get_tensor_spec() for key in keys),
    )


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
