"""The ways to write down one array: on a grid, by its distinct values, or bit by bit."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from lipmargin.bounds.rounding import code

HEADER_BITS = 3
"""One bit says whether the origin is zero or the reference, and two say which way follows."""

_PROBE_SIZE = 4096
_FINEST_GRID = 2.0**-16  # Of a row's largest entry. Smaller gaps are taken for rounding errors.
_SHORT_STEP_DIGITS = 8


class Written(NamedTuple):
    """An array as the reader of the code gets it, and the bits that it took."""

    array: np.ndarray
    bits: float


def is_real(array: np.ndarray) -> bool:
    """Whether it holds real floats, of any width."""
    return jnp.issubdtype(array.dtype, jnp.floating)


def is_same(array: np.ndarray, other: np.ndarray) -> bool:
    """Whether two arrays of one shape and dtype are equal bit for bit."""
    return np.array_equal(_patterns(array), _patterns(other))


def probe(array: np.ndarray, size: int = _PROBE_SIZE) -> np.ndarray:
    """At most `size` entries from all over the array. Arrays of one shape give the same places."""
    if array.size <= size:
        return array.ravel()
    # Unlike a fixed stride, the golden ratio does not keep to a few rows or columns.
    places = np.arange(size) * (math.sqrt(5) - 1) / 2 % 1 * array.size
    return array.flat[places.astype(int)]


def offsets(array: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The array minus its origin, in float32."""
    return np.subtract(array, origin, dtype=np.float32, casting="unsafe")


def zeros_like(array: np.ndarray) -> np.ndarray:
    """An origin of zero, which takes no memory."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def rounded(array: np.ndarray, origin: np.ndarray, step: float) -> Written:
    """The nearest array of the form `origin + step * integers`, written on that grid."""
    integers, nearest = _nearest(array, origin, np.float32(step))
    return Written(nearest, HEADER_BITS + code.number_bits(step) + _integers_bits(integers))


@np.errstate(all="ignore")
def exact_bits(array: np.ndarray, reference: np.ndarray | None) -> float:
    """The length of the shortest way to write an array without any loss.

    Args:
        array: Of any shape and dtype.
        reference: An array like it that the reader already has, if there is one.

    >>> weights = np.random.default_rng(0).normal(size=10_000).astype(np.float32)
    >>> [round(exact_bits(w, None) / w.size) for w in (weights, 0.3 * np.round(weights))]
    [32, 2]
    """
    origins = [zeros_like(array)] if reference is None else [zeros_like(array), reference]
    lengths = [_by_values(array)]
    for origin in origins:
        lengths.append(_bit_by_bit(array, origin))
        if is_real(array) and array.size > 1:
            lengths.extend(_on_grids(array, origin))
    return HEADER_BITS + min(lengths)


def _patterns(array: np.ndarray) -> np.ndarray:
    """The entries' bits, which tell 0.0 from -0.0 and make NaN equal to itself."""
    width = array.dtype.itemsize
    return array.view(f"u{width}" if width <= 8 else f"V{width}")


def _bit_by_bit(array: np.ndarray, origin: np.ndarray) -> float:
    """Flags for the entries that differ from the origin, and then those entries in full."""
    changed = int(np.count_nonzero(array != origin))
    return code.flags_bits(changed, array.size) + changed * 8 * array.dtype.itemsize


def _by_values(array: np.ndarray) -> float:
    """The pattern of repeats, and each distinct value once."""
    patterns = _patterns(array)
    if array.size > _PROBE_SIZE and len(np.unique(probe(patterns))) > 0.9 * _PROBE_SIZE:
        return math.inf  # Sorting a large array would take long, and save next to nothing.
    counts = np.unique(patterns, return_counts=True)[1]
    return code.repeats_bits(counts) + len(counts) * 8 * array.dtype.itemsize


def _on_grids(array: np.ndarray, origin: np.ndarray) -> Iterator[float]:
    """The lengths on the grids that hold the array: with one step, or one for each channel."""
    if _find_grid(probe(array)[None], probe(origin)[None]) is not None:
        grid = _find_grid(array.reshape(1, -1), origin.reshape(1, -1))
        if grid is not None:
            yield code.number_bits(grid.steps.item()) + _integers_bits(grid.integers)
    if array.ndim < 2:
        return
    for axis in (0, -1):
        channels, origins = np.moveaxis(array, axis, 0), np.moveaxis(origin, axis, 0)
        if _find_grid(probe(channels[0])[None], probe(origins[0])[None]) is not None:
            grid = _find_grid(
                channels.reshape(len(channels), -1), origins.reshape(len(origins), -1)
            )
            if grid is not None:
                yield 1 + 32 * len(channels) + _integers_bits(grid.integers)


class _Grid(NamedTuple):
    steps: np.ndarray
    integers: np.ndarray


def _find_grid(rows: np.ndarray, origins: np.ndarray) -> _Grid | None:
    """A step for each row that reproduces it exactly, guessed from the gaps between its values."""
    sizes = np.sort(np.abs(offsets(rows, origins)), axis=1)
    largest, gaps = sizes[:, -1:], np.diff(sizes, axis=1, prepend=np.float32(0))
    gap = np.min(gaps, axis=1, where=gaps > largest * _FINEST_GRID, initial=np.inf, keepdims=True)
    guess = np.where(largest == 0, 1, largest / np.rint(largest / gap))

    # The division may miss the true step by its last digit, or by more far from the origin.
    neighbours = np.nextafter(guess, 0), np.nextafter(guess, np.inf)
    steps = np.full_like(guess, np.nan)
    for candidate in (*neighbours, guess, code.shortened(guess, _SHORT_STEP_DIGITS)):
        fits = np.all(_nearest(rows, origins, candidate)[1] == rows, axis=1, keepdims=True)
        steps = np.where(fits, candidate, steps)
    if not np.isfinite(steps).all():
        return None
    integers = _nearest(rows, origins, steps)[0]
    return _Grid(steps, integers) if np.isfinite(integers).all() else None


def _nearest(
    array: np.ndarray, origin: np.ndarray, steps: np.ndarray | np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """The integers of the nearest grid point, and that point as the reader computes it."""
    integers = np.rint(offsets(array, origin) / steps)
    point = origin.astype(np.float32, copy=False) + steps * integers
    return integers, np.asarray(point, array.dtype)


def _integers_bits(integers: np.ndarray) -> float:
    return code.integers_bits(np.bincount(code.bit_lengths(integers).ravel()))
