"""Rewrites the groups of primitives that have a rule as a whole into single, named operations."""

import dataclasses
from collections.abc import Callable, Collection

import jax

from lipmargin.tracing import activations, grouping, normalization, softmax
from lipmargin.tracing.matching import Search, composite
from lipmargin.tracing.program import DeclaredCall, Op, Program, Value, operands_of
from lipmargin.tracing.records import Rule
from lipmargin.tracing.replay import Evaluation


def _declared(search: Search, call: DeclaredCall) -> Op:
    """A declared function as one operation, whose settings are all that is not an argument."""
    program, operands = search.program, {*call.arguments, *call.closure}
    ops = program.leading_to([call.output], operands.__contains__)
    pairs = zip(call.arguments, call.gains, strict=True)
    gains = [(value, gain) for value, gain in pairs if value in search.moving]
    arguments = [value for value, _ in gains]
    inputs = [*arguments, *(value for value in operands_of(ops) if value not in arguments)]

    def function(*arrays: jax.Array) -> jax.Array:
        return Evaluation(program, dict(zip(inputs, arrays, strict=True)))[call.output]

    # The constant does not speak of a value that reaches the function through its closure.
    rule = Rule(squares=True) if search.moving.isdisjoint(call.closure) else None
    settings = range(len(arguments), len(inputs))
    op = composite("declared", ops[-1], inputs, call.output, function, rule, settings=settings)
    return dataclasses.replace(op, settings={"gains": tuple(gain for _, gain in gains)})


def _declarations(search: Search) -> dict[Value, list[Op]]:
    """Of two nested declarations with the same result, the outer comes later and counts."""
    return {
        call.output: [_declared(search, call)]
        for call in search.program.declared
        if call.output in search.moving and call.output in search.program.producer
        if call.output not in (*call.arguments, *call.closure)
    }


_FINDERS: list[Callable[[Search], dict[Value, list[Op]]]] = [
    _declarations,
    normalization.rewrite,
    softmax.rewrite,
    activations.rewrite,
    grouping.rewrite,
]
"""Each returns, for some values, operations to run in place of the one that computes the value."""


def rewritten(program: Program, moving: Collection[Value], data: Collection[Value]) -> Program:
    """The program with its composites as single operations.

    Args:
        program: A program as it was traced.
        moving: The values from which the search starts: the continuous inputs, or embeddings.
        data: All the inputs that are not weights.
    """
    search = Search(program, program.downstream(moving), program.downstream(data))
    for finder in _FINDERS:
        if replacements := finder(search):
            program = program.with_ops(
                new for op in program.ops for new in _replaced(op, replacements)
            )
            search = Search(program, program.downstream(moving), program.downstream(data))
    return program


def _replaced(op: Op, replacements: dict[Value, list[Op]]) -> list[Op]:
    """An operation with several results stays for the others. The later producer counts."""
    if len(op.outputs) == 1:
        return replacements.get(op.outputs[0], [op])
    return [op, *(new for output in op.outputs for new in replacements.get(output, []))]
