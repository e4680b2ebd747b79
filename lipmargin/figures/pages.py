"""The layout of each whole figure: which panels it has, and what they show."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from matplotlib.axes import Axes

from lipmargin import Report
from lipmargin.figures import (
    correlations,
    legends,
    lines,
    measures,
    of_bounds,
    of_reports,
    of_runs,
    of_sweeps,
    scales,
    series,
)
from lipmargin.figures.series import Labelled
from lipmargin.runs import Run

T = TypeVar("T")

MAX_SETTINGS = 12  # The most that share a panel of curves.
_MAX_CORRUPTED_PANELS = 4


class Page(NamedTuple):
    """A figure that is yet to be drawn.

    Attributes:
        draw: fills the axes, which come row by row.
        columns: the number of panels side by side.
        rows: the number of rows of panels.
    """

    draw: Callable[[list[Axes]], None]
    columns: int = 1
    rows: int = 1


class Comparison(NamedTuple):
    """Settings and saved reports side by side. All of its pages give a label the same colour.

    Attributes:
        runs: each setting's runs, one a seed. A saved report's label has none.
        reports: under the same labels, the runs' last reports and the saved ones.
        ordered: whether the labels are levels of one number, to be coloured in sequence.
        caveat: says how many settings were left out, if any were.
    """

    runs: dict[str, list[Run]]
    reports: dict[str, list[Report]]
    ordered: bool
    caveat: str

    @classmethod
    def of(
        cls, groups: Mapping[str, list[Run]], saved: Mapping[str, Report], ordered: bool
    ) -> "Comparison":
        """Reads the last reports of at most `MAX_SETTINGS` of the groups, and adds `saved`."""
        chosen = _spread(groups, MAX_SETTINGS)
        reports = {label: [run.report() for run in group] for label, group in chosen.items()}
        for label, report in saved.items():
            reports[f"{label} (report)" if label in chosen else label] = [report]
        runs = [chosen.get(label, []) for label in reports]
        reports = series.with_sizes(reports)
        caveat = f"{len(chosen)} of {len(groups)} settings" if len(chosen) < len(groups) else ""
        return cls(dict(zip(reports, runs, strict=True)), reports, ordered and not saved, caveat)

    @property
    def every_report(self) -> list[Report]:
        """The reports of all labels."""
        return [report for group in self.reports.values() for report in group]


def run_page(run: Run, cumulative: bool) -> Page:
    """One run through training: errors, norms, loss and margins."""
    normalized = of_reports.has_constant(run.report())
    reports = across_epochs(run)
    prefix = "spectral_norm/"
    layers = {name.removeprefix(prefix): name for name in run.metrics if name.startswith(prefix)}

    def draw(axes: list[Axes]) -> None:
        errors, lipschitz, ratio, loss, norms, margins = axes
        of_runs.plot_errors(errors, {"training error": run})
        if not measures.rounding_bound_says_something(run):
            needed = measures.value(run.evaluation(), "rounding_bound/samples_needed")
            if np.isfinite(needed):
                count = f"{needed:,.0f}" if needed < 1e6 else scales.scientific(needed, digits=2)
                lines.note(errors, f"the rounding bound would need {count} examples")
        of_runs.plot_lipschitz_ends(lipschitz, run)
        measure = measures.first_with_values([run], "lipschitz_over_margin", "margin/median")
        of_runs.plot_training(ratio, {measure: run}, measure)
        legends.hide(ratio)
        of_runs.plot_steps(loss, run, {"loss": "loss"}, "loss")
        scales.use_log_scale(loss, "y")
        of_runs.plot_steps(norms, run, layers, "spectral norm (estimate)")
        of_reports.plot_margins(
            margins, reports, normalized=normalized, cumulative=cumulative, ordered=True
        )

    return Page(draw, columns=3, rows=2)


def across_epochs(run: Run) -> dict[str, Report]:
    """The last report, and those nearest to a half, a quarter, an eighth and a sixteenth of it."""
    epochs = np.array([row["epoch"] for row in run.evaluations])
    nearest = {int(epochs[np.abs(epochs - epochs[-1] / 2**i).argmin()]) for i in range(5)}
    return {f"epoch {epoch}": run.report(epoch) for epoch in sorted(nearest)}


def training_page(runs: Labelled[Run], ordered: bool = False, caveat: str = "") -> Page:
    """Excess risk, the Lipschitz bound, and that bound over the margin, across epochs."""
    every_run = [run for _, _, run in series.each(runs)]
    shown = [
        "excess_risk",
        _lipschitz_measure(every_run),
        measures.first_with_values(every_run, "lipschitz_over_margin", "margin/median"),
    ]

    def draw(axes: list[Axes]) -> None:
        for ax, measure in zip(axes, shown, strict=True):
            of_runs.plot_training(ax, runs, measure, ordered=ordered)
        lines.note(axes[0], caveat)

    return Page(draw, columns=len(shown))


def sweep_page(runs: Sequence[Run], field: str) -> Page:
    """Test error, the Lipschitz bound, margins and a useful rounding bound, against one field."""
    shown = [
        "test_error",
        _lipschitz_measure(runs),
        measures.first_with_values(runs, "normalized_margin", "margin/median"),
    ]
    if any(map(measures.rounding_bound_says_something, runs)):
        shown.append("rounding_bound")

    def draw(axes: list[Axes]) -> None:
        for ax, measure in zip(axes, shown, strict=True):
            of_sweeps.plot_sweep(ax, runs, field, measure)

    return Page(draw, columns=len(shown))


def _lipschitz_measure(runs: Sequence[Run]) -> str:
    return measures.first_with_values(runs, "lipschitz", "log_lipschitz", "lipschitz_lower")


def correlations_page(runs: Sequence[Run]) -> Page:
    """Each measure's rank correlation with the gap between test and training error."""
    return Page(lambda axes: correlations.plot_rank_correlations(axes[0], runs))


