"""The leading terms of earlier bounds, for ReLU chains without biases, beside the paper's and ours.

They leave out 1/gamma and absolute constants, so they compare growth, and are not bounds as given.
"""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from lipmargin.bounds.covering import log_network_size
from lipmargin.network.graph import Network
from lipmargin.network.measurement import Measurement
from lipmargin.network.model import Weights
from lipmargin.numerics import scaling, stacks
from lipmargin.operators.linear import Linear


class DataNorms(NamedTuple):
    n: int
    frobenius: float
    longest: float
    """The largest l2 norm of one example."""
    largest: float
    """The largest entry, in absolute value."""


@functools.partial(jax.jit, static_argnums=0)
def _entrywise_norms(network: Network, weights: Weights) -> tuple[jax.Array, jax.Array]:
    def norms(operator: Linear, kernel: jax.Array) -> tuple:
        scale = scaling.unit_scale(kernel)
        return operator.frobenius_norm(kernel * scale) / scale, operator.max_row_sum(kernel)

    pairs = zip(network.stacks, network.kernels(weights), strict=True)
    found = [stacks.over(functools.partial(norms, operator), stack) for operator, stack in pairs]
    return network.in_layer_order(stacks.join(found))


def _relu_chain_terms(
    network: Network, weights: Weights, spectral: np.ndarray, data: DataNorms
) -> dict[str, float]:
    frobenius, row_sums = np.asarray(_entrywise_norms(network, weights), float)
    depth, width, root_n = len(spectral), network.width, math.sqrt(data.n)
    inputs = network.model.input.size // network.model.batch_size
    stable_ranks = np.sum(np.square(frobenius / np.where(spectral == 0, 1, spectral)))
    factors = {
        "Bartlett and Mendelson 2002": (
            *(2 * row_sums),
            data.largest * math.sqrt(math.log(2 * inputs)) / root_n,
        ),
        "Neyshabur, Tomioka and Srebro 2015": (*(2 * frobenius), data.longest / 2 / root_n),
        "Neyshabur, Bhojanapalli and Srebro 2018": (
            *spectral,
            depth * math.sqrt(width * math.log(depth * width) * stable_ranks),
            data.longest / root_n,
        ),
        "Golowich, Rakhlin and Shamir 2018": (
            *frobenius,
            (math.sqrt(2 * depth * math.log(2)) + 1) * data.frobenius / data.n,
        ),
    }
    return {work: float(np.log(product).sum()) for work, product in factors.items()}


def log_leading_terms(
    network: Network, weights: Weights, found: Measurement, log_sizes: np.ndarray, data: DataNorms
) -> dict[str, float]:
    """Natural logarithms, by work, for those that cover the network."""
    terms = {}
    if network.is_relu_chain:
        spectral = np.array([layer.spectral.upper for layer in found.layers.values()])
        terms = _relu_chain_terms(network, weights, spectral, data)
    if network.is_chain:
        log_data = np.log(data.frobenius / data.n)
        terms["Bartlett, Foster and Telgarsky 2017"] = float(found.log_complexity + log_data)
    return terms | {"lipmargin": float(log_network_size(log_sizes, 0) - math.log(data.n) / 2)}
