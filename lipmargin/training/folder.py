"""Taking a run's folder: one process at a time, and only to go on with the same run."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from lipmargin import runs
from lipmargin.training import checkpoints
from lipmargin.training.config import describe
from lipmargin.training.data import Dataset
from lipmargin.training.jobs import Job, fingerprint

# These change no result. The data itself is compared, wherever it lies.
_FREE_FIELDS = ("data_dir", "checkpoint_seconds")


@contextlib.contextmanager
def take(path: Path, job: Job, columns: list[str]) -> Iterator[runs.RunWriter]:
    """Locks the folder, and yields the writer of a new run or of the same run as before."""
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:  # The system frees this lock when its process ends, however it ends.
            stack.enter_context(filelock.FileLock(path / ".lock", timeout=0))
        except filelock.Timeout:
            raise OSError(f"another process is training in {path}") from None
        yield _reopen(path, job, columns) if has_begun(path) else _create(path, job, columns)


def has_begun(path: Path) -> bool:
    """Whether `path` holds a run that has made a step. One that has not may be replaced."""
    if not runs.is_run(path):
        return False
    return any((path / log).stat().st_size for log in runs.LOGS) or bool(checkpoints.latest(path))


def check_same_run(run: runs.Run, config: ConfigDict, data: Dataset) -> None:
    """Raises unless `config` and `data` go on with `run`, perhaps for more epochs."""
    free = _FREE_FIELDS + (("epochs",) if config.epochs > run.config["epochs"] else ())
    changes = [
        f"{name} was {run.config.get(name)!r} and is now {value!r}"
        for name, value in describe(config).items()
        if name not in free and value != run.config.get(name)
    ] or [
        f"the data has changed in {name}"
        for name, checksum in fingerprint(data, config).items()
        if run.info["data"].get(name) != checksum
    ]
    if changes:
        raise ValueError(f"{run.path} holds another run: {', '.join(changes)}; use a new workdir")


def _reopen(path: Path, job: Job, columns: list[str]) -> runs.RunWriter:
    run = runs.load_run(path)
    check_same_run(run, job.config, job.data)
    if run.info["columns"] != columns:
        raise ValueError(f"{path} holds another run: model had other layers; use a new workdir")
    return runs.RunWriter(path)


def _create(path: Path, job: Job, columns: list[str]) -> runs.RunWriter:
    config, data = describe(job.config), job.data
    if not runs.is_run(path) and (foreign := _foreign_files(path, config)):
        raise FileExistsError(
            f"{path} is not a run's folder, and a run would overwrite its"
            f" {foreign[0].relative_to(path)}; use a new workdir"
        )
    return runs.RunWriter.create(
        path,
        config,
        columns,
        data.corrupted,
        steps_per_epoch=job.step.layout.steps_per_epoch,
        input_shape=data.x_train.shape[1:],
        num_classes=data.num_classes,
        own_model=not isinstance(job.config.model, str),
        data=fingerprint(data, job.config),
    )


def _foreign_files(path: Path, config: dict[str, Any]) -> list[Path]:
    """A start that was cut short leaves only empty logs and this very config."""
    patterns = (*runs.LOGS, "config.json", "checkpoints/*", "reports/*")
    found = [file for pattern in patterns for file in path.glob(pattern)]
    found = [file for file in found if file.is_dir() or file.stat().st_size]
    with contextlib.suppress(OSError, ValueError):
        if json.loads((path / "config.json").read_bytes()) == config:
            found.remove(path / "config.json")
    return found
