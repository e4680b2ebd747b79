"""Whole figures, saved as files: those of a run, of a sweep, and of `lipmargin plot`."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from lipmargin import Report
from lipmargin.figures import canvas, measures, naming, of_reports, of_runs, of_sweeps
from lipmargin.figures.canvas import Labelled, figure
from lipmargin.runs import Run, is_run, load_run

T = TypeVar("T")
PathLike = str | os.PathLike[str]

MAX_SETTINGS = 12  # The most that share a panel of curves.


def save_run_figure(workdir: PathLike) -> None:
    """Writes `run.png`, `.pdf` and `.csv` into a run's folder."""
    _run_page(Path(workdir) / "run", load_run(workdir), cumulative=False)


def save_sweep_figures(workdir: PathLike, runs: Sequence[Run], fields: Sequence[str]) -> None:
    """Writes the figures that compare `runs`, whose configs differ in `fields`."""
    _sweep_pages(Path(workdir), runs, fields)
    _comparison_pages(
        Path(workdir), naming.grouped(measures.evaluated(runs), fields), {}, cumulative=False
    )


def sweep_figure_names(fields: Sequence[str]) -> list[str]:
    """The names, without a suffix, of all that `save_sweep_figures` may write for these fields."""
    shared = "correlations", "margins", "certified_accuracy", "corrupted_margins", "earlier_bounds"
    return [*(f"sweep_{field}" for field in fields), *shared]


def plot(paths: Iterable[PathLike], out_dir: PathLike, cumulative: bool = False) -> None:
    """Draws every figure that applies to these runs, sweeps and saved reports into `out_dir`."""
    out, (runs, reports) = Path(out_dir).expanduser(), _load(paths)
    evaluated, fields = measures.evaluated(runs), naming.differing_fields(runs)
    if not evaluated and not reports:
        raise ValueError("there is nothing to plot: each run diverged or has no evaluation yet")
    groups = naming.grouped(evaluated, fields)
    if not fields:  # Only their folders tell the runs apart.
        groups = {
            name: [run] for name, run in _by_short_path({r.path: r for r in evaluated}).items()
        }
    if len(runs) == 1 and evaluated:
        _run_page(out / "run", runs[0], cumulative)
    varied = [field for field in fields if field not in naming.SEEDS]
    combinations = math.prod(len({run.config.get(field) for run in runs}) for field in varied)
    if evaluated and combinations < 2 * len(naming.grouped(runs, varied)):  # Most of a grid.
        _sweep_pages(out, runs, fields)
    if groups:
        save_training_page(out / "training", _some(groups), ordered=True)
    _comparison_pages(out, groups, reports, cumulative)


def save_training_page(path: PathLike, runs: Labelled[Run], ordered: bool = False) -> None:
    """Excess risk, the Lipschitz bound, and that bound over the margin, across epochs."""
    with figure(path, 3) as axes:
        shown = "excess_risk", "lipschitz", "lipschitz_over_margin"
        for ax, measure in zip(axes, shown, strict=True):
            of_runs.plot_training(ax, runs, measure, ordered=ordered)


def across_epochs(run: Run) -> dict[str, Report]:
    """The last report, and those nearest to a half, a quarter, an eighth and a sixteenth of it."""
    epochs = np.array([row["epoch"] for row in run.evaluations])
    nearest = {int(epochs[np.abs(epochs - epochs[-1] / 2**i).argmin()]) for i in range(5)}
    return {f"epoch {epoch}": run.report(epoch) for epoch in sorted(nearest)}


def _run_page(path: Path, run: Run, cumulative: bool) -> None:
    run.evaluation()  # Raises if there is none.
    with figure(path, 3, 2) as (errors, lipschitz, ratio, loss, norms, margins):
        of_runs.plot_errors(errors, {"training error": run})
        for ax, measure in (lipschitz, "lipschitz"), (ratio, "lipschitz_over_margin"):
            of_runs.plot_training(ax, {measure: run}, measure)
            ax.legend([], frameon=False)
        of_runs.plot_steps(loss, run, {"loss": "loss"}, "loss")
        canvas.use_log_scale(loss, "y")
        prefix = "spectral_norm/"
        layers = {
            name.removeprefix(prefix): name for name in run.metrics if name.startswith(prefix)
        }
        of_runs.plot_steps(norms, run, layers, "spectral norm (estimate)")
        if norms.get_legend() is None:
            canvas.note(norms, "one line a layer, from dark to light")
        of_reports.plot_margins(margins, across_epochs(run), cumulative=cumulative, ordered=True)


def _sweep_pages(out: Path, runs: Sequence[Run], fields: Sequence[str]) -> None:
    for field in [field for field in fields if field not in naming.SEEDS] or fields:
        with figure(out / f"sweep_{field}", 3) as axes:
            shown = "test_error", "lipschitz", "normalized_margin"
            for ax, measure in zip(axes, shown, strict=True):
                of_sweeps.plot_sweep(ax, runs, field, measure)
    if len(measures.evaluated(runs)) > 2:
        with figure(out / "correlations") as (ax,):
            of_sweeps.plot_rank_correlations(ax, runs)


