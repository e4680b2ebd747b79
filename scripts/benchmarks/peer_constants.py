"""Published upper bounds on the Lipschitz constant of a chain of matrices with ReLUs between them.

Each takes the `(in, out)` matrices in forward order, and works in float64.
"""

import functools
import math
from collections.abc import Sequence

import cvxpy as cp
import numpy as np

Matrices = Sequence[np.ndarray]


def _norm(matrix: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(matrix, float), 2))


def product(matrices: Matrices) -> float:
    """The product of the spectral norms."""
    return math.prod(map(_norm, matrices))


def eclipse_fast(matrices: Matrices) -> float:
    """Xu and Sivaranjani (2024): LipSDP's matrix is eliminated layer by layer, each with one
    multiplier in closed form."""
    pivot = np.eye(len(matrices[0]))
    for matrix in matrices:
        gram = matrix.T @ np.linalg.solve(pivot, matrix)
        largest = np.linalg.eigvalsh(gram)[-1]
        pivot = 2 / largest * np.eye(len(gram)) - gram / largest**2
    return math.sqrt(largest)


def liplt(matrices: Matrices) -> float:
    """Fazlyab, Entesari, Roy and Chellappa (2023): each ReLU is z / 2 + |z| / 2, and the paths
    through the two halves are summed by the triangle inequality."""
    constants = [1.0]
    for last in range(len(matrices)):
        paths = (
            constants[first]
            * _norm(functools.reduce(np.matmul, matrices[first : last + 1]))
            / 2 ** (last - max(first - 1, 0))
            for first in range(last + 1)
        )
        constants.append(sum(paths))
    return constants[-1]


def lipsdp(matrices: Matrices, seconds: float = 0, *, reduced: bool = True) -> float | None:
    """Fazlyab, Robey, Hassani, Morari and Pappas (2019), with one multiplier for each unit.

    Two exact changes help the solver: each layer is scaled to norm 1 and, if `reduced`, the input
    is cut down to the first layer's row space. None means that SCS did not finish in `seconds`.
    """
    layers = [np.asarray(matrix, float) / _norm(matrix) for matrix in matrices]
    if reduced:
        layers[0] = np.linalg.qr(layers[0], mode="r")
    sizes = [len(layer) for layer in layers]
    blocks = [[np.zeros((rows, columns)) for columns in sizes] for rows in sizes]
    squared = cp.Variable()
    blocks[0][0] = squared * np.eye(sizes[0])
    for i, layer in enumerate(layers[:-1], 1):
        multipliers = cp.diag(cp.Variable(sizes[i], nonneg=True))
        blocks[i - 1][i] = -layer @ multipliers
        blocks[i][i - 1] = blocks[i - 1][i].T
        blocks[i][i] = 2 * multipliers
    blocks[-1][-1] = blocks[-1][-1] - layers[-1] @ layers[-1].T
    problem = cp.Problem(cp.Minimize(squared), [cp.bmat(blocks) >> 0])
    problem.solve(solver=cp.SCS, time_limit_secs=seconds)
    return math.sqrt(squared.value) * product(matrices) if problem.status == cp.OPTIMAL else None
