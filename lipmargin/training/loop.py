"""The host's side of training: it keeps the devices busy, and fetches rows while they work."""

import functools
import itertools
import time
from collections.abc import Callable

import jax
import numpy as np

from lipmargin.numerics import backend
from lipmargin.tracing import contents
from lipmargin.training import devices
from lipmargin.training.batches import Resident, Source
from lipmargin.training.jobs import Job
from lipmargin.training.step import MAX_ROWS, State

_STRETCH_SECONDS = 0.4  # About how long the loop runs before it can be stopped.


class Diverged(FloatingPointError):
    """The loss or the weights stopped being finite.

    Attributes:
        step: the number of updates after which that was first seen.
    """

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return (
            f"training diverged at step {self.step}, where the loss or the weights are not finite;"
            " lower learning_rate (or l2), or standardize the inputs, and use a new workdir"
        )


class Loop:
    """Trains in stretches of steps. One stretch's rows are handed on while the next one runs.

    Call `start`, then `run_epoch` or `advance` as often as you like, and `drain` for the last rows.

    Args:
        job: the run.
        on_rows: called with a first step and a (steps, columns) array, for every step in order.

    Attributes:
        shapes: a state's shapes and dtypes.
        state: the state after `step` steps, which the devices may still be computing.
        columns: the names in a row; the first is "loss".
        loops_on_device: whether a stretch is one call of the device, or one call a step.
    """

    def __init__(self, job: Job, on_rows: Callable[[int, np.ndarray], object]) -> None:
        self._job, self._on_rows = job, on_rows
        self._scalars = devices.replicate(job.scalars, job.step.mesh)
        self._stretch = 1
        self._waiting: tuple[int, int, jax.Array] | None = None
        self.shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(
                leaf.shape, leaf.dtype, sharding=devices.replicated(job.step.mesh)
            ),
            jax.eval_shape(job.step.init, job.scalars),
        )
        source = self._any_source()
        traced = job.step.update.trace(self.shapes, source, self._scalars)
        self.columns = list(traced.out_info[1])
        # A loop on the device spares the host each step's dispatch, but a CPU runs a convolution's
        # gradient tens of times slower inside one.
        slow = backend.convolves_slowly_in_loops(job.step.mesh) and (
            "conv_general_dilated" in contents.primitive_names(traced.jaxpr)
        )
        self.loops_on_device = isinstance(source, Resident) and not slow

    def start(self, state: State | None = None) -> None:
        """Starts from a state that every process holds on its host; by default a fresh one."""
        state = state or self._job.step.init(self._job.scalars, self._job.plan.initial)
        self.state, self.step = devices.replicate(state, self._job.step.mesh), int(state.step)

    def compile(self) -> None:
        """Compiles the step ahead of its first use."""
        step = self._job.step
        arguments = self.shapes, self._no_rows(), self._any_source(), self._scalars
        if self.loops_on_device:
            step.advance_by.lower(*arguments, np.int32(1)).compile()
        else:
            step.advance.lower(*arguments).compile()

    def run_epoch(self) -> None:
        """Trains to the end of the epoch."""
        while not self.advance():
            pass

    def advance(self) -> bool:
        """Starts one stretch of steps, and says whether it ends an epoch."""
        started = time.monotonic()
        left = -self.step % self._steps_per_epoch or self._steps_per_epoch
        count = min(self._stretch, left)
        rows = self._dispatch(count)
        self.drain()
        self._waiting, self.step = (self.step, count, rows), self.step + count
        if count == self._stretch:
            self._pace(time.monotonic() - started)
        return count == left

    def drain(self) -> None:
        """Hands on the rows that are waiting. Raises `Diverged` at a loss that is not finite."""
        if self._waiting is None:
            return
        (first, count, packed), self._waiting = self._waiting, None
        rows = np.asarray(packed)[np.arange(first, first + count) % MAX_ROWS]
        bad = np.flatnonzero(~np.isfinite(rows[:, 0]))
        self._on_rows(first, rows[: bad[0] + 1] if bad.size else rows)
        if bad.size:
            raise Diverged(first + int(bad[0]))

    def fits(self) -> bool:
        """Whether only the unavoidable training errors are left. Until nearly so, a batch tells."""
        count_errors = functools.partial(self._job.step.count_errors, self.state.variables)
        sources = self._job.feed.sources(self.step, self._steps_per_epoch)
        batches = (source for source, count in sources for _ in range(count))
        errors = (int(count_errors(batch, np.int32(index))) for index, batch in enumerate(batches))
        allowed = self._job.data.unavoidable_errors
        return all(so_far <= allowed for so_far in itertools.accumulate(errors))

    @property
    def _steps_per_epoch(self) -> int:
        return self._job.step.batching.steps_per_epoch

    def _any_source(self) -> Source:
        return next(self._job.feed.sources(0, 1))[0]

    def _no_rows(self) -> jax.Array:
        zeros = np.zeros((MAX_ROWS, len(self.columns)), np.float32)
        return devices.replicate(zeros, self._job.step.mesh)

    def _dispatch(self, count: int) -> jax.Array:
        step, scalars, rows = self._job.step, self._scalars, self._no_rows()
        for source, steps in self._job.feed.sources(self.step, count):
            if self.loops_on_device:
                self.state, rows = step.advance_by(
                    self.state, rows, source, scalars, np.int32(steps)
                )
            else:
                for _ in range(steps):
                    self.state, rows = step.advance(self.state, rows, source, scalars)
        return rows

    def _pace(self, seconds: float) -> None:
        """Doubles or halves the stretch, alike in all processes, towards `_STRETCH_SECONDS`."""
        seconds = devices.gather(seconds)[0]
        if seconds < _STRETCH_SECONDS / 2:
            self._stretch = min(2 * self._stretch, MAX_ROWS)
        elif seconds > _STRETCH_SECONDS * 2:
            self._stretch = max(self._stretch // 2, 1)