def _comparison_pages(
    out: Path, groups: Mapping[str, list[Run]], saved: Mapping[str, Report], cumulative: bool
) -> None:
    runs = _some(groups)
    reports = {label: [run.report() for run in group] for label, group in runs.items()}
    for label, report in saved.items():
        reports[f"{label} (report)" if label in runs else label] = [report]
    left_out = f"{len(runs)} of {len(groups)} settings" if len(runs) < len(groups) else ""
    _margins_page(out / "margins", runs, reports, cumulative, left_out)
    with figure(out / "certified_accuracy") as (ax,):
        of_reports.plot_certified_accuracy(ax, reports, ordered=True)
        canvas.note(ax, left_out)
    if any(group[0].config["label_noise"] for group in groups.values()):
        _corrupted_page(out / "corrupted_margins", groups, cumulative)
    every = [report for group in reports.values() for report in group]
    if len({len(report.layers) for report in every}) > 1:
        with figure(out / "earlier_bounds") as (ax,):
            of_reports.plot_earlier_bounds(ax, every)


def _margins_page(
    path: Path,
    runs: Mapping[str, list[Run]],
    reports: Mapping[str, list[Report]],
    cumulative: bool,
    caveat: str,
) -> None:
    with figure(path, 3 if runs else 2) as (*errors, raw, normalized):
        for ax in errors:
            of_runs.plot_errors(ax, runs, ordered=True)
            ends = [run.evaluation()["train_error"] for group in runs.values() for run in group]
            all_fit = f"{'Both' if len(ends) == 2 else 'All'} fit the training set"
            ax.set_title(all_fit if len(ends) > 1 and not any(ends) else "Errors")
            canvas.note(ax, caveat)
        for ax, title, column in (
            (raw, "Raw margins", "margin/median"),
            (normalized, "Normalized margins", "normalized_margin"),
        ):
            options = {"normalized": ax is normalized, "cumulative": cumulative, "ordered": True}
            of_reports.plot_margins(ax, reports, **options)
            ax.set_title(title + _how_far_apart(list(reports.values()), column))


def _how_far_apart(settings: list[list[Report]], column: str) -> str:
    """The ratio of two settings' medians, where that is a fair comparison."""
    medians = [np.median([report.row()[column] for report in seeds]) for seeds in settings]
    sizes = {report.n for seeds in settings for report in seeds}
    if len(medians) != 2 or len(sizes) > 1 or not 0 < np.max(medians) < 1e3 * np.min(medians):
        return ""
    return f": medians {max(medians) / min(medians):.1f}\N{MULTIPLICATION SIGN} apart"


def _corrupted_page(path: Path, groups: Mapping[str, list[Run]], cumulative: bool) -> None:
    """A panel for each setting with both kinds of example; if none has both, one panel for all."""
    mixed = {k: runs for k, runs in groups.items() if 0 < runs[0].config["label_noise"] < 1}
    panels = {k: {k: runs} for k, runs in _some(mixed, 4).items()} or {"": _some(groups)}
    with figure(path, len(panels)) as axes:
        for ax, (title, runs) in zip(axes, panels.items(), strict=True):
            of_runs.plot_corrupted_margins(ax, runs, cumulative=cumulative)
            ax.set_title(title, parse_math=False)


def _some(groups: Mapping[str, T], most: int = MAX_SETTINGS) -> dict[str, T]:
    """As many as can be told apart, evenly spread from the first to the last."""
    labels = list(groups)
    places = np.linspace(0, len(labels) - 1, min(len(labels), most)).round()
    return {labels[i]: groups[labels[i]] for i in places.astype(int)}


def _load(paths: Iterable[PathLike]) -> tuple[list[Run], dict[str, Report]]:
    """The runs, those inside sweeps included, and the reports by name. Each comes once."""
    folders, files = [], []
    for path in dict.fromkeys(Path(path).expanduser().resolve() for path in paths):
        if path.is_file():
            files.append(path)
        elif found := [path] if is_run(path) else sorted(filter(is_run, path.glob("*"))):
            folders += found
        else:
            cause = "holds no run" if path.exists() else "does not exist"
            raise FileNotFoundError(f"{path} {cause}; give runs, sweeps or saved reports")
    reports = _by_short_path({file: Report.load(file) for file in files})
    return [load_run(folder) for folder in dict.fromkeys(folders)], reports


def _by_short_path(items: Mapping[Path, T]) -> dict[str, T]:
    """Under their paths from the folder that they all share."""
    shared = os.path.commonpath([path.parent for path in items]) if items else ""
    return {str(path.relative_to(shared)).removesuffix(".npz"): v for path, v in items.items()}
