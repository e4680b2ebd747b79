"""Finding the runs and the saved reports behind the paths that a user gives."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from lipmargin import Report, files
from lipmargin.runs import Run, is_run, load_run

T = TypeVar("T")


def load(paths: Iterable[str | os.PathLike[str]]) -> tuple[list[Run], dict[str, Report]]:
    """The runs, those inside sweeps included, and the saved reports by name. Each comes once.

    Raises:
        FileNotFoundError: a path does not exist, or holds no run.
        ValueError: a run or a report is damaged, or a path is a URL.
    """
    folders, saved = [], []
    for path in dict.fromkeys(files.local_path(path, "what to plot").resolve() for path in paths):
        if path.is_file():
            saved.append(path)
        elif _holds_run(path):
            folders.append(path)
        elif inside := sorted(filter(_holds_run, path.glob("*"))):
            folders += inside
        else:
            cause = "holds no run" if path.exists() else "does not exist"
            raise FileNotFoundError(f"{path} {cause}; give runs, sweeps or saved reports")
    reports = by_short_path({file: Report.load(file) for file in saved})
    return [load_run(folder) for folder in dict.fromkeys(folders)], reports


def _holds_run(path: Path) -> bool:
    """A run that has lost its `run.json` counts, so that loading it names the damage."""
    return is_run(path) or any(path.glob("reports/epoch_*.npz"))


def by_short_path(items: Mapping[Path, T]) -> dict[str, T]:
    """The same items, under their paths from the folder that they all share."""
    shared = os.path.commonpath([path.parent for path in items]) if items else ""
    names = [str(path.relative_to(shared)) for path in items]
    without_suffix = [name.removesuffix(".npz") for name in names]
    if len(set(without_suffix)) == len(names):
        names = without_suffix
    return dict(zip(names, items.values(), strict=True))
