"""Which figures a run, a sweep and `lipmargin plot` get, and writing them."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from lipmargin import files
from lipmargin.figures import canvas, measures, naming, pages, sources
from lipmargin.figures.pages import Comparison, Page
from lipmargin.runs import Run, load_run

PathLike = str | os.PathLike[str]
Pages = Mapping[str, Page | None]  # By file name. None stands for a figure that does not apply.

_COMPARISONS = ("margins", "certified_accuracy", "bounds", "corrupted_margins", "earlier_bounds")


def save_run_figure(workdir: PathLike) -> None:
    """Writes `run.png`, `run.pdf` and `run.csv` into a run's folder.

    Args:
        workdir: the folder of a run that has an evaluation.

    Raises:
        FileExistsError: a file that lipmargin did not write is in the way.
        ValueError: the run is damaged, or has no evaluation yet.
    """
    run = load_run(workdir)
    save_pages(run.path, {"run": pages.run_page(run, cumulative=False)})


def save_sweep_figures(workdir: PathLike, runs: Sequence[Run], fields: Sequence[str]) -> None:
    """Writes the figures that compare the runs of a sweep.

    Args:
        workdir: the folder for the figures.
        runs: the sweep's runs.
        fields: the swept fields of their configs.

    Raises:
        FileExistsError: a file that lipmargin did not write is in the way. Nothing is written.
        ValueError: a run's report is damaged.
    """
    groups = naming.grouped(measures.evaluated(runs), fields)
    compared = Comparison.of(groups, {}, _are_levels(runs, fields))
    chosen = {**_sweep_pages(runs, fields), **_comparison_pages(compared, groups, cumulative=False)}
    save_pages(files.local_path(workdir, "workdir"), chosen)


def sweep_figure_names(fields: Sequence[str]) -> list[str]:
    """The name, without a suffix, of every figure that `save_sweep_figures` may write.

    Args:
        fields: the swept fields.

    Example:
        >>> sweep_figure_names(["l2", "seed"])[:3]
        ['sweep_l2', 'correlations', 'margins']
    """
    return [*_sweep_page_names(fields), "correlations", *_COMPARISONS]


def plot(paths: Iterable[PathLike], out_dir: PathLike, cumulative: bool = False) -> None:
    """Draws every figure that applies to these runs, sweeps and saved reports.

    Args:
        paths: folders of runs or of sweeps, and files from `Report.save`, in any mix.
        out_dir: the folder for the figures. It is made if it is missing.
        cumulative: draw the share of examples up to each margin, in place of densities.

    Raises:
        FileExistsError: a file that lipmargin did not write is in the way. Nothing is written.
        FileNotFoundError: a path does not exist, or holds no run.
        ValueError: a run or a report is damaged, a path is a URL, or nothing has been evaluated.

    Example:
        >>> import lipmargin, numpy as np
        >>> x = np.eye(2, dtype=np.float32)
        >>> lipmargin.analyze(lambda w, x: x @ w, x, x, np.arange(2)).save("mine.npz")
        >>> plot(["mine.npz"], "figures")
        >>> Path("figures/margins.png").exists()
        True
    """
    out = files.local_path(out_dir, "the figures' folder")
    runs, saved = sources.load([paths] if isinstance(paths, str | os.PathLike) else paths)
    evaluated, fields = measures.evaluated(runs), naming.differing_fields(runs)
    if not evaluated and not saved:
        raise ValueError("there is nothing to plot: each run diverged or has no evaluation yet")
    if fields:
        groups = naming.grouped(evaluated, fields)
    else:  # Only their folders tell the runs apart.
        groups = sources.by_short_path({run.path: [run] for run in evaluated})
    compared = Comparison.of(groups, saved, _are_levels(runs, fields))
    chosen = dict(_comparison_pages(compared, groups, cumulative))
    if evaluated:
        chosen["training"] = pages.training_page(compared.runs, compared.ordered, compared.caveat)
        if len(runs) == 1:
            chosen["run"] = pages.run_page(runs[0], cumulative)
        if measures.finished(runs) and _fill_most_of_a_grid(runs, fields):
            chosen |= _sweep_pages(runs, fields)
    save_pages(out, chosen)


def save_pages(folder: Path, chosen: Pages) -> None:
    """Draws the pages into `folder`, once it is known that nothing of the user's is in the way."""
    by_path = {folder / name: page for name, page in chosen.items() if page is not None}
    files.check_writable(file for path in by_path for file in canvas.file_paths(path))
    for path, page in by_path.items():
        with canvas.figure(path, page.columns, page.rows) as axes:
            page.draw(axes)


def _sweep_page_names(fields: Sequence[str]) -> dict[str, str]:
    """From a figure's name to its field. Seeds get a figure only if nothing else was swept."""
    shown = naming.without_seeds(fields) or fields
    return {"sweep_" + re.sub(r"[^\w.-]", "_", field): field for field in shown}


def _sweep_pages(runs: Sequence[Run], fields: Sequence[str]) -> Pages:
    chosen = {
        name: pages.sweep_page(runs, field)
        for name, field in _sweep_page_names(fields).items()
        if any(field in run.config for run in runs)  # A config omits what its run did not use.
    }
    if len(measures.finished(runs)) > 2:
        chosen["correlations"] = pages.correlations_page(runs)
    return chosen


def _comparison_pages(
    compared: Comparison, groups: Mapping[str, list[Run]], cumulative: bool
) -> Pages:
    if not compared.reports:
        return {}
    return {
        "margins": pages.margins_page(compared, cumulative),
        "certified_accuracy": pages.radii_page(compared),
        "bounds": pages.bounds_page(compared),
        "corrupted_margins": pages.corrupted_page(groups, cumulative),
        "earlier_bounds": pages.earlier_bounds_page(compared),
    }


def _are_levels(runs: Sequence[Run], fields: Sequence[str]) -> bool:
    """Whether the settings differ in one number alone."""
    varied = naming.without_seeds(fields)
    return len(varied) == 1 and all(naming.is_number(naming.level(run, *varied)) for run in runs)


def _fill_most_of_a_grid(runs: Sequence[Run], fields: Sequence[str]) -> bool:
    """Whether curves against each field would mean something, as they do for a sweep."""
    varied = naming.without_seeds(fields)
    combinations = math.prod(len({naming.level(run, field) for run in runs}) for field in varied)
    return combinations < 2 * len(naming.grouped(runs, varied))
