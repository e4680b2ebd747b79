"""Where `config.dataset` leads: to the embedded digits, a user's file, or a converted TFDS set."""

import difflib
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

import filelock
import numpy as np

from lipmargin import files
from lipmargin.training.data import npz, tensorflow_sets

DIGITS = Path(__file__).with_name("digits.npz")
_COMMON = ("mnist", "fashion_mnist", "cifar10", "cifar100")


def read(dataset: str, data_dir: str, train_size: int = 0) -> dict[str, np.ndarray]:
    """Reads the arrays of a data set as they are stored, converting it from TFDS if need be.

    Args:
        dataset: "digits", the path of an `.npz`, or a name.
        data_dir: the folder in which named sets are kept.
        train_size: how many examples will be trained on, or 0 for all.

    Raises:
        ValueError: the name is unknown, a path is a URL, or the file is damaged.
        OSError: the file is missing, or the set cannot be downloaded.
    """
    return npz.read(_locate(dataset, files.local_path(data_dir, "data_dir")), train_size)


def _locate(dataset: str, data_dir: Path) -> Path:
    if dataset == "digits":
        return DIGITS
    path, cache = files.local_path(dataset, "dataset"), data_dir / _file_name(dataset)
    # A long path makes too long a name for a cache. `Path.is_file` would raise on that.
    if os.path.isfile(cache):
        return cache
    if path.is_file():
        return path
    if path.suffix.lower() == ".npz" or path.is_absolute():
        raise FileNotFoundError(f"dataset {path.absolute()} is not a file")
    _check_name(dataset, data_dir)
    _convert(dataset, cache)
    return cache


def _file_name(dataset: str) -> str:
    """The name with TFDS's punctuation escaped, as in `emnist%2Fletters.npz`."""
    return re.sub(r"[/\\:=,*+]", lambda match: quote(match[0], safe=""), dataset) + ".npz"


def _check_name(dataset: str, data_dir: Path) -> None:
    """Raises a `ValueError` that suggests similar names, unless TFDS has this set."""
    installed = tensorflow_sets.is_installed()
    if installed and tensorflow_sets.exists(dataset, data_dir):
        return
    needs_extra = "needs TensorFlow Datasets (pip install '.[tfds]')"
    if dataset in _COMMON:
        raise ValueError(f"{data_dir} has no {dataset}.npz, and downloading it {needs_extra}")
    names = {"digits", *_COMMON, *(unquote(path.stem) for path in data_dir.glob("[!.]*.npz"))}
    near = difflib.get_close_matches(dataset.lower(), names)
    if installed:
        near += difflib.get_close_matches(dataset.lower(), set(tensorflow_sets.names()) - names, 2)
    hint = f"did you mean {' or '.join(near)}?" if near else "give a name or the path of an .npz."
    others = "" if installed else f" A name that is not in {data_dir} {needs_extra}."
    raise ValueError(f"unknown data set {dataset!r}: {hint}{others}")


def _convert(dataset: str, cache: Path) -> None:
    """The cache appears whole or not at all, and runs that start together convert it once."""
    cache.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache.with_name(f".lipmargin-{cache.stem}.lock")):
        if cache.is_file():
            return
        files.check_writable([cache])  # A folder, or a link to a disk that is not mounted.
        arrays = tensorflow_sets.decode(dataset, cache.parent)
        arrays[npz.FORMAT_KEY] = np.array(npz.FORMAT)
        with files.writing(cache) as temporary:
            np.savez(temporary, **arrays)  # type: ignore[arg-type]
