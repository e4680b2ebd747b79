"""Reading a run's folder, whether the run is finished, stopped or still going."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import lipmargin
from lipmargin import files
from lipmargin.runs import folder_format
from lipmargin.runs.folder_format import LOGS

if TYPE_CHECKING:
    from lipmargin.analysis.report import Report


@dataclasses.dataclass(frozen=True)
class Run:
    """A training run, as `load_run` read it.

    Attributes:
        path: the run's folder.
        config: the settings that the run used, by name.
        info: the contents of `run.json`.
        evaluations: one row an evaluation: `epoch`, `step` and `Report.row()`. What was not finite
            reads as NaN.
    """

    path: Path
    config: dict[str, Any]
    info: dict[str, Any] = dataclasses.field(repr=False)
    evaluations: list[dict[str, Any]] = dataclasses.field(repr=False)

    @property
    def status(self) -> str:
        """One of "unfinished", "finished" and "diverged"."""
        return self.info["status"]

    @property
    def n(self) -> int:
        """The number of training examples."""
        return self.info["n"]

    @property
    def first_fit_epoch(self) -> int | None:
        """The first epoch that ended with a fit, as `is_fit` defines it, if any did."""
        fits = (row["epoch"] for row in self.evaluations if self.is_fit(row["train_error"]))
        return next(fits, None)

    def is_fit(self, train_error: float) -> bool:
        """Whether no classifier could have a lower training error than this.

        That is 0, unless identical training inputs have different labels.
        """
        return self.avoidable_errors(train_error) <= 0

    def avoidable_errors(self, train_error: float) -> int:
        """How many more training examples are wrong at this error than any classifier must have."""
        return round(train_error * self.n) - self.info["unavoidable_errors"]

    @functools.cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """One array of shape (steps,) for each column of `metrics.jsonl`.

        Entry `step` is after that many updates. If the run was resumed by a release with other
        columns, each is NaN at the steps that did not log it.
        """
        values = np.fromfile(self.path / "metrics.f32", "<f4")
        segments = self.info["segments"]
        ends = [segment["step"] for segment in segments[1:]] + [math.inf]
        tables = []
        for segment, end in zip(segments, ends, strict=True):
            width = len(segment["columns"])
            rows = min(end - segment["step"], len(values) // width)
            table, values = np.split(values, [rows * width])
            tables.append((segment, table.reshape(rows, width)))
        steps = sum(len(table) for _, table in tables)
        names = dict.fromkeys(name for segment in segments for name in segment["columns"])
        columns = {name: np.full(steps, np.nan, np.float32) for name in names}
        for segment, table in tables:
            for name, column in zip(segment["columns"], table.T, strict=True):
                columns[name][segment["step"] :][: len(column)] = column
        return {"step": np.arange(steps), **columns}

    @property
    def corrupted(self) -> np.ndarray:
        """For each training example, whether its label was redrawn. Shape (n,)."""
        path = self.path / "corrupted.npy"
        try:
            return np.load(path)
        except (EOFError, ValueError) as error:
            raise ValueError(f"{path} is damaged and cannot be read") from error

    def evaluation(self, epoch: int | None = None) -> dict[str, Any]:
        """The row of the evaluation after `epoch`; by default the last.

        Raises:
            ValueError: there is no such evaluation.
        """
        for row in reversed(self.evaluations):
            if epoch in (None, row["epoch"]):
                return row
        which = "yet" if epoch is None else f"after epoch {epoch}"
        raise ValueError(f"{self.path} has no evaluation {which}")

    def report(self, epoch: int | None = None) -> Report:
        """The `Report` of the evaluation after `epoch`; by default the last.

        Raises:
            ValueError: there is no such evaluation, or its file is damaged.
        """
        epoch = self.evaluation(epoch)["epoch"]
        return lipmargin.Report.load(folder_format.report_path(self.path, epoch))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Reads a run's folder. The run may be finished, stopped or still going.

    Args:
        path: the folder, which was the run's `workdir`.

    Returns:
        The run. Its steps and reports are read when they are first used.

    Raises:
        FileNotFoundError: `path` is not a run's folder.
        ValueError: one of its files is damaged, or it was written by a later release.

    Example:
        ```python
        run = load_run("runs/first")
        run.metrics["loss"], run.evaluation()["test_error"]
        ```
    """
    path = files.local_path(path, "a run's folder")
    info = folder_format.read_info(path)
    lengths = info["saved"]["log_lengths"] if "saved" in info else [0] * len(LOGS)
    folder_format.check_log_lengths(path, lengths)
    config = folder_format.read_json(path / "config.json")
    run = Run(path, config, info, read_evaluations(path))
    if info["format"] == 1 and run.status == "finished":
        _check_logs_reach_the_end(run)
    return run


def read_evaluations(path: Path) -> list[dict[str, Any]]:
    """The whole rows of a run's `eval.jsonl`, with NaN for null."""
    *lines, _unfinished = (path / "eval.jsonl").read_bytes().split(b"\n")
    rows = [folder_format.read_json(path / "eval.jsonl", line) for line in lines]
    return [{k: math.nan if v is None else v for k, v in row.items()} for row in rows]


def _check_logs_reach_the_end(run: Run) -> None:
    """Format 1 recorded no lengths, but a finished run's logs must end with its last step."""
    steps = run.config["epochs"] * run.info["steps_per_epoch"]
    width = len(run.info["segments"][0]["columns"])
    with open(run.path / "metrics.jsonl", "rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 2**22))  # Far more than one row.
        tail = log.read()
    is_whole = {
        "metrics.jsonl": tail.endswith(b"\n") and b'{"step": %d,' % (steps - 1) in tail,
        "metrics.f32": (run.path / "metrics.f32").stat().st_size >= 4 * steps * width,
        "eval.jsonl": any(row["step"] == steps for row in run.evaluations),
    }
    for name in LOGS:
        if not is_whole[name]:
            raise folder_format.lost_rows(run.path / name)
