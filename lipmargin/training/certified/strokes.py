"""Fixed features for grey images of one bright shape, such as a digit: where its edges point."""

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.training.certified import filters
from lipmargin.training.certified.filters import Fixed

SIDE = 28
_ORIENTATIONS, _CELLS = 6, 5
_FLOOR = 2.0**-7


def constants(channels: int) -> dict[str, np.ndarray]:
    """The arrays that `features` needs."""
    edges = filters.gabor(7, 1.6, 0.9, _ORIENTATIONS).imag
    return {
        "places": np.arange(SIDE) - (SIDE - 1) / 2,
        "edges": np.concatenate([edges, -edges], axis=-1),
        "cells": filters.resampling(SIDE // 2, _CELLS, 0.45),
    }


def groups() -> dict[str, int]:
    """How many features there are. They are all about equally likely to matter."""
    return {"edges": _CELLS**2 * 2 * _ORIENTATIONS}


def features(fixed: Fixed, x: jax.Array) -> jax.Array:
    """From `(n, SIDE, SIDE, 1)` images to the strength of 12 directions in each of 25 cells."""
    edges = filters.convolve(_upright(x[..., 0], fixed["places"])[..., None], fixed["edges"], 2)
    edges = jnp.maximum(edges, 0)
    # Only the directions that stand out at a place count there.
    edges = jnp.maximum(edges - edges.sum(axis=-1, keepdims=True) / 8, 0)
    cells = jnp.sqrt(filters.along_sides(edges, fixed["cells"]) + _FLOOR)
    cells = (cells - cells.mean(axis=-1, keepdims=True)).reshape(len(x), -1)
    return cells * jax.lax.rsqrt(jnp.mean(cells**2, axis=1, keepdims=True) + _FLOOR**2)


def _upright(images: jax.Array, places: jax.Array) -> jax.Array:
    """Shears each image by its own moments, so that its ink leans neither left nor right."""
    ink = jnp.abs(images)
    by_row, moments = ink.sum(axis=2), ink @ places
    centre = by_row @ places / (by_row.sum(axis=1) + _FLOOR)
    heights = places[None, :] - centre[:, None]
    slant = jnp.sum(heights * moments, axis=1) / (jnp.sum(heights**2 * by_row, axis=1) + _FLOOR)
    shifts = slant[:, None] * heights

    # Each row is moved sideways, with linear interpolation.
    distances = shifts[:, :, None, None] + (places[:, None] - places[None, :])[None, None]
    return jnp.sum(jnp.maximum(1 - jnp.abs(distances), 0) * images[:, :, None, :], axis=-1)
