"""The quantities that figures read from an evaluation's row, and how each is shown."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from lipmargin.figures import canvas
from lipmargin.runs import Run

Row = Mapping[str, float]


class Measure(NamedTuple):
    name: str
    log_scale: bool = False
    derive: Callable[[Row], float] | None = None


MEASURES = {
    "train_error": Measure("training error"),
    "test_error": Measure("test error"),
    "excess_risk": Measure(
        "test error - training error", False, lambda row: row["test_error"] - row["train_error"]
    ),
    "lipschitz": Measure("Lipschitz bound", True, lambda row: np.exp(row["log_lipschitz"])),
    "complexity": Measure("spectral complexity", True, lambda row: np.exp(row["log_complexity"])),
    "margin/median": Measure("median margin"),
    "lipschitz_over_margin": Measure("Lipschitz bound / median margin", True),
    "normalized_margin": Measure("median normalized margin"),
    "bound": Measure("generalization bound", True),
}


def evaluated(runs: Iterable[Run]) -> list[Run]:
    """The runs that have measures to show."""
    return [run for run in runs if run.evaluations and run.status != "diverged"]


def describe(measure: str) -> Measure:
    return MEASURES.get(measure, Measure(measure))


@np.errstate(over="ignore")
def value(row: Row, measure: str) -> float:
    if derive := describe(measure).derive:
        return float(derive(row))
    if measure not in row:
        raise ValueError(f"no measure {measure!r}: choose from {', '.join({**MEASURES, **row})}")
    return row[measure]


def finish(ax: Axes, x_label: str, measure: str, runs: Iterable[Run]) -> None:
    """Makes the y axis that of `measure`."""
    name, log_scale, _ = describe(measure)
    if log_scale:
        canvas.use_log_scale(ax, "y")
    else:
        canvas.use_plain_ticks(ax.yaxis)
    canvas.finish(ax, x_label, name)
    if measure == "normalized_margin":
        canvas.note_sizes(ax, (run.n for run in runs))
