"""The leading terms of earlier bounds, beside the paper's and lipmargin's.

Every one leaves out 1/gamma, absolute constants and logarithmic factors. So they compare growth,
and are not bounds as they stand. Each function returns natural logarithms, by work.
"""

import math
from typing import NamedTuple

import numpy as np

from lipmargin import classification
from lipmargin.bounds import covering
from lipmargin.bounds.statistics import DataNorms


class ReluChain(NamedTuple):
    """The norms of a chain of layers with ReLUs between them, and no biases.

    Attributes:
        spectral: Each layer's spectral norm, `(layers,)`.
        frobenius: Each layer's Frobenius norm.
        row_sums: For each layer, the largest l1 norm of one unit's incoming weights.
        width: The largest width, the input included.
    """

    spectral: np.ndarray
    frobenius: np.ndarray
    row_sums: np.ndarray
    width: int


def relu_chain_terms(chain: ReluChain, data: DataNorms) -> dict[str, float]:
    """The four works that cover only ReLU chains."""
    spectral, frobenius, row_sums, width = chain
    depth, root_n = len(spectral), math.sqrt(data.n)
    stable_ranks = np.sum(np.square(frobenius / np.where(spectral == 0, 1, spectral)))
    factors = {
        "Bartlett and Mendelson 2002": (*(2 * row_sums), data.largest / root_n),
        "Neyshabur, Tomioka and Srebro 2015": (*(2 * frobenius), data.longest / 2 / root_n),
        "Neyshabur, Bhojanapalli and Srebro 2018": (
            *spectral,
            depth * math.sqrt(width * stable_ranks),
            data.longest / root_n,
        ),
        "Golowich, Rakhlin and Shamir 2018": (
            *frobenius,
            (math.sqrt(2 * depth * math.log(2)) + 1) * data.frobenius / data.n,
        ),
    }
    return {work: float(np.log(product).sum()) for work, product in factors.items()}


def paper_term(log_complexity: float, data: DataNorms) -> dict[str, float]:
    """`R_A ||X|| / n`, for any chain without biases."""
    log_term = classification.log_normalizer(log_complexity, data.n, data.frobenius)
    return {"Bartlett, Foster and Telgarsky 2017": float(log_term)}


def our_term(log_radii: np.ndarray, data: DataNorms) -> dict[str, float]:
    """lipmargin's term, which on a chain of dense layers is the paper's.

    Args:
        log_radii: ln of each part's `d_v S_v / sqrt(n)`, without the logarithm in `S_v`.
        data: The sizes of the training inputs.
    """
    return {"lipmargin": float(covering.log_network_size(log_radii, 0) - math.log(data.n) / 2)}
