"""Orbax checkpoints: a run's state, and how long its logs were at that moment.

A checkpoint is a folder named for its step. Orbax gives it that name once it is complete, and only
then is the one before it removed.
"""

import errno
import os
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lipmargin.training.classifier import Variables
from lipmargin.training.step import State

_METADATA_BYTES = 2**18


def save(run: Path, state: State, log_lengths: list[int]) -> None:
    """Saves a state of host arrays."""
    folder = run.absolute() / "checkpoints"
    path = folder / str(state.step)
    rest = jax.tree.leaves(state._replace(variables={}))
    tree = {"variables": state.variables, "rest": rest, "log_lengths": np.array(log_lengths)}
    # Running out of room inside Orbax is safe too, but prints pages of tracebacks.
    if shutil.disk_usage(run).free < _METADATA_BYTES + sum(x.nbytes for x in jax.tree.leaves(tree)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    try:
        _checkpointer().save(path, tree)
    except ValueError as error:  # How TensorStore, under Orbax, reports a failed write.
        raise OSError(str(error).partition(" [")[0]) from error
    finally:
        for stale in set(folder.glob("*")) - {latest(run)}:
            shutil.rmtree(stale, ignore_errors=True)


def latest(run: Path) -> Path | None:
    saved = [path for path in run.absolute().glob("checkpoints/*") if path.name.isdigit()]
    return max(saved, key=lambda path: int(path.name), default=None)


def restore(path: Path, like: State) -> tuple[State, list[int]]:
    """The saved state, as host arrays in the structure of `like`, and the lengths of the logs."""
    tree = _read(path)
    structure = jax.tree.structure(like._replace(variables={}))
    if _shapes(tree["variables"]) != _shapes(like.variables):
        raise ValueError(
            f"model: {path} holds other weights than this model has; use a new workdir"
        )
    if _shapes(tree["rest"]) != _shapes(like._replace(variables={})):
        raise ValueError(f"optimizer: {path} holds another state than this one; use a new workdir")
    variables = jax.tree.unflatten(
        jax.tree.structure(like.variables), jax.tree.leaves(tree["variables"])
    )
    state = jax.tree.unflatten(structure, tree["rest"])._replace(variables=variables)
    return state, tree["log_lengths"].tolist()


def read_variables(path: Path) -> Variables:
    return _read(path)["variables"]


def _read(path: Path) -> dict[str, Any]:
    try:
        return _checkpointer().restore(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"the checkpoint {path} is damaged and cannot be read") from error


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Slow to import, and not needed before the first checkpoint.

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
