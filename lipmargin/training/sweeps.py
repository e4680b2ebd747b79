"""A grid of runs from one command."""

import contextlib
import logging
import os
import queue
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import jax
from jax.sharding import Mesh

from lipmargin import files, runs
from lipmargin.numerics import backend
from lipmargin.training import devices, display, folder, grids, settings, signals, summary
from lipmargin.training.callbacks import Callback
from lipmargin.training.classifier import Model
from lipmargin.training.config import ConfigLike
from lipmargin.training.grids import Point
from lipmargin.training.jobs import JobBuilder
from lipmargin.training.loop import Diverged
from lipmargin.training.trainer import Optimizer, Trainer, own_parts


def sweep(
    config: ConfigLike,
    workdir: str | os.PathLike[str],
    grid: grids.Grid,
    *,
    shard: tuple[int, int] = (0, 1),
    model: Model | None = None,
    data: Mapping[str, Any] | None = None,
    optimizer: Optimizer | None = None,
    params: Mapping[str, Any] | None = None,
    frozen: Callable[[str], bool] | None = None,
    callback: Callback | None = None,
) -> list[runs.Run]:
    """Trains what is missing of a grid, then writes its summary and figures into `workdir`.

    Args:
        config: the fields that all runs share, as for `train_and_evaluate`.
        workdir: the sweep's folder. Each run has one inside it, such as `l2=0.001,seed=0`.
        grid: the values of each swept field. Every combination is one run.
        shard: `(i, n)` trains every n-th run, from the i-th on, counting from 0.
        model: as for `train_and_evaluate`.
        data: as for `train_and_evaluate`.
        optimizer: as for `train_and_evaluate`.
        params: as for `train_and_evaluate`.
        frozen: as for `train_and_evaluate`.
        callback: as for `train_and_evaluate`. Each row also has "run", its folder's name.

    Returns:
        The grid's runs that have finished or diverged, in any shard, in the grid's order.

    Raises:
        ValueError: for a bad grid, field, model or data set, or a folder that holds another run or
            a damaged one. Every run is checked before the first starts.
        OSError: a file of the user's is in the way, or the same sweep is already running.

    Example:
        ```python
        runs = sweep({"epochs": 10}, "runs/l2", {"l2": [0, 1e-3], "seed": range(3)})
        ```
    """
    index, shards = shard
    if not 0 <= index < shards:
        raise ValueError(f"shard must be I/N with I from 0 to N - 1; it is {index}/{shards}")
    if jax.process_count() > 1:
        raise ValueError("a sweep runs in one process; split it among machines with shard")
    path, builder = files.local_path(workdir, "workdir"), JobBuilder(data, params, frozen)
    if runs.is_run(path):
        raise ValueError(f"{path} holds a single run; give the sweep a folder of its own")
    points = grids.points(config, own_parts(model, data, optimizer, callback), path, grid)
    _check_outputs_are_writable(path, list(grid))
    with backend.without_callers_mesh():
        points, steps = _checked(points, path, builder)
    own_points = points[index::shards]
    if missing := [point for point in own_points if _ended(point) is None]:
        # The lock is named for the runs, so it refuses the same command and no other shard.
        names = " ".join(sorted(point.path.name for point in own_points))
        with folder.locked(path / f".sweep-{zlib.crc32(names.encode()):08x}.lock"):
            total_steps = sum(steps[point.path] for point in missing)
            _train(grids.by_data(missing), total_steps, builder, callback)
    return _conclude(points, path, list(grid))


def _check_outputs_are_writable(path: Path, fields: list[str]) -> None:
    files.check_writable([path / "summary.csv"])
    candidates = (file for file in path.glob("*") if file.suffix in (".png", ".pdf", ".csv"))
    if foreign := sorted(filter(files.is_foreign, candidates)):
        from lipmargin import figures  # Matplotlib is slow to import, and seldom needed this early.

        names = figures.sweep_figure_names(fields)
        files.check_writable(file for file in foreign if file.stem in names)


def _checked(
    points: list[Point], path: Path, builder: JobBuilder
) -> tuple[list[Point], dict[Path, int]]:
    """Raises whatever would stop a run from starting.

    Returns:
        The points, each with the folder that holds its run, and the number of steps by folder.
    """
    earlier = grids.EarlierRuns(path, points)
    folders, effects, steps, read = {}, {}, {}, set[str]()
    for point in grids.by_data(points):
        plan = builder.plan(point.config)
        home = folders[point.path] = earlier.folder_of(point, plan)
        folder.inspect(home, plan)
        effects[point.path] = settings.effective(point.config, plan.read)
        steps[home] = plan.total_steps
        read |= plan.read
    grids.refuse_idle_fields(points, [effects[point.path] for point in points])
    settings.check_unread(points[0].config, read)
    return [point._replace(path=folders[point.path]) for point in points], steps


def _ended(point: Point) -> runs.Run | None:
    """The point's run, if it has nothing left to do."""
    if not runs.is_run(point.path):
        return None
    run = runs.load_run(point.path)
    return run if folder.has_ended(run, point.config.epochs) else None


def _train(
    points: list[Point], total_steps: int, builder: JobBuilder, callback: Callback | None
) -> None:
    """One run a device at a time; a lone run takes all devices."""
    groups = [[device] for device in _devices()[: len(points)]]
    free: queue.SimpleQueue[Mesh] = queue.SimpleQueue()
    for group in groups if len(points) > 1 else [_devices()]:
        free.put(devices.make_mesh(group))

    def train(point: Point) -> None:
        mesh, named_callback = free.get(), _with_name(callback, point.path.name)
        try:
            if not stop.signal:
                job = builder.job(point.config, mesh)
                Trainer(job, point.path, progress, stop, named_callback).run()
        except Diverged:
            pass  # Its folder says so, and the summary will.
        except folder.Busy as error:  # Another grid or shard has the same run.
            logging.getLogger(__name__).warning("Skipping a run: %s.", error)
        finally:
            free.put(mesh)

    with (
        signals.deferred() as stop,
        contextlib.closing(display.Progress(total_steps)) as progress,
        ThreadPoolExecutor(len(groups)) as pool,
    ):
        list(pool.map(train, points))


def _with_name(callback: Callback | None, name: str) -> Callback | None:
    if callback is None:
        return None
    return lambda kind, row: callback(kind, {"run": name, **row})


def _devices() -> list[jax.Device]:
    return jax.devices()


def _conclude(points: list[Point], path: Path, fields: list[str]) -> list[runs.Run]:
    """Writes the summary and the figures of the runs that have ended, and returns them."""
    from lipmargin import figures  # Matplotlib is slow to import; let training start first.

    path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path / ".summary.lock"):  # Shards may end at the same moment.
        ended = [_ended(point) for point in points]
        rows = [
            summary.row(point.path.name, point.swept, run)
            for point, run in zip(points, ended, strict=True)
        ]
        summary.save(rows, path / "summary.csv")
        print(summary.table(rows, fields))
        done = [run for run in ended if run]
        if any(run.status == "finished" for run in done):
            figures.save_sweep_figures(path, done, fields)
    return done
