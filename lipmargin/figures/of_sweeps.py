"""Panels that compare the ends of many runs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lipmargin.figures import canvas, measures, naming
from lipmargin.runs import Run

_CORRELATED = (
    "lipschitz",
    "complexity",
    "margin/median",
    "lipschitz_over_margin",
    "normalized_margin",
    "bound",
)


def plot_sweep(ax: Axes, runs: Sequence[Run], field: str, measure: str) -> None:
    """A measure at the last evaluation against a config field, as the median and range over seeds.

    Each combination of the other fields that differ gets a line. A run that never fitted its
    training set is a hollow point, and one that diverged is a triangle on the upper edge.
    """
    place = _place_levels(ax, {run.config[field] for run in runs})
    groups = naming.grouped(runs, [name for name in naming.differing_fields(runs) if name != field])
    for i, (label, color, group) in enumerate(canvas.colored(groups)):
        ended = measures.evaluated(group)
        x = np.array([place[run.config[field]] for run in ended])
        y = np.array([measures.value(run.evaluation(), measure) for run in ended])
        _draw_spread(ax, x, y, label, color, listed=len(groups) > 1)
        fitted = np.array([run.first_fit_epoch is not None for run in ended], bool)
        for kind, mask, face in ("fitted", fitted, color), ("never fitted", ~fitted, "white"):
            style = {"color": color, "markerfacecolor": face, "marker": "o", "markersize": 4.5}
            canvas.draw(ax, x[mask], y[mask], f"{label}: {kind}", listed=False, ls="", **style)
        lost = [place[run.config[field]] for run in group if run.status == "diverged"]
        edge = ax.get_xaxis_transform()
        ax.plot(lost, [0.98 - 0.04 * (i % 8)] * len(lost), "^", color=color, transform=edge)
    if any(run.status != "diverged" and run.first_fit_epoch is None for run in runs):
        canvas.explain(ax, "never fitted", marker="o", markerfacecolor="white", linestyle="")
    if any(run.status == "diverged" for run in runs):
        canvas.explain(ax, "diverged", marker="^", linestyle="")
    measures.finish(ax, field, measure, runs)


def _draw_spread(
    ax: Axes, x: np.ndarray, y: np.ndarray, label: str, color: Any, listed: bool
) -> None:
    levels = np.unique(x)
    spread = [np.quantile(y[x == level], [0, 0.5, 1]) for level in levels]
    low, median, high = np.reshape(spread, (-1, 3)).T
    canvas.draw(ax, levels, median, label, listed=listed, color=color)
    ax.fill_between(levels, low, high, color=color, alpha=0.2, linewidth=0)


def _place_levels(ax: Axes, values: set[Any]) -> dict[Any, float]:
    """Sets up the x axis, and returns where each value goes. On a log axis, 0 has a place too."""
    levels = sorted(values, key=naming.sort_key)
    if not all(type(level) in (int, float) for level in levels):
        names = [str(level) if len(str(level)) < 20 else f"…{str(level)[-18:]}" for level in levels]
        slant: Any = {"rotation": 30, "ha": "right"} if len("".join(names)) > 35 else {}
        ax.set_xticks(range(len(levels)), names, parse_math=False, **slant)
        ax.set_xlim(-0.4, len(levels) - 0.6)
        return {level: float(i) for i, level in enumerate(levels)}
    positive = [level for level in levels if level > 0]
    if len(positive) > 1 and positive[-1] >= 10 * positive[0]:
        ax.set_xscale("symlog", linthresh=positive[0], linscale=1)
        low, high = math.log10(positive[0]), math.log10(positive[-1])
        powers = range(math.ceil(low), math.floor(high) + 1, 1 + int(high - low) // 6)
        ticks = [10.0**power for power in powers] if len(powers) > 1 else positive
        ax.set_xticks([0] * (0 in levels) + ticks)
        ax.set_xticks([], minor=True)
        ax.set_xlim(positive[0] / 1.5 if levels[0] else -0.3 * positive[0], 1.5 * positive[-1])
    else:
        ax.locator_params("x", nbins=5, integer=type(levels[0]) is int)
    canvas.use_plain_ticks(ax.xaxis)
    return {level: level for level in levels}


def plot_rank_correlations(ax: Axes, runs: Sequence[Run]) -> None:
    """Spearman's correlation of each measure with test minus training error, at the runs' ends."""
    ended = measures.evaluated(runs)
    rows = [run.evaluation() for run in ended]
    gaps = np.array([measures.value(row, "excess_risk") for row in rows])
    names = [measures.describe(measure).name for measure in _CORRELATED]
    for i, (measure, name) in enumerate(zip(_CORRELATED, names, strict=True)):
        rho = rank_correlation(np.array([measures.value(row, measure) for row in rows]), gaps)
        canvas.draw(ax, [rho], [i], name, listed=False, marker="o", color=canvas.COLORS[0])
        ax.hlines(i, 0, rho, color=canvas.COLORS[0])
        if math.isnan(rho):
            ax.text(0.05, i, "undefined", va="center", color="0.3", fontsize=7)
    ax.axvline(0, color="0.6", linewidth=0.7)
    ax.set_yticks(range(len(names)), names)
    ax.set(xlim=(-1.08, 1.08), ylim=(len(names) - 0.5, -0.5))
    canvas.finish(ax, "rank correlation with\ntest error - training error", "")
    unfitted = sum(run.first_fit_epoch is None for run in ended)
    caveats = [f"{unfitted} never fitted"] * (unfitted > 0)
    caveats += ["n differs"] * (len({run.n for run in ended}) > 1)
    canvas.note(ax, "; ".join([f"{len(ended)} runs", *caveats]))


def rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Spearman's, over the pairs without NaN. It is NaN if either side is constant."""

    def ranks(values: np.ndarray) -> np.ndarray:  # scipy.stats takes longer to import than to plot.
        _, which, ties = np.unique(values, return_inverse=True, return_counts=True)
        return (np.cumsum(ties) - ties / 2)[which]

    known = ~np.isnan(a + b)
    if min(len(set(a[known])), len(set(b[known]))) < 2:
        return math.nan
    return float(np.corrcoef(ranks(a[known]), ranks(b[known]))[0, 1])
