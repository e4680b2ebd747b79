"""What a person watches: the progress bar, TensorBoard's curves and the tables."""

import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm

from lipmargin import tables
from lipmargin.runs import Run

_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps, {remaining} left{postfix}"
_CLOSING_COLUMNS = (
    "epoch",
    "train_error",
    "test_error",
    "log_lipschitz",
    "margin/median",
    "normalized_margin",
    "bound",
    "rounding_bound",
)


class Progress:
    """One bar for the steps of any number of runs. It appears with the first step logged.

    Attributes:
        note: the text after the bar.
    """

    def __init__(self, total_steps: int) -> None:
        self.note = ""
        self._total, self._lock = total_steps, threading.Lock()
        self._bar: tqdm | None = None
        self._resumed = 0

    def add(self, steps: int, *, resumed: bool = False) -> None:
        """Counts steps. Those that were `resumed` say nothing about the time left."""
        with self._lock:
            if resumed and self._bar is None:
                self._resumed += steps
                return
            if self._bar is None:
                self._bar = self._open()
            self._bar.set_postfix_str(self.note, refresh=False)
            self._bar.update(steps)

    def close(self) -> None:
        """Draws the bar a last time, with the latest note."""
        if self._bar is not None:
            self._bar.set_postfix_str(self.note, refresh=False)
            self._bar.close()

    def _open(self) -> tqdm:
        return tqdm(
            total=self._total,
            initial=self._resumed,
            bar_format=_BAR,
            mininterval=0.1 if sys.stderr.isatty() else 30,  # Seconds; a log file needs few lines.
            miniters=1,
        )


class TensorBoard:
    """Writes one event a row. What an earlier attempt wrote after `step` is marked as void."""

    def __init__(self, run: Path, step: int) -> None:
        self._folder, self._step = run.absolute() / "tensorboard", step
        self._events: EventsWriter | None = None

    def add(self, group: str, step: int, row: Mapping[str, float]) -> None:
        """Writes a row's values under tags like `group/name`."""
        self._events = self._events or self._open()
        event = Event(wall_time=time.time(), step=step)
        for name, value in row.items():
            event.summary.value.add(tag=f"{group}/{name}", simple_value=value)
        self._events.write_event(event)
        self._events.flush()

    def close(self) -> None:
        """Closes the file, if a row has opened one."""
        if self._events:
            self._events.close()

    def _open(self) -> EventsWriter:
        self._folder.mkdir(exist_ok=True)
        events = EventsWriter(str(self._folder / "events"), f".{self._step}.{os.getpid()}")
        events.write_event(Event(step=self._step + 1, session_log=SessionLog(status="START")))
        return events


def closing_table(run: Run) -> str:
    """The last report, then the measures at the first fit and at the end."""
    fit = run.first_fit_epoch
    moments = {"first fit": fit} if fit else {}
    rows = [
        {"": moment, **{name: run.evaluation(epoch).get(name) for name in _CLOSING_COLUMNS}}
        for moment, epoch in {**moments, "end": None}.items()
    ]
    note = "" if fit else "\nNo epoch fitted the training set."
    return f"{run.report()}\n\n{table(rows)}{note}"


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows with the same keys, in aligned columns. A column that is all None is left out."""
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    return tables.table([names, *([_cell(row[name]) for name in names] for row in rows)])


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
