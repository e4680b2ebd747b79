"""Fixed features for colour photographs: a small scattering network (Bruna and Mallat 2013).

It measures the energy of oriented waves at three scales, the energy of waves in those energies, and
some colour statistics, in a grid of 4 by 4 cells. A sparse head needs features that are about
uncorrelated and of one size. So the energies' logarithms are turned into contrasts between
orientations, scales and cells, and are standardised on synthetic images.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from lipmargin.training.certified import filters
from lipmargin.training.certified.filters import Fixed, along_sides

SIDE = 32
_FLOOR = 2.0**-6
_SIZE = 0.2  # Of a feature. With it, these features suit the same grid as those of strokes.

# Over four orientations: the mean, upright against level, one diagonal against the other, and
# straight against diagonal. A mirror flips the sign of the third alone.
_HARMONICS = np.array([[1, 1, 1, 1], [1, 0, -1, 0], [0, 1, 0, -1], [1, -1, 1, -1]]).T
_MIRRORED = np.array([1, 1, -1, 1])
_CHANNEL_MIRRORED = np.concatenate(
    [np.tile(_MIRRORED, 7), np.tile(np.kron(_MIRRORED, _MIRRORED), 2), np.ones(10)]
)


def constants(channels: int) -> dict[str, np.ndarray]:
    """The arrays that `features` needs, for images with this many channels."""
    waves, hues = filters.gabor(5, 0.9, 2.2, 4), np.arange(6) * np.pi / 3
    coarse = filters.resampling(16, 4, 0.7)
    arrays = {
        # Brightness, and for RGB images red against blue and green against both.
        "colours": filters.cosines(channels, 3) * np.array([0.58, 1.41, 1.22]),
        "hues": np.stack([np.zeros(6), np.cos(hues), np.sin(hues)]),
        "waves": np.concatenate([waves.imag, waves.real], axis=-1),
        "blur": 4 * coarse @ coarse.T,
        "contrasts": _contrasts(),
        "cosines": filters.cosines(4, 4),
    }
    for before, after in (32, 16), (32, 8), (16, 8), (16, 4), (8, 4):
        arrays[f"{before} to {after}"] = filters.resampling(before, after)
    arrays["order"] = np.argsort(_group_of_each(), kind="stable")
    with jax.ensure_compile_time_eval():
        synthetic = np.asarray(jax.jit(_unscaled)(arrays, _dead_leaves(channels)))
    return arrays | {
        "mean": synthetic.mean(axis=0),
        "scale": _SIZE / (synthetic.std(axis=0) + 1e-4),
    }


def groups() -> dict[str, int]:
    """How many features there are of each kind, from the most to the least likely to matter.

    Each kind has its own array of weights, and so its own density in the code. The lopsided ones
    change sign in a mirror.
    """
    counts = np.bincount(_group_of_each()).tolist()
    return dict(zip(("whole", "coarse", "fine", "lopsided"), counts, strict=True))


def features(fixed: Fixed, x: jax.Array) -> jax.Array:
    """From `(n, SIDE, SIDE, channels)` images to their features, in the order of `groups`."""
    return (_unscaled(fixed, x) - fixed["mean"][None]) * fixed["scale"][None]


def _unscaled(fixed: Fixed, x: jax.Array) -> jax.Array:
    def energies(images: jax.Array, stride: int) -> jax.Array:
        """Of each channel, at four orientations."""
        n, side, _, channels = images.shape
        planes = images.transpose(0, 3, 1, 2).reshape(n * channels, side, side, 1)
        squares = filters.convolve(planes, fixed["waves"], stride) ** 2
        moduli = jnp.sqrt(squares[..., :4] + squares[..., 4:] + _FLOOR**4)
        moduli = moduli.reshape(n, channels, *moduli.shape[1:]).transpose(0, 2, 3, 1, 4)
        return moduli.reshape(*moduli.shape[:3], -1)

    full = (x - 0.5) @ fixed["colours"]
    half, quarter = along_sides(full, fixed["32 to 16"]), along_sides(full, fixed["32 to 8"])
    fine, middle = energies(full[..., :1], 2), energies(half, 1)
    spots = half - along_sides(half, fixed["blur"])
    spots = 8 * jnp.maximum(jnp.concatenate([spots, -spots], axis=-1), 0) ** 2
    large = [fine, middle, spots, jnp.maximum(half @ fixed["hues"], 0)]
    small = [
        energies(quarter, 1),
        energies(fine, 2),
        energies(along_sides(middle[..., :4], fixed["16 to 8"]), 1),
    ]
    pooled = [
        along_sides(jnp.concatenate(large, axis=-1), fixed["16 to 4"]),
        along_sides(jnp.concatenate(small, axis=-1), fixed["8 to 4"]),
    ]
    logs = jnp.log(jnp.concatenate(pooled, axis=-1) + _FLOOR)
    cells = jnp.concatenate([logs, along_sides(half, fixed["16 to 4"])], axis=-1)
    flat = along_sides(cells @ fixed["contrasts"], fixed["cosines"]).reshape(len(x), -1)
    return jnp.take(flat, fixed["order"], axis=1, mode="clip")


def _contrasts() -> np.ndarray:
    """The `(75, 70)` matrix from a cell's measurements, as `_unscaled` joins them, to contrasts."""
    sizes = [4, 4, 8, 3, 3, 6, 4, 8, 16, 16, 3]
    (
        fine,
        middle,
        middle_colour,
        bright_spots,
        dark_spots,
        hues,
        coarse,
        coarse_colour,
        within_fine,
        within_middle,
        colour,
    ) = np.split(np.eye(sum(sizes)), np.cumsum(sizes[:-1]), axis=1)
    first_order = [
        middle,
        fine - middle,
        coarse - (3 * middle - fine) / 2,
        middle_colour - np.tile(middle, 2) / 2,
        coarse_colour - middle_colour,
    ]
    # A second wave's orientation is counted from the first's, and its energy against the first's.
    relative = [4 * first + (first + turn) % 4 for first in range(4) for turn in range(4)]
    second_order = [
        (within - np.repeat(outer, 4, axis=1))[:, relative] @ np.kron(_HARMONICS, _HARMONICS)
        for within, outer in ((within_fine, fine), (within_middle, middle))
    ]
    return np.hstack(
        [
            np.hstack(first_order) @ scipy.linalg.block_diag(*[_HARMONICS] * 7),
            *second_order,
            colour,
            bright_spots - dark_spots,
            hues @ filters.cosines(6, 4),
        ]
    )


