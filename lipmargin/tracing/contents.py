"""What a program holds besides its structure and its operands. Any of it might have been fitted."""

import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend import core

from lipmargin.tracing.program import Op, Program, Value

_FOREIGN_CODE = {"pure_callback", "io_callback", "buffer_callback", "ffi_call"}


def _jaxprs(settings: object) -> Iterator[core.ClosedJaxpr | core.Jaxpr]:
    """The jaxprs among an operation's settings, such as a loop's body, and all that they hold."""
    for setting in jax.tree.leaves(settings):
        if hasattr(setting, "eqns"):
            yield setting
            for eqn in setting.eqns:
                yield from _jaxprs(eqn.params)


def primitive_names(settings: object) -> set[str]:
    """The primitives in a jaxpr, or in all those among an operation's settings, at any depth."""
    return {eqn.primitive.name for body in _jaxprs(settings) for eqn in body.eqns}


def _inner_constants(op: Op) -> Iterator[np.ndarray | jax.Array]:
    for closed in _jaxprs(dict(op.settings)):
        jaxpr = getattr(closed, "jaxpr", closed)
        read = (*(var for eqn in jaxpr.eqns for var in eqn.invars), *jaxpr.outvars)
        yield from (np.asarray(var.val) for var in read if isinstance(var, core.Literal))
        yield from getattr(closed, "consts", ())


def numbers(rewritten: Program, traced: Program) -> Iterator[Value]:
    """The single numbers in a program, as fills, with those inside composites and loops.

    The zeros of ReLUs and of padding are part of the architecture, and are left out.

    Args:
        rewritten: The program with its composites, which take in the numbers that define them.
        traced: The program before that, in which the loops of declared functions still show.
    """
    for op in rewritten.ops:
        for value in op.inputs:
            if value.fill is not None and not (value.fill == 0 and op.name in ("max", "pad")):
                yield value
        yield from (Value(-1, (), np.dtype(float), number) for number in op.numbers)
    for op in traced.ops:
        for constant in _inner_constants(op):
            if isinstance(constant, np.ndarray) and not constant.shape:
                yield Value(-1, (), constant.dtype, constant.item())


def hidden_bits(traced: Program) -> float:
    """The bits of the arrays that only the body of a loop or a branch closes over.

    Code outside JAX, such as a callback, can hold any amount. Then the result is infinite.
    """
    bits = 0
    for op in traced.ops:
        if _FOREIGN_CODE & {op.name, *primitive_names(dict(op.settings))}:
            return math.inf
        arrays = (x for x in _inner_constants(op) if x.shape or not isinstance(x, np.ndarray))
        bits += sum(8 * array.dtype.itemsize * array.size for array in arrays)
    return bits
