"""One run from start to end: when to evaluate, save and stop."""

import contextlib
import functools
import os
import time
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from lipmargin import files
from lipmargin.numerics import backend
from lipmargin.runs import Run, RunWriter, load_run
from lipmargin.training import checkpoints, devices, display, folder, settings, signals
from lipmargin.training.callbacks import Callback, Messenger
from lipmargin.training.classifier import Model
from lipmargin.training.config import ConfigLike, check_signature, checked
from lipmargin.training.evaluation import evaluate
from lipmargin.training.jobs import Job, JobBuilder
from lipmargin.training.loop import Diverged, Loop
from lipmargin.training.recorder import Recorder
from lipmargin.training.step import State

# The rounding bound can triple an evaluation's cost. After this many regular evaluations, a run
# computes it only at its first fit and its end.
ROUNDED_EVALUATIONS = 20

Optimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[ConfigDict, int], optax.GradientTransformation]
)


def train_and_evaluate(
    config: ConfigLike,
    workdir: str | os.PathLike[str],
    *,
    model: Model | None = None,
    data: Mapping[str, Any] | None = None,
    optimizer: Optimizer | None = None,
    params: Mapping[str, Any] | None = None,
    frozen: Callable[[str], bool] | None = None,
    callback: Callback | None = None,
) -> Run | None:
    """Trains in `workdir`, or goes on with the run that is there.

    Args:
        config: a config, or a dict of the fields that differ from `default_config()`.
        workdir: the run's folder.
        model: a linen module, or a function `(config, num_classes)` that returns one, in place of
            `config.model`.
        data: the arrays `x_train`, `y_train`, `x_test` and `y_test`, in place of `config.dataset`.
        optimizer: an optax optimizer, or a function `(config, total_steps)` that returns one, in
            place of `config.optimizer`.
        params: the model's variables to start from, in place of random ones.
        frozen: says of a weight's path, such as "dense1/kernel", whether it stays as it is.
        callback: `callback(kind, row)` gets every row of the logs in order, on another thread.
            `kind` is "step" or "evaluation". If it raises, the run saves its state and stops.

    Returns:
        The run. In a job of several processes, all but the first return None.

    Raises:
        ValueError: for a bad field, model or data set, or a folder that holds another run.
        FileExistsError: a file that lipmargin did not write is in the way.
        Diverged: if the loss or the weights stop being finite. What was logged is kept.

    Example:
        ```python
        run = train_and_evaluate({"optimizer": "adamw", "epochs": 10}, "runs/adamw")
        run.evaluation()["test_error"]
        ```
    """
    config = checked(config, **own_parts(model, data, optimizer, callback))
    path, builder = files.local_path(workdir, "workdir"), JobBuilder(data, params, frozen)
    with backend.without_callers_mesh():
        devices.connect()
        with devices.together():
            plan = builder.plan(config)
            if devices.is_writer():
                settings.check_unread(config, plan.read)
                folder.check_figure_is_writable(path)
        contents = plan.settings | {"data_dir": "", "dataset": ""}, plan.checksums
        if len(set(devices.gather(zlib.crc32(repr(contents).encode())))) > 1:
            raise ValueError("the processes of this job differ in their config or their data")
        with (
            signals.deferred() as stop,
            contextlib.closing(display.Progress(plan.total_steps)) as progress,
        ):
            Trainer(builder.job_of(plan), path, progress, stop, callback).run()
    if not devices.is_writer():
        return None
    run = load_run(path)
    if run.status == "finished":
        from lipmargin import figures  # Matplotlib is slow to import; let training start first.

        print(display.closing_table(run))
        figures.save_run_figure(path)
    return run


def own_parts(
    model: Model | None,
    data: Mapping[str, Any] | None,
    optimizer: Optimizer | None,
    callback: Callback | None,
) -> dict[str, Any]:
    """The config fields that a user's own objects take the place of. It also checks `callback`."""
    if callback is not None:
        check_signature(callback, "callback", "kind", "row")
    parts = {"model": model, "dataset": None if data is None else "own", "optimizer": optimizer}
    return {name: part for name, part in parts.items() if part is not None}


class _SharedRecorder:
    """The writer's recorder, as all processes of a job use it. The others have none."""

    recorder: Recorder | None = None

    def __call__(self, action: Callable[..., object], *arguments: Any) -> None:
        """Runs `action(recorder, *arguments)` in the writer, while the others wait for it."""
        with devices.together():
            if self.recorder:
                action(self.recorder, *arguments)

    @property
    def fitted(self) -> bool:
        """Whether an epoch has ended with no more training errors than are unavoidable."""
        return devices.gather(self.recorder and self.recorder.fitted)[0]


