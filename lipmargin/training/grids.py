"""A sweep's grid: its combinations, and the folder of each."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ml_collections import ConfigDict

from lipmargin import runs
from lipmargin.runs import folder_format
from lipmargin.training import settings
from lipmargin.training.config import ConfigLike, checked
from lipmargin.training.jobs import RunPlan, data_key

MAX_RUNS = 10_000
_LONGEST_NAME = 255  # Bytes, on the usual file systems.

Grid = Mapping[str, Iterable[Any]]


class Point(NamedTuple):
    """One run of a grid.

    Attributes:
        config: its checked config.
        swept: the values of the grid's fields, as `config.json` has them.
        path: its folder.
    """

    config: ConfigDict
    swept: settings.Settings
    path: Path


def points(base: ConfigLike, parts: Mapping[str, Any], folder: Path, grid: Grid) -> list[Point]:
    """The runs of a grid, in its order, each in a folder named for its values.

    Args:
        base: the fields that all runs share.
        parts: the user's own objects, which take the place of some of them.
        folder: the sweep's folder.
        grid: the values of each swept field.
    """
    by_name: dict[str, Point] = {}
    for changes in combinations(grid):
        config = checked(base, **{**parts, **changes})
        described = settings.describe(config)
        swept = {field: described[field] for field in grid}
        name = _name(swept)
        if name in by_name:
            raise ValueError(f"the grid holds {name} twice")
        by_name[name] = Point(config, swept, folder / name)
    return list(by_name.values())


def combinations(grid: Grid) -> list[dict[str, Any]]:
    """Every choice of one value for each field. Raises `ValueError` for a grid that is not one."""
    if not grid:
        raise ValueError("a sweep needs a grid, such as --grid=l2=0,1e-4,1e-3")
    levels = []
    for name, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        levels.append(list(values) if is_list else [])
        if not levels[-1]:
            raise ValueError(f"the grid needs a list of values for {name}; it has {values!r}")
    chosen = list(itertools.islice(itertools.product(*levels), MAX_RUNS + 1))
    if len(chosen) > MAX_RUNS:
        raise ValueError(f"the grid has more than {MAX_RUNS} runs")
    return [dict(zip(grid, values, strict=True)) for values in chosen]


def by_data(points: Sequence[Point]) -> list[Point]:
    """Puts runs on the same data next to each other, so that it is loaded once."""
    groups: dict[tuple[Any, ...], list[Point]] = {}
    for point in points:
        groups.setdefault(data_key(point.config), []).append(point)
    return [point for group in groups.values() for point in group]


class EarlierRuns:
    """The runs in a sweep's folder. One has another name if its grid had other fields."""

    def __init__(self, folder: Path, points: Sequence[Point]) -> None:
        others = set(filter(runs.is_run, folder.glob("*"))) - {point.path for point in points}
        self._settings = {
            path: folder_format.read_json(path / "config.json")
            for path in sorted(others)
            if (path / "config.json").is_file()
        }
        self._indices: dict[tuple[str, ...], dict[str, Path]] = {}

    def folder_of(self, point: Point, plan: RunPlan) -> Path:
        """The folder that already holds this very run, or else the point's own."""
        if runs.is_run(point.path):
            return point.path
        wanted = plan.settings
        used = tuple(wanted)
        if used not in self._indices:
            self._indices[used] = {_key(s, used): path for path, s in self._settings.items()}
        return self._indices[used].pop(_key(wanted, used), point.path)


def refuse_idle_fields(points: Sequence[Point], effects: Sequence[settings.Settings]) -> None:
    """Raises `ValueError` for a swept field whose values all give the same runs.

    Args:
        points: the grid's runs.
        effects: for each, the settings that take effect.
    """
    for field in points[0].swept:
        # Runs that differ in this field alone.
        lines: dict[str, set[str]] = {}
        for point, effect in zip(points, effects, strict=True):
            lines.setdefault(json.dumps(point.swept | {field: None}), set()).add(json.dumps(effect))
        if len(lines) < len(points) and all(len(line) == 1 for line in lines.values()):
            raise ValueError(
                f"sweeping {field} would change nothing; your own model or optimizer must be a"
                " function that reads it from its config argument"
            )


def _key(stored: settings.Settings, used: Sequence[str]) -> str:
    """Equal for the settings of the same run."""
    return json.dumps(settings.comparable(stored, used), sort_keys=True)


def _name(swept: settings.Settings) -> str:
    """Like `l2=0.001,seed=0`. A value cannot lead out of the folder, or make the name too long."""
    name = ",".join(f"{field}={quote(str(swept[field]), safe='')}" for field in sorted(swept))
    if len(name.encode()) <= _LONGEST_NAME:
        return name
    return f"{name[:40]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
