"""Taking a run's folder: one process at a time, and only to go on with the same run."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
import numpy as np

import lipmargin
from lipmargin import files, runs
from lipmargin.runs import folder_format
from lipmargin.training import checkpoints, settings
from lipmargin.training.jobs import Job, RunPlan

_SUBFOLDERS = ("checkpoints", "weights", "reports", "tensorboard")
_FIGURE_FILES = ("run.png", "run.pdf", "run.csv")


class Busy(OSError):
    """Another process holds a folder's lock."""


@contextlib.contextmanager
def locked(lock: Path) -> Iterator[None]:
    """Holds a lock file, or raises `Busy`. The system frees it however its process ends."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    if _holds_something(lock):  # Locking would empty it.
        raise files.in_the_way(lock)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(lock, timeout=0))
        except filelock.Timeout:
            raise Busy(f"another process is training in {lock.parent}") from None
        yield


def inspect(path: Path, plan: RunPlan) -> runs.Run | None:
    """The run in `path` that `plan` goes on with, or None if it starts anew. It writes nothing.

    Raises:
        FileExistsError: something of the user's is where the run would write.
        ValueError: the folder holds another run, or a damaged one.
    """
    for subfolder in (path, *(path / name for name in _SUBFOLDERS)):
        if subfolder.exists() and not subfolder.is_dir():
            raise files.in_the_way(subfolder)
    if not _has_begun(path):
        _check_room_to_start(path, plan)
        return None
    run = runs.load_run(path)
    _check_same_run(run, plan)
    if not has_ended(run, plan.config.epochs):
        _check_room_to_go_on(run)
    return run


def check_figure_is_writable(path: Path) -> None:
    """Raises `FileExistsError` if a file of the user's is where the run's figure goes."""
    files.check_writable(path / name for name in _FIGURE_FILES)


def has_ended(run: runs.Run, epochs: int) -> bool:
    """Whether a run has nothing left to do, when it is asked for this many epochs."""
    return run.status == "diverged" or (run.status == "finished" and run.config["epochs"] == epochs)


def create(path: Path, job: Job, columns: list[str]) -> runs.RunWriter:
    """Starts a run in a folder for which `inspect` gave None."""
    return runs.RunWriter.create(
        path,
        job.plan.settings,
        columns,
        job.data.corrupted,
        steps_per_epoch=job.plan.batching.steps_per_epoch,
        input_shape=job.data.x_train.shape[1:],
        num_classes=job.data.num_classes,
        own_model=not isinstance(job.plan.config.model, str),
        data=job.plan.checksums,
    )


def changed_inputs(stored: Mapping[str, str], checksums: Mapping[str, str]) -> list[str]:
    """How the data, `params` and `frozen` differ from a stored run's, in words."""
    return [
        f"{name} has changed" if name in ("params", "frozen") else f"the data has changed in {name}"
        for name in {**checksums, **stored}
        if stored.get(name) != checksums.get(name)
    ]


def _has_begun(path: Path) -> bool:
    """Whether `path` holds a run that has made a step. One that has not may be replaced."""
    if not runs.is_run(path):
        return False
    info = folder_format.read_info(path)
    return (
        info["status"] != "unfinished"
        or "saved" in info
        or any(_holds_something(path / log) for log in runs.LOGS)
        or checkpoints.latest(path) is not None
    )


def _check_same_run(run: runs.Run, plan: RunPlan) -> None:
    changes = settings.differences(run.config, plan.settings)
    if plan.config.epochs > run.config["epochs"]:
        del changes["epochs"]
    other_inputs = changed_inputs(run.info["data"], plan.checksums)
    if not other_inputs and not plan.config.random_inputs:
        changes.pop("dataset", None)  # The same examples, under another path.
    if reasons := list(changes.values()) or other_inputs:
        raise ValueError(f"{run.path} holds another run: {', '.join(reasons)}; use a new workdir")


def _check_room_to_start(path: Path, plan: RunPlan) -> None:
    taken = [*_reports(path).values()]
    for kind in ("checkpoints", "weights"):
        taken += checkpoints.numbered(path, kind).values()
    if runs.is_run(path):  # It may have kept its initial weights.
        taken = [file for file in taken if not checkpoints.is_ours(file)]
    else:
        taken += [path / log for log in runs.LOGS if _holds_something(path / log)]
        if not _is_a_start_cut_short(path, plan):
            taken += filter(Path.exists, (path / "config.json", path / "corrupted.npy"))
    if taken:
        raise files.in_the_way(taken[0])


def _is_a_start_cut_short(path: Path, plan: RunPlan) -> bool:
    """Such a start leaves this very config, and perhaps its mask of corrupted labels."""
    try:
        if json.loads((path / "config.json").read_bytes()) != plan.settings:
            return False
        mask = path / "corrupted.npy"
        return not mask.exists() or np.load(mask).dtype == bool
    except (EOFError, OSError, ValueError):
        return False


def _check_room_to_go_on(run: runs.Run) -> None:
    latest = checkpoints.latest(run.path)
    step = int(latest.name) if latest else 0
    if run.status == "finished":
        expected = run.config["epochs"] * run.info["steps_per_epoch"]
    else:
        expected = run.info["saved"]["step"] if "saved" in run.info else 0
    if step < expected:
        raise ValueError(
            f"{run.path} cannot go on: the checkpoint checkpoints/{expected} is missing or damaged;"
            " restore it, or use a new workdir"
        )
    epoch = step // run.info["steps_per_epoch"]
    for kind, reached in (("checkpoints", step), ("weights", epoch)):
        for number, path in checkpoints.numbered(run.path, kind).items():
            if number > reached and not checkpoints.is_ours(path):
                raise files.in_the_way(path)
    evaluated = {row["epoch"] for row in run.evaluations}
    for number, path in _reports(run.path).items():
        if number > epoch and number not in evaluated and not _is_report(path):
            raise files.in_the_way(path)


def _reports(path: Path) -> dict[int, Path]:
    """All that is named like an evaluation's report, by epoch."""
    matches = {p: re.fullmatch(r"epoch_(\d{5,})\.npz", p.name) for p in path.glob("reports/*")}
    return {int(match[1]): report for report, match in matches.items() if match}


def _is_report(path: Path) -> bool:
    try:
        lipmargin.Report.load(path)
    except (OSError, ValueError):
        return False
    return True


def _holds_something(path: Path) -> bool:
    return path.exists() and (path.is_dir() or path.stat().st_size > 0)
