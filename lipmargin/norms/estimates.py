"""Estimates from below of norms that change a little at a time, each by the method that suits it.

Each function takes operators with their stacks of weights, as `intervals.of_stacks` does.
"""

from collections import defaultdict
from collections.abc import Sequence

import jax

from lipmargin.norms import choice
from lipmargin.norms.method import Estimate, Stack, Tracker
from lipmargin.operators.protocol import Operator, OperatorWeights


def vector_shapes(
    operators: Sequence[Operator], weights: Sequence[OperatorWeights]
) -> list[tuple[int, int]]:
    """The shape of each stack's vectors."""
    stacks = choice.smallest_stacks(operators, weights)
    return [(stack.depth, _tracker(stack).vector_size(stack.operator)) for stack in stacks]


def start(operators: Sequence[Operator], weights: Sequence[OperatorWeights]) -> list[jax.Array]:
    """Each stack's first vectors, for `step`."""
    stacks = choice.smallest_stacks(operators, weights)
    vectors: dict[int, jax.Array] = {}
    for tracker, chosen in _by_tracker(stacks).items():
        vectors.update(zip(chosen, tracker.start([stacks[i] for i in chosen]), strict=True))
    return [vectors[i] for i in range(len(stacks))]


def step(
    operators: Sequence[Operator],
    weights: Sequence[OperatorWeights],
    vectors: Sequence[jax.Array],
    steps: int,
) -> list[Estimate]:
    """Each stack's norms and next vectors.

    Args:
        operators: One for each stack.
        weights: For each operator, its layers' weights along a leading axis.
        vectors: From `start`, or from an earlier call on similar weights.
        steps: How many times each operator and its adjoint may be applied.

    Returns:
        An `Estimate` for each stack. The gradients of its norms hold the vectors fixed.
    """
    stacks = choice.smallest_stacks(operators, weights)
    estimates: dict[int, Estimate] = {}
    for tracker, chosen in _by_tracker(stacks).items():
        results = tracker.step([stacks[i] for i in chosen], [vectors[i] for i in chosen], steps)
        estimates.update(zip(chosen, results, strict=True))
    return [estimates[i] for i in range(len(stacks))]


def _tracker(stack: Stack) -> Tracker:
    return choice.methods_for(stack.operator)[0].tracker


def _by_tracker(stacks: Sequence[Stack]) -> dict[Tracker, list[int]]:
    places = defaultdict(list)
    for place, stack in enumerate(stacks):
        places[_tracker(stack)].append(place)
    return places
