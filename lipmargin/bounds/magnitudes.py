"""Numbers that are kept as logarithms, because they may be too large or small for a float."""

import math

import numpy as np

_LARGEST_LOG = 700


@np.errstate(over="ignore")
def exp(log: float) -> float:
    """The number itself, which is infinite if it overflows."""
    return float(np.exp(log))


def text(log: float) -> str:
    """The number in print.

    >>> text(math.log(250)), text(1000.0)
    ('250', '1.97e+434')
    """
    if abs(log) < _LARGEST_LOG or not math.isfinite(log):
        return f"{math.exp(log):.4g}"
    exponent, rest = divmod(log / math.log(10), 1)
    return f"{10**rest:.3g}e{exponent:+.0f}"
