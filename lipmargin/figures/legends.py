"""Legends: inside a user's own axes, and beneath the panels of a whole figure."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.transforms import ScaledTranslation

from lipmargin.figures import lines

_LABEL_INCHES = 2.6  # Longer labels are wrapped, so that a legend is no wider than a panel.
_FONT_POINTS = 8
_HANDLE_INCHES, _LINE_INCHES = 0.6, 0.18
_AXIS_INCHES = 0.42  # What the x axis's ticks and name take beneath a panel.


def finish(ax: Axes, x_label: str, y_label: str) -> None:
    """Names the axes, and gives the listed lines a legend."""
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    if entries := lines.in_legend(ax):
        _add(ax, entries)


def hide(ax: Axes) -> None:
    """Takes away the panel's legend, if it has one."""
    if legend := ax.get_legend():
        legend.remove()


def move_off_the_data(page: Figure, rows: Sequence[Sequence[Axes]]) -> None:
    """Puts one legend beneath all panels or, where they use colours unalike, one beneath each.

    The page grows by the room that this takes.
    """
    entries = {ax: lines.in_legend(ax) for row in rows for ax in row if ax.get_legend()}
    entries = {ax: listed for ax, listed in entries.items() if listed}
    for ax in entries:
        hide(ax)
    if not entries:
        return
    if _colors_agree(list(entries.values())):
        height = _add_beneath_page(page, list(entries.values()))
    else:
        heights = {ax: _add_beneath_panel(page, ax, entries[ax], len(rows[0])) for ax in entries}
        height = sum(max(heights.get(ax, 0) for ax in row) for row in rows)
    page.set_figheight(page.get_figheight() + height)


def _colors_agree(panels: Sequence[Mapping[str, Line2D]]) -> bool:
    """Whether each label has one colour in all panels, and each colour one label."""
    pairs = {(label, str(line.get_color())) for panel in panels for label, line in panel.items()}
    pairs = {(label, color) for label, color in pairs if color != lines.KEY_COLOR}
    return len(pairs) == len({label for label, _ in pairs}) == len({color for _, color in pairs})


def _add_beneath_page(page: Figure, panels: Sequence[Mapping[str, Line2D]]) -> float:
    def count_series(panel: Mapping[str, Line2D]) -> int:
        return sum(line.get_color() != lines.KEY_COLOR for line in panel.values())

    fullest_first = sorted(panels, key=count_series, reverse=True)  # It has the labels in order.
    merged = [entry for panel in fullest_first for entry in panel.items()]
    keys_last = dict(sorted(merged, key=lambda entry: entry[1].get_color() == lines.KEY_COLOR))
    columns, height = _layout(keys_last, page.get_figwidth())
    _add(page, keys_last, loc="outside lower center", ncols=columns)
    return height


def _add_beneath_panel(
    page: Figure, ax: Axes, entries: Mapping[str, Line2D], panels_in_row: int
) -> float:
    columns, height = _layout(entries, 0.9 * page.get_figwidth() / panels_in_row)
    below_axis = ax.transAxes + ScaledTranslation(0, -_AXIS_INCHES, page.dpi_scale_trans)
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below_axis}
    _add(ax, entries, ncols=columns, borderaxespad=0, columnspacing=1, **place)
    return height


def _layout(entries: Mapping[str, Line2D], width: float) -> tuple[int, float]:
    """How many columns fit into `width`, and the legend's height with them, both in inches."""
    wrapped = [_wrapped(label) for label in entries]
    widths = [_HANDLE_INCHES + max(map(_inches, label)) for label in wrapped]
    columns = max(1, int(np.searchsorted(np.cumsum(sorted(widths, reverse=True)), width)))
    by_column = np.array_split([len(label) for label in wrapped], columns)
    return columns, _LINE_INCHES * max(column.sum() for column in by_column)


def _wrapped(label: str) -> list[str]:
    text = " ".join(label.splitlines())
    if (inches := _inches(text)) <= _LABEL_INCHES:
        return [text]
    return textwrap.wrap(text, max(1, int(len(text) * _LABEL_INCHES / inches))) or [""]


def _inches(text: str) -> float:
    font = FontProperties(size=_FONT_POINTS)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def _add(owner: Axes | Figure, entries: Mapping[str, Line2D], **options: Any) -> None:
    # Labels are set afterwards, or matplotlib would hide `_name` and typeset `$name$`.
    blanks = [" "] * len(entries)
    legend = owner.legend(
        list(entries.values()), blanks, frameon=False, fontsize=_FONT_POINTS, **options
    )
    for text, label in zip(legend.get_texts(), entries, strict=True):
        text.set(text="\n".join(_wrapped(label)), parse_math=False)
