"""Steps 1 and 2 of the proof: covers of one layer's outputs, and of a whole network's.

Each bound has the form `ln N(eps) <= (size / eps)^2`. The `log_*_size` functions return ln(size).
"""

import math
from typing import TypeAlias

import jax
import numpy as np
from numpy.typing import ArrayLike

from lipmargin.numerics.log_space import log_norm, namespace

Real: TypeAlias = float | np.ndarray | jax.Array
"""A number or an array of them. The formulas compute in JAX if they are given a JAX array."""


def log_maurey_size(log_radius: Real, atoms: ArrayLike) -> Real:
    """The size of a cover of a convex hull, by Maurey's argument (lemma 1).

    Args:
        log_radius: ln of the length of the longest vector.
        atoms: The hull is that of so many vectors and of their negatives.

    Returns:
        `ln(radius * sqrt(ln(2 * atoms)))`.

    >>> round(math.exp(log_maurey_size(0.0, 27)), 2)
    2.0
    """
    return log_radius + np.log(np.log(2.0 * np.asarray(atoms))) / 2


def log_ball_size(log_radius: Real, dimension: ArrayLike) -> Real:
    """The size of a cover of a Euclidean ball, by its volume (lemma 3).

    Args:
        log_radius: ln of the ball's radius.
        dimension: Of the ball.

    Returns:
        `ln(radius * sqrt(dimension * ln 3))`.

    >>> round(math.exp(log_ball_size(0.0, 4)), 2)
    2.1
    """
    return log_radius + np.log(math.log(3) * np.asarray(dimension, float)) / 2


def matrix_covering(a: float, b: float, eps: float, d: int, m: int, r: float = math.inf) -> float:
    """The paper's matrix covering lemma, for the set `{X A : A is (d, m), ||A||_{q,s} <= a}`.

    Here p <= 2, and (p, q) and (r, s) are conjugate. The paper rounds `a^2 b^2 m^(2/r) / eps^2` up,
    which `maurey_sparsify` shows to be unnecessary.

    Args:
        a: A bound on the matrices' (q, s) norm.
        b: A bound on the inputs' entrywise norm `||X||_p`.
        eps: The cover's radius.
        d: The number of inputs to a matrix.
        m: The number of its outputs.
        r: The exponent conjugate to s. The default gives the (2,1) norm for p = 2.

    Returns:
        A bound on ln N(eps).

    >>> round(matrix_covering(a=2, b=1, eps=1, d=9, m=3), 1)
    16.0
    """
    with np.errstate(divide="ignore"):
        return float(np.exp(2 * log_maurey_size(np.log(a * b * m ** (1 / r)), d * m)) / eps**2)


def maurey_sparsify(
    matrix: ArrayLike, inputs: ArrayLike, eps: float, *, radius: float | None = None, seed: int = 0
) -> np.ndarray:
    """The element of Maurey's cover for one matrix A.

    `X A'` is the sum of `k <= (radius / eps)^2` signed atoms, divided by k + 1. An atom is one
    column of X, scaled to length `radius` and put in one output.

    Args:
        matrix: A, of shape `(d, m)`.
        inputs: X, of shape `(n, d)`.
        eps: The cover's radius.
        radius: For a class of matrices, `a b m^(1/r)`. By default, the least that serves A.
        seed: For drawing the atoms.

    Returns:
        A sparse A', of shape `(d, m)`, with `||X A - X A'|| <= eps`.

    Raises:
        ValueError: If `eps` is not positive, or `radius` is infinite or too small for A.

    >>> sparse = maurey_sparsify(np.ones((4, 4)), np.eye(4), eps=8.0)
    >>> bool(np.count_nonzero(sparse) <= 3)
    True
    """
    matrix, inputs = np.asarray(matrix, float), np.asarray(inputs, float)
    lengths = np.linalg.norm(inputs, axis=0)[:, None]
    weights = (matrix * lengths).ravel()
    least = np.abs(weights).sum()
    radius = least if radius is None else radius
    if not (eps > 0 and least * (1 - 1e-9) <= radius < math.inf):
        raise ValueError(f"Needs eps > 0 and a finite radius of {least} or more: {eps}, {radius}.")
    if radius <= eps:
        return np.zeros_like(matrix)
    samples = math.ceil((radius / eps) ** 2) - 1
    chances = np.maximum(np.stack([weights, -weights]), 0) / radius
    chances[:, 0] += max(1 - chances.sum(), 0) / 2  # An atom and its negative cancel on average.
    step = radius / (samples + 1) / np.where(lengths > 0, lengths, np.inf)
    rng = np.random.default_rng(seed)
    while True:  # The squared distance is at most eps^2 on average, so some draw is that close.
        counts = rng.multinomial(samples, chances.ravel() / chances.sum()).reshape(2, *matrix.shape)
        sparse = (counts[0] - counts[1]) * step
        if np.linalg.norm(inputs @ (matrix - sparse)) <= eps * (1 + 1e-12):
            return sparse


def log_network_size(log_sizes: Real, log_gains_after: Real) -> Real:
    """The size of a cover of a network's logits (lemma 4).

    Args:
        log_sizes: ln of the size of each layer's and bias's own cover, `(parts,)`.
        log_gains_after: ln of the gain from each part's output to the logits.

    Returns:
        `ln((sum (size * gain)^(2/3))^(3/2))`.

    >>> round(math.exp(log_network_size(np.zeros(4), 0.0)), 3)
    8.0
    """
    xp = namespace(log_sizes, log_gains_after)
    return log_norm(xp.add(log_sizes, log_gains_after), 2 / 3)


def shares_of_eps(log_sizes: Real, log_gains_after: Real) -> np.ndarray | jax.Array:
    """The shares of the error at the logits that make the network's cover smallest.

    Args:
        log_sizes: As in `log_network_size`.
        log_gains_after: As in `log_network_size`.

    Returns:
        Shares that sum to 1, `(parts,)`. Each part is covered at radius `share * eps / gain`.

    >>> shares_of_eps(np.log([1.0, 8.0]), 0.0).round(3).tolist()
    [0.2, 0.8]
    """
    total = log_network_size(log_sizes, log_gains_after)
    return namespace(total).exp((log_sizes + log_gains_after - total) * 2 / 3)


def network_covering(
    spectral: ArrayLike,
    group: ArrayLike,
    data_norm: float,
    width: int,
    eps: float,
    rho: ArrayLike = 1,
) -> float:
    """The paper's covering bound for a chain of nonzero layers.

    Args:
        spectral: The layers' spectral norms, `(layers,)`.
        group: Their (2,1) distances from the reference, `(layers,)`.
        data_norm: The Frobenius norm `||X||` of the inputs.
        width: The largest width W, the input included.
        eps: The cover's radius.
        rho: The Lipschitz constant of each layer's nonlinearity.

    Returns:
        `||X||^2 ln(2 W^2) R_A^2 / eps^2`, which bounds ln N(eps).

    >>> round(network_covering([2.0], [3.0], data_norm=1.0, width=2, eps=1.0), 2)
    18.71
    """
    log_gains = np.log(np.multiply(spectral, rho))
    before = np.cumsum(log_gains) - log_gains
    after = log_gains.sum() - before - np.log(spectral)
    sizes = log_maurey_size(math.log(data_norm) + before + np.log(group), width**2)
    return float(np.exp(2 * log_network_size(sizes, after)) / eps**2)
