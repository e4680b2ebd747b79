"""The run folder: its format, and how it is written and read.

    run.json        the format's version, the status, and what the run was trained on
    config.json     the config's fields, by name
    metrics.jsonl   one row a step
    metrics.f32     the same rows as packed float32, which load without parsing
    eval.jsonl      one row an evaluation
    reports/        each evaluation's `Report`, with its training and test margins
    corrupted.npy   which training labels were redrawn

The logs only grow at their ends and every other file is replaced in one move, so a reader never
sees half a row or half a file, whenever the writer was stopped.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import lipmargin
from lipmargin import files

if TYPE_CHECKING:
    from lipmargin.analysis.report import Report

FORMAT = 1
LOGS = ("metrics.jsonl", "metrics.f32", "eval.jsonl")


@dataclasses.dataclass(frozen=True)
class Run:
    """A training run, as `load_run` found it.

    Attributes:
        path: the run's folder.
        config: the config's fields, by name.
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
        """The first epoch that ended without a training error, if any did."""
        return next((row["epoch"] for row in self.evaluations if row["train_error"] == 0), None)

    @functools.cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """One array a column of `metrics.jsonl`. Row `step` is after that many updates."""
        columns = self.info["columns"]
        values = np.fromfile(self.path / "metrics.f32", "<f4")
        steps = len(values) // len(columns)
        table = values[: steps * len(columns)].reshape(steps, len(columns))
        return {"step": np.arange(steps), **dict(zip(columns, table.T, strict=True))}

    @property
    def corrupted(self) -> np.ndarray:
        """For each training example, whether its label was redrawn."""
        return np.load(self.path / "corrupted.npy")

    def evaluation(self, epoch: int | None = None) -> dict[str, Any]:
        """The row of the evaluation after `epoch`; by default the last."""
        for row in reversed(self.evaluations):
            if epoch in (None, row["epoch"]):
                return row
        which = "yet" if epoch is None else f"after epoch {epoch}"
        raise ValueError(f"{self.path} has no evaluation {which}")

    def report(self, epoch: int | None = None) -> Report:
        """The `Report` of the evaluation after `epoch`; by default the last."""
        return lipmargin.Report.load(_report_path(self.path, self.evaluation(epoch)["epoch"]))


def is_run(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a run's folder."""
    return (Path(path) / "run.json").is_file()


def load_run(path: str | os.PathLike[str]) -> Run:
    """Reads a run's folder. The run may be finished, stopped or still going."""
    path = Path(path)
    if not is_run(path):
        raise FileNotFoundError(f"{path} is not a run's folder: it has no run.json")
    info = _parse(path / "run.json")
    if info.get("format") != FORMAT:
        raise ValueError(
            f"{path} is in run format {info.get('format')}; this lipmargin reads format {FORMAT}"
        )
    *lines, _unfinished = (path / "eval.jsonl").read_bytes().split(b"\n")
    rows = [_parse(path / "eval.jsonl", line) for line in lines]
    evaluations = [{k: math.nan if v is None else v for k, v in row.items()} for row in rows]
    return Run(path, _parse(path / "config.json"), info, evaluations)


class RunWriter:
    """Writes a run's folder. `RunWriter(path)` continues one, and `create` starts one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.info = _parse(self.path / "run.json")
        cells = [json.dumps(name).replace("%", "%%") + ": \0%.9g" for name in self.info["columns"]]
        self._template = '{"step": %d, ' + ", ".join(cells) + "}\n"

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        config: Mapping[str, Any],
        columns: Sequence[str],
        corrupted: np.ndarray,
        **info: Any,
    ) -> RunWriter:
        """Starts a run with these per-step `columns`; `info` goes into `run.json`."""
        path = Path(path)
        (path / "reports").mkdir(parents=True, exist_ok=True)
        for name in LOGS:
            (path / name).touch()
        np.save(path / "corrupted.npy", corrupted)
        _write_json(path / "config.json", config)
        header = {"format": FORMAT, "status": "unfinished", "n": len(corrupted)}
        _write_json(path / "run.json", {**header, **info, "columns": list(columns)})
        return cls(path)

    def set_config(self, config: Mapping[str, Any]) -> None:
        _write_json(self.path / "config.json", config)

    def set_status(self, status: str, **info: Any) -> None:
        self.info.update(status=status, **info)
        _write_json(self.path / "run.json", self.info)

    def add_steps(self, first_step: int, rows: np.ndarray) -> None:
        """Appends a (steps, columns) array."""
        # Several times faster than `json`. The NUL marks the values: no escaped name holds one.
        values = np.where(np.isfinite(rows), rows, np.nan).tolist()
        text = "".join(self._template % (i, *row) for i, row in enumerate(values, first_step))
        self._append("metrics.jsonl", text.replace("\0nan", "null").replace("\0", "").encode())
        self._append("metrics.f32", rows.astype("<f4").tobytes())

    def add_evaluation(self, epoch: int, step: int, report: Report) -> dict[str, Any]:
        """Saves `report`, then appends its row and returns it."""
        report.save(_report_path(self.path, epoch))
        row = {"epoch": epoch, "step": step, **report.row()}
        strict = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._append("eval.jsonl", json.dumps(strict).encode() + b"\n")
        return row

    def mark(self) -> list[int]:
        """Forces the logs onto the disk, and returns their lengths for `rewind`."""
        for name in LOGS:
            files.sync(self.path / name)
        return [(self.path / name).stat().st_size for name in LOGS]

    def rewind(self, lengths: Sequence[int] = (0,) * len(LOGS)) -> None:
        """Drops all that was written after a `mark`, since a resumed run writes it again."""
        logs = {self.path / name: length for name, length in zip(LOGS, lengths, strict=True)}
        for log, length in logs.items():
            if log.stat().st_size < length:
                raise ValueError(f"{log} has lost rows since the last checkpoint; restore the file")
        for log, length in logs.items():
            os.truncate(log, length)
        kept = {_report_path(self.path, row["epoch"]) for row in load_run(self.path).evaluations}
        for report in set((self.path / "reports").glob("*epoch_*")) - kept:
            report.unlink()

    def _append(self, name: str, data: bytes) -> None:
        with open(self.path / name, "ab") as log:
            log.write(data)


def _report_path(run: Path, epoch: int) -> Path:
    return run / "reports" / f"epoch_{epoch:05d}.npz"


def _write_json(path: Path, fields: Mapping[str, Any]) -> None:
    with files.replacing(path) as temporary:
        temporary.write_text(json.dumps(dict(fields), indent=2, allow_nan=False) + "\n")


def _parse(path: Path, line: bytes | None = None) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes() if line is None else line)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
