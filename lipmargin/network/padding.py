"""Reads the padding around a convolution that reaches a jaxpr as operations of its own.

Circular, reflect and edge padding come before it, as slices and concatenations. A circular
transposed convolution wraps its output around afterwards.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lipmargin.network.roles import Roles
from lipmargin.operators.convolution import Axis
from lipmargin.tracing import host
from lipmargin.tracing.program import Op, Program, Value, excerpt

Picks = tuple[tuple[int, ...], ...]
"""For each spatial axis, the position that each padded position is a copy of, or -1 for a zero."""


@functools.lru_cache(256)
def _picks(program: Program, spatial: tuple[int, ...]) -> Picks | None:
    """What a program of moves does, if it rearranges each spatial axis and copies nothing else."""
    numbered = host.positions(program.ops, program.inputs)
    if numbered is None or not (padded := numbered[program.outputs[0]]).any():
        return None
    start = np.unravel_index(np.argmax(padded > 0), padded.shape)
    unpadded, picks = padded, []
    for axis in spatial:
        line = np.moveaxis(padded, axis, -1)[start[:axis] + start[axis + 1 :]]
        entries, first, ranks = np.unique(line, return_index=True, return_inverse=True)
        zeros = int(entries[0] == 0)
        unpadded = unpadded.take(first[zeros:], axis)
        picks.append(ranks - zeros)
    rebuilt = np.pad(unpadded, [(0, int(axis in spatial)) for axis in range(padded.ndim)])
    for axis, own in zip(spatial, picks, strict=True):
        rebuilt = rebuilt.take(own, axis)
    is_copied_once = unpadded.min() > 0 and np.bincount(unpadded.ravel()).max() == 1
    if not (is_copied_once and np.array_equal(rebuilt, padded)):
        return None
    return tuple(tuple(own.tolist()) for own in picks)


def _origins(roles: Roles, value: Value) -> Iterator[tuple[Value, list[Op]]]:
    """The earlier values from which moves alone lead to this one, with those moves."""

    def is_given(x: Value) -> bool:
        op = roles.program.producer.get(x)
        return x not in roles.moving or op is None or not op.record.only_moves

    ops, frontier = roles.program.leading_to([value], is_given), {value}
    for count, op in enumerate(reversed(ops), 1):
        frontier = frontier.difference(op.outputs) | roles.moving.intersection(op.inputs)
        if len(frontier) == 1:
            yield next(iter(frontier)), ops[-count:]


def before(roles: Roles, padded: Value, spatial: tuple[int, ...]) -> tuple[Value, Picks]:
    """A convolution's input before it was padded or repeated, and what it was made into."""
    for origin, ops in reversed(list(_origins(roles, padded))):
        if any(op.outputs[0].size > op.inputs[0].size for op in ops):
            picks = _picks(excerpt(ops, [origin], [padded])[0], spatial)
            if picks and any(len(set(own) - {-1}) < len(own) for own in picks):
                return origin, picks
    return padded, tuple(tuple(range(padded.shape[axis])) for axis in spatial)


class _Wrap(NamedTuple):
    """Position p is added to position `(p + shift) % period`."""

    shift: int
    period: int


def _wrapped_axis(axis: Axis, wrap: _Wrap) -> Axis | None:
    """The axis of a convolution that does the same as this one and the wrap together."""
    reads = axis.reads()
    outputs, taps = np.nonzero(reads >= 0)
    targets = (outputs + wrap.shift) % wrap.period
    line = np.full(wrap.period + (axis.taps - 1) * axis.dilation, -1)
    line[targets + taps * axis.dilation] = reads[outputs, taps]
    joined = Axis(axis.size, axis.taps, 1, axis.dilation, gather=tuple(line.tolist()))
    expected = np.full((wrap.period, axis.taps), -1)
    expected[targets, taps] = reads[outputs, taps]
    has_no_collision = np.sum(expected >= 0) == len(taps)
    return joined if has_no_collision and np.array_equal(joined.reads(), expected) else None


def after(
    roles: Roles, output: Value, spatial: tuple[int, ...], axes: list[Axis]
) -> tuple[Value, list[Axis]]:
    """A convolution's output and axes, after any zero padding that is then wrapped around."""

    def next_op(value: Value, name: str) -> Op | None:
        consumers = roles.program.consumers[value]
        return consumers[0] if [op.name for op in consumers] == [name] else None

    value, shifts = output, [0] * len(output.shape)
    if (pad := next_op(output, "pad")) and pad.inputs[1].fill == 0:
        config = np.array(pad["padding_config"])
        if config.min() >= 0 and not config[:, 2].any() and not np.delete(config, spatial, 0).any():
            value, shifts = pad.outputs[0], config[:, 0].tolist()
    unwrapped = value
    while split := next_op(value, "reshape"):
        if (total := next_op(split.outputs[0], "reduce_sum")) is None:
            break
        (axis, *others), shape, parts = total["axes"], value.shape, split.outputs[0].shape
        splits_one_axis = parts[:axis] + parts[axis + 2 :] == shape[:axis] + shape[axis + 1 :]
        if others or axis not in spatial or len(parts) != len(shape) + 1 or not splits_one_axis:
            break
        value = total.outputs[0]
    if value == unwrapped:
        return output, axes
    wraps = (_Wrap(shifts[axis], value.shape[axis]) for axis in spatial)
    joined = list(filter(None, map(_wrapped_axis, axes, wraps)))
    return (value, joined) if len(joined) == len(axes) else (output, axes)
