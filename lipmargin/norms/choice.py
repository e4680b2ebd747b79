"""The one place that chooses how an operator's norm is found, for intervals and for estimates."""

from collections.abc import Sequence

from lipmargin.norms import certificate, closed_form, fourier, squaring
from lipmargin.norms.method import Method, Stack
from lipmargin.operators.linear import Linear
from lipmargin.operators.protocol import Operator, OperatorWeights

METHODS = (closed_form.METHOD, squaring.METHOD, fourier.METHOD, certificate.METHOD)
"""In order of preference. The last suits every operator."""


def methods_for(operator: Operator) -> list[Method]:
    """The methods that an operator goes through: those that suit it, until one always settles."""
    chosen = []
    for method in METHODS:
        if method.suits(operator):
            chosen.append(method)
            if method.always_settles:
                break
    return chosen


def smallest_stacks(
    operators: Sequence[Operator], weights: Sequence[OperatorWeights]
) -> list[Stack]:
    """For each operator and its stack of weights, the smallest stack that has the same norms."""
    stacks = []
    for operator, own in zip(operators, weights, strict=True):
        if isinstance(operator, Linear):
            smallest = operator.without_repetition()
            stacks.append(Stack(smallest, own.reshape(-1, *smallest.kernel_shape)))
        else:
            stacks.append(Stack(operator, own))
    return stacks
