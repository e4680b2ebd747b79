"""Writing a run's folder, so that it can be read and resumed whenever the writer is stopped."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lipmargin import files
from lipmargin.runs import folder_format
from lipmargin.runs.folder_format import FORMAT, LOGS
from lipmargin.runs.reading import read_evaluations

if TYPE_CHECKING:
    from lipmargin.analysis.report import Report


class RunWriter:
    """Writes a run's folder. `RunWriter(path)` continues one, and `create` starts one.

    A folder in an older format is in the current one after the first write.

    Attributes:
        path: the run's folder.
        info: the contents of `run.json`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.info = folder_format.read_info(self.path)

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        config: Mapping[str, Any],
        columns: Sequence[str],
        corrupted: np.ndarray,
        **info: Any,
    ) -> RunWriter:
        """Starts a run. The caller has made sure that nothing of the user's is in its way.

        Args:
            path: the run's folder.
            config: the settings, as JSON values.
            columns: the names in a step's row.
            corrupted: for each training example, whether its label was redrawn.
            **info: further JSON values for `run.json`.
        """
        path = Path(path)
        (path / "reports").mkdir(parents=True, exist_ok=True)
        for name in LOGS:
            (path / name).touch()
        _write_json(path / "config.json", config)
        with files.replacing(path / "corrupted.npy") as temporary:
            np.save(temporary, corrupted)
        header = {"format": FORMAT, "status": "unfinished", "n": len(corrupted)}
        segments = [{"step": 0, "columns": list(columns)}]
        _write_json(path / "run.json", {**header, **info, "segments": segments})
        return cls(path)

    @property
    def columns(self) -> list[str]:
        """The names in the rows that `add_steps` takes."""
        return self.info["segments"][-1]["columns"]

    def set_columns(self, step: int, columns: Sequence[str]) -> None:
        """Names the columns from `step` on. The logs must hold the steps before it, and no more."""
        segments = [segment for segment in self.info["segments"] if segment["step"] < step]
        if not segments or segments[-1]["columns"] != list(columns):
            segments.append({"step": step, "columns": list(columns)})
        self._update_info(segments=segments)

    def set_config(self, config: Mapping[str, Any]) -> None:
        """Replaces the recorded settings."""
        _write_json(self.path / "config.json", config)

    def set_status(self, status: str, **info: Any) -> None:
        """Records the status, and further JSON values that go with it."""
        self._update_info(status=status, **info)

    def set_saved(self, step: int, log_lengths: Sequence[int]) -> None:
        """Records a complete checkpoint. The logs are never again shorter than `log_lengths`."""
        self._update_info(saved={"step": step, "log_lengths": list(log_lengths)})

    def add_steps(self, first_step: int, rows: np.ndarray) -> None:
        """Appends the rows of consecutive steps, an array of shape (steps, columns)."""
        import orjson  # It comes with the extra `train`, which reading a run does not need.

        rows, names = rows.astype("<f4"), ("step", *self.columns)
        # orjson writes a float32 with the fewest digits that identify it, and NaN as null.
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        lines = (
            orjson.dumps(dict(zip(names, (step, *row), strict=True)), option=options)
            for step, row in enumerate(rows, first_step)
        )
        self._append("metrics.jsonl", b"".join(lines))
        self._append("metrics.f32", rows.tobytes())

    def add_evaluation(
        self, epoch: int, step: int, report: Report, **measures: float
    ) -> dict[str, Any]:
        """Saves `report`, then appends its row, with any further `measures`, and returns that."""
        report.save(folder_format.report_path(self.path, epoch))
        row = {"epoch": epoch, "step": step, **report.row(), **measures}
        strict = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._append("eval.jsonl", json.dumps(strict).encode() + b"\n")
        return row

    def mark(self) -> list[int]:
        """Forces the logs onto the disk, and returns their lengths for `rewind`."""
        for name in LOGS:
            files.sync(self.path / name)
        return [(self.path / name).stat().st_size for name in LOGS]

    def rewind(self, lengths: Sequence[int] = (0,) * len(LOGS)) -> None:
        """Drops the rows that were written after a `mark`, and their reports.

        Raises:
            ValueError: a log is shorter than it was at that `mark`.
        """
        folder_format.check_log_lengths(self.path, list(lengths))
        before = read_evaluations(self.path)
        for name, length in zip(LOGS, lengths, strict=True):
            os.truncate(self.path / name, length)
        (self.path / "reports").mkdir(exist_ok=True)
        for row in before[len(read_evaluations(self.path)) :]:
            folder_format.report_path(self.path, row["epoch"]).unlink(missing_ok=True)
        for partial in self.path.glob(f"reports/{files.PARTIAL_PREFIX}*"):
            partial.unlink()

    def _update_info(self, **changes: Any) -> None:
        self.info.update(changes, format=FORMAT)
        _write_json(self.path / "run.json", self.info)

    def _append(self, name: str, data: bytes) -> None:
        with open(self.path / name, "ab") as log:
            log.write(data)


def _write_json(path: Path, fields: Mapping[str, Any]) -> None:
    with files.replacing(path) as temporary:
        temporary.write_text(json.dumps(dict(fields), indent=2, allow_nan=False) + "\n")
