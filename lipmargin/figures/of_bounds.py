"""Panels of the generalization bounds in `Report`s."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lipmargin import Report
from lipmargin.figures import legends, lines, scales, series
from lipmargin.figures.series import Labelled, Series

_ERRORS_AND_BOUNDS = {
    "train_error": "training error",
    "test_error": "test error",
    "test_bound": "test bound",
    "rounding_bound": "rounding bound",
    "bound": "covering bound",
}
_MOST_PARTS = 8
_OTHER_PARTS = "all others"


def plot_bounds(ax: Axes, reports: Labelled[Report], *, ordered: bool = False) -> None:
    """Draws each report's errors beside its bounds on the error. A bound above 1 is drawn at 1.

    Args:
        ax: the panel to draw on.
        reports: from a label to a report, or to a list of them that share a colour.
        ordered: the labels are levels of one quantity; colour them in sequence.
    """
    shown = series.each(reports, ordered)
    dots = []
    for label, color, report in shown:
        row = report.row()
        values = {name: min(row[key], 1) for key, name in _ERRORS_AND_BOUNDS.items() if key in row}
        dots.append(Series(label, color, values))
    names = [name for name in _ERRORS_AND_BOUNDS.values() if any(name in one.item for one in dots)]
    _plot_dots(ax, dots, names)
    classes = {report.classes for _, _, report in shown}
    if len(classes) == 1 and (count := classes.pop()):
        ax.axvline(1 - 1 / count, color="0.6", linewidth=0.7, zorder=0)
        lines.note(ax, "the line is the error of guessing")
    ax.set_xlim(-0.04, 1.04)
    legends.finish(ax, "error", "")


def plot_code_lengths(ax: Axes, reports: Labelled[Report], *, ordered: bool = False) -> None:
    """Draws what the costliest arrays add to each rounding bound's code, in nats an example.

    Args:
        ax: the panel to draw on.
        reports: from a label to a report, or to a list of them that share a colour. Those without
            a rounding bound are left out.
        ordered: the labels are levels of one quantity; colour them in sequence.
    """
    codes = [
        Series(label, color, {part: nats / report.n for part, nats in bound.parts.items()})
        for label, color, report in series.each(reports, ordered)
        if (bound := report.rounding_bound) is not None
    ]
    shares: Counter[str] = Counter()
    for _, _, parts in codes:
        total = sum(parts.values())
        shares.update({part: nats / total for part, nats in parts.items() if nats > 0})
    names = [part for part, _ in shares.most_common(_MOST_PARTS)]
    if len(shares) > _MOST_PARTS:
        for _, _, parts in codes:
            parts[_OTHER_PARTS] = sum(nats for part, nats in parts.items() if part not in names)
        names.append(_OTHER_PARTS)
    _plot_dots(ax, codes, names)
    scales.use_log_scale(ax, "x")
    legends.finish(ax, "nats an example", "")


def _plot_dots(ax: Axes, dots: Sequence[Series[dict[str, float]]], names: Sequence[str]) -> None:
    """One row for each of `names`, with a dot for each series that has a value there."""
    labels = list(dict.fromkeys(label for label, _, _ in dots))
    offsets = np.linspace(-0.35, 0.35, len(labels) + 2)[1:-1]  # Equal values stay visible.
    for label, color, values in dots:
        lines.draw(ax, [], [], label, color=color, marker="o", markersize=4, linestyle="")
        for row, name in enumerate(names):
            if name in values:
                x, y = [values[name]], [row + offsets[labels.index(label)]]
                style = {"color": color, "marker": "o", "markersize": 4}
                lines.draw(ax, x, y, f"{label}: {name}", listed=False, **style)
    for row in range(0, len(names), 2):
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=-1, linewidth=0)
    ax.set_yticks(range(len(names)), map(scales.shortened, names), parse_math=False)
    ax.set_ylim(max(len(names), 1) - 0.5, -0.5)


def plot_earlier_bounds(ax: Axes, reports: Iterable[Report]) -> None:
    """Draws the leading term of each published bound against the number of layers.

    Args:
        ax: the panel to draw on.
        reports: networks of several depths. Those of one depth are drawn as their median.
    """
    terms: dict[str, dict[int, list[float]]] = {}
    sizes = set()
    for report in reports:
        sizes.add(report.n)
        for work, log_term in report.earlier_bounds.items():
            by_depth = terms.setdefault(work, {})
            by_depth.setdefault(len(report.layers), []).append(log_term / math.log(10))
    for work, color, by_depth in series.colored(terms):
        depths = sorted(by_depth)
        medians = [np.median(by_depth[depth]) for depth in depths]
        lines.draw(ax, depths, medians, work, color=color, marker="o", markersize=3.5)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    legends.finish(ax, "layers", "log₁₀ of the bound's leading term")
    if len(sizes) > 1:
        lines.note(ax, "n differs between the networks")
