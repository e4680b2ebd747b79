"""Samples of margins, drawn as densities or as cumulative distributions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from lipmargin.figures import canvas

_POINTS = 300


class Sample(NamedTuple):
    label: str
    values: np.ndarray
    color: Any


def plot_samples(ax: Axes, samples: Sequence[Sample], name: str, cumulative: bool) -> None:
    """Each curve is scaled by its whole sample, also where the axis cannot show all of it."""
    finite = [sample.values[np.isfinite(sample.values)].astype(float) for sample in samples]
    log = _needs_log_axis([values for values in finite if values.any()])
    for (label, everything, color), values in zip(samples, finite, strict=True):
        shown = values[values > 0] if log else values
        if not shown.size:
            canvas.draw(ax, [], [], f"{label} (nothing to show)", color=color)
        elif cumulative:
            x = np.quantile(shown, np.linspace(0, 1, _POINTS), method="inverted_cdf")
            y = np.searchsorted(np.sort(values), x, side="right") / len(everything)
            canvas.draw(ax, x, y, label, drawstyle="steps-post", color=color)
        else:
            x, y = density(np.log10(shown), False) if log else density(shown, shown.min() > 0)
            x, y = 10**x if log else x, y * len(shown) / len(everything)
            canvas.draw(ax, x, y, label, color=color)
            ax.fill_between(x, y, color=color, alpha=0.4 / len(samples), linewidth=0)
    if log:
        canvas.use_log_scale(ax, "x")
        name += " (the positive ones)" if any((values <= 0).any() for values in finite) else ""
    else:
        ax.axvline(0, color="0.6", linewidth=0.7, zorder=0)
        ax.locator_params("x", nbins=5)
        canvas.use_plain_ticks(ax.xaxis)
    ax.set_ylim(bottom=0)
    if not cumulative:
        ax.set_yticks([])
    per_unit = "density per decade" if log else "density"
    canvas.finish(ax, name, "share of examples" if cumulative else per_unit)


def _needs_log_axis(samples: Sequence[np.ndarray]) -> bool:
    """Whether one would be a mere spike beside another. It takes more to give up the errors."""
    if not samples:
        return False
    scales = [np.median(np.abs(values[values != 0])) for values in samples]
    has_errors = any(values.min() <= 0 for values in samples)
    return max(scales) > (50 if has_errors else 4) * min(scales)


def density(values: np.ndarray, positive: bool) -> tuple[np.ndarray, np.ndarray]:
    """A binned Gaussian kernel estimate, with Silverman's bandwidth and without far outliers.

    `positive` reflects it at 0, so that smoothing shows no errors where there are none.
    """
    low, q1, q3, high = np.quantile(values, [0.001, 0.25, 0.75, 0.999])
    spread = (q3 - q1) / 1.34 or (high - low) / 4 or abs(high) / 100 or 1.0
    width = max(0.9 * spread * len(values) ** -0.2, (high - low) / _POINTS)
    start, stop = max(low - 4 * width, 0 if positive else -np.inf), high + 4 * width
    counts, edges = np.histogram(values, _POINTS, (start, stop))
    step = edges[1] - edges[0]
    reach = int(np.ceil(4 * width / step))
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) * step / width) ** 2)
    smooth = np.convolve(np.pad(counts, reach, "symmetric"), kernel / kernel.sum(), "valid")
    return edges[:-1] + step / 2, smooth / (len(values) * step)
