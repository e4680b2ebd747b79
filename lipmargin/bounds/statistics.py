"""The plain numbers that the bounds are functions of. None of them refers to a model."""

import dataclasses
from typing import NamedTuple, Protocol

import numpy as np

from lipmargin.bounds.theorem import Chain, Cover


class Missing(NamedTuple):
    """Stands for a statistic or a bound that a model does not have.

    Attributes:
        reason: Why not, as a sentence for the report.
    """

    reason: str


class ErrorBound(Protocol):
    """An upper bound on the probability of an error: a frozen dataclass of JSON values."""

    @property
    def value(self) -> float:
        """The bound."""

    @property
    def vacuous(self) -> bool:
        """Whether it says nothing."""

    def row(self) -> dict[str, float]:
        """Its numbers besides `value` that belong in a log, by name."""

    def details(self) -> dict[str, str]:
        """Its lines in the longer form of a report, by label."""


class Margins(NamedTuple):
    """The margins of a data set.

    The tokens of one example are not independent. So the bounds count examples, and the loss of an
    example is the mean over its tokens.

    Attributes:
        values: One for each example, or for each token that is not padding, in order.
        token_counts: How many of the values each example has. None if each has one.
    """

    values: np.ndarray
    token_counts: np.ndarray | None = None

    @property
    def n(self) -> int:
        """The number of examples."""
        return len(self.values if self.token_counts is None else self.token_counts)

    @property
    def is_error(self) -> np.ndarray:
        """For each value, whether it is an error. A tie is one, and so is NaN."""
        return ~(self.values > 0)

    @property
    def error_rate(self) -> float:
        """The share of all values that are errors."""
        return float(np.mean(self.is_error))

    @property
    def example_error_rate(self) -> float:
        """The mean over the examples of each one's share of errors. The bounds are about this."""
        return min(float(self.weights.sum(where=self.is_error)) / self.n, 1.0)

    @property
    def weights(self) -> np.ndarray:
        """Each value's share of its example."""
        if self.token_counts is None:
            return np.broadcast_to(1.0, self.n)
        return np.repeat(1 / self.token_counts, self.token_counts)


class DataNorms(NamedTuple):
    """The sizes of the training inputs.

    Attributes:
        n: The number of examples.
        frobenius: `||X||`, the l2 norm of all of them together.
        longest: The largest l2 norm of one example.
        largest: The largest entry, in absolute value.
    """

    n: int
    frobenius: float
    longest: float
    largest: float


@dataclasses.dataclass(frozen=True)
class Statistics:
    """What `analyze` has measured of a model and its data.

    Attributes:
        train: The margins of the training set.
        test: Those of the test set, if there is one.
        classes: The number of classes.
        data: The sizes of the training inputs.
        log_lipschitz: ln of the Lipschitz constant that the layers' norms give.
        log_complexity: ln R_A.
        names: Of the layers, and then of the trained biases.
        cover: What lipmargin's theorem needs of the network.
        chain: What the paper's lemma needs of it.
        rounding: The outcome of the search for a rounded network, which reads the data itself.
        delta: The chance that a bound may fail.
        sample_delta: What the layers' intervals leave of `delta`.
    """

    train: Margins
    test: Margins | None
    classes: int
    data: DataNorms
    log_lipschitz: float
    log_complexity: float
    names: list[str]
    cover: Cover | Missing
    chain: Chain | Missing
    rounding: ErrorBound | Missing
    delta: float
    sample_delta: float
