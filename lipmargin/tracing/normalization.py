"""Finds layer, RMS and group normalisation, however they are spelt.

Frameworks compute the variance in different ways, and multiply the learned scale in at different
places. So no spelling is matched. Instead, the operations around each `sqrt(... + eps)` are run on
random float64 numbers, and compared with the formula. They may only add, multiply and move entries
apart from that root, and two such polynomials that agree at random points agree everywhere.

A match is rewritten as a `normalize` operation, followed by the same operations with the mean set
to 0 and the root to 1. What is left of them applies the scale and the bias.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from lipmargin.tracing import host
from lipmargin.tracing.axes import unchanged
from lipmargin.tracing.matching import Search, composite, is_root, squared_operand, with_fill
from lipmargin.tracing.program import Op, Program, Value, excerpt, operands_of
from lipmargin.tracing.records import Rule

_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "reduce_sum")
_MOST_OPERATIONS = 48
_MOST_ENDS = 4
_TOLERANCE = 1e-5
_FAR = 2.0**100


class _Formula(NamedTuple):
    """`z = c / sqrt(weight * sum(c^2) + eps)` for `c = x` or `x - mean(x)`.

    The sums and means are along `axes`, after x is reshaped to `shape`.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    eps: float
    is_centred: bool = False
    weight: float = 1.0

    def parts(self, x: jax.Array | np.ndarray) -> tuple:
        """c, and the sums of its squares."""
        x = x.reshape(self.shape)
        centred = x - x.mean(self.axes, keepdims=True) if self.is_centred else x
        return centred, (centred * centred).sum(self.axes, keepdims=True)

    def apply(self, x: jax.Array) -> jax.Array:
        """z, in the shape of x."""
        centred, squares = self.parts(x)
        return (centred * lax.rsqrt(self.weight * squares + self.eps)).reshape(x.shape)

    @property
    def rule(self) -> Rule:
        """Each group's output has a norm of at most `1 / sqrt(weight)`."""
        groups = math.prod(size for axis, size in enumerate(self.shape) if axis not in self.axes)
        size = (1 + _TOLERANCE) / math.sqrt(self.weight)
        gain = (1 + _TOLERANCE) / math.sqrt(self.eps)
        return Rule(
            gain,
            entry_gain=gain * math.sqrt(math.prod(self.shape) / groups),
            max_entry=size,
            max_norm=size * math.sqrt(groups),
        )


def _is_arithmetic(op: Op) -> bool:
    return op.record.only_moves or op.name in _ARITHMETIC or squared_operand(op) is not None


def _lays_out(op: Op) -> bool:
    return op.record.only_moves and len(op.inputs) == 1


def _nearest_sums(search: Search, value: Value) -> list[Op]:
    """The first `reduce_sum`s met on the way back from a value, through a little arithmetic."""
    sums, pending = [], [value]
    for _ in range(_MOST_OPERATIONS):
        op = search.program.producer.get(pending.pop()) if pending else None
        if op and op.name == "reduce_sum":
            sums.append(op)
        elif op and _is_arithmetic(op):
            pending += filter(search.moving.__contains__, op.inputs)
    return sums


def _candidates(search: Search, variance: Value, eps: float) -> Iterator[tuple[Value, _Formula]]:
    """The values that this may be the variance of, each with its groups."""
    for total in _nearest_sums(search, variance):
        if (squared := squared_operand(search.producer(total.inputs[0]))) is None:
            continue
        formula = _Formula(squared.shape, tuple(map(int, total["axes"])), eps)
        difference = search.producer(squared, "sub")
        for grouped in (difference.inputs[0], squared) if difference else (squared,):
            x = search.before(grouped, lambda op: op.record.only_reshapes and op.inputs[0].is_real)
            if x.size == squared.size:
                yield x, formula


def _ends(search: Search, root: Op, x: Value) -> Iterator[Value]:
    """The first values after the root that are as large as x. One may be the normalised x."""
    pending = list(root.outputs)
    for value in itertools.islice(pending, _MOST_OPERATIONS):
        if value.size == x.size:
            yield value
        for op in filter(_is_arithmetic, search.program.consumers[value]):
            pending += [output for output in op.outputs if output not in pending]


def _between(search: Search, x: Value, end: Value, allowed: list[Op]) -> list[Op] | None:
    """The operations from x to the end, if the end depends on the input only through x."""
    visits = itertools.count()

    def is_given(value: Value) -> bool:
        return value == x or value not in search.data or next(visits) > _MOST_OPERATIONS

    chosen = search.program.leading_to([end], is_given)
    others = (value for value in operands_of(chosen) if value != x)
    is_plain = all(_is_arithmetic(op) or op in allowed for op in chosen)
    return chosen if is_plain and search.data.isdisjoint(others) else None


