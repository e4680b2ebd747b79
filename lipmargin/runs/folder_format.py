"""The names of a run's files, and `run.json` in every version of the format.

In format 2, `run.json` has these keys, and whatever else the trainer adds:

    format      2
    status      "unfinished", "finished" or "diverged"
    n           the number of training examples
    unavoidable_errors
                the fewest training errors that any classifier can make; 0 if it is absent
    segments    a list of {"step", "columns"}: the columns of `metrics.f32` from that step on
    saved       the latest checkpoint's "step", and the "log_lengths" that the logs have at least;
                absent before the first checkpoint

Format 1 had one list of "columns" for the whole run, and no "saved".
"""

import json
import os
from pathlib import Path
from typing import Any

from lipmargin import files

FORMAT = 2
LOGS = ("metrics.jsonl", "metrics.f32", "eval.jsonl")


def is_run(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a run's folder: one with a `run.json`."""
    return Path(os.path.expanduser(path), "run.json").is_file()


def report_path(run: Path, epoch: int) -> Path:
    """Where the report of the evaluation after `epoch` is kept."""
    return run / "reports" / f"epoch_{epoch:05d}.npz"


def analysis_path(run: Path, epoch: int, *, tight: bool, step: int | None = None) -> Path:
    """Where a later analysis is kept: of the weights after `epoch`, or at a `step` inside one."""
    name = f"epoch_{epoch:05d}" if step is None else f"step_{step}"
    return run / "analyses" / f"{name}{'_tight' if tight else ''}.npz"


def read_info(path: Path) -> dict[str, Any]:
    """A run's `run.json`, with the keys of the current format. "format" stays as it is stored.

    Raises:
        FileNotFoundError: the folder has no `run.json`.
        FileExistsError: it has one that lipmargin did not write.
        ValueError: the file is damaged, or comes from a later release.
    """
    if not is_run(path):
        raise FileNotFoundError(f"{path} is not a run's folder: it has no run.json")
    info = read_json(path / "run.json")
    version = info.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"{path} is in run format {version}; this lipmargin reads formats up to {FORMAT}"
        )
    if version not in (1, FORMAT) or "status" not in info:
        raise files.in_the_way(path / "run.json")
    if version == 1:
        info["segments"] = [{"step": 0, "columns": info.pop("columns")}]
    return {"unavoidable_errors": 0} | info


def read_json(path: Path, line: bytes | None = None) -> dict[str, Any]:
    """The JSON object in a file, or in one `line` of it. Raises `ValueError` if it is damaged."""
    try:
        fields = json.loads(path.read_bytes() if line is None else line)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{path} is damaged: it holds no JSON object")
    return fields


def check_log_lengths(run: Path, lengths: list[int]) -> None:
    """Raises `ValueError` if one of the `LOGS` is missing, or has fewer bytes than its length."""
    for name, length in zip(LOGS, lengths, strict=True):
        if not (run / name).is_file() or (run / name).stat().st_size < length:
            raise lost_rows(run / name)


def lost_rows(log: Path) -> ValueError:
    """The error for a log that is shorter than it once was."""
    return ValueError(
        f"{log} is damaged: it has lost rows; restore the file, or move the run's folder away"
        " to train it anew"
    )
