"""Runs small parts of a program in NumPy, to learn what they do before anything is compiled."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from lipmargin.tracing.program import Op, Value, operands_of


@np.errstate(all="ignore")
def run(ops: Sequence[Op], given: Mapping[Value, np.ndarray]) -> dict[Value, np.ndarray]:
    """Computes operations whose records have a `numpy` function.

    Args:
        ops: The operations, in order.
        given: Arrays for all their operands but the fills. They take the place of computed ones.

    Returns:
        The arrays of all values.
    """
    arrays = {x: np.broadcast_to(x.fill, x.shape) for x in operands_of(ops) if x.fill is not None}
    arrays |= given
    for op in ops:
        assert op.record.numpy is not None
        results = op.record.numpy(op, *(arrays[value] for value in op.inputs))
        for value, result in zip(op.outputs, results, strict=True):
            arrays.setdefault(value, np.broadcast_to(result, value.shape))
    return arrays


@np.errstate(all="ignore")
def folded(op: Op) -> list[Value] | None:
    """Values that can stand for an operation's outputs, if fills among its operands settle them."""
    fills = [value.fill for value in op.inputs]
    if not fills or fills[0] is None:
        return None
    if op.name == "select_n" and int(fills[0]) in range(len(fills) - 1):
        return [op.inputs[1 + int(fills[0])]]
    if None in fills:
        return None
    if op.record.only_moves and len(set(fills)) == 1:
        result = np.asarray(fills[0])
    elif op.record.is_elementwise and op.record.numpy:
        (result,) = op.record.numpy(op, *(np.asarray(x.fill, x.dtype) for x in op.inputs))
    else:
        return None
    fill = np.asarray(result).astype(op.outputs[0].dtype).item()
    return [value._replace(fill=math.nan if fill != fill else fill) for value in op.outputs]


def positions(ops: Sequence[Op], inputs: Sequence[Value]) -> dict[Value, np.ndarray] | None:
    """Which entry of the inputs each entry of each value is a copy of.

    The inputs' entries are numbered from 1, one input after the other, and 0 stands for a zero.

    Returns:
        An integer array for each value, or None if the operations do more than move the inputs'
        entries and add zeros.
    """
    others = (value for value in operands_of(ops) if value not in inputs)
    if not (all(op.record.only_moves for op in ops) and all(x.fill == 0 for x in others)):
        return None
    starts = itertools.accumulate((value.size for value in inputs), initial=1)
    given = {
        value: np.arange(start, start + value.size).reshape(value.shape)
        for value, start in zip(inputs, starts, strict=False)
    }
    given |= {x: np.broadcast_to(0, x.shape) for x in operands_of(ops) if x.fill == 0}
    return run(ops, given)
