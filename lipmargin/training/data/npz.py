"""Reads an `.npz` of examples. Its headers are judged first, and nothing is ever unpickled."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
import psutil

from lipmargin.training.data import forms

FORMAT = 1  # The version of converted data sets. A user's own file carries none.
FORMAT_KEY = "lipmargin_format"

Header = tuple[tuple[int, ...], np.dtype]

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, TokenError, ValueError)
_OTHER_FILES = {  # What a file that cannot be opened is, by its first bytes.
    b"PK": "is truncated or damaged; copy or save it again",
    b"\x80": "is a pickle, which is never loaded; save the arrays with np.savez",
    b"\x93NUMPY": "holds a single array; save x_train and y_train together with np.savez",
    b"": "is not an .npz file; save the arrays with np.savez",
}


def read(path: Path, train_size: int = 0) -> dict[str, np.ndarray]:
    """Reads a file's inputs and labels, under their own names. Other arrays are left unread.

    Args:
        path: an `.npz` file.
        train_size: how many examples will be trained on, or 0 for all. It affects only the check
            that they fit into memory.

    Raises:
        ValueError: the file is damaged, of another kind, or too large for the memory.
    """
    with _open(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if FORMAT_KEY in names and (version := _array(archive, FORMAT_KEY).tolist()) != FORMAT:
            raise ValueError(
                f"{path} is in data format {version}, and this lipmargin reads format {FORMAT};"
                " delete the file to convert the data set again"
            )
        if names == ["arr_0"]:  # Perhaps a dict that was saved whole, and so pickled.
            _header(archive, "arr_0")
        headers = {name: _header(archive, name) for name in forms.find_keys(names).values()}
        if forms.CHANNELS_KEY in names:
            with contextlib.suppress(ValueError):  # It may be a pickled list of channels' names.
                headers[forms.CHANNELS_KEY] = _header(archive, forms.CHANNELS_KEY)
        require_memory(headers.values(), str(path), train_size)
        return {name: _array(archive, name) for name in headers}


def require_memory(arrays: Iterable[Header], what: str, train_size: int = 0) -> None:
    """Refuses arrays that cannot be held beside a float32 copy of the examples in use.

    Raises:
        ValueError: they need more memory than is available. The message starts with `what`.
    """
    needed = 0
    for shape, dtype in arrays:
        rows, row_size = math.prod(shape[:1]), math.prod(shape[1:])
        needed += (rows * dtype.itemsize + min(rows, train_size or rows) * 4) * row_size
    available = psutil.virtual_memory().available
    if needed > available:
        raise ValueError(
            f"{what} needs {needed / 2**30:,.1f} GiB of memory, and {available / 2**30:,.1f} GiB"
            " is available; use fewer or smaller examples"
        )


def _open(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except _DAMAGE:
        with path.open("rb") as file:
            start = file.read(8)
        cause = next(text for magic, text in _OTHER_FILES.items() if start.startswith(magic))
        raise ValueError(f"{path} {cause}") from None


def _header(archive: zipfile.ZipFile, name: str) -> Header:
    with _member(archive, name) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise ValueError(
            f"{name} in {archive.filename} holds pickled objects, which are never loaded; save"
            " arrays of numbers or strings, each of one shape, as np.savez(path, x_train=..., ...)"
        )
    return shape, dtype


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with _member(archive, name) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def _member(archive: zipfile.ZipFile, name: str) -> Iterator[IO[bytes]]:
    try:
        with archive.open(f"{name}.npy") as file:
            yield file
    except _DAMAGE as error:
        raise ValueError(f"{name} in {archive.filename} is truncated or damaged: {error}") from None
