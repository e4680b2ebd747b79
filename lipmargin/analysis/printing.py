"""A report as text."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from lipmargin.analysis.report import Report
    from lipmargin.bounds.selection import Bound


def _from_log(log: float) -> str:
    """A number that may be too large or small for a float."""
    if abs(log) < 700 or not math.isfinite(log):
        return f"{math.exp(log):.4g}"
    exponent, rest = divmod(log / math.log(10), 1)
    return f"{10**rest:.3g}e{exponent:+.0f}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )
    return "\n".join(lines)


def _layers(report: "Report") -> str:
    rows = [("layer", "spectral norm from", "to", "(2,1) norm")]
    for name, ((lower, upper), group) in report.layers.items():
        rows.append((name, f"{lower:.5g}", f"{upper:.5g}", f"{group:.5g}"))
    return table(rows)


def _summary(report: "Report") -> str:
    row = report.row()
    rows = [
        ("training examples", str(report.n)),
        *(
            (f"{part} error", f"{row[key]:.2%}")
            for part in ("train", "test")
            if (key := f"{part}_error") in row
        ),
        ("Lipschitz constant, at most", _from_log(report.log_lipschitz)),
        ("spectral complexity R_A", _from_log(report.log_complexity)),
        ("median margin", f"{row['margin/median']:.4g}"),
        ("median normalised margin", f"{row['normalized_margin']:.4g}"),
        ("median certified radius", f"{np.median(report.certified_radii):.4g}"),
    ]
    return table(rows)


@np.errstate(all="ignore")
def _bound_column(report: "Report", bound: "Bound") -> dict[str, str]:
    factors = {
        "  Lipschitz / gamma": report.log_lipschitz - math.log(bound.gamma),
        "  x data term ||X|| / n": float(np.log(report.data_norm / report.n)),
        "  x correction R_A / Lipschitz": report.log_complexity - report.log_lipschitz,
    }
    factors["  x constants and logarithms"] = bound.log_complexity_term - sum(factors.values())
    largest = max(bound.shares, key=bound.shares.__getitem__)
    too_large = bound.value == math.inf
    return {
        "value": _from_log(bound.log_complexity_term) if too_large else f"{bound.value:.4g}",
        "gamma": f"{bound.gamma:.4g}",
        "ramp loss": f"{bound.ramp_loss:.4g}",
        "confidence term": f"{bound.confidence_term:.4g}",
        "complexity term": _from_log(bound.log_complexity_term),
        **{name: _from_log(log) for name, log in factors.items()},
        "largest share of it": f"{largest} ({bound.shares[largest]:.0%})",
        "samples needed to reach 1": _from_log(bound.log_samples_needed),
    }


def _bounds(report: "Report") -> str:
    bounds = {"bound": report.bound, "paper_bound": report.paper_bound}
    columns = {name: _bound_column(report, bound) for name, bound in bounds.items() if bound}
    rows = [(key, *(column[key] for column in columns.values())) for key in columns["bound"]]
    lines = [table([(f"error bounds, delta = {report.delta:g}", *columns), *rows])]
    for name, bound in bounds.items():
        if bound is None:
            lines.append(f"{name} covers only chains without biases, and not this network.")
        elif bound.vacuous:
            lines.append(f"{name} is not below 1, so it is vacuous: it says nothing of the error.")
    return "\n".join(lines)


def describe(report: "Report") -> str:
    earlier = [(work, _from_log(log)) for work, log in report.earlier_bounds.items()]
    leading = table([("leading terms, without 1 / gamma", ""), *earlier])
    return "\n\n".join([_layers(report), _summary(report), _bounds(report), leading])
