"""Upper limits on an error rate, from the errors on independent examples (Langford 2005)."""

import scipy.special


def binomial_upper_limit(errors: int, n: int, delta: float) -> float:
    """The Clopper-Pearson limit: the highest rate that gives so few errors with chance `delta`.

    >>> round(binomial_upper_limit(0, 100, 0.01), 4)
    0.045
    """
    return 1.0 if errors == n else float(scipy.special.betainccinv(errors + 1, n - errors, delta))


def binary_kl(p: float, q: float) -> float:
    """The Kullback-Leibler divergence, in nats, of a coin with bias `p` from one with bias `q`."""
    return float(scipy.special.rel_entr(p, q) + scipy.special.rel_entr(1 - p, 1 - q))


def kl_upper_limit(share: float, nats_per_example: float) -> float:
    """The largest q with `binary_kl(share, q) <= nats_per_example`, rounded up.

    If `share` is the mean of n independent losses in [0, 1], their expectation is above this limit
    with probability at most `exp(-n * nats_per_example)` (Hoeffding 1963, theorem 1).

    >>> round(kl_upper_limit(0.1, 0.02), 4)
    0.1704
    """
    low, high = share, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        if binary_kl(share, middle) > nats_per_example:
            high = middle
        else:
            low = middle
    return high
