"""Step 3 of the proof: from a cover to a Rademacher complexity, and from that to the error."""

import math
from typing import NamedTuple

from lipmargin.bounds.covering import Real
from lipmargin.numerics.log_space import namespace


class Terms(NamedTuple):
    """The three parts of a bound on the error.

    Attributes:
        ramp_loss: The training set's mean ramp loss.
        log_complexity: ln of twice the Rademacher complexity's bound.
        confidence: What the chance of failure costs.
    """

    ramp_loss: Real
    log_complexity: Real
    confidence: Real

    @property
    def value(self) -> Real:
        """Their sum, which is the bound."""
        return self.ramp_loss + namespace(*self).exp(self.log_complexity) + self.confidence


def log_dudley(log_size: Real, log_n: Real) -> Real:
    """Dudley's bound on the empirical Rademacher complexity of functions into [0, 1] (lemma 5).

    Args:
        log_size: ln(size), where the functions' values on the sample have
            `ln N(eps) <= (size / eps)^2`.
        log_n: ln of the number of examples.

    Returns:
        ln of the integral at its best lower limit, `(12 size / n) (1 + max(0, ln(n / (3 size))))`.

    >>> round(math.exp(log_dudley(math.log(100), math.log(300))), 3)
    4.0
    """
    xp = namespace(log_size, log_n)
    # The upper limit keeps a size of zero from giving infinity minus infinity.
    excess = xp.clip(log_n - math.log(3) - log_size, 0, 1e30)
    return math.log(12) + log_size - log_n + xp.log1p(excess)


def error_terms(
    ramp_loss: Real, log_rademacher: Real, log_n: Real, log_inverse_delta: Real
) -> Terms:
    """`error <= ramp loss + 2 Rad + 3 sqrt(ln(1/delta) / (2n))`, for a fixed class (lemma 6).

    Args:
        ramp_loss: The training set's mean ramp loss.
        log_rademacher: ln of a bound on the class's empirical Rademacher complexity.
        log_n: ln of the number of examples.
        log_inverse_delta: ln(1/delta), where delta is the chance that the bound fails.

    Returns:
        The three terms.

    >>> round(float(error_terms(0.1, math.log(0.05), math.log(800), 4.0).value), 3)
    0.35
    """
    xp = namespace(log_n, log_inverse_delta)
    confidence = 3 * xp.sqrt(log_inverse_delta / 2) * xp.exp(-log_n / 2)
    return Terms(ramp_loss, math.log(2) + log_rademacher, confidence)


def rademacher_lower_bound(spectral_product: float, data_norm: float, n: int) -> float:
    """A lower bound on the Rademacher complexity of ReLU networks with one output.

    With two units or more in each hidden layer, such networks compute every linear function whose
    norm is at most half the product of their spectral norms.

    Args:
        spectral_product: The most that the product of the layers' spectral norms may be.
        data_norm: The Frobenius norm of the inputs.
        n: The number of examples.

    Returns:
        `spectral_product * data_norm / (2 sqrt(2) n)`.

    >>> round(rademacher_lower_bound(2.0, 10.0, 100), 4)
    0.0707
    """
    return spectral_product * data_norm / (2 * math.sqrt(2) * n)
