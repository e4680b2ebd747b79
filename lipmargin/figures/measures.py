"""The quantities that figures read from an evaluation's row, and how each is shown."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes

from lipmargin.figures import legends, lines, scales
from lipmargin.runs import Run

Row = Mapping[str, float]

_LARGEST_LOG = 500  # Matplotlib's logarithmic axes overflow some way before float64 does.


class Measure(NamedTuple):
    """How one quantity is shown.

    Attributes:
        name: its name on an axis.
        log_scale: whether that axis is logarithmic.
        derive: computes it from a row. Without this, it is a column itself.
    """

    name: str
    log_scale: bool = False
    derive: Callable[[Row], float] | None = None


def _exp(column: str) -> Callable[[Row], float]:
    return lambda row: math.inf if row[column] > _LARGEST_LOG else math.exp(row[column])


MEASURES = {
    "train_error": Measure("training error"),
    "test_error": Measure("test error"),
    "excess_risk": Measure(
        "test error - training error", derive=lambda row: row["test_error"] - row["train_error"]
    ),
    "lipschitz": Measure("Lipschitz bound", log_scale=True, derive=_exp("log_lipschitz")),
    "log_lipschitz": Measure("ln of the Lipschitz bound"),
    "lipschitz_lower": Measure(
        "largest Jacobian norm found", log_scale=True, derive=_exp("log_lipschitz_lower")
    ),
    "complexity": Measure("spectral complexity", log_scale=True, derive=_exp("log_complexity")),
    "margin/median": Measure("median margin"),
    "lipschitz_over_margin": Measure("Lipschitz bound / median margin", log_scale=True),
    "normalized_margin": Measure("median normalized margin"),
    "certified_radius/median": Measure("median certified radius"),
    "local_margin/median": Measure("median local margin"),
    "bound": Measure("generalization bound", log_scale=True),
    "rounding_bound": Measure("rounding bound"),
    "rounding_bound/nats": Measure("rounding bound's nats", log_scale=True),
    "weight_norm": Measure("weights' norm", log_scale=True),
    "distance_from_start": Measure("distance from the start", log_scale=True),
}


def evaluated(runs: Iterable[Run]) -> list[Run]:
    """The runs that have measures to show across epochs."""
    return [run for run in runs if run.evaluations and run.status != "diverged"]


def finished(runs: Iterable[Run]) -> list[Run]:
    """The runs whose last evaluation is their result."""
    return [run for run in evaluated(runs) if run.status == "finished"]


def describe(measure: str) -> Measure:
    """How to show a key of `MEASURES`, or any other column."""
    return MEASURES.get(measure, Measure(measure))


def value(row: Row, measure: str) -> float:
    """A measure at one evaluation. It is NaN if the row lacks the columns that it needs."""
    derive = describe(measure).derive
    try:
        return float(derive(row) if derive else row[measure])
    except KeyError:
        return math.nan


def check_name(measure: str, runs: Iterable[Run]) -> None:
    """Raises a `ValueError` if `measure` is neither in `MEASURES` nor a column of these runs."""
    columns = dict.fromkeys(name for run in runs for row in run.evaluations for name in row)
    if columns and measure not in MEASURES | columns:
        raise ValueError(f"no measure {measure!r}: choose from {', '.join(MEASURES | columns)}")


def has_values(runs: Iterable[Run], measure: str) -> bool:
    """Whether any evaluation of these runs gives `measure` a finite value."""
    return any(math.isfinite(value(row, measure)) for run in runs for row in run.evaluations)


def first_with_values(runs: Sequence[Run], *choices: str) -> str:
    """The first of these measures that the runs have, or else the last."""
    return next((measure for measure in choices if has_values(runs, measure)), choices[-1])


def rounding_bound_says_something(run: Run) -> bool:
    """Whether the rounding bound beats guessing at any evaluation."""
    return any(value(row, "rounding_bound/samples_needed") < run.n for row in run.evaluations)


def finish(ax: Axes, x_label: str, measure: str, runs: Sequence[Run]) -> None:
    """Makes the y axis that of `measure`, and notes how many runs have no value for it."""
    name, log_scale, _ = describe(measure)
    if log_scale or (not measure.endswith("error") and scales.spans_decades(ax)):
        scales.use_log_scale(ax, "y")
    else:
        scales.use_plain_ticks(ax.yaxis)
    legends.finish(ax, x_label, name)
    if lacking := [run for run in runs if not has_values([run], measure)]:
        lines.note(ax, f"no finite value in {len(lacking)} of {len(runs)} runs")
    if measure == "normalized_margin":
        lines.note_sizes(ax, (run.n for run in runs))
