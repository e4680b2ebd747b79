"""`bound` and `paper_bound`: each theorem at its best gamma, and how far from useful it is."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from lipmargin import classification
from lipmargin.bounds import covering, theorem
from lipmargin.bounds.rademacher import Terms
from lipmargin.bounds.statistics import Margins, Missing, Statistics
from lipmargin.tables import from_log

_CANDIDATES = 200
_LARGEST_LOG_N = 1e6


@dataclasses.dataclass(frozen=True)
class Bound:
    """A covering bound on the probability of an error on a fresh example.

    Attributes:
        gamma: The margin at which the theorem is applied.
        ramp_loss: The training set's mean ramp loss at `gamma`.
        log_complexity_term: ln of `complexity_term`.
        confidence_term: What `delta` and the union over norms and loose numbers cost.
        log_samples_needed: ln of `samples_needed`.
        shares: How much of the complexity term's sum is due to each layer and bias.
        log_factors: ln of three factors of the complexity term, by label: Lipschitz over gamma,
            the data term and the correction.
    """

    gamma: float
    ramp_loss: float
    log_complexity_term: float
    confidence_term: float
    log_samples_needed: float
    shares: dict[str, float]
    log_factors: dict[str, float]

    @property
    def complexity_term(self) -> float:
        """Twice the bound on the Rademacher complexity."""
        return _exp(self.log_complexity_term)

    @property
    def value(self) -> float:
        """The bound: the sum of the ramp loss and the two terms. It is not clipped at 1."""
        return self.ramp_loss + self.complexity_term + self.confidence_term

    @property
    def vacuous(self) -> bool:
        """Whether it is not below 1."""
        return not self.value < 1

    @property
    def samples_needed(self) -> float:
        """The n at which it would be 1, were the norms, margins and `||X||^2 / n` to stay."""
        return _exp(self.log_samples_needed)

    def row(self) -> dict[str, float]:
        """Its numbers for a log, besides `value`."""
        return {"gamma": self.gamma, "samples_needed": self.samples_needed}

    def details(self) -> dict[str, str]:
        """Its lines in the longer form of a report."""
        complexity = from_log(self.log_complexity_term)
        rest = self.log_complexity_term - sum(self.log_factors.values())
        factors = self.log_factors | {"constants and logarithms": rest}
        lines = {
            "value": complexity if self.value == math.inf else f"{self.value:.4g}",
            "gamma": f"{self.gamma:.4g}",
            "ramp loss": f"{self.ramp_loss:.4g}",
            "confidence term": f"{self.confidence_term:.4g}",
            "complexity term, the product of": complexity,
            **{f"  {label}": from_log(log) for label, log in factors.items()},
        }
        if self.shares:
            largest = max(self.shares, key=self.shares.__getitem__)
            lines["largest share of it"] = f"{largest} ({self.shares[largest]:.0%})"
        return lines | {"samples needed to reach 1": from_log(self.log_samples_needed)}


@np.errstate(over="ignore")
def _exp(log: float) -> float:
    return float(np.exp(log))


def our_bound(statistics: Statistics) -> Bound | Missing:
    """The theorem of `docs/bound.md`."""
    cover = statistics.cover
    if isinstance(cover, Missing):
        return cover
    terms = functools.partial(theorem.our_terms, cover, statistics.sample_delta)
    return _at_best_gamma(terms, statistics, np.asarray(cover.log_sizes))


def paper_bound(statistics: Statistics) -> Bound | Missing:
    """Lemma A.9 of Bartlett, Foster and Telgarsky (2017)."""
    chain = statistics.chain
    if isinstance(chain, Missing):
        return chain
    if statistics.train.token_counts is not None:
        return Missing("The paper's lemma covers one prediction for each example, not tokens.")
    if statistics.train.n < 2:
        return Missing("The paper's lemma needs two examples or more.")
    terms = functools.partial(theorem.paper_terms, chain, statistics.sample_delta)
    return _at_best_gamma(terms, statistics, theorem.log_paper_parts(chain))


def log_factors(
    log_lipschitz: float, log_complexity: float, gamma: float, n: int, data_norm: float
) -> dict[str, float]:
    """`Bound.log_factors`. Their sum is `ln(R_A ||X|| / (gamma n))`."""
    return {
        "Lipschitz / gamma": log_lipschitz - math.log(gamma),
        "data term ||X|| / n": float(classification.log_normalizer(0.0, n, data_norm)),
        "correction R_A / Lipschitz": log_complexity - log_lipschitz,
    }


@np.errstate(all="ignore")
def _at_best_gamma(
    terms: Callable[..., Terms], statistics: Statistics, log_parts: np.ndarray
) -> Bound:
    """The lowest value, if one is below 1, and else the value that needs the fewest samples.

    Minimising a vacuous value would send gamma to infinity, and give about 1 for any network.

    Args:
        terms: A bound as a function of the ramp loss, ln gamma and ln n.
        statistics: Of the model and its data.
        log_parts: ln of each layer's and bias's part in the complexity term.
    """
    n = statistics.train.n
    gammas, losses = _ramp_losses(statistics.train)
    log_gammas = np.log(gammas)
    now = terms(losses, log_gammas, np.full(gammas.size, math.log(n)))
    needed = _log_samples_needed(lambda log_n: terms(losses, log_gammas, log_n).value, gammas.size)
    needed[losses >= 1] = np.inf
    best = np.argmin(now.value if np.min(now.value) < 1 else needed)
    gamma = float(gammas[best])
    return Bound(
        gamma=gamma,
        ramp_loss=float(losses[best]),
        log_complexity_term=float(np.asarray(now.log_complexity)[best]),
        confidence_term=float(np.asarray(now.confidence)[best]),
        log_samples_needed=float(needed[best]),
        shares=_shares(statistics.names, log_parts),
        log_factors=log_factors(
            statistics.log_lipschitz, statistics.log_complexity, gamma, n, statistics.data.frobenius
        ),
    )


def _ramp_losses(margins: Margins) -> tuple[np.ndarray, np.ndarray]:
    """The values of gamma to try, and the mean ramp loss at each."""
    gammas, weights = _candidates(margins.values), margins.weights
    if np.isnan(margins.values).any():
        return gammas, np.full(gammas.size, np.nan)
    # A margin goes into the bin of the first gamma above it, and has a loss from that gamma on.
    counts, sums = np.zeros((2, gammas.size + 1))
    for block in classification.blocks(len(weights)):
        values = np.maximum(margins.values[block], 0)
        bins = np.searchsorted(gammas, values, side="right")
        counts += np.bincount(bins, weights[block], len(counts))
        sums += np.bincount(bins, weights[block] * values, len(sums))
    return gammas, (np.cumsum(counts[:-1]) - np.cumsum(sums[:-1]) / gammas) / margins.n


def _candidates(margins: np.ndarray) -> np.ndarray:
    """Float32 values of gamma. One above all margins would gain less than it costs."""
    positive = margins[(margins > 0) & (margins < np.inf)]
    positive.sort()
    if not positive.size:
        return np.ones(1)
    quantiles = positive[np.linspace(0, positive.size - 1, _CANDIDATES).astype(int)]
    between = np.geomspace(float(positive[0]), float(positive[-1]), _CANDIDATES)
    return np.unique(np.concatenate([quantiles, between]).astype(np.float32)).astype(float)


def _log_samples_needed(value_at: Callable[[np.ndarray], covering.Real], count: int) -> np.ndarray:
    """Bisects ln n. Both bounds are above 1 for n = 8, and fall from there."""
    low, high = np.full(count, math.log(8)), np.full(count, _LARGEST_LOG_N)
    for _ in range(32):
        middle = np.sqrt(low * high)
        enough = value_at(middle) <= 1
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return np.where(high < _LARGEST_LOG_N, high, np.inf)


def _shares(names: list[str], log_parts: np.ndarray) -> dict[str, float]:
    """A bias that is used twice has two parts under one name, and they are added."""
    shares: dict[str, float] = {}
    for name, share in zip(names, covering.shares_of_eps(log_parts, 0).tolist(), strict=True):
        shares[name] = shares.get(name, 0.0) + share
    return shares
