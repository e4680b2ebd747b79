"""Panels that need only `Report`s, wherever the networks were trained."""

import math
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lipmargin import Report, certified_accuracy
from lipmargin.figures import canvas
from lipmargin.figures.canvas import Labelled
from lipmargin.figures.distributions import Sample, plot_samples


def plot_margins(
    ax: Axes,
    reports: Labelled[Report],
    *,
    normalized: bool = True,
    cumulative: bool = False,
    ordered: bool = False,
) -> None:
    """The distribution of each report's training margins.

    Args:
        normalized: divide them by `R_A ||X|| / n`.
        cumulative: the share of examples up to each margin, in place of a density.
        ordered: the labels are levels of one quantity, such as epochs; colour them in sequence.
    """
    series = canvas.each_with_size(reports, ordered)
    samples = [
        Sample(label, report.normalized_margins if normalized else report.margins, color)
        for label, color, report in series
    ]
    plot_samples(ax, samples, "normalized margin" if normalized else "margin", cumulative)
    if normalized:
        canvas.note_sizes(ax, (report.n for *_, report in series))


def plot_certified_accuracy(ax: Axes, reports: Labelled[Report], *, ordered: bool = False) -> None:
    """The share of examples whose right prediction no l2 perturbation of each radius can change.

    It is that of the test sets if every report has one, and otherwise that of the training sets.
    """
    series = canvas.each_with_size(reports, ordered)
    on_test = all(report.test_margins is not None for *_, report in series)
    for label, color, report in series:
        radii = np.asarray(report.test_certified_radii if on_test else report.certified_radii)
        radius = np.linspace(0, radii.max(initial=0, where=np.isfinite(radii)), 300)
        canvas.draw(ax, radius, certified_accuracy(radii, radius), label, color=color)
    ax.set_xlim(left=0)
    ax.set_ylim(0, 1.02)
    ax.locator_params("x", nbins=5)
    canvas.use_plain_ticks(ax.xaxis)
    which = "test" if on_test else "training"
    canvas.finish(ax, "l2 radius, in the model's inputs", f"certified {which} accuracy")


def plot_earlier_bounds(ax: Axes, reports: Iterable[Report]) -> None:
    """Each bound's leading term against the number of layers, as the median over reports."""
    terms: dict[str, dict[int, list[float]]] = {}
    sizes = set()
    for report in reports:
        sizes.add(report.n)
        for work, log_term in report.earlier_bounds.items():
            by_depth = terms.setdefault(work, {})
            by_depth.setdefault(len(report.layers), []).append(log_term / math.log(10))
    for work, color, by_depth in canvas.colored(terms):
        depths = sorted(by_depth)
        medians = [np.median(by_depth[depth]) for depth in depths]
        canvas.draw(ax, depths, medians, work, color=color, marker="o", markersize=3.5)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    canvas.finish(ax, "layers", "log₁₀ of the bound's leading term")
    if len(sizes) > 1:
        canvas.note(ax, "n differs between the networks")
