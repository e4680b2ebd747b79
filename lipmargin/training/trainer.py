"""One run from start to end: when to evaluate, save and stop."""

import contextlib
import functools
import os
import time
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from ml_collections import ConfigDict

import lipmargin
from lipmargin.runs import Run, load_run
from lipmargin.training import checkpoints, devices, display, folder, signals
from lipmargin.training.classifier import Variables, classifier_for
from lipmargin.training.config import checked, describe
from lipmargin.training.jobs import Job, Workshop, fingerprint
from lipmargin.training.loop import Diverged, Loop
from lipmargin.training.recorder import Recorder
from lipmargin.training.step import State


def train_and_evaluate(
    config: ConfigDict | Mapping[str, Any],
    workdir: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    data: Mapping[str, Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> Run | None:
    """Trains in `workdir`, or goes on with the run that is there.

    Args:
        config: a config, or a dict of the fields that differ from `default_config()`.
        workdir: the run's folder.
        model: a linen module of your own, in place of `config.model`.
        data: the arrays `x_train`, `y_train`, `x_test` and `y_test`, in place of `config.dataset`.
        optimizer: in place of `config.optimizer`, with its rate, schedule and momentum.

    Returns:
        The run. In a job of several processes, all but the first return None.

    Raises:
        ValueError: for a bad field, model or data set, or a folder that holds another run.
        Diverged: if the loss or the weights stop being finite. What was logged is kept.
    """
    config, path = checked(config, **own_parts(model, data, optimizer)), Path(workdir).expanduser()
    workshop = Workshop(data)
    with devices.together():
        contents = [describe(config) | {"data_dir": ""}, fingerprint(workshop.data(config), config)]
    if len(set(devices.gather(zlib.crc32(repr(contents).encode())))) > 1:
        raise ValueError("the processes of this job differ in their config or their data")
    job = workshop.job(config)
    with (
        signals.deferred() as stop,
        contextlib.closing(display.Progress(job.total_steps)) as progress,
    ):
        Trainer(job, path, progress, stop).run()
    if not devices.is_writer():
        return None
    run = load_run(path)
    if run.status == "finished":
        from lipmargin import figures  # Matplotlib is slow to import; let training start first.

        print(display.closing_table(run))
        figures.save_run_figure(path)
    return run


def load_model(
    workdir: str | os.PathLike[str], model: nn.Module | None = None
) -> tuple[Callable[[Variables, jax.Array], jax.Array], Variables]:
    """A run's `(apply_fn, variables)` at its last checkpoint, in inference mode.

    A run's folder holds no code, so a run that trained a module of your own needs it as `model`.
    """
    run = load_run(workdir)
    checkpoint = checkpoints.latest(run.path)
    if checkpoint is None:
        raise FileNotFoundError(f"{run.path} has no checkpoint yet")
    if model is None and run.info["own_model"]:
        raise ValueError(f"{run.path} trained your own {run.config['model']}; pass it as model=")
    config = checked(run.config, optimizer="sgd", **own_parts(model))
    classifier = classifier_for(config, tuple(run.info["input_shape"]), run.info["num_classes"])
    return classifier.apply_fn, checkpoints.read_variables(checkpoint)


def own_parts(model: Any = None, data: Any = None, optimizer: Any = None) -> dict[str, Any]:
    """The config fields that a user's own objects take the place of."""
    parts = {"model": model, "dataset": None if data is None else "own", "optimizer": optimizer}
    return {name: part for name, part in parts.items() if part is not None}


class _Shared:
    """The writer's recorder, as all processes of a job use it."""

    recorder: Recorder | None = None

    def __call__(self, action: Callable[..., object], *arguments: Any) -> None:
        with devices.together():
            if self.recorder:
                action(self.recorder, *arguments)

    @property
    def fitted(self) -> bool:
        return devices.gather(self.recorder and self.recorder.fitted)[0]


class Trainer:
    """Runs a job in a folder. Every process of the job takes the same path through it."""

    def __init__(
        self, job: Job, path: Path, progress: display.Progress, stop: signals.Stop
    ) -> None:
        self._job, self._path, self._progress, self._stop = job, path, progress, stop
        self._record = _Shared()
        self._loop = Loop(job, functools.partial(self._record, Recorder.add_steps))

    def run(self) -> None:
        """Trains to the last epoch, or until `stop` holds a signal."""
        with contextlib.ExitStack() as stack:
            self._open(stack)
            try:
                self._train()
            except Diverged as error:
                self._set_status("diverged", diverged_at=error.step)
                raise
            except OSError as error:
                raise OSError(
                    f"cannot write to {self._path}: {error.strerror or error}. The same command"
                    " goes on from the last checkpoint"
                ) from error

    def _open(self, stack: contextlib.ExitStack) -> None:
        """Takes the folder, and starts the loop from its checkpoint or from a fresh state."""
        job, loop, saved = self._job, self._loop, None
        with devices.together():
            if devices.is_writer():
                writer = stack.enter_context(folder.take(self._path, job, loop.columns))
                recorder = Recorder(writer, job, loop.shapes, self._progress)
                stack.callback(recorder.close)
                self._record.recorder, saved = recorder, recorder.state
        with ThreadPoolExecutor() as pool:  # Three compilations side by side.
            if not saved or saved.step < job.total_steps:
                pool.submit(loop.compile)
                pool.submit(job.step.classifier.compile_norms)
            state = jax.device_get(saved or job.step.init(job.numbers))
        loop.start(devices.from_writer(state))

    def _train(self) -> None:
        loop, saved_at = self._loop, time.monotonic()
        while loop.step < self._job.total_steps:
            if loop.advance():
                self._end_epoch()
            due = time.monotonic() >= saved_at + self._job.config.checkpoint_seconds
            signal, due = max(devices.gather([self._stop.signal, due]))
            if signal or due:
                self._record(Recorder.save, self._settled_state())
                saved_at = time.monotonic()
            if signal:
                self._stop.signal = signal
                self._progress.note = "saved; the same command goes on from here"
                return
        self._record(Recorder.save, self._settled_state())
        self._set_status("finished")

    def _end_epoch(self) -> None:
        """Evaluates if that is due, and at the first epoch without a training error."""
        job, loop = self._job, self._loop
        epoch = loop.step // job.step.layout.steps_per_epoch
        due = epoch % job.config.eval_every == 0 or epoch == job.config.epochs
        if due or (not self._record.fitted and loop.fits()):
            self._record(self._evaluate, epoch, self._settled_state())

    def _evaluate(self, recorder: Recorder, epoch: int, state: State) -> None:
        data = self._job.data
        report = lipmargin.analyze(
            self._job.step.classifier.apply_fn,
            state.variables,
            data.x_train,
            data.y_train,
            test=(data.x_test, data.y_test),
            reference=state.reference,
        )
        recorder.add_evaluation(epoch, int(state.step), report)

    def _settled_state(self) -> State:
        """The state on the host, once all its steps are logged and it is known to be finite."""
        self._loop.drain()
        state = jax.device_get(self._loop.state)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.variables)):
            raise Diverged(self._loop.step)
        return state

    def _set_status(self, status: str, **info: Any) -> None:
        self._record(lambda recorder: recorder.writer.set_status(status, **info))
