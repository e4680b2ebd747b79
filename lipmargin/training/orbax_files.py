"""One pytree of host arrays in one Orbax folder, written and read by a single process."""

import asyncio
import contextlib
import errno
import functools
import os
import shutil
import tempfile
from collections.abc import Awaitable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

PARTIAL_SUFFIX = ".orbax-checkpoint-tmp"  # Orbax's name for a folder that is not complete.
_METADATA_BYTES = 2**18


def write(path: Path, tree: dict[str, Any]) -> None:
    """Writes a new folder, which appears whole or not at all. Raises `OSError` if that fails."""
    path.parent.mkdir(exist_ok=True)
    # Running out of room inside Orbax is safe too, but prints pages of tracebacks.
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
    if shutil.disk_usage(path.parent).free < _METADATA_BYTES + size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    try:
        with _plain(path) as plain_path:
            _checkpointer().save(plain_path, tree)
    except ValueError as error:  # How TensorStore, under Orbax, reports a failed write.
        raise OSError(str(error).partition(" [")[0]) from error


def read(path: Path) -> dict[str, Any]:
    """The tree in a folder, as dicts and lists. Raises `ValueError` if it is damaged."""
    try:
        with _plain(path) as plain_path:
            return _checkpointer().restore(plain_path)
    except (OSError, ValueError) as error:
        raise ValueError(f"the checkpoint {path} is damaged and cannot be read") from error


def has_key(path: Path, key: str) -> bool:
    """Whether `path` is an Orbax folder with an array under this top-level key."""
    metadata = path / "_METADATA"
    return metadata.is_file() and f"('{key}',)".encode() in metadata.read_bytes()


def remove(path: Path) -> None:
    """Removes a folder. If that is cut short, what is left is named as partial."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(path.rename(partial))


@contextlib.contextmanager
def _plain(path: Path) -> Iterator[Path]:
    """Orbax reads a path as a pattern. One with a pattern's signs is reached through a link."""
    path = path.absolute()
    if not set(path.as_posix()) & set("[*?\\"):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "link")
        link.symlink_to(path.parent, target_is_directory=True)
        yield link / path.name


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Slow to import, and not needed before the first checkpoint.

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=_array_handlers()
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@functools.cache
def _array_handlers() -> Any:
    import orbax.checkpoint as ocp

    class PatientHandler(ocp.type_handlers.NumpyHandler):
        """Reads and writes each array apart, and waits for all before it raises for one.

        Orbax closes its event loop at the first array that fails. Each one that is still under way
        would then print "Event loop is closed".
        """

        async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
            read = super().deserialize
            reads = [read([info], args and [args[i]]) for i, info in enumerate(infos)]
            return [array for (array,) in await _all_ended(reads)]

        async def _background_serialize(self, values: Any, infos: Any, args: Any = None) -> None:
            write = super()._background_serialize
            arrays = zip(values, infos, args, strict=True)
            await _all_ended([write([value], [info], [arg]) for value, info, arg in arrays])

    handlers = ocp.type_handlers
    return handlers.create_type_handler_registry(
        (np.ndarray, PatientHandler()), (jax.Array, handlers.get_type_handler(jax.Array))
    )


async def _all_ended(operations: Sequence[Awaitable[Any]]) -> list[Any]:
    """Like `asyncio.gather`, but raises the first failure only once every operation has ended."""
    outcomes = await asyncio.gather(*operations, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes
