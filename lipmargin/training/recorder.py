"""All that a run writes while it trains. One process of a job has a recorder."""

import math
import time

import numpy as np

import lipmargin
from lipmargin import runs
from lipmargin.training import checkpoints, weights
from lipmargin.training.callbacks import Messenger
from lipmargin.training.display import Progress, TensorBoard
from lipmargin.training.jobs import Job
from lipmargin.training.loop import Loop
from lipmargin.training.step import State

_CURVE_SECONDS = 0.2  # TensorBoard gets a sample of the steps; the logs get them all.


class Recorder:
    """Writes a run's rows, reports and checkpoints. Opening one rewinds to the last checkpoint.

    Attributes:
        writer: the folder's writer.
        state: that checkpoint's state, or None if there is none. Its `monitor` is None if it has
            to be rebuilt.
        fitted: whether an epoch has ended with no more training errors than are unavoidable.
    """

    def __init__(
        self,
        writer: runs.RunWriter,
        job: Job,
        loop: Loop,
        progress: Progress,
        messenger: Messenger,
    ) -> None:
        plan = job.plan
        self.writer, self._plan = writer, plan
        self._progress, self._messenger = progress, messenger
        self.state = self._rewind(loop)
        self._saved_step = int(self.state.step) if self.state else 0
        self._sampled_at = -math.inf
        self._start: weights.Variables | None = None
        if self.state:
            epoch = self._saved_step // plan.batching.steps_per_epoch
            checkpoints.drop_weights_from(writer.path, epoch + 1)
            start = checkpoints.saved(writer.path, "weights").get(0)  # Format 1 has none.
            like = loop.shapes.variables
            self._start = checkpoints.read_variables(start, like) if start else self.state.reference
        else:
            checkpoints.drop_weights_from(writer.path, 0)
        writer.set_status("unfinished", unavoidable_errors=job.data.unavoidable_errors)
        writer.set_columns(self._saved_step, loop.columns)
        writer.set_config(plan.settings)
        self._run = runs.load_run(writer.path)
        self.fitted = self._run.first_fit_epoch is not None
        self._board = TensorBoard(writer.path, self._saved_step)
        progress.add(self._saved_step, resumed=True)

    def _rewind(self, loop: Loop) -> State | None:
        writer, checkpoint = self.writer, checkpoints.latest(self.writer.path)
        if checkpoint is None:
            writer.rewind()
            return None
        state, log_lengths = checkpoints.restore(checkpoint, loop.shapes)
        writer.rewind(log_lengths)
        writer.set_saved(int(state.step), log_lengths)  # Format 1 had not recorded it.
        return state

    def begin(self, state: State) -> None:
        """Keeps the initial weights, if this state of host arrays is the run's first."""
        if state.step == 0:
            self._start = state.variables
            checkpoints.keep_weights(self.writer.path, 0, state.variables)

    def add_steps(self, first_step: int, rows: np.ndarray) -> None:
        """Logs the rows of consecutive steps, an array of shape (steps, columns)."""
        self.writer.add_steps(first_step, rows)
        self._progress.add(len(rows))
        names = "step", *self.writer.columns
        named_rows = (
            dict(zip(names, (step, *row.tolist()), strict=True))
            for step, row in enumerate(rows, first_step)
        )
        self._messenger.send("step", named_rows)
        if time.monotonic() > self._sampled_at + _CURVE_SECONDS:
            row = dict(zip(self.writer.columns, rows[-1].tolist(), strict=True))
            self._board.add("train", first_step + len(rows) - 1, row)
            self._sampled_at = time.monotonic()

    def is_first_fit(self, report: lipmargin.Report) -> bool:
        """Whether this report, which has not been added yet, is the first to show a fit."""
        return not self.fitted and self._run.is_fit(report.train_error)

    def add_evaluation(self, epoch: int, state: State, report: lipmargin.Report) -> None:
        """Logs the `report` on a state of host arrays, and keeps its weights if they are wanted."""
        config, step = self._plan.config, int(state.step)
        if self.is_first_fit(report) or epoch == config.epochs or config.keep_weights == "all":
            checkpoints.keep_weights(self.writer.path, epoch, state.variables)
        self.fitted = self.fitted or self.is_first_fit(report)
        start = self._start["params"] if self._start else None
        baselines = weights.baseline_measures(state.variables["params"], start)
        row = self.writer.add_evaluation(epoch, step, report, **baselines)
        self._board.add("eval", step, row)
        errors = f"error {row['train_error']:.1%} train, {row['test_error']:.1%} test"
        self._progress.note = f"epoch {epoch}: {errors}"
        self._messenger.send("evaluation", [row])

    def save(self, state: State) -> None:
        """A checkpoint of `state`, whose rows and evaluation must have been added."""
        if state.step > self._saved_step:
            log_lengths = self.writer.mark()
            checkpoints.save(self.writer.path, state, log_lengths)
            self._saved_step = int(state.step)
            self.writer.set_saved(self._saved_step, log_lengths)

    def finish(self) -> None:
        """Marks the run as finished, once its last state is saved."""
        self.writer.set_status("finished")

    def diverge(self, step: int) -> None:
        """Marks the run as diverged. It is never resumed, so all its rows are there to stay."""
        saved = {"step": self._saved_step, "log_lengths": self.writer.mark()}
        self.writer.set_status("diverged", diverged_at=step, saved=saved)

    def close(self) -> None:
        """Closes TensorBoard's file."""
        self._board.close()
