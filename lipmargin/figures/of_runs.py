"""Panels that follow runs through training."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lipmargin.figures import legends, lines, measures, of_reports, scales, series
from lipmargin.figures.distributions import plot_samples
from lipmargin.figures.series import Labelled, Series
from lipmargin.runs import Run

_MAX_POINTS = 400
_MOST_NAMED_COLUMNS = 7
_CROSS: dict[str, Any] = {
    "marker": "x",
    "markersize": 8,
    "markeredgewidth": 2,
    "linestyle": "",
    "zorder": 3,
}
_DASHED = {"linestyle": "--", "linewidth": 1.1}
_DOTTED = {"linestyle": ":", "linewidth": 1.4}


def plot_training(ax: Axes, runs: Labelled[Run], measure: str, *, ordered: bool = False) -> None:
    """Draws a measure at each evaluation, with a cross at the first epoch that fitted.

    Args:
        ax: the panel to draw on.
        runs: from a label to a run, or to a list of them that share a colour. A note counts those
            that lack the measure.
        measure: "excess_risk", "lipschitz", "lipschitz_lower", "complexity", or a column of
            `eval.jsonl`.
        ordered: the labels are levels of one quantity; colour them in sequence.

    Raises:
        ValueError: there is no such measure.
    """
    shown = series.each(runs, ordered)
    every_run = [run for _, _, run in shown]
    measures.check_name(measure, every_run)
    for label, color, run in shown:
        _draw_measure(ax, run, measure, label, color=color)
        if (epoch := run.first_fit_epoch) is not None:
            y = measures.value(run.evaluation(epoch), measure)
            lines.draw(ax, [epoch], [y], f"{label}: first fit", listed=False, color=color, **_CROSS)
    if any(run.first_fit_epoch is not None for run in every_run):
        lines.explain(ax, "first fit of the training set", **_CROSS)
    ax.set_xlim(left=0)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    measures.finish(ax, "epoch", measure, every_run)
    if measure == "lipschitz_over_margin":
        _cut_off_pole(ax)


def plot_errors(ax: Axes, runs: Labelled[Run], *, ordered: bool = False) -> None:
    """Draws each run's training error, its test error dashed, and its rounding bound dotted.

    A rounding bound that never beats guessing is left out, as it would only flatten the rest.

    Args:
        ax: the panel to draw on.
        runs: from a label to a run, or to a list of them that share a colour.
        ordered: the labels are levels of one quantity; colour them in sequence.
    """
    plot_training(ax, runs, "train_error", ordered=ordered)
    shown = series.each(runs, ordered)
    for label, color, run in shown:
        _draw_measure(ax, run, "test_error", f"{label}: test", listed=False, color=color, **_DASHED)
    lines.explain(ax, "test error", **_DASHED)
    for label, color, run in shown:
        if measures.rounding_bound_says_something(run):
            style = {"listed": False, "color": color, **_DOTTED}
            _draw_measure(ax, run, "rounding_bound", f"{label}: rounding bound", **style)
            lines.explain(ax, "rounding bound", **_DOTTED)
    legends.finish(ax, "epoch", "error")


def plot_lipschitz_ends(ax: Axes, run: Run) -> None:
    """Draws those ends of a run's Lipschitz constant that it has, the lower one dashed."""
    main = measures.first_with_values([run], "lipschitz", "log_lipschitz", "lipschitz_lower")
    plot_training(ax, {main: run}, main)
    legends.hide(ax)
    if main == "lipschitz_lower":
        lines.note(ax, "no upper bound is known")
    elif main == "lipschitz" and measures.has_values([run], "lipschitz_lower"):
        color = series.COLORS[0]
        _draw_measure(ax, run, "lipschitz_lower", "lipschitz_lower", color=color, **_DASHED)
        scales.use_log_scale(ax, "y")
        lines.note(ax, "dashed: the largest Jacobian norm found")


def plot_corrupted_margins(ax: Axes, runs: Labelled[Run], *, cumulative: bool = False) -> None:
    """Draws the margins of the examples that kept their label, and of those with a redrawn one.

    The margins are normalized, unless one of the runs has no Lipschitz constant.

    Args:
        ax: the panel to draw on.
        runs: from a label to a run, or to a list of them that share their colours.
        cumulative: draw the share of examples up to each margin, in place of a density.
    """
    shown = [(label, run, run.report()) for label, _, run in series.each(runs)]
    normalized = all(of_reports.has_constant(report) for _, _, report in shown)
    parts: dict[str, list[np.ndarray]] = {}
    for label, run, report in shown:
        margins = report.normalized_margins if normalized else report.margins
        for kind, mask in ("clean", ~run.corrupted), ("corrupted", run.corrupted):
            if mask.any():
                name = f"{label}: {kind}" if len(runs) > 1 else f"{kind} examples"
                parts.setdefault(name, []).append(margins[mask])
    samples = [
        Series(name, color, values)
        for name, color, seeds in series.colored(parts)
        for values in seeds
    ]
    plot_samples(ax, samples, "normalized margin" if normalized else "margin", cumulative)
    if normalized:
        lines.note_sizes(ax, (run.n for _, run, _ in shown))


def plot_steps(ax: Axes, run: Run, columns: Mapping[str, str], y_label: str) -> None:
    """Draws columns of the per-step metrics, by label. A long run is averaged in blocks."""
    steps = len(run.metrics["step"])
    starts = np.arange(0, steps, max(1, math.ceil(steps / _MAX_POINTS)))
    sizes = np.diff(starts, append=steps)
    too_many = len(columns) > _MOST_NAMED_COLUMNS
    for label, color, column in series.colored(columns, ordered=too_many):
        means = np.add.reduceat(run.metrics[column], starts, dtype=float) / sizes
        listed = label != y_label and not too_many
        lines.draw(ax, starts + (sizes - 1) / 2, means, label, listed=listed, color=color)
    if too_many:
        lines.note(ax, "one line a layer, from dark to light")
    ax.locator_params("x", nbins=5)
    legends.finish(ax, "step", y_label)


def _cut_off_pole(ax: Axes) -> None:
    """A ratio to the median margin is infinite as that passes 0, which would flatten all else."""
    curves = [y[np.isfinite(y)] for y in (np.asarray(line.get_ydata(), float) for line in ax.lines)]
    curves = [y for y in curves if y.size]
    if curves and (top := 10 * max(y[-1] for y in curves)) < ax.get_ylim()[1]:
        ax.set_ylim(min(y.min() for y in curves) / 1.3, top)
        scales.use_log_scale(ax, "y")


def _draw_measure(ax: Axes, run: Run, measure: str, label: str, **style: Any) -> None:
    epochs = np.array([row["epoch"] for row in run.evaluations])
    values = np.array([measures.value(row, measure) for row in run.evaluations])
    # A line shows only values that have a finite neighbour, so the others get a dot.
    finite = np.pad(np.isfinite(values), 1)
    alone = finite[1:-1] & ~finite[:-2] & ~finite[2:]
    if alone.any():
        style |= {"marker": "o", "markersize": 3, "markevery": alone.tolist()}
    lines.draw(ax, epochs, values, label, **style)
