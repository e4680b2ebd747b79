"""A panel that compares the ends of many runs along one field of their configs."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes

from lipmargin.figures import lines, measures, naming, scales, series
from lipmargin.figures.naming import Level
from lipmargin.runs import Run


def plot_sweep(ax: Axes, runs: Sequence[Run], field: str, measure: str) -> None:
    """Draws a final measure against a config field, as the median and the range over seeds.

    Each combination of the other fields that differ gets a line. A run that never fitted its
    training set is a hollow point, and one that diverged is a triangle on the upper edge.

    Args:
        ax: the panel to draw on.
        runs: the runs of a sweep. Unfinished ones are left out, and a note counts them.
        field: the config's field on the x axis.
        measure: as for `plot_training`.

    Raises:
        ValueError: there is no such measure, or no run has this field.
    """
    measures.check_name(measure, runs)
    if not any(field in run.config for run in runs):
        raise ValueError(f"no run's config has the field {field!r}")
    place = _place_levels(ax, {naming.level(run, field) for run in runs})
    groups = naming.grouped(runs, [name for name in naming.differing_fields(runs) if name != field])
    for i, (label, color, group) in enumerate(series.colored(groups)):
        ended = measures.finished(group)
        x = np.array([place[naming.level(run, field)] for run in ended])
        y = np.array([measures.value(run.evaluation(), measure) for run in ended])
        _draw_spread(ax, x, y, label, color, listed=len(groups) > 1)
        fitted = np.array([run.first_fit_epoch is not None for run in ended], bool)
        for kind, mask, face in ("fitted", fitted, color), ("never fitted", ~fitted, "white"):
            style = {"color": color, "markerfacecolor": face, "marker": "o", "markersize": 4.5}
            lines.draw(ax, x[mask], y[mask], f"{label}: {kind}", listed=False, ls="", **style)
        lost = [place[naming.level(run, field)] for run in group if run.status == "diverged"]
        height = 0.98 - 0.04 * (i % 8)  # Of the panel. Each line's triangles get their own.
        ax.plot(lost, [height] * len(lost), "^", color=color, transform=ax.get_xaxis_transform())
    if any(run.first_fit_epoch is None for run in measures.finished(runs)):
        lines.explain(ax, "never fitted", marker="o", markerfacecolor="white", linestyle="")
    if any(run.status == "diverged" for run in runs):
        lines.explain(ax, "diverged", marker="^", linestyle="")
    if unfinished := [run for run in runs if run.status == "unfinished"]:
        lines.note(ax, f"{len(unfinished)} unfinished, left out")
    measures.finish(ax, field, measure, measures.finished(runs))


def _draw_spread(
    ax: Axes, x: np.ndarray, y: np.ndarray, label: str, color: str, listed: bool
) -> None:
    """Draws the median at each level, in a band from the least value to the largest."""
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    levels = np.unique(x)
    spread = [np.quantile(y[x == level], [0, 0.5, 1]) for level in levels]
    low, median, high = np.reshape(spread, (-1, 3)).T
    lines.draw(ax, levels, median, label, listed=listed, color=color)
    ax.fill_between(levels, low, high, color=color, alpha=0.2, linewidth=0)


def _place_levels(ax: Axes, values: set[Level]) -> dict[Level, float]:
    """Sets up the x axis, and returns where each value goes."""
    levels = sorted(values, key=naming.sort_key)
    if all(map(naming.is_number, levels)):
        numbers = cast(list[float], levels)
        _set_up_numbers(ax, numbers)
        return dict(zip(levels, numbers, strict=True))
    names = ["not used" if level is None else scales.shortened(str(level)) for level in levels]
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(names)) > 35 else {}
    ax.set_xticks(range(len(levels)), names, parse_math=False, **slant)
    ax.set_xlim(-0.4, len(levels) - 0.6)
    return {level: float(i) for i, level in enumerate(levels)}


def _set_up_numbers(ax: Axes, levels: Sequence[float]) -> None:
    """Sorted levels that span a decade get a logarithmic axis, on which 0 has a place too."""
    positive = [level for level in levels if level > 0]
    if levels[0] >= 0 and len(positive) > 1 and positive[-1] >= 10 * positive[0]:
        ax.set_xscale("symlog", linthresh=positive[0], linscale=1)
        low, high = math.log10(positive[0]), math.log10(positive[-1])
        powers = range(math.ceil(low), math.floor(high) + 1, 1 + int(high - low) // 6)
        ticks = [10.0**power for power in powers] if len(powers) > 1 else positive
        has_zero = levels[0] == 0
        ax.set_xticks([0, *ticks] if has_zero else ticks)
        ax.set_xticks([], minor=True)
        ax.set_xlim(-0.3 * positive[0] if has_zero else positive[0] / 1.5, 1.5 * positive[-1])
    else:
        ax.locator_params("x", nbins=5, integer=type(levels[0]) is int)
    scales.use_plain_ticks(ax.xaxis)