def _statistics(ops: tuple[Op, ...] | list[Op]) -> dict[Value, float]:
    """What the sums and the root become, once their input is normalised already."""
    zeros = {op.outputs[0]: 0.0 for op in ops if op.name == "reduce_sum"}
    return zeros | {op.outputs[0]: 1.0 for op in ops if is_root(op, 0.5, -0.5)}


def _is_polynomial(program: Program) -> bool:
    """Whether it divides by nothing but constants and the root, so that it has no poles."""
    varying = program.downstream(program.inputs)
    for op in program.ops:
        if op.name == "div" and (divisor := op.inputs[1]) in varying:
            while (before := program.producer.get(divisor)) and _lays_out(before):
                divisor = before.inputs[0]
            if not (before and is_root(before, 0.5, -0.5)):
                return False
    return True


@functools.lru_cache(256)
@np.errstate(all="ignore")
def _verified(program: Program, formula: _Formula) -> _Formula | None:
    """The formula with its weight, if the program applies it and then an affine map.

    The program's outputs are the variance and the end.
    """
    (x,), (variance, end) = program.inputs, program.outputs
    statistics = _statistics(program.ops)
    if variance in program.downstream(program.captured) or not _is_polynomial(program):
        return None
    rng = np.random.default_rng(0)
    constants = {value: rng.uniform(1, 2, value.shape) for value in program.captured}
    fixed = {value: np.broadcast_to(fill, value.shape) for value, fill in statistics.items()}
    sample = rng.uniform(-1, 2, x.shape)

    # A power of two scales a sum of squares exactly, and lets any term of another degree stand out.
    plain, tiny, huge = (
        host.run(program.ops, constants | {x: scale * sample})[variance] / scale**2
        for scale in (1, 1 / _FAR, _FAR)
    )
    formula = formula._replace(weight=float(plain.mean() / formula.parts(sample)[1].mean()))
    is_quadratic = np.array_equal(plain, tiny) and np.array_equal(plain, huge)
    if not (is_quadratic and 0 < formula.weight < math.inf):
        return None

    for scale in (math.sqrt(formula.eps / plain.mean()), _FAR):  # Where eps matters, and beyond.
        centred, squares = formula.parts(scale * sample)
        normalized = (centred / np.sqrt(formula.weight * squares + formula.eps)).reshape(x.shape)
        expected = host.run(program.ops, constants | fixed | {x: normalized})[end]
        computed = host.run(program.ops, constants | {x: scale * sample})[end]
        if not np.abs(computed - expected).max() <= _TOLERANCE * np.abs(expected).max():
            return None
    return formula


def _rewritten(search: Search, ops: list[Op], root: Op, x: Value, formula: _Formula) -> list[Op]:
    """`normalize`, and then a copy of the operations in which the statistics are constants."""
    copies = {x: search.new_value(x)}
    rule, numbers = formula.rule, (formula.weight, formula.eps)
    new_ops = [
        composite("normalize", root, [x], copies[x], formula.apply, rule, numbers, axes=unchanged)
    ]
    for value, fill in _statistics(ops).items():
        copies[value] = search.new_value(value)._replace(fill=fill)
    for op in ops:
        if op.outputs[0] in copies:
            continue
        inputs = tuple(copies.get(value, value) for value in op.inputs)
        outputs = op.outputs if op is ops[-1] else tuple(map(search.new_value, op.outputs))
        new_ops.append(dataclasses.replace(op, inputs=inputs, outputs=outputs))
        copies.update(zip(op.outputs, host.folded(new_ops[-1]) or outputs, strict=True))
    return new_ops


def _around(search: Search, root: Op) -> list[Op] | None:
    """The rewritten operations of the normalisation that has this root, if there is one."""
    offset = with_fill(search.producer(search.before(root.inputs[0], _lays_out)), "add")
    if offset is None or not 0 < (eps := offset[1].fill or 0) < math.inf:
        return None
    variance, allowed = search.before(offset[0], _lays_out), [root]
    # Rounding can make a variance negative, so some frameworks clip it. The clip is idle if what
    # comes before it is a sum of squares, which the comparison with the formula shows.
    clip = search.producer(variance)
    if clip and (clipped := with_fill(clip, "max")) and clipped[1].fill == 0:
        variance, allowed = clipped[0], [root, clip]
    for x, guess in _candidates(search, variance, eps):
        for end in itertools.islice(_ends(search, root, x), _MOST_ENDS):
            if (ops := _between(search, x, end, allowed)) is None:
                continue
            program, _ = excerpt(ops, [x], [variance, end])
            for is_centred in (True, False):
                if formula := _verified(program, guess._replace(is_centred=is_centred)):
                    return _rewritten(search, ops, root, x, formula)
    return None


def rewrite(search: Search) -> dict[Value, list[Op]]:
    """For each value that ends a normalisation, the operations that compute it instead."""
    matches = (
        _around(search, op)
        for op in search.program.ops
        if is_root(op, 0.5, -0.5) and op.inputs[0] in search.moving
    )
    return {ops[-1].outputs[0]: ops for ops in matches if ops}
