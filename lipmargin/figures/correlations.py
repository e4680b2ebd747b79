"""How well each measure ranks a sweep's runs by their gap between test and training error."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from lipmargin.figures import legends, lines, measures, series
from lipmargin.runs import Run

# Each measure, and the column that is ranked for it. A logarithm ranks the same, and never
# overflows.
_OURS = {
    "lipschitz": "log_lipschitz",
    "lipschitz_lower": "log_lipschitz_lower",
    "complexity": "log_complexity",
    "margin/median": "margin/median",
    "lipschitz_over_margin": "lipschitz_over_margin",
    "normalized_margin": "normalized_margin",
    "certified_radius/median": "certified_radius/median",
    "local_margin/median": "local_margin/median",
    "bound": "bound",
    "rounding_bound": "rounding_bound",
    "rounding_bound/nats": "rounding_bound/nats",
}
_BASELINES = ("weight_norm", "distance_from_start")
_BASELINE_COLOR = "0.5"
_NORMAL_QUANTILE = 1.96  # For a 95% interval.


def plot_rank_correlations(ax: Axes, runs: Sequence[Run]) -> None:
    """Draws each final measure's rank correlation with test error minus training error.

    Each is Spearman's, with an approximate 95% interval. The weights' norm and their distance from
    the start are baselines: a measure that does no better tells nothing that they do not.

    Args:
        ax: the panel to draw on.
        runs: the runs of a sweep. Only finished ones count, and for each measure, only those that
            have it. A measure that none has is left out.
    """
    ended = measures.finished(runs)
    rows = [run.evaluation() for run in ended]
    gaps = np.array([measures.value(row, "excess_risk") for row in rows])
    names: list[str] = []
    for measure, column in (_OURS | {baseline: baseline for baseline in _BASELINES}).items():
        if not any(column in row for row in rows):
            continue
        values = np.array([measures.value(row, column) for row in rows])
        count = int(np.sum(~np.isnan(values) & ~np.isnan(gaps)))
        name, y = measures.describe(measure).name, len(names)
        names.append(name if count == len(rows) else f"{name} ({count} runs)")
        rho = rank_correlation(values, gaps)
        color = _BASELINE_COLOR if measure in _BASELINES else series.COLORS[0]
        interval = correlation_interval(rho, count)
        lines.draw(ax, interval, [y, y], f"{name}: interval", listed=False, color=color, lw=1.1)
        lines.draw(ax, [rho], [y], name, listed=False, color=color, marker="o", markersize=5)
        if math.isnan(rho):
            ax.text(0.05, y, "undefined", va="center", color="0.3", fontsize=7)
    ax.axvline(0, color="0.6", linewidth=0.7, zorder=0)
    ax.set_yticks(range(len(names)), names, fontsize=8)
    ax.set(xlim=(-1.08, 1.08), ylim=(max(len(names), 1) - 0.5, -0.5))
    legends.finish(ax, "rank correlation with\ntest error - training error", "")
    _note_caveats(ax, ended)


def _note_caveats(ax: Axes, runs: Sequence[Run]) -> None:
    caveats = [f"{len(runs)} runs"]
    if unfitted := [run for run in runs if run.first_fit_epoch is None]:
        caveats.append(f"{len(unfitted)} never fitted")
    if len({run.n for run in runs}) > 1:
        caveats.append("n differs")
    lines.note(ax, "; ".join(caveats))
    has_baselines = any(measures.has_values(runs, baseline) for baseline in _BASELINES)
    lines.note(ax, "95% intervals; baselines in grey" if has_baselines else "95% intervals")


def rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Spearman's correlation of two (n,) arrays, over the pairs without NaN.

    It is NaN if either side is constant.

    Example:
        >>> round(rank_correlation(np.array([1.0, 2, 3]), np.array([9.0, 4, 1])), 6)
        -1.0
    """
    known = ~np.isnan(a) & ~np.isnan(b)
    if min(len(set(a[known])), len(set(b[known]))) < 2:
        return math.nan
    return float(np.corrcoef(_ranks(a[known]), _ranks(b[known]))[0, 1])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank. Importing scipy.stats for this would take longer than a plot."""
    _, which, ties = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(ties) - ties / 2)[which]


def correlation_interval(rho: float, n: int) -> tuple[float, float]:
    """An approximate 95% interval for a rank correlation `rho` of `n` independent pairs.

    It takes atanh(rho) as normal, with variance (1 + rho^2 / 2) / (n - 3). Three pairs or fewer say
    nothing, and get the interval from -1 to 1.

    Example:
        >>> [round(end, 2) for end in correlation_interval(0.8, 12)]
        [0.33, 0.95]
    """
    if math.isnan(rho):
        return math.nan, math.nan
    if n <= 3:
        return -1.0, 1.0
    # A few pairs rank perfectly by chance, and the formula would then give a single point. So a
    # perfect ranking counts as one with a single swap of neighbours.
    one_swap = 1 - 12 / (n * (n**2 - 1))
    centre = max(-one_swap, min(rho, one_swap))
    reach = _NORMAL_QUANTILE * math.sqrt((1 + centre**2 / 2) / (n - 3))
    low, high = math.tanh(math.atanh(centre) - reach), math.tanh(math.atanh(centre) + reach)
    return min(low, rho), max(high, rho)