class Trainer:
    """Runs a job in a folder. Every process of the job takes the same path through it.

    Args:
        job: the run.
        path: its folder.
        progress: the bar that counts its steps.
        stop: where a signal asks it to save its state and stop.
        callback: gets every row.
    """

    _loop: Loop

    def __init__(
        self,
        job: Job,
        path: Path,
        progress: display.Progress,
        stop: signals.Stop,
        callback: Callback | None = None,
    ) -> None:
        self._job, self._path, self._progress, self._stop = job, path, progress, stop
        self._record, self._messenger = _SharedRecorder(), Messenger(callback)

    def run(self) -> None:
        """Trains to the last epoch, or until `stop` holds a signal."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._messenger)
            if not self._open(stack):
                return
            try:
                self._train()
            except Diverged as error:
                self._record(Recorder.diverge, error.step)
                raise
            except OSError as error:
                raise OSError(
                    f"cannot write to {self._path}: {error.strerror or error}. The same command"
                    " goes on from the last checkpoint"
                ) from error

    def _open(self, stack: contextlib.ExitStack) -> bool:
        """Takes the folder and starts the loop. Returns False if the run has already finished."""
        job, path = self._job, self._path
        earlier, saved, is_done = None, None, False
        with devices.together():
            if devices.is_writer():
                stack.enter_context(folder.locked(path / ".lock"))
                earlier = folder.inspect(path, job.plan)
                if earlier and earlier.status == "diverged":
                    raise Diverged(earlier.info["diverged_at"])
                if earlier and folder.has_ended(earlier, job.plan.config.epochs):
                    is_done = True
                    self._check_last_checkpoint()
        if devices.gather(is_done)[0]:
            return False
        loop = self._loop = Loop(job, functools.partial(self._record, Recorder.add_steps))
        with devices.together():
            if devices.is_writer():
                writer = RunWriter(path) if earlier else folder.create(path, job, loop.columns)
                recorder = Recorder(writer, job, loop, self._progress, self._messenger)
                stack.callback(recorder.close)
                self._record.recorder, saved = recorder, recorder.state
        with ThreadPoolExecutor() as pool:  # Three compilations side by side.
            pool.submit(loop.compile)
            pool.submit(job.step.classifier.compile_norms)
            state = jax.device_get(self._first_state(saved))
            self._record(Recorder.begin, state)
        loop.start(devices.from_writer(state))
        return True

    def _check_last_checkpoint(self) -> None:
        """Only its shapes can show that a finished run had another model or optimizer."""
        if checkpoint := checkpoints.latest(self._path):
            checkpoints.restore(checkpoint, jax.eval_shape(self._job.step.init, self._job.scalars))

    def _first_state(self, saved: State | None) -> State:
        step, scalars = self._job.step, self._job.scalars
        if saved is None:
            return step.init(scalars, self._job.plan.initial)
        if saved.monitor is None:
            monitor = step.init_monitor(scalars, saved.variables, saved.reference)
            return saved._replace(monitor=monitor)
        return saved

    def _train(self) -> None:
        loop, plan, saved_at = self._loop, self._job.plan, time.monotonic()
        while loop.step < plan.total_steps:
            if loop.advance():
                self._end_epoch()
            due = time.monotonic() >= saved_at + plan.config.checkpoint_seconds
            # All processes must decide alike, so each acts on what any of them has seen.
            seen = devices.gather([self._stop.signal, self._messenger.failure is not None, due])
            signal, callback_failed, due = (max(values) for values in zip(*seen, strict=True))
            if signal or callback_failed or due:
                self._record(Recorder.save, self._settled_state())
                saved_at = time.monotonic()
            if signal or callback_failed:
                self._stop.signal = signal or self._stop.signal
                self._progress.note = "saved; the same command goes on from here"
                return
        self._record(Recorder.save, self._settled_state())
        self._record(Recorder.finish)

    def _end_epoch(self) -> None:
        """Evaluates if that is due, and at the first epoch that fits the training set."""
        plan, loop = self._job.plan, self._loop
        epoch = loop.step // plan.batching.steps_per_epoch
        due = epoch % plan.config.eval_every == 0 or epoch == plan.config.epochs
        if due or (not self._record.fitted and loop.fits()):
            self._record(self._evaluate, epoch, self._settled_state())

    def _evaluate(self, recorder: Recorder, epoch: int, state: State) -> None:
        job, config = self._job, self._job.plan.config
        analyze = functools.partial(
            evaluate, job.plan.classifier, job.data, state.variables, state.reference
        )
        rounding = epoch <= ROUNDED_EVALUATIONS * config.eval_every or epoch == config.epochs
        report = analyze(rounding=rounding)
        if not rounding and recorder.is_first_fit(report):
            report = analyze(rounding=True)
        recorder.add_evaluation(epoch, state, report)

    def _settled_state(self) -> State:
        """The state on the host, once all its steps are logged and it is known to be finite."""
        self._loop.drain()
        state = jax.device_get(self._loop.state)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.variables)):
            raise Diverged(self._loop.step)
        return state
