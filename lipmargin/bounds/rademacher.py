"""Step 3 of the proof: from a cover to a Rademacher complexity, and from that to the error."""

import math
from typing import Any, NamedTuple

from lipmargin.numerics.log_space import namespace


class Terms(NamedTuple):
    """The three parts of a bound on the error."""

    ramp_loss: Any
    log_complexity: Any
    confidence: Any

    @property
    def value(self) -> Any:
        return self.ramp_loss + namespace(*self).exp(self.log_complexity) + self.confidence


def log_dudley(log_size: Any, log_n: Any) -> Any:
    """ln of Dudley's bound on the empirical Rademacher complexity of functions into [0, 1].

    If `ln N(eps) <= (size / eps)^2` on n points, the integral at its best lower limit is
    `(12 size / n) (1 + max(0, ln(n / (3 size))))`.
    """
    xp = namespace(log_size, log_n)
    excess = xp.clip(log_n - math.log(3) - log_size, 0, 1e30)
    return math.log(12) + log_size - log_n + xp.log1p(excess)


def error_terms(ramp_loss: Any, log_rademacher: Any, log_n: Any, log_inverse_delta: Any) -> Terms:
    """`error <= ramp loss + 2 Rad + 3 sqrt(ln(1/delta) / (2n))`, for a class fixed beforehand."""
    xp = namespace(log_n, log_inverse_delta)
    confidence = 3 * xp.sqrt(log_inverse_delta / 2) * xp.exp(-log_n / 2)
    return Terms(ramp_loss, math.log(2) + log_rademacher, confidence)


def rademacher_lower_bound(spectral_product: float, data_norm: float, n: int) -> float:
    """For ReLU networks with one output, and spectral norms whose product is at most this.

    With two units or more in each hidden layer, they hold each linear function of half that norm.
    """
    return spectral_product * data_norm / (2 * math.sqrt(2) * n)