def _group_of_each() -> np.ndarray:
    """The place in `groups` of each feature, by vertical and horizontal frequency and channel."""
    places = []
    for down, across, mirrored in itertools.product(range(4), range(4), _CHANNEL_MIRRORED):
        if mirrored * (-1) ** across < 0:
            places.append(3)
        elif down + across == 0:
            places.append(0)
        else:
            places.append(1 if down + across <= 2 and across % 2 == 0 else 2)
    return np.array(places)


def _dead_leaves(channels: int, count: int = 512, leaves: int = 40) -> np.ndarray:
    """Ever smaller ellipses on top of each other, whose statistics are much like a photograph's."""
    rng, places = np.random.default_rng(0), (np.arange(SIDE) + 0.5) / SIDE
    each, each_colour = (count, 1, 1, 1), (count, 1, 1, channels)
    images = np.zeros((count, SIDE, SIDE, channels)) + rng.uniform(0, 1, each)
    contrast, tint = rng.uniform(0.3, 1, each), rng.normal(0, 0.05, each_colour)
    for leaf in range(1, leaves + 1):
        y = places[:, None, None] - rng.uniform(0, 1, each)
        x = places[:, None] - rng.uniform(0, 1, each)
        angle, stretch = rng.uniform(0, np.pi, each), np.exp(rng.normal(0, 0.5, each))
        along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        inside = 0.7 / leaf**0.7 - np.sqrt((along * stretch) ** 2 + (across / stretch) ** 2)
        colour = rng.uniform(-0.5, 0.5, each) + rng.normal(0, 0.07, each_colour)
        images += np.clip(inside * SIDE / 1.5 + 0.5, 0, 1) * (
            0.5 + tint + contrast * colour - images
        )
    return np.clip(images, 0, 1).astype(np.float32)
