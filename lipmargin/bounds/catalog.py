"""The list of bounds. A report computes, prints, stores and logs whatever is in it."""

from collections.abc import Callable
from typing import NamedTuple

from lipmargin.bounds import held_out, rounding, selection
from lipmargin.bounds.statistics import ErrorBound, Missing, Statistics


class BoundKind(NamedTuple):
    """One way to bound the error.

    Attributes:
        result: The dataclass that `compute` returns. A stored bound is rebuilt from its fields.
        compute: The bound, or why the model has none.
        source: What the bound comes from, in a few words for the printed report.
    """

    result: Callable[..., ErrorBound]
    compute: Callable[[Statistics], ErrorBound | Missing]
    source: str


BOUNDS: dict[str, BoundKind] = {
    "test_bound": BoundKind(held_out.HeldOutBound, held_out.held_out_bound, "the test set"),
    "rounding_bound": BoundKind(
        rounding.RoundingBound, lambda statistics: statistics.rounding, "the training set alone"
    ),
    "bound": BoundKind(selection.Bound, selection.our_bound, "norms and margins"),
    "paper_bound": BoundKind(selection.Bound, selection.paper_bound, "the paper's lemma"),
}
"""By the name that each has in `Report.bounds` and in a row."""


def compute_all(statistics: Statistics) -> tuple[dict[str, ErrorBound], dict[str, str]]:
    """The bounds that the model has, and the reason for each that it has not, by name."""
    bounds, reasons = {}, {}
    for name, kind in BOUNDS.items():
        result = kind.compute(statistics)
        if isinstance(result, Missing):
            reasons[name] = result.reason
        else:
            bounds[name] = result
    return bounds, reasons
