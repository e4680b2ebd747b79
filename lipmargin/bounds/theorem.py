"""lipmargin's bound and the paper's, each as its three terms at any gamma and n."""

import math
from typing import Any, NamedTuple

import numpy as np

from lipmargin.bounds import covering, rademacher
from lipmargin.bounds.rademacher import Terms
from lipmargin.classification import MARGIN_LIPSCHITZ
from lipmargin.network.graph import Network
from lipmargin.network.measurement import Totals
from lipmargin.numerics.log_space import log_norm, namespace

LOG_GRID_POINTS = 31 * math.log(2)
"""Each norm, and gamma, is rounded up to one of the 2^31 float32 numbers that are not negative."""


def log_part_sizes(network: Network, totals: Totals, log_rms: Any) -> Any:
    """For each layer and then each trained bias: ln of its cover's size, times its gain to the
    logits, over sqrt(n). `log_rms` is ln(||X|| / sqrt(n))."""
    gains, xp = totals.gains, namespace(totals.atom_norms, log_rms)
    inputs = xp.logaddexp(gains.before + log_rms, gains.offset)
    atoms = [math.prod(layer.operator.kernel_shape) for layer in network.layers]
    layers = covering.log_maurey_size(totals.atom_norms + inputs, atoms) + gains.after
    biases = covering.log_ball_size(gains.biases, [bias.entries for bias in network.biases])
    return xp.concatenate([layers, biases])


def our_terms(
    network: Network, log_sizes: Any, delta: float, ramp_loss: Any, log_gamma: Any, log_n: Any
) -> Terms:
    """The theorem of `docs/bound.md`, from `log_part_sizes`."""
    log_logits = covering.log_network_size(log_sizes, 0) + log_n / 2
    log_losses = log_logits + math.log(MARGIN_LIPSCHITZ) - log_gamma
    rounded_numbers = 2 * len(network.layers) + len(network.biases) + 1
    log_inverse_delta = rounded_numbers * LOG_GRID_POINTS - math.log(delta)
    log_rademacher = rademacher.log_dudley(log_losses, log_n)
    return rademacher.error_terms(ramp_loss, log_rademacher, log_n, log_inverse_delta)


def estimate(
    network: Network,
    totals: Totals,
    *,
    ramp_loss: Any,
    gamma: Any,
    n: Any,
    data_norm: Any,
    delta: float,
    loose_bits: Any = 0,
) -> Any:
    """The theorem's value at one gamma, for the monitor's `bound_estimate`."""
    xp = namespace(totals.atom_norms)
    log_sizes = log_part_sizes(network, totals, xp.log(data_norm) - xp.log(n) / 2)
    log_gamma = xp.log(xp.maximum(gamma, 0))
    return our_terms(network, log_sizes, delta, ramp_loss, log_gamma, xp.log(n)).value


class Chain(NamedTuple):
    """What the paper's lemma needs of a network without biases."""

    spectral: np.ndarray
    group: np.ndarray
    log_rho: float
    """ln of the product of the nonlinearities' constants."""
    width: int
    log_rms: float
    """ln(||X|| / sqrt(n)), at the first layer."""


def log_paper_parts(chain: Chain) -> np.ndarray:
    """ln((1/L + b_i) prod_{j != i} (1/L + s_j)) for each layer."""
    log_s, log_b = (np.log(1 / len(norms) + norms) for norms in (chain.spectral, chain.group))
    return log_b + log_s.sum() - log_s


def paper_terms(chain: Chain, delta: float, ramp_loss: Any, log_gamma: Any, log_n: Any) -> Terms:
    """Lemma A.9 of Bartlett, Foster and Telgarsky, for gamma <= n. Its 8/n is in `confidence`."""
    depth, log_data = len(chain.spectral), chain.log_rms + log_n / 2
    log_complexity = (
        np.log(144 * log_n * math.log(2 * chain.width))
        - (log_gamma + log_n)
        + chain.log_rho
        + np.logaddexp(0, log_data)
        + log_norm(log_paper_parts(chain), 2 / 3)
    )
    log_inverse_delta = (
        -math.log(delta)
        + (math.log(2) + np.maximum(log_n - log_gamma, 0))
        + 2 * np.logaddexp(math.log(2), log_data)
        + 2 * np.log(2 + depth * np.concatenate([chain.group, chain.spectral])).sum()
    )
    confidence = rademacher.error_terms(ramp_loss, 0, log_n, log_inverse_delta).confidence
    log_complexity = np.where(log_gamma <= log_n, log_complexity, np.inf)
    return Terms(ramp_loss, log_complexity, confidence + 8 * np.exp(-log_n))
