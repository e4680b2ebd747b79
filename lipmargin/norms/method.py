"""The interface that every way to get a spectral norm has.

A method works on all the stacks that it is given at once, so that it can share what does not depend
on an operator's shape. That keeps the time to compile short for networks of many shapes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from lipmargin.numerics import scaling, stacks
from lipmargin.operators.protocol import Operator, OperatorWeights


class Interval(NamedTuple):
    """Two numbers that a true value lies between.

    Attributes:
        lower: At most the value.
        upper: At least the value, except with the probability `delta` of the call that gave it.

    >>> lower, upper = Interval(2.0, 2.002)
    """

    lower: jax.Array
    upper: jax.Array


class Estimate(NamedTuple):
    """What tracking gives for a stack.

    Attributes:
        norms: Estimates from below of the layers' norms, of shape `(layers,)`.
        vectors: What the next call starts from, of shape `(layers, Tracker.vector_size)`.
    """

    norms: jax.Array
    vectors: jax.Array


class Stack(NamedTuple):
    """Layers that share an operator.

    Attributes:
        operator: Their structure.
        weights: Their weights, with a leading axis for the layers.
    """

    operator: Operator
    weights: OperatorWeights

    @property
    def depth(self) -> int:
        """The number of layers."""
        return stacks.depth(self.weights)


class Request(NamedTuple):
    """What is asked of each layer's interval.

    Attributes:
        rtol: The interval is narrow enough once `upper <= (1 + rtol) * lower`.
        delta: The chance that the upper end may be too low.
        randomness: Two rows of Gaussian numbers, from `intervals.gaussians`.
    """

    rtol: float
    delta: float
    randomness: jax.Array

    def rtol_before_rounding(self, operator: Operator) -> float:
        """The part of `rtol` that is left once both ends are widened for rounding.

        If nothing is left, it is a width that float32 can still reach.
        """
        allowance = scaling.rounding_allowance(operator.terms)
        left = self.rtol - 2.01 * allowance * (1 + self.rtol)
        return max(left, min(self.rtol, allowance) / 4, 2e-6)


class Tracker(NamedTuple):
    """How a method follows norms through training, from one vector for each layer.

    Attributes:
        vector_size: The size of that vector, for an operator.
        start: `start(stacks)` gives each stack's first vectors.
        step: `step(stacks, vectors, steps)` gives each stack's `Estimate`.
    """

    vector_size: Callable[[Operator], int]
    start: Callable[[Sequence[Stack]], list[jax.Array]]
    step: Callable[[Sequence[Stack], Sequence[jax.Array], int], list[Estimate]]


class Method(NamedTuple):
    """One way to get spectral norms. `choice.METHODS` lists them all.

    Attributes:
        suits: Whether the method is a good one for an operator.
        intervals: `intervals(stacks, known, request)` gives each stack's `Interval`, before any
            allowance for rounding. `known` has what earlier methods found, at first 0 and infinity.
        tracker: How the monitor follows the operators that it suits.
        always_settles: If not, it may leave upper ends infinite, and the next method that suits the
            operator takes over. The method that settles a stack also gives the ends their gradient.
    """

    suits: Callable[[Operator], bool]
    intervals: Callable[[Sequence[Stack], Sequence[Interval], Request], list[Interval]]
    tracker: Tracker
    always_settles: bool = True
