"""Logarithmic axes, and ticks that are easy to read."""

import math

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from lipmargin.figures import lines

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_TICKS_IN_A_DECADE = {1.5: (1, 2, 5), 2.6: (1, 3), math.inf: (1,)}  # By the decades shown.


def use_log_scale(ax: Axes, which: str) -> None:
    """Makes the "x" or "y" axis logarithmic, unless it has no positive value to show.

    It gets few ticks, in plain text, since typeset ones take most of a figure's time.
    """
    values = [np.asarray(line.get_xydata())[:, "xy".index(which)] for line in lines.drawn(ax)]
    if not any((np.isfinite(v) & (v > 0)).any() for v in values):
        return
    axis = getattr(ax, f"{which}axis")
    ax.set(**{f"{which}scale": "log"})
    decades = np.ptp(np.log10(getattr(ax, f"get_{which}lim")()))
    axis.set_minor_locator(ticker.NullLocator())
    if decades < 0.8:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    else:
        multiples = next(ticks for most, ticks in _TICKS_IN_A_DECADE.items() if decades < most)
        axis.set_major_locator(ticker.LogLocator(subs=multiples, numticks=7))
    use_plain_ticks(axis)


def spans_decades(ax: Axes) -> bool:
    """Whether all that is drawn is positive, and so spread that a linear y axis would hide some."""
    values = np.concatenate([[], *(np.asarray(line.get_ydata()) for line in lines.drawn(ax))])
    values = values[np.isfinite(values)]
    return values.size > 0 and 0 < 1000 * values.min() < values.max()


def use_plain_ticks(axis: Axis) -> None:
    """Makes each tick read in full, as in 0.02 or 3·10⁻⁵, with no factor in a corner."""
    axis.set_major_formatter(_PlainTicks())


class _PlainTicks(ticker.Formatter):
    """Decimals if all visible ticks are moderate, and otherwise powers of ten for all."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.6g}"

    def format_ticks(self, values: list[float]) -> list[str]:
        assert self.axis is not None
        low, high = sorted(self.axis.get_view_interval())
        plain = all(v == 0 or 1e-3 <= abs(v) < 1e5 for v in values if low <= v <= high)
        return [self.fix_minus(self(v) if plain or v == 0 else scientific(v)) for v in values]


def scientific(value: float, digits: int = 4) -> str:
    """A number as plain text, such as 3·10⁻⁵, with at most this many digits."""
    factor, exponent = f"{value:.{digits - 1}e}".split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    return f"{float(factor):g}·{power}" if float(factor) != 1 else power


def shortened(name: str) -> str:
    """A name that fits beside a tick. Paths differ at their ends, so the start gives way."""
    return name if len(name) <= 22 else f"…{name[-21:]}"
