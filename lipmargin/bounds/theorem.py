"""lipmargin's bound and the paper's, each as its three terms at any gamma and n."""

import math
from typing import NamedTuple

import numpy as np

from lipmargin.bounds import covering, rademacher
from lipmargin.bounds.covering import Real
from lipmargin.bounds.rademacher import Terms
from lipmargin.classification import MARGIN_LIPSCHITZ
from lipmargin.network.graph import Network
from lipmargin.network.measurement import Totals
from lipmargin.numerics.log_space import log_norm, namespace

GRID_BITS = 31
"""Each norm, and gamma, is rounded up to one of the 2^31 float32 numbers that are not negative."""


class Cover(NamedTuple):
    """What lipmargin's theorem needs of a network and its inputs.

    Attributes:
        log_sizes: `ln(d_v S_v / sqrt(n))` for each layer and then each trained bias: the size of
            its cover, times its gain to the logits.
        union_bits: The theorem is a union over two to this power classes of networks.
        margin_lipschitz: The margin's Lipschitz constant in the logits.
    """

    log_sizes: Real
    union_bits: float
    margin_lipschitz: float = MARGIN_LIPSCHITZ


class Chain(NamedTuple):
    """What the paper's lemma needs of a chain of layers without biases, and of its inputs.

    Attributes:
        spectral: Upper ends of the layers' spectral norms, `(layers,)`.
        group: Their (2,1) norms, `(layers,)`.
        log_rho: ln of the product of the nonlinearities' constants.
        width: The most numbers that one example takes at any point.
        log_rms: `ln(||X|| / sqrt(n))`, at the first layer.
        loose_bits: The bits of all numbers that might have been learned, outside the layers.
    """

    spectral: np.ndarray
    group: np.ndarray
    log_rho: float
    width: int
    log_rms: float
    loose_bits: float = 0


def log_part_radii(totals: Totals, log_rms: Real) -> tuple[Real, Real]:
    """How far each layer, and each trained bias, can move the logits of a typical example.

    Args:
        totals: The network's measured norms and gains.
        log_rms: `ln(||X|| / sqrt(n))`.

    Returns:
        `ln(d_i b_i (u_i ||X|| / sqrt(n) + o_i))` for the layers, and `ln(d_j a_j)` for the biases.
    """
    gains, xp = totals.gains, namespace(totals.atom_norms, log_rms)
    log_inputs = xp.logaddexp(gains.before + log_rms, gains.offset)
    return totals.atom_norms + log_inputs + gains.after, gains.biases


def cover_of(
    network: Network,
    totals: Totals,
    log_rms: Real,
    loose_bits: float = 0,
    margin_lipschitz: float = MARGIN_LIPSCHITZ,
) -> Cover:
    """The `Cover` of a measured network.

    Args:
        network: The network.
        totals: Its measured norms and gains.
        log_rms: `ln(||X|| / sqrt(n))`.
        loose_bits: The bits of all numbers that might have been learned and that no layer or bias
            covers.
        margin_lipschitz: 1 for a single logit.
    """
    layer_radii, bias_radii = log_part_radii(totals, log_rms)
    atoms = [math.prod(layer.operator.kernel_shape) for layer in network.layers]
    layers = covering.log_maurey_size(layer_radii, atoms)
    biases = covering.log_ball_size(bias_radii, [bias.entries for bias in network.biases])
    # Two norms for each layer, one for each bias, and gamma.
    grid_numbers = 2 * len(network.layers) + len(network.biases) + 1
    log_sizes = namespace(layers, biases).concatenate([layers, biases])
    return Cover(log_sizes, GRID_BITS * grid_numbers + loose_bits, margin_lipschitz)


def our_terms(cover: Cover, delta: float, ramp_loss: Real, log_gamma: Real, log_n: Real) -> Terms:
    """The theorem of `docs/bound.md`.

    Args:
        cover: Of the network and its inputs.
        delta: The chance that the bound may fail.
        ramp_loss: The training set's mean ramp loss at gamma.
        log_gamma: ln gamma.
        log_n: ln of the number of examples. It broadcasts with the two before it.

    Returns:
        The three terms, whose sum bounds the probability of an error.
    """
    log_logits = covering.log_network_size(cover.log_sizes, 0) + log_n / 2
    log_losses = log_logits + math.log(cover.margin_lipschitz) - log_gamma
    log_inverse_delta = cover.union_bits * math.log(2) - math.log(delta)
    log_rademacher = rademacher.log_dudley(log_losses, log_n)
    return rademacher.error_terms(ramp_loss, log_rademacher, log_n, log_inverse_delta)


def estimate(
    network: Network,
    totals: Totals,
    *,
    ramp_loss: Real,
    gamma: Real,
    n: Real,
    data_norm: Real,
    delta: float,
    loose_bits: float = 0,
    margin_lipschitz: float = MARGIN_LIPSCHITZ,
) -> Real:
    """The theorem's value at one gamma, for the monitor's `bound_estimate`.

    The arguments are those of `cover_of` and `our_terms`, with `data_norm` for `||X||`.
    """
    xp = namespace(totals.atom_norms)
    log_n, log_gamma = xp.log(n), xp.log(xp.maximum(gamma, 0))
    cover = cover_of(network, totals, xp.log(data_norm) - log_n / 2, loose_bits, margin_lipschitz)
    return our_terms(cover, delta, ramp_loss, log_gamma, log_n).value


def log_paper_parts(chain: Chain) -> np.ndarray:
    """`ln((1/L + b_i) prod_{j != i} (1/L + s_j))` for each layer."""
    log_s, log_b = (np.log(1 / len(norms) + norms) for norms in (chain.spectral, chain.group))
    return log_b + log_s.sum() - log_s


def paper_terms(chain: Chain, delta: float, ramp_loss: Real, log_gamma: Real, log_n: Real) -> Terms:
    """Lemma A.9 of Bartlett, Foster and Telgarsky (2017), with the arguments of `our_terms`.

    Returns:
        The three terms. The lemma's 8/n is in `confidence`. It needs gamma <= n, and beyond that
        the complexity term is infinite.
    """
    depth, log_data = len(chain.spectral), chain.log_rms + log_n / 2
    log_complexity = (
        np.log(144 * log_n * math.log(2 * chain.width))
        - (log_gamma + log_n)
        + chain.log_rho
        + np.logaddexp(0, log_data)
        + log_norm(log_paper_parts(chain), 2 / 3)
    )
    log_inverse_delta = (
        (chain.loose_bits * math.log(2) - math.log(delta))
        + (math.log(2) + np.maximum(log_n - log_gamma, 0))
        + 2 * np.logaddexp(math.log(2), log_data)
        + 2 * np.log(2 + depth * np.concatenate([chain.group, chain.spectral])).sum()
    )
    confidence = rademacher.error_terms(ramp_loss, 0, log_n, log_inverse_delta).confidence
    log_complexity = np.where(log_gamma <= log_n, log_complexity, np.inf)
    return Terms(ramp_loss, log_complexity, confidence + 8 * np.exp(-log_n))
