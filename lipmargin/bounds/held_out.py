"""`test_bound`: an upper limit on the error from a test set."""

import dataclasses
import math

from lipmargin.bounds import binomial
from lipmargin.bounds.statistics import Missing, Statistics


@dataclasses.dataclass(frozen=True)
class HeldOutBound:
    """A bound on the probability of an error, from examples that had no part in making the model.

    Attributes:
        value: The bound.
        error_rate: The test error. With token logits, the mean of each example's share of errors.
        n: The number of test examples.
        chance: The error of guessing, `1 - 1 / classes`.
    """

    value: float
    error_rate: float
    n: int
    chance: float

    @property
    def vacuous(self) -> bool:
        """Whether it is no better than guessing."""
        return not self.value < self.chance

    def row(self) -> dict[str, float]:
        """Nothing: a row has the test error already."""
        return {}

    def details(self) -> dict[str, str]:
        """Its lines in the longer form of a report."""
        return {
            "test error": f"{self.error_rate:.4g}",
            "test examples": f"{self.n:,}",
        }


def held_out_bound(statistics: Statistics) -> HeldOutBound | Missing:
    """The binomial upper limit, or for token logits the kl limit over examples."""
    test, delta = statistics.test, statistics.delta
    if test is None:
        return Missing("No test set was given.")
    error_rate = test.example_error_rate
    if test.token_counts is None:
        value = binomial.binomial_upper_limit(int(test.is_error.sum()), test.n, delta)
    else:
        value = binomial.kl_upper_limit(error_rate, -math.log(delta) / test.n)
    return HeldOutBound(value, error_rate, test.n, chance=1 - 1 / statistics.classes)
