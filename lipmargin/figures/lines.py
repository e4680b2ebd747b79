"""Drawing on a panel: lines that the CSV and the legend can find again, and small print."""

import textwrap
from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

KEY_COLOR = "0.25"  # Of a legend's entries that explain a style, and stand for no one series.
_SMALL_PRINT: dict[str, Any] = {"fontsize": 7, "color": "0.3", "parse_math": False}

# A line's `gid` says where it is listed: in the CSV and the legend, or in the CSV alone.
_IN_LEGEND, _IN_TABLE = "series", "detail"


def draw(
    ax: Axes, x: ArrayLike, y: ArrayLike, label: str, *, listed: bool = True, **style: Any
) -> None:
    """Draws one line, whose points go into the CSV. A `listed` one is also in the legend."""
    (line,) = ax.plot(x, y, gid=_IN_LEGEND if listed else _IN_TABLE, **style)
    line.set_label(label)


def explain(ax: Axes, label: str, **style: Any) -> None:
    """Adds an entry to the legend that says what a marker or a line style means."""
    draw(ax, [], [], label, color=KEY_COLOR, **style)


def drawn(ax: Axes) -> list[Line2D]:
    """The lines that `draw` put on this panel."""
    return [line for line in ax.lines if line.get_gid() in (_IN_LEGEND, _IN_TABLE)]


def in_legend(ax: Axes) -> dict[str, Line2D]:
    """One listed line for each label."""
    return {str(line.get_label()): line for line in ax.lines if line.get_gid() == _IN_LEGEND}


def note(ax: Axes, text: str) -> None:
    """Adds a line of small print above the panel, such as a caveat."""
    notes = [ax.get_title("right"), textwrap.fill(text, 55)]
    joined = "\n".join(dict.fromkeys(filter(None, notes)))
    ax.set_title(joined, loc="right", **_SMALL_PRINT)


def heading(ax: Axes, text: str) -> None:
    """Gives the panel a title, above the small print that it has so far."""
    notes = ax.get_title("right")
    points = 6 + 9 * len(notes.splitlines())
    ax.set_title("", loc="right")
    ax.set_title(textwrap.fill(text, 42), pad=points, parse_math=False)
    # Matplotlib has one distance for all of a panel's titles, so the small print becomes a text.
    place: dict[str, Any] = {
        "xycoords": "axes fraction",
        "xytext": (0, 4),
        "textcoords": "offset points",
    }
    ax.annotate(notes, (1, 1), ha="right", va="bottom", **place, **_SMALL_PRINT)


def note_sizes(ax: Axes, sizes: Iterable[int]) -> None:
    """Normalized margins grow like the root of n, so a panel that mixes sizes says so."""
    if len(distinct := set(sizes)) > 1:
        note(ax, f"n differs ({min(distinct):,} to {max(distinct):,}): these grow like √n")