def margins_page(compared: Comparison, cumulative: bool) -> Page:
    """Errors across epochs if there are runs, then raw margins, then normalized ones if any."""
    runs, reports, ordered, caveat = compared
    every_run = [run for group in runs.values() for run in group]
    kinds = [("Raw margins", "margin/median")]
    if any(map(of_reports.has_constant, compared.every_report)):
        kinds.append(("Normalized margins", "normalized_margin"))

    def draw(axes: list[Axes]) -> None:
        if every_run:
            of_runs.plot_errors(axes[0], runs, ordered=ordered)
            lines.note(axes[0], caveat)
            lines.heading(axes[0], _errors_title(every_run))
        for ax, (title, column) in zip(axes[-len(kinds) :], kinds, strict=True):
            normalized = column == "normalized_margin"
            of_reports.plot_margins(
                ax, reports, normalized=normalized, cumulative=cumulative, ordered=ordered
            )
            lines.heading(ax, title + _how_far_apart(list(reports.values()), column))

    return Page(draw, columns=len(kinds) + 1 if every_run else len(kinds))


def _errors_title(runs: Sequence[Run]) -> str:
    if len(runs) < 2 or not all(run.is_fit(run.evaluation()["train_error"]) for run in runs):
        return "Errors"
    return f"{'Both' if len(runs) == 2 else 'All'} fit the training set"


def _how_far_apart(settings: list[list[Report]], column: str) -> str:
    """The ratio of two settings' medians, where that is a fair comparison."""
    if len(settings) != 2 or len({report.n for seeds in settings for report in seeds}) > 1:
        return ""
    medians = [np.median([measures.value(r.row(), column) for r in seeds]) for seeds in settings]
    if not 0 < np.max(medians) < 1e3 * np.min(medians):
        return ""
    return f": medians {max(medians) / min(medians):.1f}\N{MULTIPLICATION SIGN} apart"


def radii_page(compared: Comparison) -> Page | None:
    """Certified accuracy if any report has a constant, and attacks if any was attacked."""
    panels = []
    if any(map(of_reports.has_constant, compared.every_report)):
        panels.append(of_reports.plot_certified_accuracy)
    if any(report.attack_distances is not None for report in compared.every_report):
        panels.append(of_reports.plot_attack_distances)
    return _page_of_reports(compared, panels) if panels else None


def bounds_page(compared: Comparison) -> Page | None:
    """Errors beside bounds, and what the rounding bound's code spends its nats on."""
    if all(report.rounding_bound is None for report in compared.every_report):
        return None
    return _page_of_reports(compared, [of_bounds.plot_bounds, of_bounds.plot_code_lengths])


def _page_of_reports(compared: Comparison, panels: Sequence[Callable[..., None]]) -> Page:
    def draw(axes: list[Axes]) -> None:
        for ax, panel in zip(axes, panels, strict=True):
            panel(ax, compared.reports, ordered=compared.ordered)
        lines.note(axes[0], compared.caveat)

    return Page(draw, columns=len(panels))


def earlier_bounds_page(compared: Comparison) -> Page | None:
    """The published bounds against depth, if they cover networks of several depths."""
    covered = [report for report in compared.every_report if report.earlier_bounds]
    if len({len(report.layers) for report in covered}) < 2:
        return None
    return Page(lambda axes: of_bounds.plot_earlier_bounds(axes[0], covered))


def corrupted_page(groups: Mapping[str, list[Run]], cumulative: bool) -> Page | None:
    """A panel for each setting with both kinds of example; if none has both, one panel for all."""
    noise = {label: runs[0].config.get("label_noise", 0) for label, runs in groups.items()}
    if not any(noise.values()):
        return None
    mixed = {label: runs for label, runs in groups.items() if 0 < noise[label] < 1}
    panels = {"": _spread(groups, MAX_SETTINGS)}
    if mixed:
        panels = {k: {k: runs} for k, runs in _spread(mixed, _MAX_CORRUPTED_PANELS).items()}

    def draw(axes: list[Axes]) -> None:
        for ax, (title, runs) in zip(axes, panels.items(), strict=True):
            of_runs.plot_corrupted_margins(ax, runs, cumulative=cumulative)
            lines.heading(ax, title)

    return Page(draw, columns=len(panels))


def _spread(groups: Mapping[str, T], most: int) -> dict[str, T]:
    """At most `most` of the groups, evenly spread from the first to the last."""
    labels = list(groups)
    places = np.linspace(0, len(labels) - 1, min(len(labels), most)).round()
    return {labels[i]: groups[labels[i]] for i in places.astype(int)}
