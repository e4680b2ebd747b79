"""The form in which all knowledge of one operation is written down."""

import enum
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

if TYPE_CHECKING:
    from lipmargin.tracing.program import Op


class Rule(NamedTuple):
    """How far an operation's output can move, and how large it can get.

    A rule speaks of the operands that are not settings. If they move by e_1, ..., e_k in the l2
    norm, the output moves by at most `gain` times the sum of the e's. Elementwise operations may
    broadcast their operands first, which is counted apart.

    Attributes:
        gain: A number, or a function of the settings' arrays that returns one.
        squares: Whether the root of the sum of the e's squares may stand for their sum.
        at_zero: The largest entry of the output when those operands are zero.
        slopes: For an elementwise function, its least and greatest slope in any one operand.
        entry_gain: The gain when sizes are measured by the largest entry, if it is not `gain`.
            With `squares`, the largest operand counts, and not their sum.
        max_entry: No entry of the output is larger than this, whatever the operands.
        max_norm: Nor is the norm of the whole output, over all examples.
        is_uniform: For a linear operation: whether all its nonzero singular values are `gain`.
    """

    gain: float | Callable[..., jax.Array] = 1.0
    squares: bool = False
    at_zero: float = 0.0
    slopes: tuple[float, float] | None = None
    entry_gain: float | None = None
    max_entry: float = math.inf
    max_norm: float = math.inf
    is_uniform: bool = False


def with_slopes(low: float, high: float, at_zero: float = 0.0, max_entry: float = math.inf) -> Rule:
    """The rule of an elementwise function whose slope stays between `low` and `high`."""
    return Rule(max(-low, high), at_zero=at_zero, slopes=(low, high), max_entry=max_entry)


class Linearity(enum.Enum):
    """In what way an operation is linear in its operands, apart from the settings."""

    NONE = enum.auto()
    JOINT = enum.auto()
    """In all of them together, as a sum is."""
    EACH = enum.auto()
    """In each while the other stays fixed, as a product is."""


class Record(NamedTuple):
    """All that is known of one operation. `Record()` knows nothing.

    Attributes:
        axes: `axes(op, operand, axis)` is the output axis that an operand's axis becomes, or None
            if the operation mixes or reorders the positions along it.
        rule: Its gain and size, if they are known without measuring it.
        linearity: Whether it is linear.
        settings: The places of the operands that choose what it does, such as indices.
        is_elementwise: Whether each entry of the output depends on the same entry of the operands.
        only_moves: Whether each entry of the output is a copy of an operand's entry.
        only_reshapes: Whether, further, it keeps all the entries in their order.
        numpy: `numpy(op, *arrays)` computes it on the host, and returns a list of results.
    """

    axes: "Callable[[Op, int, int], int | None] | None" = None
    rule: Rule | None = None
    linearity: Linearity = Linearity.NONE
    settings: range = range(0)
    is_elementwise: bool = False
    only_moves: bool = False
    only_reshapes: bool = False
    numpy: Callable[..., list[np.ndarray]] | None = None
