"""Steps 1 and 2 of the proof: covers of one layer's outputs, and of a whole network's.

Each bound has the form `ln N(eps) <= (size / eps)^2`. The `log_*_size` functions return ln(size).
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lipmargin.numerics.log_space import log_norm, namespace


def log_maurey_size(log_radius: Any, atoms: Any) -> Any:
    """For the convex hull of `atoms` vectors no longer than the radius, and of their negatives."""
    return log_radius + np.log(np.log(2.0 * np.asarray(atoms))) / 2


def log_ball_size(log_radius: Any, dimension: Any) -> Any:
    """For a Euclidean ball."""
    return log_radius + np.log(math.log(3) * np.asarray(dimension, float)) / 2


def matrix_covering(a: float, b: float, eps: float, d: int, m: int, r: float = math.inf) -> float:
    """Bounds ln N of `{X A : A is (d, m), ||A||_{q,s} <= a}`, where `||X||_p <= b`.

    Here p <= 2, and (p, q) and (r, s) are conjugate. The paper rounds `a^2 b^2 m^(2/r) / eps^2` up,
    which `maurey_sparsify` shows to be unnecessary.
    """
    with np.errstate(divide="ignore"):
        return float(np.exp(2 * log_maurey_size(np.log(a * b * m ** (1 / r)), d * m)) / eps**2)


def maurey_sparsify(
    matrix: ArrayLike, inputs: ArrayLike, eps: float, *, radius: float | None = None, seed: int = 0
) -> np.ndarray:
    """The cover element for a `(d, m)` matrix A: a sparse A' with `||X A - X A'|| <= eps`.

    `X A'` is the sum of `k <= (radius / eps)^2` signed atoms, divided by k + 1. An atom is one
    column of X, scaled to length `radius` and put in one output. For a class of matrices, `radius`
    is `a b m^(1/r)`; by default it is the least that serves this matrix.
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


def log_network_size(log_sizes: Any, log_gains_after: Any) -> Any:
    """For a network's logits, from each part's size and the gain from its output to the logits."""
    return log_norm(log_sizes + log_gains_after, 2 / 3)


def shares_of_eps(log_sizes: Any, log_gains_after: Any) -> Any:
    """The best shares of the error at the logits. Part i is covered at `share * eps / gain`."""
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
    """The paper's `ln N <= ||X||^2 ln(2 W^2) R_A^2 / eps^2`, for a chain of nonzero layers."""
    log_gains = np.log(np.multiply(spectral, rho))
    before = np.cumsum(log_gains) - log_gains
    after = log_gains.sum() - before - np.log(spectral)
    sizes = log_maurey_size(math.log(data_norm) + before + np.log(group), width**2)
    return float(np.exp(2 * log_network_size(sizes, after)) / eps**2)
