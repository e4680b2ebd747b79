"""What all figures share: colours, legends, axes, and saving as PNG, PDF and CSV."""

import contextlib
import csv
import math
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

T = TypeVar("T")
Labelled = Mapping[str, T | Sequence[T]]

# Okabe and Ito's colours, which stay distinct under colour blindness.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.6,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}
_PANEL_INCHES = (3.5, 2.9)
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
# A line's `gid` says where it is listed: in the CSV and the legend, or in the CSV alone.
_IN_LEGEND, _IN_TABLE = "series", "detail"


@contextlib.contextmanager
def figure(path: str | os.PathLike[str], columns: int = 1, rows: int = 1) -> Iterator[list[Axes]]:
    """Yields the axes of a new figure, then writes `path` plus `.png`, `.pdf` and `.csv`."""
    with matplotlib.rc_context(_STYLE):
        size = max(columns, 1.3) * _PANEL_INCHES[0], rows * _PANEL_INCHES[1]
        page = Figure(size, dpi=160, layout="constrained")
        axes = list(page.subplots(rows, columns, squeeze=False).flat)
        yield axes
        _gather_legends(page)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        page.savefig(f"{path}.png")
        page.set_layout_engine(None)  # The PDF keeps the PNG's layout, at half the cost.
        page.savefig(f"{path}.pdf", metadata={"CreationDate": None})
    _save_numbers(axes, f"{path}.csv")


def colored(series: Mapping[str, T], ordered: bool = False) -> Iterator[tuple[str, Any, T]]:
    """Each label, a colour for it, and its value. `ordered` labels run from dark to light."""
    colors: Any = COLORS
    if len(series) > len(COLORS) or (ordered and len(series) > 3):
        colors = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(series)))
    return zip(map(str, series), colors, series.values(), strict=False)


def each(series: Labelled[T], ordered: bool = False) -> Iterator[tuple[str, Any, T]]:
    """Like `colored`, but goes through the items of a label that has several."""
    for label, color, items in colored(series, ordered):
        for item in items if isinstance(items, Sequence) else [items]:
            yield label, color, item


def each_with_size(series: Labelled[Any], ordered: bool = False) -> list[tuple[str, Any, Any]]:
    """Like `each`, for reports or runs. If their n differs, the labels give it."""
    items: list[tuple[str, Any, Any]] = list(each(series, ordered))
    if len({item.n for *_, item in items}) < 2:
        return items
    return [(f"{label} (n = {item.n:,})", color, item) for label, color, item in items]


def draw(ax: Axes, x: Any, y: Any, label: str, listed: bool = True, **style: Any) -> None:
    """One line, whose numbers go into the CSV. A `listed` one is also in the legend."""
    (line,) = ax.plot(x, y, gid=_IN_LEGEND if listed else _IN_TABLE, **style)
    line.set_label(label)


def explain(ax: Axes, label: str, **style: Any) -> None:
    """An entry of the legend that says what a marker or a line style means."""
    draw(ax, [], [], label, color="0.25", **style)


def finish(ax: Axes, x_label: str, y_label: str) -> None:
    """Names the axes, and gives the lines a legend."""
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    if lines := _listed(ax):
        _legend(ax, lines)


def note(ax: Axes, text: str) -> None:
    """A caveat or a key, in small print above the panel."""
    ax.set_title(text, loc="right", fontsize=7, color="0.3", parse_math=False)


def note_sizes(ax: Axes, sizes: Iterable[int]) -> None:
    """Normalized margins grow like the root of n, so a panel that mixes sizes says so."""
    if len(distinct := set(sizes)) > 1:
        note(ax, f"n differs ({min(distinct):,} to {max(distinct):,}):\nthese grow like √n")


def use_log_scale(ax: Axes, which: str) -> None:
    """A logarithmic "x" or "y" axis with few ticks, in plain text, which is quick to draw."""
    values = [np.asarray(line.get_xydata())[:, "xy".index(which)] for line in _drawn(ax)]
    if not any((np.isfinite(v) & (v > 0)).any() for v in values):
        return
    axis = getattr(ax, f"{which}axis")
    ax.set(**{f"{which}scale": "log"})
    decades = np.ptp(np.log10(getattr(ax, f"get_{which}lim")()))
    axis.set_minor_locator(ticker.NullLocator())
    if decades < 0.8:
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    else:
        multiples = (1, 2, 5) if decades < 1.5 else (1, 3) if decades < 2.6 else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=multiples, numticks=7))
    use_plain_ticks(axis)


def use_plain_ticks(axis: Axis) -> None:
    """Each tick reads in full, as in 0.02 or 3·10⁻⁵, with no factor in a corner."""
    axis.set_major_formatter(_Ticks())


class _Ticks(ticker.Formatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.6g}"

    def format_ticks(self, values: list[float]) -> list[str]:
        assert self.axis is not None
        low, high = sorted(self.axis.get_view_interval())
        plain = all(v == 0 or 1e-3 <= abs(v) < 1e5 for v in values if low <= v <= high)
        return [self.fix_minus(self(v) if plain or v == 0 else _scientific(v)) for v in values]


def _scientific(value: float) -> str:
    digits, exponent = f"{value:.3e}".split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    return f"{float(digits):g}·{power}" if float(digits) != 1 else power


def _drawn(ax: Axes) -> list[Line2D]:
    return [line for line in ax.lines if line.get_gid() in (_IN_LEGEND, _IN_TABLE)]


def _listed(ax: Axes) -> dict[str, Line2D]:
    return {str(line.get_label()): line for line in ax.lines if line.get_gid() == _IN_LEGEND}


def _legend(owner: Axes | Figure, lines: Mapping[str, Line2D], **options: Any) -> None:
    """Labels are set afterwards, or matplotlib would hide `_name` and typeset `$name$`."""
    blanks = [" "] * len(lines)
    legend = owner.legend(list(lines.values()), blanks, frameon=False, fontsize=8, **options)
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=textwrap.fill(label, 45), parse_math=False)


def _gather_legends(page: Figure) -> None:
    """If one panel's legend explains all panels, it goes beneath them in place of theirs."""
    panels = page.axes
    lines = max(map(_listed, panels), key=len)
    if not lines or not all(_listed(ax).keys() <= lines.keys() for ax in panels):
        return
    for legend in filter(None, (ax.get_legend() for ax in panels)):
        legend.remove()
    widths = sorted((0.65 + 0.065 * min(45, len(label)) for label in lines), reverse=True)
    columns = max(1, int(np.sum(np.cumsum(widths) < page.get_figwidth())))
    page.set_figheight(page.get_figheight() + 0.2 * math.ceil(len(lines) / columns))
    _legend(page, lines, loc="outside lower center", ncols=columns)


def _save_numbers(axes: Sequence[Axes], path: str) -> None:
    """One row a point, read back from the lines, so that the table is what the figure shows."""
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("panel", "x_axis", "y_axis", "series", "line", "x", "y"))
        for panel, ax in enumerate(axes):
            for i, line in enumerate(_drawn(ax)):
                names = panel, ax.get_xlabel(), ax.get_ylabel(), line.get_label(), i
                writer.writerows((*names, *xy) for xy in np.asarray(line.get_xydata()).tolist())
