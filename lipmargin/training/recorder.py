"""All that a run writes while it trains. One process of a job has a recorder."""

import math
import time

import numpy as np

import lipmargin
from lipmargin import runs
from lipmargin.training import checkpoints
from lipmargin.training.config import describe
from lipmargin.training.display import Progress, TensorBoard
from lipmargin.training.jobs import Job
from lipmargin.training.loop import Diverged
from lipmargin.training.step import State

_CURVE_SECONDS = 0.2  # TensorBoard gets a sample of the steps; the logs get them all.


class Recorder:
    """Opening one rewinds the folder to its last checkpoint.

    Attributes:
        state: that checkpoint's state, in the structure of `shapes`, or None if there is none.
        fitted: whether an epoch has ended without a training error.
    """

    def __init__(self, writer: runs.RunWriter, job: Job, shapes: State, progress: Progress) -> None:
        self.writer, self._job, self._progress = writer, job, progress
        if writer.info["status"] == "diverged":
            raise Diverged(writer.info["diverged_at"])
        self.state: State | None = None
        if checkpoint := checkpoints.latest(writer.path):
            self.state, log_lengths = checkpoints.restore(checkpoint, shapes)
            writer.rewind(log_lengths)
        else:
            writer.rewind()
        self._saved_step = int(self.state.step) if self.state else 0
        self._sampled_at = -math.inf
        if self._saved_step < job.total_steps:
            writer.set_status("unfinished")
            writer.set_config(describe(job.config))
        self.fitted = runs.load_run(writer.path).first_fit_epoch is not None
        self._board = TensorBoard(writer.path, self._saved_step)
        progress.add(self._saved_step, resumed=True)

    def add_steps(self, first_step: int, rows: np.ndarray) -> None:
        self.writer.add_steps(first_step, rows)
        self._progress.add(len(rows))
        if time.monotonic() > self._sampled_at + _CURVE_SECONDS:
            row = dict(zip(self.writer.info["columns"], rows[-1].tolist(), strict=True))
            self._board.add("train", first_step + len(rows) - 1, row)
            self._sampled_at = time.monotonic()

    def add_evaluation(self, epoch: int, step: int, report: lipmargin.Report) -> None:
        row = self.writer.add_evaluation(epoch, step, report)
        self.fitted |= row["train_error"] == 0
        self._board.add("eval", step, row)
        errors = f"error {row['train_error']:.1%} train, {row['test_error']:.1%} test"
        self._progress.note = f"epoch {epoch}: {errors}"

    def save(self, state: State) -> None:
        """A checkpoint of `state`, whose rows and evaluation must have been added."""
        if state.step > self._saved_step:
            checkpoints.save(self.writer.path, state, self.writer.mark())
            self._saved_step = int(state.step)

    def close(self) -> None:
        self._board.close()
