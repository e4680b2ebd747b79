"""Labelled runs or reports, and the colour of each label."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from lipmargin import Report
from lipmargin.runs import Run

T = TypeVar("T")
Result = TypeVar("Result", Run, Report)

Labelled = Mapping[str, T | Sequence[T]]
"""From a label to one item, or to several that share its colour.

A colour follows from the label's place. A label without items keeps its place, so that two panels
with the same labels agree, even if one has nothing to show for some of them.
"""

# Okabe and Ito's colours stay distinct under colour blindness. Darker ones follow them.
COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"),
    *("#882255", "#999933", "#332288", "#8c564b", "#999999", "#aa44cc", "#117733"),
)


class Series(NamedTuple, Generic[T]):
    """One thing to draw.

    Attributes:
        label: its name in the legend.
        color: that of its label.
        item: a run, a report, or whatever else is drawn.
    """

    label: str
    color: str
    item: T


def colored(items: Mapping[str, T], ordered: bool = False) -> Iterator[Series[T]]:
    """Gives each label a colour of its own. Four or more `ordered` ones run from dark to light."""
    colors: Sequence[str] = COLORS
    if ordered and len(items) > 3:
        colors = _from_colormap("viridis", len(items))
    elif len(items) > len(COLORS):
        colors = _from_colormap("turbo", len(items))
    return map(Series, map(str, items), colors, items.values())


def each(results: Labelled[Result], ordered: bool = False) -> list[Series[Result]]:
    """Like `colored`, with one series for each run or report, and labels `with_sizes`."""
    return [
        Series(label, color, result)
        for label, color, group in colored(with_sizes(results), ordered)
        for result in group
    ]


def with_sizes(results: Labelled[Result]) -> dict[str, list[Result]]:
    """The results as lists. If their numbers of examples differ, each label ends with its own."""
    groups: dict[str, list[Result]] = {
        str(label): list(group) if isinstance(group, Sequence) else [group]
        for label, group in results.items()
    }
    if len({result.n for group in groups.values() for result in group}) < 2:
        return groups
    return {_with_size(label, group): group for label, group in groups.items()}


def _with_size(label: str, group: Sequence[Result]) -> str:
    sizes = " or ".join(f"{n:,}" for n in sorted({result.n for result in group}))
    suffix = f" (n = {sizes})" if sizes else ""
    return label.removesuffix(suffix) + suffix


def _from_colormap(name: str, count: int) -> list[str]:
    return [to_hex(color) for color in matplotlib.colormaps[name](np.linspace(0, 0.9, count))]
