"""A grid of runs from one command."""

import contextlib
import itertools
import os
import queue
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import filelock
import flax.linen as nn
import jax
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from lipmargin import runs
from lipmargin.training import devices, display, folder, signals, summary
from lipmargin.training.config import checked, describe
from lipmargin.training.jobs import Workshop, data_key, step_for
from lipmargin.training.loop import Diverged
from lipmargin.training.trainer import Trainer, own_parts

MAX_RUNS = 10_000


class Point(NamedTuple):
    """One run of the grid."""

    config: ConfigDict
    path: Path


def sweep(
    config: ConfigDict | Mapping[str, Any],
    workdir: str | os.PathLike[str],
    grid: Mapping[str, Iterable[Any]],
    *,
    shard: tuple[int, int] = (0, 1),
    model: nn.Module | None = None,
    data: Mapping[str, Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> list[runs.Run]:
    """Trains what is missing of a grid, then writes its summary and figures into `workdir`.

    Args:
        config: the fields that all runs share, as for `train_and_evaluate`.
        workdir: the sweep's folder. Each run has one inside it, such as `l2=0.001,seed=0`.
        grid: the values of each swept field. Every combination is one run.
        shard: `(i, n)` trains every n-th run, from the i-th on, counting from 0.
        model: as for `train_and_evaluate`; so are `data` and `optimizer`.

    Returns:
        The grid's runs that have finished or diverged, in any shard, in the grid's order.
    """
    index, shards = shard
    if not 0 <= index < shards:
        raise ValueError(f"shard must be I/N with I from 0 to N - 1; it is {index}/{shards}")
    if jax.process_count() > 1:
        raise ValueError("a sweep runs in one process; split it among machines with shard")
    path, workshop = Path(workdir).expanduser(), Workshop(data)
    points = _points(checked(config, **own_parts(model, data, optimizer)), path, grid)
    steps = {point.path: _check(point, workshop) for point in _by_data(points)}
    missing = [point for point in points[index::shards] if _ended(point) is None]
    if missing:
        _train(_by_data(missing), sum(steps[point.path] for point in missing), workshop)
    return _conclude(points, path, list(grid))


def _points(base: ConfigDict, path: Path, grid: Mapping[str, Iterable[Any]]) -> list[Point]:
    if runs.is_run(path):
        raise ValueError(f"{path} holds a single run; give the sweep a folder of its own")
    replaced = (
        set() if isinstance(base.optimizer, str) else {"learning_rate", "schedule", "momentum"}
    )
    if idle := sorted(replaced & set(grid)):
        raise ValueError(f"sweeping {idle[0]} would change nothing: your optimizer has its own")
    earlier = map(runs.load_run, filter(runs.is_run, path.glob("*")))
    named_otherwise = {frozenset(run.config.items()): run.path for run in earlier}
    points: dict[str, Point] = {}
    for changes in _combinations(grid):
        config = checked(base, **changes)
        fields = describe(config)
        name = ",".join(f"{field}={quote(str(fields[field]), safe='')}" for field in sorted(grid))
        if name in points:
            raise ValueError(f"the grid holds {name} twice")
        # The same run has another name if an earlier grid had other fields.
        same = None if runs.is_run(path / name) else named_otherwise.get(frozenset(fields.items()))
        points[name] = Point(config, same or path / name)
    return list(points.values())


def _combinations(grid: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    if not grid:
        raise ValueError("a sweep needs a grid, such as --grid=l2=0,1e-4,1e-3")
    levels = []
    for name, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        levels.append(list(values) if is_list else [])
        if not levels[-1]:
            raise ValueError(f"the grid needs a list of values for {name}; it has {values!r}")
    combinations = list(itertools.islice(itertools.product(*levels), MAX_RUNS + 1))
    if len(combinations) > MAX_RUNS:
        raise ValueError(f"the grid has more than {MAX_RUNS} runs")
    return [dict(zip(grid, values, strict=True)) for values in combinations]


def _by_data(points: list[Point]) -> list[Point]:
    """Puts runs on the same data next to each other, so that it is loaded once."""
    groups: dict[Any, list[Point]] = {}
    for point in points:
        groups.setdefault(data_key(point.config), []).append(point)
    return [point for group in groups.values() for point in group]


def _check(point: Point, workshop: Workshop) -> int:
    """Raises whatever would stop this run from starting. Returns its number of steps."""
    data = workshop.data(point.config)
    step = step_for(point.config, data, devices.make_mesh())
    if folder.has_begun(point.path):
        folder.check_same_run(runs.load_run(point.path), point.config, data)
    return point.config.epochs * step.layout.steps_per_epoch


def _ended(point: Point) -> runs.Run | None:
    """The point's run, if it has nothing left to do."""
    if not runs.is_run(point.path):
        return None
    run = runs.load_run(point.path)
    finished = run.status == "finished" and run.config["epochs"] == point.config.epochs
    return run if finished or run.status == "diverged" else None


def _train(points: list[Point], total_steps: int, workshop: Workshop) -> None:
    """One run a device at a time; a lone run takes all devices."""
    groups = [[device] for device in _devices()[: len(points)]]
    free: queue.SimpleQueue[Mesh] = queue.SimpleQueue()
    for group in groups if len(points) > 1 else [_devices()]:
        free.put(devices.make_mesh(group))

    def train(point: Point) -> None:
        mesh = free.get()
        try:
            if not stop.signal:
                with contextlib.suppress(Diverged):  # Its folder says so, and the summary will.
                    Trainer(workshop.job(point.config, mesh), point.path, progress, stop).run()
        finally:
            free.put(mesh)

    with (
        signals.deferred() as stop,
        contextlib.closing(display.Progress(total_steps)) as progress,
        ThreadPoolExecutor(len(groups)) as pool,
    ):
        list(pool.map(train, points))


def _devices() -> list[jax.Device]:
    return jax.devices()


def _conclude(points: list[Point], path: Path, fields: list[str]) -> list[runs.Run]:
    from lipmargin import figures  # Matplotlib is slow to import; let training start first.

    path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path / ".summary.lock"):  # Shards may end at the same moment.
        ended = [_ended(point) for point in points]
        rows = [
            summary.row(point.path.name, {f: describe(point.config)[f] for f in fields}, run)
            for point, run in zip(points, ended, strict=True)
        ]
        summary.save(rows, path / "summary.csv")
        print(summary.table(rows, fields))
        done = [run for run in ended if run]
        if any(run.status == "finished" for run in done):
            figures.save_sweep_figures(path, done, fields)
    return done
