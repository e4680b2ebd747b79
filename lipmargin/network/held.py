"""How large and how small a held value can be, such as a mask or a count of tokens."""

import math

import jax.numpy as jnp

from lipmargin.network.roles import Roles
from lipmargin.tracing.program import Value

_KEEP_WHOLE = ("add", "sub", "mul", "max", "min", "select_n", "reduce_sum")


def largest_entry(roles: Roles, value: Value) -> float:
    """A bound on the entries in absolute value, for every batch. Infinite if none is known."""
    if value.fill is not None:
        return abs(value.fill)
    if value.dtype == jnp.bool:
        return 1.0
    if (op := roles.program.producer.get(value)) is None:
        return math.inf
    if not (value.is_real or op.record.only_moves):  # Integers may be indices, or wrap around.
        return math.inf
    rule = op.record.rule
    if op.name == "mul":
        sizes = [largest_entry(roles, operand) for operand in op.inputs]
        return math.prod(sizes) if all(sizes) else 0.0
    if rule is None or callable(rule.gain):
        return math.inf
    if rule.max_entry < math.inf:
        return rule.max_entry
    sizes = [largest_entry(roles, operand) for operand in op.operands]
    gain = rule.gain if rule.entry_gain is None else rule.entry_gain
    return gain * (max(sizes) if rule.squares else sum(sizes)) + rule.at_zero


def _is_whole(roles: Roles, value: Value) -> bool:
    if not (value.is_real or value.is_complex):
        return True
    if value.fill is not None:
        return value.is_real and float(value.fill).is_integer()
    op = roles.program.producer.get(value)
    if op is None or not (op.record.only_moves or op.name in _KEEP_WHOLE):
        return False
    return all(_is_whole(roles, operand) for operand in op.operands)


def smallest_divisor(roles: Roles, value: Value) -> float:
    """A bound from below on the entries that are not zero, in absolute value. It may be 0."""
    if _is_whole(roles, value):
        return 1.0
    op = roles.program.producer.get(value)
    if op and op.record.only_moves and len(op.inputs) == 1:
        return smallest_divisor(roles, op.inputs[0])
    if op and op.name == "max":
        return max(0.0, *(operand.fill or 0.0 for operand in op.inputs))
    return 0.0
