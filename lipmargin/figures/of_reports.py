"""Panels of margins and radii. They need only `Report`s, wherever the networks were trained."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from lipmargin import Report, certified_accuracy
from lipmargin.figures import legends, lines, scales, series
from lipmargin.figures.distributions import plot_samples
from lipmargin.figures.series import Labelled, Series

_POINTS = 300
_DASHED = {"linestyle": "--", "linewidth": 1.1}


def plot_margins(
    ax: Axes,
    reports: Labelled[Report],
    *,
    normalized: bool = True,
    cumulative: bool = False,
    ordered: bool = False,
) -> None:
    """Draws the distribution of each report's training margins.

    Args:
        ax: the panel to draw on.
        reports: from a label to a report, or to a list of them that share a colour.
        normalized: divide the margins by `R_A ||X|| / n`. Reports without a Lipschitz constant are
            then left out, and a note names them.
        cumulative: draw the share of examples up to each margin, in place of a density.
        ordered: the labels are levels of one quantity, such as epochs; colour them in sequence.

    Example:
        >>> import lipmargin
        >>> from lipmargin.figures import figure
        >>> x = np.eye(2, dtype=np.float32)
        >>> report = lipmargin.analyze(lambda w, x: x @ w, x, x, np.arange(2))
        >>> with figure("margins") as (ax,):
        ...     plot_margins(ax, {"identity": report})
    """
    shown = series.each(reports, ordered)
    if normalized:
        shown = _with_constant(ax, shown)
        lines.note_sizes(ax, (report.n for _, _, report in shown))
    samples = [
        Series(label, color, report.normalized_margins if normalized else report.margins)
        for label, color, report in shown
    ]
    plot_samples(ax, samples, "normalized margin" if normalized else "margin", cumulative)


def plot_certified_accuracy(ax: Axes, reports: Labelled[Report], *, ordered: bool = False) -> None:
    """Draws the share of examples whose right prediction no l2 move of each radius can change.

    It is that of the test sets if every report has one, and otherwise that of the training sets.
    Radii of very different sizes get a logarithmic axis.

    Args:
        ax: the panel to draw on.
        reports: from a label to a report, or to a list of them that share a colour. Those without
            a Lipschitz constant are left out, and a note names them.
        ordered: the labels are levels of one quantity; colour them in sequence.
    """
    shown = _with_constant(ax, series.each(reports, ordered))
    on_test = all(report.test_margins is not None for _, _, report in shown)
    radii = [
        np.asarray(report.test_certified_radii if on_test else report.certified_radii)
        for _, _, report in shown
    ]
    start = _first_radius(radii)
    for (label, color, _), values in zip(shown, radii, strict=True):
        grid = _grid([values], start)
        lines.draw(ax, grid, certified_accuracy(values, grid), label, color=color)
    which = "test" if on_test else "training"
    _finish_radii(ax, start > 0, f"certified {which} accuracy")


def plot_attack_distances(ax: Axes, reports: Labelled[Report], *, ordered: bool = False) -> None:
    """Draws the certified accuracy of each report's sample, and dashed, what an attack left of it.

    The sample's true accuracy under l2 moves of each radius lies in the band between the two.

    Args:
        ax: the panel to draw on.
        reports: from a label to a report, or to a list of them that share a colour. Only those
            from `analyze(..., tight=True)` have been attacked, and the others are left out.
        ordered: the labels are levels of one quantity; colour them in sequence.

    Raises:
        ValueError: no report has attack distances.
    """
    shown = [
        Series(label, color, (report.sample_radii, report.attack_distances))
        for label, color, report in series.each(reports, ordered)
        if report.sample_radii is not None and report.attack_distances is not None
    ]
    if not shown:
        raise ValueError("no report has attack distances: make them with analyze(..., tight=True)")
    start = _first_radius([values for _, _, both in shown for values in both])
    for label, color, both in shown:
        grid = _grid(both, start)
        certified, unbroken = ((values[:, None] > grid).mean(axis=0) for values in both)
        lines.draw(ax, grid, certified, label, color=color)
        lines.draw(ax, grid, unbroken, f"{label}: attacked", listed=False, color=color, **_DASHED)
        ax.fill_between(grid, certified, unbroken, color=color, alpha=0.12, linewidth=0)
    lines.explain(ax, "certified")
    lines.explain(ax, "not broken by the attack", **_DASHED)
    _finish_radii(ax, start > 0, "accuracy on a training sample")


def has_constant(report: Report) -> bool:
    """Whether the report has a Lipschitz bound, and so normalized margins and certified radii."""
    return report.log_lipschitz < math.inf


def _with_constant(ax: Axes, shown: Sequence[Series[Report]]) -> list[Series[Report]]:
    if lacking := dict.fromkeys(label for label, _, report in shown if not has_constant(report)):
        names = "; ".join(lacking) if len(lacking) < 3 else f"{len(lacking)} of them"
        lines.note(ax, f"no Lipschitz constant for {names}")
    return [one for one in shown if has_constant(one.item)]


def _positive(distances: np.ndarray) -> np.ndarray:
    return distances[np.isfinite(distances) & (distances > 0)].astype(float)


def _first_radius(samples: Sequence[np.ndarray]) -> float:
    """Where the axis starts: at 0 if it is linear, and above 0 if it has to be logarithmic.

    It has to be where one sample's curve would hug the edge of an axis that shows another.
    """
    positive = [values for values in map(_positive, samples) if values.size]
    medians = [np.median(values) for values in positive]
    if not medians or max(medians) <= 20 * min(medians):
        return 0.0
    return min(float(np.quantile(values, 0.01)) for values in positive) / 3


def _grid(samples: Sequence[np.ndarray], start: float) -> np.ndarray:
    """The radii at which to draw the curves of these distances, from `_first_radius` on."""
    stop = _positive(np.concatenate(samples)).max(initial=start)
    return np.geomspace(start, stop, _POINTS) if start > 0 else np.linspace(0, stop, _POINTS)


def _finish_radii(ax: Axes, is_log: bool, y_label: str) -> None:
    if is_log:
        scales.use_log_scale(ax, "x")
    else:
        ax.set_xlim(left=0)
        ax.locator_params("x", nbins=5)
        scales.use_plain_ticks(ax.xaxis)
    ax.set_ylim(0, 1.02)
    legends.finish(ax, "l2 radius", y_label)
