"""A run's Orbax checkpoints: its latest state, and the weights of the epochs that it keeps.

    checkpoints/STEP      each part of the `State` under its name, and how long the logs were
    weights/epoch_EPOCH   the variables alone

Orbax gives a folder its name once it is complete, and only then is the checkpoint before it
removed. Format 1 stored every part but the variables in one list, "rest".
"""

import re
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

import lipmargin
from lipmargin import runs
from lipmargin.training import orbax_files, weights
from lipmargin.training.step import State
from lipmargin.training.weights import Variables

_NAMES = {"checkpoints": r"(\d+)", "weights": r"epoch_(\d{5,})"}


def numbered(run: Path, kind: str) -> dict[int, Path]:
    """All that is named like our "checkpoints" or "weights", ours or not, by step or epoch."""
    matches = {path: re.fullmatch(_NAMES[kind], path.name) for path in run.glob(f"{kind}/*")}
    return {int(match[1]): path for path, match in matches.items() if match}


def saved(run: Path, kind: str) -> dict[int, Path]:
    """The run's own "checkpoints" by step, or its "weights" by epoch."""
    return {number: path for number, path in numbered(run, kind).items() if is_ours(path)}


def is_ours(path: Path) -> bool:
    """Whether lipmargin wrote this folder, by the names of its arrays."""
    return orbax_files.has_key(path, "lipmargin_format") or orbax_files.has_key(path, "log_lengths")


def latest(run: Path) -> Path | None:
    """The run's newest checkpoint, if it has any."""
    by_step = saved(run, "checkpoints")
    return by_step[max(by_step)] if by_step else None


def save(run: Path, state: State, log_lengths: list[int]) -> None:
    """Saves a state of host arrays, and removes the checkpoint before it."""
    parts = {name: _arrays(part) for name, part in state._asdict().items()}
    tree: dict[str, Any] = {name: arrays for name, arrays in parts.items() if arrays}
    tree |= {"variables": state.variables, "log_lengths": np.array(log_lengths)}
    try:
        _write(run / "checkpoints" / str(state.step), tree)
    finally:
        by_step = saved(run, "checkpoints")
        for step in sorted(by_step)[:-1]:
            orbax_files.remove(by_step[step])
        _remove_partial(run, "checkpoints")


def keep_weights(run: Path, epoch: int, variables: Variables) -> None:
    """Saves the variables after `epoch` for good."""
    _write(run / "weights" / f"epoch_{epoch:05d}", {"variables": variables})


def drop_weights_from(run: Path, epoch: int) -> None:
    """Removes the weights of `epoch` and later ones, which a resumed run will train again."""
    for number, path in saved(run, "weights").items():
        if number >= epoch:
            orbax_files.remove(path)
    _remove_partial(run, "weights")


def restore(path: Path, like: State) -> tuple[State, list[int]]:
    """The saved state, as host arrays in the structure of `like`, and the lengths of the logs.

    Its `monitor` is None if the saved one does not fit, or comes from another release. It can be
    rebuilt from the weights.

    Raises:
        ValueError: the checkpoint is damaged, or belongs to another model or optimizer.
    """
    tree = orbax_files.read(path)
    parts: dict[str, Any] = {"variables": _variables(path, tree, like.variables)}
    if "rest" in tree:
        tree |= _parts_of_format_1(tree["rest"], like)
    if not np.array_equal(tree.get("lipmargin_release", []), _release()):
        parts["monitor"] = None  # Another release may mean something else by the same shapes.
    for name in State._fields:
        if name not in parts:
            parts[name] = _filled(getattr(like, name), tree.get(name, []))
        if parts[name] is None and getattr(like, name) is not None and name != "monitor":
            raise ValueError(f"{name}: {path} holds another state than this one; use a new workdir")
    return State(**parts), tree["log_lengths"].tolist()


def read_variables(path: Path, like: Variables) -> Variables:
    """The variables in a checkpoint or in kept weights. They must have the shapes of `like`."""
    return _variables(path, orbax_files.read(path), like)


def read_reference(path: Path, like: Variables) -> Variables:
    """The initial variables, from the checkpoint of a run with `reference="init"`."""
    tree = orbax_files.read(path)
    arrays = tree["rest"][-len(_arrays(like)) :] if "rest" in tree else tree["reference"]
    return _filled(like, arrays)


def _write(path: Path, tree: dict[str, Any]) -> None:
    stamp = {"lipmargin_format": np.array(runs.FORMAT), "lipmargin_release": _release()}
    orbax_files.write(path, tree | stamp)


def _release() -> np.ndarray:
    return np.frombuffer(lipmargin.__version__.encode(), np.uint8)


def _variables(path: Path, tree: dict[str, Any], like: Variables) -> Variables:
    if mismatch := weights.first_mismatch(tree["variables"], like):
        raise ValueError(f"model: {path} holds other weights than this model has: {mismatch}")
    arrays = weights.by_name(tree["variables"])
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[k] for k in weights.by_name(like)])


def _parts_of_format_1(rest: list[np.ndarray], like: State) -> dict[str, list[np.ndarray]]:
    """`rest` holds the step, then the optimizer's state, the monitor's, and the reference."""
    return {
        "step": rest[:1],
        "optimizer": rest[1 : 1 + len(_arrays(like.optimizer))],
        "reference": rest[len(rest) - len(_arrays(like.reference)) :],
    }


def _arrays(part: Any) -> list[np.ndarray]:
    """A pytree's leaves, without the empty ones, which Orbax refuses."""
    return [leaf for leaf in jax.tree.leaves(part) if leaf.size]


def _filled(like: Any, arrays: list[np.ndarray]) -> Any:
    """The inverse of `_arrays`, or None if the arrays do not have the shapes of `like`."""
    if [array.shape for array in arrays] != [leaf.shape for leaf in _arrays(like)]:
        return None
    remaining = iter(arrays)
    return jax.tree.map(
        lambda leaf: next(remaining) if leaf.size else np.zeros(leaf.shape, leaf.dtype), like
    )


def _remove_partial(run: Path, kind: str) -> None:
    """Removes what a stopped process was still writing or removing."""
    for path in run.glob(f"{kind}/*"):
        name, suffix, _ = path.name.partition(orbax_files.PARTIAL_SUFFIX)
        if suffix and re.fullmatch(_NAMES[kind], name):
            shutil.rmtree(path, ignore_errors=True)
