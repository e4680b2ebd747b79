"""A figure in the built-in style, saved as a PNG, a PDF and a CSV."""

import contextlib
import csv
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lipmargin import files
from lipmargin.figures import legends, lines

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.6,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}
_PANEL_WIDTH, _PANEL_HEIGHT, _LEAST_WIDTH = 3.5, 2.9, 4.55  # In inches.


@contextlib.contextmanager
def figure(path: str | os.PathLike[str], columns: int = 1, rows: int = 1) -> Iterator[list[Axes]]:
    """Yields the axes of a new figure, and saves it when the block ends.

    The legends of the `plot_...` functions are moved beneath the panels. If the block raises,
    nothing is written.

    Args:
        path: where to save, without a suffix: `.png`, `.pdf` and `.csv` are added. The CSV holds
            the points that the `plot_...` functions drew. Missing folders are made.
        columns: the number of panels side by side.
        rows: the number of rows of panels.

    Yields:
        The `columns * rows` axes, row by row.

    Raises:
        FileExistsError: one of the three files exists, and is not as lipmargin wrote it.
        ValueError: `path` is a URL.

    Example:
        >>> with figure("square") as (ax,):
        ...     _ = ax.plot([0, 1, 2], [0, 1, 4])
        >>> Path("square.png").exists()
        True
    """
    png, pdf, table = file_paths(path)
    files.check_writable([png, pdf, table])
    with matplotlib.rc_context(_STYLE):
        size = max(columns * _PANEL_WIDTH, _LEAST_WIDTH), rows * _PANEL_HEIGHT
        page = Figure(size, dpi=160, layout="constrained")
        grid = page.subplots(rows, columns, squeeze=False)
        axes = list(grid.flat)
        yield axes
        legends.move_off_the_data(page, grid.tolist())
        png.parent.mkdir(parents=True, exist_ok=True)
        with files.writing(png) as temporary:
            page.savefig(temporary, format="png")
        page.set_layout_engine(None)  # The PDF keeps the PNG's layout, at half the cost.
        with files.writing(pdf) as temporary:
            page.savefig(temporary, format="pdf", metadata={"CreationDate": None})
    with files.writing(table) as temporary:
        _save_points(axes, temporary)


def file_paths(path: str | os.PathLike[str]) -> list[Path]:
    """The PNG, the PDF and the CSV that `figure(path)` writes."""
    stem = files.local_path(path, "a figure's path")
    return [Path(f"{stem}.{suffix}") for suffix in ("png", "pdf", "csv")]


def _save_points(axes: Sequence[Axes], path: Path) -> None:
    """One row a point, read back from the lines, so that the table is what the figure shows."""
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("panel", "x_axis", "y_axis", "series", "line", "x", "y"))
        for panel, ax in enumerate(axes):
            for i, line in enumerate(lines.drawn(ax)):
                names = panel, ax.get_xlabel(), ax.get_ylabel(), line.get_label(), i
                writer.writerows((*names, *xy) for xy in np.asarray(line.get_xydata()).tolist())
