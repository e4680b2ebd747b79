"""Where arrays live, and how the processes of one job keep in step."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_MESSAGE_CHARACTERS = 500
_MESSAGE_BYTES = 8192


def make_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """One axis, "batch", over `devices`; by default over all devices of all processes."""
    return Mesh(np.array(devices or jax.devices()), ("batch",), axis_types=(AxisType.Auto,))


def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on each device."""
    return NamedSharding(mesh, PartitionSpec())


def by_example(mesh: Mesh) -> NamedSharding:
    """The leading axis split among the devices."""
    return NamedSharding(mesh, PartitionSpec("batch"))


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Copies host arrays, which every process holds alike, onto each device."""

    def copy(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, replicated(mesh), lambda _: array)

    return jax.tree.map(lambda leaf: copy(np.asarray(leaf)), tree)


def memory_per_device(mesh: Mesh) -> int:
    """A device's memory in bytes. The CPU devices of a process share the machine's."""
    stats = mesh.local_devices[0].memory_stats() or {}
    return stats.get("bytes_limit") or psutil.virtual_memory().total // len(mesh.local_devices)


def is_writer() -> bool:
    """Whether this is the one process of the job that touches the run's folder."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every process's small JSON `value`, the writer's first. All must call it."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(message)]


def connect() -> None:
    """Opens the connections between a job's processes. Call it before any slow work.

    JAX opens them at their first use, and gives up on a process that is two minutes late for that.
    Once they are open, the processes wait for each other.
    """
    gather(None)


def from_writer(tree: Any) -> Any:
    """The writer's host arrays, in place of each process's own."""
    return multihost_utils.broadcast_one_to_all(tree) if jax.process_count() > 1 else tree


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Ends the block in all processes at once. If it fails in one, it raises in all.

    Otherwise the others would wait for ever, in their next step, for the one that failed.
    """
    try:
        yield
    except Exception as error:
        gather(f"{type(error).__name__}: {error}"[:_MESSAGE_CHARACTERS])
        raise
    for index, failure in enumerate(gather(None)):
        if failure:
            raise ValueError(f"process {index} stopped with {failure}")
