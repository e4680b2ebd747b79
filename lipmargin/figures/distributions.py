"""Samples of margins, drawn as densities or as cumulative distributions."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from lipmargin.figures import legends, lines, scales
from lipmargin.figures.series import Series

_POINTS = 300


def plot_samples(
    ax: Axes, samples: Sequence[Series[np.ndarray]], name: str, cumulative: bool
) -> None:
    """Draws the distribution of each sample, on an x axis called `name`.

    Each curve is scaled by its whole sample, also where the axis cannot show all of it.
    """
    finite = [values[np.isfinite(values)].astype(float) for _, _, values in samples]
    is_log = _needs_log_axis([values for values in finite if values.any()])
    for (label, color, everything), values in zip(samples, finite, strict=True):
        shown = values[values > 0] if is_log else values
        if not shown.size:
            lines.draw(ax, [], [], label, color=color)
            lines.note(ax, f"nothing to show for {label}")
        elif cumulative:
            x = np.quantile(shown, np.linspace(0, 1, _POINTS), method="inverted_cdf")
            y = np.searchsorted(np.sort(values), x, side="right") / len(everything)
            lines.draw(ax, x, y, label, drawstyle="steps-post", color=color)
        else:
            if is_log:
                exponents, y = density(np.log10(shown), positive=False)
                x = 10**exponents
            else:
                x, y = density(shown, positive=shown.min() > 0)
            y *= len(shown) / len(everything)
            lines.draw(ax, x, y, label, color=color)
            ax.fill_between(x, y, color=color, alpha=0.4 / len(samples), linewidth=0)
    if is_log:
        scales.use_log_scale(ax, "x")
        if any((values <= 0).any() for values in finite):
            name += " (the positive ones)"
    else:
        ax.axvline(0, color="0.6", linewidth=0.7, zorder=0)
        ax.locator_params("x", nbins=5)
        scales.use_plain_ticks(ax.xaxis)
    ax.set_ylim(bottom=0)
    if cumulative:
        legends.finish(ax, name, "share of examples")
    else:
        ax.set_yticks([])
        legends.finish(ax, name, "density per decade" if is_log else "density")


def _needs_log_axis(samples: Sequence[np.ndarray]) -> bool:
    """Whether one sample would be a mere spike beside another on a linear axis.

    A logarithmic axis cannot show errors, so samples that have some must be further apart.
    """
    if not samples:
        return False
    sizes = [np.median(np.abs(values[values != 0])) for values in samples]
    has_errors = any(values.min() <= 0 for values in samples)
    return max(sizes) > (50 if has_errors else 4) * min(sizes)


def density(values: np.ndarray, positive: bool) -> tuple[np.ndarray, np.ndarray]:
    """A binned Gaussian kernel estimate, with Silverman's bandwidth and without far outliers.

    Args:
        values: a finite sample, (n,).
        positive: reflect the estimate at 0, so that smoothing shows no errors where there are none.

    Returns:
        The centres of the bins, and the density at each.
    """
    low, q1, q3, high = np.quantile(values, [0.001, 0.25, 0.75, 0.999])
    # Each later guess at the spread stands in where ties make the ones before it 0.
    spread = (q3 - q1) / 1.34 or (high - low) / 4 or abs(high) / 100 or 1.0
    width = max(0.9 * spread * len(values) ** -0.2, (high - low) / _POINTS)
    start, stop = max(low - 4 * width, 0 if positive else -np.inf), high + 4 * width
    counts, edges = np.histogram(values, _POINTS, (start, stop))
    step = edges[1] - edges[0]
    reach = int(np.ceil(4 * width / step))
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) * step / width) ** 2)
    smooth = np.convolve(np.pad(counts, reach, "symmetric"), kernel / kernel.sum(), "valid")
    return edges[:-1] + step / 2, smooth / (len(values) * step)
