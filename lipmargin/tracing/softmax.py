"""Finds softmax and log-softmax, over any axes and in their usual spellings."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax

from lipmargin.tracing import axes
from lipmargin.tracing.matching import Search, composite
from lipmargin.tracing.program import Op, Value
from lipmargin.tracing.records import Rule


class _Softmax(NamedTuple):
    logits: Value
    axes: tuple[int, ...]


def _only_lays_out(op: Op) -> bool:
    return op.record.only_reshapes or op.name == "broadcast_in_dim"


def _lines_up(path: list[Op], total: Op, shape: tuple[int, ...]) -> bool:
    """Whether a sum, after the operations of `path`, meets the very entries that it summed."""
    for axis in axes.long_axes(total.inputs[0]) - set(total["axes"]):
        place: int | None = axis
        for op in (total, *reversed(path)):
            assert op.record.axes is not None
            place = None if place is None else op.record.axes(op, 0, place)
        if place != axis:
            return False
    return total.inputs[0].shape == shape


def _without_idle_mask(search: Search, terms: Value) -> Value:
    """`jax.nn.softmax(where=)` masks its exponentials, although those are zero already."""
    mask = search.producer(terms, "select_n")
    exp = mask and mask.inputs[1].fill == 0 and search.producer(mask.inputs[2], "exp")
    shift = exp and search.producer(exp.inputs[0], "sub")
    earlier = shift and search.producer(shift.inputs[0], "select_n")
    if mask and earlier and earlier.inputs[1].fill == -math.inf:
        return mask.inputs[2] if search.are_equal(mask.inputs[0], earlier.inputs[0]) else terms
    return terms


def _summed(search: Search, value: Value, shape: tuple[int, ...], logs: int) -> _Softmax | None:
    """The z of a value that is sum(exp(z)), or its logarithm, laid out to meet z again."""
    path = []
    while (op := search.program.producer.get(value)) and op.name != "reduce_sum":
        if not (_only_lays_out(op) or op.name in ("log", "abs")):
            return None
        path.append(op)
        value = op.inputs[0]
    names = [step.name for step in path if step.name in ("log", "abs")]
    if op is None or names not in (["log"] * logs, ["log"] * logs + ["abs"]):
        return None
    exp = search.producer(_without_idle_mask(search, op.inputs[0]), "exp")
    if exp is None or not _lines_up(path, op, shape):
        return None
    return _Softmax(search.uncast(exp.inputs[0]), tuple(map(int, op["axes"])))


def _unshifted(search: Search, softmax: _Softmax) -> _Softmax:
    """Drops the subtraction of a maximum. A shift that is alike along the axes changes nothing."""
    shift = search.producer(softmax.logits, "sub")
    if shift is None or shift.inputs[0].shape != softmax.logits.shape:
        return softmax
    amount = shift.inputs[1]
    if (spread := search.producer(amount, "broadcast_in_dim")) is not None:
        varying = {spread["broadcast_dimensions"][a] for a in axes.long_axes(spread.inputs[0])}
    else:
        varying = axes.long_axes(amount)
    if varying.isdisjoint(softmax.axes) and shift.inputs[0] in search.moving:
        return softmax._replace(logits=search.uncast(shift.inputs[0]))
    return softmax


def _as_softmax(search: Search, op: Op | None) -> _Softmax | None:
    if op and op.name == "exp":
        return _as_log_softmax(search, search.producer(op.inputs[0]))
    if op and op.name == "div" and (exp := search.producer(op.inputs[0], "exp")):
        softmax = _summed(search, op.inputs[1], op.outputs[0].shape, logs=0)
        if softmax and softmax.logits == search.uncast(exp.inputs[0]):
            return _unshifted(search, softmax)
    return None


def _as_log_softmax(search: Search, op: Op | None) -> _Softmax | None:
    if op and op.name == "log":
        return _as_softmax(search, search.producer(op.inputs[0]))
    if not (op and op.name == "sub"):
        return None
    logits, shape = search.uncast(op.inputs[0]), op.outputs[0].shape
    softmax = _summed(search, op.inputs[1], shape, logs=1)
    if softmax and softmax.logits == logits:
        return _unshifted(search, softmax)
    # `logsumexp(x)` is `log(sum(exp(x - m))) + m`.
    if total := search.producer(op.inputs[1], "add"):
        softmax = _summed(search, total.inputs[0], shape, logs=1)
        shift = softmax and search.producer(softmax.logits, "sub")
        if softmax and shift and search.are_equal(shift.inputs[1], total.inputs[1]):
            unshifted = _unshifted(search, softmax)
            return unshifted if unshifted != softmax and unshifted.logits == logits else None
    return None


def _as_op(search: Search, op: Op) -> Op | None:
    (output,) = op.outputs
    if softmax := _as_softmax(search, op):
        classes = math.prod(output.shape[axis] for axis in softmax.axes)
        rule = Rule(0.5, at_zero=1 / classes, max_entry=1, max_norm=(output.size / classes) ** 0.5)
        name = "softmax"
    elif softmax := _as_log_softmax(search, op):
        classes = math.prod(output.shape[axis] for axis in softmax.axes)
        rule = Rule(math.sqrt(classes), at_zero=math.log(classes), entry_gain=2)
        name = "log_softmax"
    else:
        return None
    along_axes = functools.partial(getattr(jax.nn, name), axis=softmax.axes)
    named = composite(name, op, [softmax.logits], output, along_axes, rule)
    return dataclasses.replace(named, settings={"axes": softmax.axes})


def rewrite(search: Search) -> dict[Value, list[Op]]:
    """For each value that ends a softmax or a log-softmax, the operation that computes it."""
    matches = (
        _as_op(search, op)
        for op in search.program.ops
        if op.name in ("div", "sub", "exp", "log") and op.outputs[0] in search.moving
        if op.outputs[0].is_real and op.outputs[0].size
    )
    return {op.outputs[0]: [op] for op in matches if op}
