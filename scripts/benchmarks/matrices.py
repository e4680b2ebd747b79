"""Intervals against SVDs on a dense layer, and the first call of `measure` by depth."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg
from timing import Rows, duration, on_cpu, once, side_by_side

import lipmargin


def _dense(name: str, matrix: np.ndarray) -> Rows:
    """`svds` gets the loosest tolerance at which it is as accurate as our lower end."""
    on_device = jnp.asarray(matrix)
    svd = functools.partial((np if on_cpu() else jnp).linalg.svd, compute_uv=False)
    svds = functools.partial(
        scipy.sparse.linalg.svds, matrix, 1, return_singular_vectors=False, rng=0
    )
    full, truth = once(lambda: svd(matrix if on_cpu() else on_device)), svds(tol=1e-6)[0]
    error = max(1 - float(lipmargin.spectral_norm(on_device, rtol=0.03).lower) / truth, 1e-6)
    tolerance = next(
        t for t in (0.5, 0.3, 0.1, 0.03, 0.01, 0) if 1 - svds(tol=t)[0] / truth <= error
    )
    interval, lower, peer = side_by_side(
        lambda: lipmargin.spectral_norm(on_device),
        lambda: lipmargin.spectral_norm(on_device, rtol=0.03),
        lambda: svds(tol=tolerance),
        pause=0.3,
    )
    yield (
        f"Dense 4096x4096, {name}",
        f"interval {duration(interval)}, {full / interval:.0f} times faster than an SVD; lower end "
        f"to {error:.0e} in {duration(lower)}, {peer / lower:.1f} times as fast as `svds`",
    )


def _depths() -> Rows:
    def model(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
        return functools.reduce(lambda h, kernel: h + jax.nn.relu(h @ kernel), kernels, x)

    seconds = []
    for depth in (25, 50, 100, 200):
        jax.clear_caches()
        kernels = list(np.random.default_rng(0).standard_normal((depth, 64, 64), np.float32))
        seconds.append(once(functools.partial(lipmargin.measure, model, kernels, kernels[0])))
    yield "First `measure` of 25, 50, 100, 200 residual layers", ", ".join(map(duration, seconds))


def run() -> Rows:
    rng = np.random.default_rng(0)
    random = rng.standard_normal((4096, 4096), np.float32)
    yield from _dense("Gaussian", random)
    left, right = rng.standard_normal((2, 4096, 256), np.float32)
    learned = left * np.arange(1, 257, dtype=np.float32) ** -0.3 @ right.T
    yield from _dense("Gaussian plus a power-law part, as after training", random + learned / 16)
    yield from _depths()
