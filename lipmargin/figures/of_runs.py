"""Panels that follow runs through training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lipmargin.figures import canvas, measures
from lipmargin.figures.canvas import Labelled
from lipmargin.figures.distributions import Sample, plot_samples
from lipmargin.runs import Run

_MAX_POINTS = 400
_CROSS = {"marker": "x", "markersize": 8, "markeredgewidth": 2, "linestyle": "", "zorder": 3}
_DASHED = {"linestyle": "--", "linewidth": 1.1}


def plot_training(ax: Axes, runs: Labelled[Run], measure: str, *, ordered: bool = False) -> None:
    """A measure at each evaluation, with a cross at the first epoch without a training error.

    Args:
        measure: "excess_risk", "lipschitz", "complexity", or a column of `eval.jsonl`.
    """
    series = canvas.each_with_size(runs, ordered)
    for label, color, run in series:
        _draw_measure(ax, run, measure, label, color=color)
        if (epoch := run.first_fit_epoch) is not None:
            y = measures.value(run.evaluation(epoch), measure)
            canvas.draw(ax, [epoch], [y], f"{label}: first fit", False, color=color, **_CROSS)
    if any(run.first_fit_epoch is not None for *_, run in series):
        canvas.explain(ax, "first epoch without a training error", **_CROSS)
    ax.set_xlim(left=0)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    measures.finish(ax, "epoch", measure, [run for *_, run in series])
    if measure == "lipschitz_over_margin":
        _cut_off_pole(ax)


def plot_errors(ax: Axes, runs: Labelled[Run], *, ordered: bool = False) -> None:
    """The training error of each run, and its test error dashed."""
    plot_training(ax, runs, "train_error", ordered=ordered)
    for label, color, run in canvas.each_with_size(runs, ordered):
        _draw_measure(ax, run, "test_error", f"{label}: test", listed=False, color=color, **_DASHED)
    canvas.explain(ax, "test error", **_DASHED)
    canvas.finish(ax, "epoch", "error")


def plot_corrupted_margins(ax: Axes, runs: Labelled[Run], *, cumulative: bool = False) -> None:
    """Normalized margins of the examples that kept their label, and of those with a redrawn one."""
    parts: dict[str, list[np.ndarray]] = {}
    for label, _, run in canvas.each(runs):
        margins, corrupted = run.report().normalized_margins, run.corrupted
        for kind, mask in ("clean", ~corrupted), ("corrupted", corrupted):
            if mask.any():
                name = f"{label}: {kind}" if len(runs) > 1 else f"{kind} examples"
                parts.setdefault(name, []).append(margins[mask])
    samples = [
        Sample(name, values, color)
        for name, color, seeds in canvas.colored(parts)
        for values in seeds
    ]
    plot_samples(ax, samples, "normalized margin", cumulative)
    canvas.note_sizes(ax, (run.n for *_, run in canvas.each(runs)))


def plot_steps(ax: Axes, run: Run, columns: Mapping[str, str], y_label: str) -> None:
    """Columns of the per-step metrics, by label. A long run is averaged in blocks of steps."""
    steps = len(run.metrics["step"])
    starts = np.arange(0, steps, -(-steps // _MAX_POINTS) or 1)
    sizes = np.diff(starts, append=steps)
    for label, color, column in canvas.colored(columns):
        means = np.add.reduceat(run.metrics[column], starts, dtype=float) / sizes
        listed = label != y_label and len(columns) <= len(canvas.COLORS)
        canvas.draw(ax, starts + (sizes - 1) / 2, means, label, listed=listed, color=color)
    ax.locator_params("x", nbins=5)
    canvas.finish(ax, "step", y_label)


def _cut_off_pole(ax: Axes) -> None:
    """A ratio to the median margin is infinite as that passes 0, which would flatten all else."""
    curves = [y[np.isfinite(y)] for y in (np.asarray(line.get_ydata(), float) for line in ax.lines)]
    curves = [y for y in curves if y.size]
    if curves and (top := 10 * max(y[-1] for y in curves)) < ax.get_ylim()[1]:
        ax.set_ylim(min(y.min() for y in curves) / 1.3, top)
        canvas.use_log_scale(ax, "y")


def _draw_measure(ax: Axes, run: Run, measure: str, label: str, **style: Any) -> None:
    epochs = [row["epoch"] for row in run.evaluations]
    values = [measures.value(row, measure) for row in run.evaluations]
    marker = "o" if np.isfinite(values).sum() == 1 else ""
    canvas.draw(ax, epochs, values, label, marker=marker, markersize=3, **style)
