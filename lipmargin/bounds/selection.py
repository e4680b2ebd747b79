"""Chooses gamma for a bound, and says how far from useful the bound is."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from lipmargin.bounds.rademacher import Terms

_CANDIDATES = 200
_LARGEST_LOG_N = 1e6


@dataclasses.dataclass(frozen=True)
class Bound:
    """`value` bounds the probability of an error on a fresh example. It is not clipped at 1."""

    gamma: float
    ramp_loss: float
    log_complexity_term: float
    confidence_term: float
    log_samples_needed: float
    shares: dict[str, float]
    """How much of the complexity term's sum is due to each layer and bias."""

    @property
    def complexity_term(self) -> float:
        return _exp(self.log_complexity_term)

    @property
    def value(self) -> float:
        return self.ramp_loss + self.complexity_term + self.confidence_term

    @property
    def vacuous(self) -> bool:
        return not self.value < 1

    @property
    def samples_needed(self) -> float:
        """The n at which it would be 1, were the norms, margins and `||X||^2 / n` to stay."""
        return _exp(self.log_samples_needed)


@np.errstate(over="ignore")
def _exp(log: float) -> float:
    return float(np.exp(log))


def _candidates(ordered: np.ndarray) -> np.ndarray:
    """Float32 values of gamma. One above all margins would gain less than it costs."""
    positive = ordered[(ordered > 0) & (ordered < np.inf)]
    if not positive.size:
        return np.ones(1)
    quantiles = positive[np.linspace(0, positive.size - 1, _CANDIDATES).astype(int)]
    between = np.geomspace(positive[0], positive[-1], _CANDIDATES)
    return np.unique(np.concatenate([quantiles, between]).astype(np.float32)).astype(float)


def _mean_ramp_losses(ordered: np.ndarray, gammas: np.ndarray) -> np.ndarray:
    below = np.searchsorted(ordered, gammas)
    sums = np.concatenate([[0], np.cumsum(np.maximum(ordered, 0))])
    return (below - sums[below] / gammas) / ordered.size


def _log_samples_needed(value_at: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """Bisects ln n. Both bounds are above 1 for n = 8, and fall from there."""
    low, high = np.full(count, math.log(8)), np.full(count, _LARGEST_LOG_N)
    for _ in range(32):
        middle = np.sqrt(low * high)
        enough = value_at(middle) <= 1
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return np.where(high < _LARGEST_LOG_N, high, np.inf)


@np.errstate(all="ignore")
def at_best_gamma(terms: Callable[..., Terms], margins: np.ndarray, shares: dict) -> Bound:
    """The lowest value, if one is below 1, and else the value that needs the fewest samples.

    Minimising a vacuous value would send gamma to infinity, and give about 1 for any network.

    Args:
      terms: A bound as a function of the ramp loss, ln gamma and ln n.
      margins: Of the training set.
      shares: Kept in the result.
    """
    ordered = np.sort(margins.astype(float))
    gammas = _candidates(ordered)
    losses, log_gammas = _mean_ramp_losses(ordered, gammas), np.log(gammas)
    losses = losses + np.nan if np.isnan(ordered[-1]) else losses
    now = terms(losses, log_gammas, np.full(gammas.size, math.log(margins.size)))
    needed = _log_samples_needed(lambda log_n: terms(losses, log_gammas, log_n).value, gammas.size)
    needed[losses >= 1] = np.inf
    best = np.argmin(now.value if now.value.min() < 1 else needed)
    return Bound(
        gamma=float(gammas[best]),
        ramp_loss=float(losses[best]),
        log_complexity_term=float(now.log_complexity[best]),
        confidence_term=float(now.confidence[best]),
        log_samples_needed=float(needed[best]),
        shares=shares,
    )
