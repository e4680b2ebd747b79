"""A shortcut for convolutions on large images, where Lanczos steps are many and dear.

The convolution is a submatrix of a circular one, whose squared norm is the largest eigenvalue of a
small Gram matrix over a grid of frequencies. `docs/norms.md` has the argument. The method is:

1. Find the frequency where that eigenvalue peaks.
2. Apply the convolution to a wave of that frequency that fades at the borders: the lower end.
3. Take an upper end that is `rtol` higher, and prove it by a Cholesky factorization at each
   frequency of the grid. No chance is involved.

Fading spreads the wave over frequencies half a grid step from the peak, which costs it some gain.
The grid may be shifted by half a step too. Of the two grids, the one that avoids the peak loses
about as much, so that the two ends meet. If they do not, the next method takes over.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.norms import lanczos
from lipmargin.norms.method import Interval, Method, Request, Stack
from lipmargin.numerics import backend, scaling
from lipmargin.numerics.stacks import over
from lipmargin.operators.linear import Linear
from lipmargin.operators.protocol import Operator
from lipmargin.operators.symbol import Symbol, has_symbol

_MOST_CHANNELS = 64
_MOST_LAGS = 125
_LEAST_SIDE_OVER_REACH = 20
_FEWEST_MULTIPLICATIONS = 5e7  # In one product. Below this, compiling costs more than it saves.
_USEFUL_RTOLS = 3e-4, 5e-3  # Narrower is out of reach, and wider takes few Lanczos steps.
_SEARCH_ROUNDS = 4
_POWER_STEPS = 20
_ENTRIES_IN_A_BATCH = 2**17


def _suits(operator: Operator) -> bool:
    if not has_symbol(operator):
        return False
    convolution = cast(Linear, operator)
    symbol = Symbol(convolution)
    sides_and_reaches = zip(symbol.sides, symbol.reaches, strict=True)
    return (
        symbol.channels <= _MOST_CHANNELS
        and math.prod(2 * reach + 1 for reach in symbol.reaches) <= _MOST_LAGS
        and all(side >= _LEAST_SIDE_OVER_REACH * reach for side, reach in sides_and_reaches)
        and convolution.shape[1] * math.prod(convolution.kernel_shape[:-1])
        >= _FEWEST_MULTIPLICATIONS
    )


def _grams(coefficients: jax.Array, angles: jax.Array) -> jax.Array:
    """The Gram matrix at each frequency w, from the angles `w l` of shape `(frequencies, lags)`."""
    real, imaginary = (
        jnp.tensordot(part(angles), coefficients, 1, precision="highest")
        for part in (jnp.cos, jnp.sin)
    )
    return lax.complex(real, imaginary)


def _power_steps(grams: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each Gram matrix's top left eigenvector, in phase with the start, and its eigenvalue."""

    def step(_: int, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        images = jnp.einsum("fa,fab->fb", carry[0], grams, precision="highest")
        lengths = jnp.linalg.norm(images, axis=1)
        return images / lengths[:, None].astype(images.dtype), lengths

    starts = jnp.broadcast_to(start, grams.shape[:2])
    return lax.fori_loop(0, _POWER_STEPS, step, (starts, jnp.zeros_like(starts.real[:, 0])))


class _Wave(NamedTuple):
    """The wave at the peak, times half a period of a sine along each axis so that it fades.

    That is a sum of waves on all sides of the peak, and each has its own top eigenvector.
    """

    peak: jax.Array
    frequencies: jax.Array
    vectors: jax.Array

    def image(self, sides: Sequence[int]) -> jax.Array:
        """The larger of its real and imaginary parts, of shape `(*sides, channels)`."""
        # Measured from the image's centre, the sines are cosines, so the waves simply add.
        centre = (np.array(sides, np.float32) - 1) / 2
        positions = jnp.indices(sides, jnp.float32).reshape(len(sides), -1).T - centre[None]
        angles = jnp.dot(positions, self.frequencies.T, precision="highest")
        waves = lax.complex(jnp.cos(angles), jnp.sin(angles))
        image = jnp.dot(waves, self.vectors, precision="highest").reshape(*sides, -1)
        # At a frequency of 0 or pi, one of the two parts can vanish.
        return jnp.where(jnp.sum(image.real**2 - image.imag**2) > 0, image.real, image.imag)


def _strongest_wave(symbol: Symbol, coefficients: jax.Array) -> _Wave:
    """Finds the frequency with the largest eigenvalue, on ever finer grids around the best."""
    # The first grid spans all frequencies. Each later one spans two cells of the one before.
    points = np.maximum(4 * np.array(symbol.reaches), 2)
    cells = np.array(list(np.ndindex(*points))) - points // 2
    grids = [cells * 2 * np.pi / points * (2 / points) ** i for i in range(_SEARCH_ROUNDS)]
    # One more round, which costs nothing to compile, finds the eigenvectors beside the peak.
    beside = np.array(list(itertools.product(*((a, -a) for a in np.pi / np.add(symbol.sides, 1)))))
    grids.append(np.resize(beside, cells.shape))

    def zoom(best: tuple[jax.Array, jax.Array], grid: jax.Array) -> tuple[tuple, _Wave]:
        centre, start = best
        frequencies = centre[None] + grid
        angles = jnp.dot(frequencies, symbol.lags.T.astype(np.float32), precision="highest")
        vectors, values = _power_steps(_grams(coefficients, angles), start)
        top = jnp.argmax(values)
        wave = _Wave(centre, frequencies[: len(beside)], vectors[: len(beside)])
        return (frequencies[top], vectors[top]), wave

    start = jnp.zeros(len(points), jnp.float32), lanczos.noise(symbol.channels).astype("complex64")
    _, waves = lax.scan(zoom, start, jnp.asarray(np.array(grids, np.float32)))
    return _Wave._make(rounds[-1] for rounds in waves)


def _is_below(
    symbol: Symbol, coefficients: jax.Array, peak: jax.Array, limit: jax.Array
) -> jax.Array:
    """Whether all eigenvalues are below `limit`, on the grid that avoids the peak."""
    periods = np.array(symbol.periods, np.int32)
    in_steps = peak * (periods / (2 * np.pi)).astype(np.float32)
    half_steps = jnp.where(jnp.abs(in_steps - jnp.round(in_steps)) < 0.25, 1, 0).astype(jnp.int32)
    # A real kernel has the same eigenvalues at w and -w, so half of the last axis is enough.
    counts = (*symbol.periods[:-1], symbol.periods[-1] // 2 + 1)
    total = math.prod(counts)
    batch_size = min(max(_ENTRIES_IN_A_BATCH // symbol.channels**2, 1), total)
    # The batch's matrices are limit * I - F F^H, and the middle lag is zero.
    identity = jnp.eye(symbol.channels, dtype=jnp.float32)
    shifted = (-coefficients).at[len(coefficients) // 2].add(limit * identity)

    def check_batch(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, _ = carry
        indices = jnp.minimum(first + jnp.arange(batch_size, dtype=jnp.int32), total - 1)
        halves = 2 * jnp.stack(jnp.unravel_index(indices, counts), axis=1) + half_steps[None]
        # Whole turns are dropped in integers, so that the angles are as exact as float32 allows.
        each = halves[:, None] * symbol.lags[None].astype(np.int32) % (2 * periods[None, None])
        angles = jnp.sum(
            each.astype(jnp.float32) * (np.pi / periods[None, None]).astype("f"), axis=-1
        )
        return first + batch_size, backend.are_positive_definite(_grams(shifted, angles))

    def goes_on(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        first, all_passed = carry
        return all_passed & (first < total)

    return lax.while_loop(goes_on, check_batch, (jnp.int32(0), limit > 0))[1]


def _interval(symbol: Symbol, rtol: float, kernel: jax.Array) -> Interval:
    """One layer's ends. The upper one is infinite if it could not be proved."""
    scale = scaling.unit_scale(kernel)
    coefficients = symbol.gram_coefficients(kernel * scale)
    wave = _strongest_wave(symbol, coefficients)
    x, image = symbol.product(kernel * scale, wave.image(symbol.sides))
    lower = jnp.sqrt(jnp.sum(image * image) / jnp.sum(x * x))
    upper = lower * (1 + 0.99 * rtol)
    # Rounding in the sum over lags and in the factorization could hide a small negative eigenvalue.
    rounding = 1e-6 * (symbol.channels + len(symbol.lags))
    is_proved = _is_below(symbol, coefficients, wave.peak, upper**2 * (1 - rounding))
    return Interval(lower / scale, jnp.where(is_proved, upper / scale, jnp.inf))


def _intervals(
    stacks: Sequence[Stack], known: Sequence[Interval], request: Request
) -> list[Interval]:
    if not _USEFUL_RTOLS[0] <= request.rtol <= _USEFUL_RTOLS[1]:
        return list(known)
    ends = []
    for operator, kernels in stacks:
        symbol, rtol = Symbol(cast(Linear, operator)), request.rtol_before_rounding(operator)
        of_layer = functools.partial(_interval, symbol, rtol)
        ends.append(over(of_layer, lax.stop_gradient(kernels), in_turn=True))
    return ends


METHOD = Method(_suits, _intervals, tracker=lanczos.TRACKER, always_settles=False)
