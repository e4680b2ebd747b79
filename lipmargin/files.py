"""Writing files safely: never half a file, and never over a file of the user's.

lipmargin chooses the names of its figures and tables, so a user's own file may be in their way.
`writing` leaves a receipt, the checksum of what it wrote, in the hidden folder `.lipmargin` beside
the file. It replaces only a file that still matches its receipt.
"""

import contextlib
import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

PARTIAL_PREFIX = ".lipmargin-partial-"  # Starts the name of a file that is still being written.
_RECEIPTS = ".lipmargin"

# Version 0.1 left no receipts. Its tables are known by their first lines.
_FIGURE_HEADER = re.compile(rb"panel,x_axis,y_axis,series,line,x,y\r?\n")
_SUMMARY_HEADER = re.compile(rb"run,.*,status,diverged_at,fitted,first_fit_epoch,train_error,")


def local_path(path: str | os.PathLike[str], name: str) -> Path:
    """A path as a user wrote it, with `~` expanded.

    Args:
        path: the user's text.
        name: what the path is for, such as "workdir", for the error's message.

    Returns:
        The path. It need not exist.

    Raises:
        ValueError: it is a URL, which would otherwise become a local folder named `s3:`.

    Example:
        >>> local_path("runs/first", "workdir").name
        'first'
    """
    text = os.fspath(path)
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):  # One letter would be a Windows drive.
        raise ValueError(
            f"{name} must be a local path, not the URL {text}; mount the bucket and give the"
            " mounted folder, or use a local folder and copy it"
        )
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` once it is written in full.

    Whatever is at `path` is replaced, so this is for a file that the user named, or that is known
    to be lipmargin's. For any other, use `writing`. The temporary path has the same suffix.
    """
    name = f"{PARTIAL_PREFIX}{zlib.crc32(os.fsencode(path.name)):08x}{path.suffix}"
    temporary = path.with_name(name)
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Like `replacing`, but only if `path` is free or holds what lipmargin last wrote there.

    Raises:
        FileExistsError: something else is at `path`. It is left as it is.
    """
    check_writable([path])
    with replacing(path) as temporary:
        yield temporary
        # The receipt covers the old file too, in case this process dies before replacing it.
        versions = [file for file in (path, temporary) if file.exists()]
        _receipt(path).parent.mkdir(exist_ok=True)
        with replacing(_receipt(path)) as receipt:
            receipt.write_text("\n".join(map(_checksum, versions)))


def check_writable(paths: Iterable[Path]) -> None:
    """Raises `FileExistsError` for the first of `paths` that `writing` would refuse."""
    for path in paths:
        if is_foreign(path):
            raise in_the_way(path)


def is_foreign(path: Path) -> bool:
    """Whether something is at `path` that `writing` did not leave there."""
    if not path.is_file():
        return os.path.lexists(path)
    if _receipt(path).is_file():
        return _checksum(path) not in _receipt(path).read_text().split()
    return not _predates_receipts(path)


def in_the_way(path: Path) -> FileExistsError:
    """The error for something of the user's at a path that lipmargin needs."""
    return FileExistsError(
        f"{path} is in the way: lipmargin did not write it, or it was changed since;"
        " move it, or use another folder"
    )


def sync(path: Path) -> None:
    """Returns once the file's contents are on the disk."""
    with open(path, "ab") as file:
        os.fsync(file.fileno())


def _receipt(path: Path) -> Path:
    return path.parent / _RECEIPTS / f"{path.name}.sha256"


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _predates_receipts(path: Path) -> bool:
    """Whether this is a summary or a figure of version 0.1. Each figure came with its table."""
    table = path.with_suffix(".csv")
    if not table.is_file():
        return False
    with table.open("rb") as file:
        header = file.readline(2**16)
    if path == table:
        return bool(_FIGURE_HEADER.match(header) or _SUMMARY_HEADER.match(header))
    return bool(_FIGURE_HEADER.match(header)) and b"Matplotlib" in path.read_bytes()
