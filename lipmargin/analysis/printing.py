"""A report as text: a first screen that answers three questions, and a longer form."""

import math
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from lipmargin import classification
from lipmargin.analysis import advice
from lipmargin.bounds import catalog
from lipmargin.network.measurement import layer_table
from lipmargin.tables import from_log, table

if TYPE_CHECKING:
    from lipmargin.analysis.report import Report

_WIDTH = 96


@np.errstate(all="ignore")
def first_screen(report: "Report") -> str:
    """What `print(report)` shows."""
    next_step = advice.next_step(report)
    sections = [
        _section("How good is the network?", _quality(report), *_bound_summary(report)),
        _section("How far are these numbers from the truth?", *_gaps(report)),
        _section("What next?", _paragraph(next_step)) if next_step else "",
    ]
    return "\n".join(filter(None, sections))


@np.errstate(all="ignore")
def longer_form(report: "Report") -> str:
    """What `report.details()` returns."""
    sections = [first_screen(report), _section("Layers", layer_table(report.layers))]
    if report.obstacle is None:
        sections.append(_section("Spectral complexity", _complexity(report)))
    for name, bound in report.bounds.items():
        title = f"{name}, which is vacuous" if bound.vacuous else name
        lines = {"value": f"{bound.value:.4g}"} | bound.details()
        sections.append(_section(title, table(list(lines.items()))))
    if report.missing:
        reasons = (_paragraph(f"{name}: {reason}") for name, reason in report.missing.items())
        sections.append(_section("Bounds that are left out", *reasons))
    if report.loose_bits:
        bits = [(name, f"{count:,.0f}") for name, count in report.loose_bits.items()]
        sections.append(_section("Bits of the other numbers, paid for in the union", table(bits)))
    if report.earlier_bounds:
        terms = [(work, from_log(log)) for work, log in report.earlier_bounds.items()]
        sections.append(_section("Leading terms of earlier bounds and of ours", table(terms)))
    return "\n\n".join(sections)


def _section(title: str, *blocks: str) -> str:
    return "\n".join([title, *(textwrap.indent(block, "  ") for block in blocks)])


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)


def _quality(report: "Report") -> str:
    """Errors, margins and certified accuracy, in one column for each set."""
    sets = [
        ("training", report.n, report.train_error, report.margins, report.certified_radii),
        (
            "test",
            report.test_n,
            report.test_error,
            report.test_margins,
            report.test_certified_radii,
        ),
    ]
    given = sets[:1] if report.test_margins is None else sets
    names, sizes, errors, margins, radii = zip(*given, strict=True)
    rows = [("", *names), ("examples", *(f"{n:,}" for n in sizes))]
    if report.token_counts is not None:
        rows.append(("tokens", *(f"{len(values):,}" for values in margins)))
    rows.append(("error", *(f"{error:.2%}" for error in errors)))
    rows.append(("median margin", *(f"{np.median(values):.4g}" for values in margins)))
    if report.obstacle is None:
        rows.append(("median certified radius", *(f"{np.median(r):.4g}" for r in radii)))
        for radius in _round_radii(radii[-1]):
            shares = (classification.certified_accuracy(r, radius) for r in radii)
            rows.append((f"certified accuracy at {radius:g}", *(f"{s:.2%}" for s in shares)))
    return table(rows)


def _round_radii(radii: np.ndarray) -> list[float]:
    """Three round radii, from 1, 3, 10, 30 and so on, around the median of those above zero."""
    positive = radii[(radii > 0) & np.isfinite(radii)]
    if not positive.size:
        return []
    middle = math.floor(2 * math.log10(np.median(positive)))
    half_decades = (divmod(step, 2) for step in (middle - 1, middle, middle + 1))
    return [float(f"{3 if is_half else 1}e{decade}") for decade, is_half in half_decades]


def _bound_summary(report: "Report") -> Iterator[str]:
    """The bounds that say something, lowest first, and then the names of the others."""
    useful = [name for name, bound in report.bounds.items() if not bound.vacuous]
    useful.sort(key=lambda name: report.bounds[name].value)
    vacuous = [name for name in report.bounds if name not in useful]
    subject = "error on a fresh example"
    if report.token_counts is not None:
        subject = "expected share of wrong tokens in a fresh example"
    if useful:
        yield f"The {subject} is at most"
        for name in useful:
            # Rounding up keeps the printed number a bound.
            percent = math.ceil(report.bounds[name].value * 1e4) / 100
            yield f"  {percent:5.2f}% by {name}, from {catalog.BOUNDS[name].source}"
        chance = f"Each bound fails with probability at most delta = {report.delta:g}"
        count = len(report.bounds)
        lowest = f", and the lowest of all {count} at most {min(count * report.delta, 1):g}"
        yield _paragraph(f"{chance}{lowest if count > 1 else ''}.")
    others = {"Too high to say anything (vacuous)": vacuous, "Left out": list(report.missing)}
    notes = [f"{label}: {', '.join(names)}." for label, names in others.items() if names]
    if notes:
        yield _paragraph(" ".join([*notes, "print(report.details()) says why."]))


def _gaps(report: "Report") -> Iterator[str]:
    """Both ends of the Lipschitz constant and of the distance to an error, and rounding."""
    yield _lipschitz_ends(report)
    if report.obstacle:
        yield _paragraph(
            f"So there are no certified radii or normalised margins. {report.obstacle}"
        )
    yield from _sample_distances(report)
    units = "" if report.input_scale == 1 else ", in the data's own units"
    yield _paragraph(f"Distances are l2, in {report.space}{units}.")
    if run := report.as_run:
        test = "" if run.test_error is None else f" and its test error {run.test_error:.2%}"
        yield _paragraph(
            "The model runs in half precision, and all of this is for the real-valued function. "
            f"As it runs, margins differ by up to {run.largest_margin_change:.3g} and "
            f"{run.changed_share:.2%} of the predictions change between right and wrong: its "
            f"training error is {run.train_error:.2%}{test}."
        )


def _lipschitz_ends(report: "Report") -> str:
    lower, upper = report.log_lipschitz_lower, report.log_lipschitz
    if lower is None:
        return f"The Lipschitz constant is at most {from_log(upper)}."
    if report.obstacle:
        return f"The Lipschitz constant is at least {from_log(lower)}, with no upper end."
    ends = f"between {from_log(lower)} and {from_log(upper)}"
    gap = f", a factor of {from_log(upper - lower)}" if math.isfinite(upper - lower) else ""
    return f"The Lipschitz constant is {ends}{gap}."


def _sample_distances(report: "Report") -> Iterator[str]:
    if report.local_margins is None or not (is_right := report.local_margins > 0).any():
        return
    distances = {
        "at least (certified)": None if report.obstacle else report.sample_radii,
        "about (local margin)": report.local_margins,
        "at most (found by an attack)": report.attack_distances,
    }
    rows = [
        (f"  {label}", f"{np.median(values[is_right]):.4g}")
        for label, values in distances.items()
        if values is not None
    ]
    count = is_right.sum()
    yield f"For {count} training examples that it gets right, the median distance to an error is"
    yield table(rows)


def _complexity(report: "Report") -> str:
    rows = [
        ("R_A", from_log(report.log_complexity)),
        ("||X||", f"{report.data_norm:.4g}"),
        ("median normalised margin", f"{np.median(report.normalized_margins):.4g}"),
    ]
    return table(rows)
