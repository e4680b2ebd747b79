"""Numbers and aligned columns as text."""

import math
from collections.abc import Sequence


def from_log(log: float) -> str:
    """A number from its natural logarithm, even where it is too large or small for a float.

    >>> from_log(math.log(2.5)), from_log(1000.0)
    ('2.5', '1.97e+434')
    """
    if abs(log) < 700 or not math.isfinite(log):
        return f"{math.exp(log):.4g}"
    exponent, rest = divmod(log / math.log(10), 1)
    return f"{10**rest:.3g}e{exponent:+.0f}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells in aligned columns: the first to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )
    return "\n".join(lines)
