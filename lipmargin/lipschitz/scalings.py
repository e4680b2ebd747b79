"""The search for the scalings D that make the bound on the Lipschitz constant least.

The best scalings are the multipliers of a problem that is easier to solve: give every entry of dx
and of each w several columns, and make dy as long as possible while each group of w is exactly as
long as its z. This is the dual of LipSDP in the low-rank form of Burer and Monteiro.

A sweep is one pass each way. Going forward, each w gets the length of its z, in the direction that
the last backward pass asked for. Going backward, the roles are swapped. At a fixed point, D^2 is a
group's backward length over its forward length.

Nothing here has to be right for the bound to hold: `upper.py` checks whatever comes out.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.lipschitz.relaxation import Constants, Relaxation, Unknown
from lipmargin.numerics import backend

_MOST_COLUMNS = 16
_MOST_ENTRIES = 2**26
"""Of the search's state. A larger network gets fewer columns."""
_MOMENTA = (0.8,) * 12 + (0.0,) * 3
"""For successive sweeps, over and over. Without the pauses, weak groups can circle for ever."""
_LEAST_SHARE = 1e-4
_LARGEST_GROWTH = 1e12
_SETTLED = 2e-5
"""The search ends once the scalings' mean relative changes add up to less than this."""


class _Side(NamedTuple):
    """What last reached an unknown in one of the two passes."""

    directions: jax.Array
    lengths: jax.Array
    """One for each group."""


class _Ascent(NamedTuple):
    """For each of the relaxation's `unknowns`."""

    forward: list[_Side]
    backward: list[_Side]


def _lengths(unknown: Unknown, array: jax.Array) -> jax.Array:
    """Each group's length over all columns, for an array of moderate size."""
    axes = tuple(range(1 + unknown.joint_axes))
    return jnp.sqrt(jnp.sum(jnp.square(array), axes, keepdims=True))


def _updated(
    unknown: Unknown, side: _Side, array: jax.Array, full_length: jax.Array, momentum: float
) -> _Side:
    """One side of an unknown, after `array` has reached it.

    A group of `full_length` would carry the network's whole gain. Each group is given a small share
    of that on top of its own length, which keeps the scalings of dead units finite.
    """
    # Measured against its last length, a group has a moderate size at any scale. If it grows faster
    # than the clip allows, it catches up in the next sweep.
    relative = jnp.clip(array / side.lengths, -_LARGEST_GROWTH, _LARGEST_GROWTH)
    growth = _lengths(unknown, relative)
    directions = jnp.where(growth > 0, relative / growth, side.directions)
    ahead = directions + momentum * (directions - side.directions)
    floor = _LEAST_SHARE / max(growth.size, 1) * full_length
    return _Side(ahead / _lengths(unknown, ahead), growth * side.lengths + floor)


def _scalings(state: _Ascent) -> list[np.ndarray]:
    """Each operation's D, then the input's and the output's."""
    roots = ([np.sqrt(np.asarray(side.lengths)) for side in sides] for sides in state)
    *inner, (at_output, at_input) = zip(*roots, strict=True)
    return [*(backward / forward for forward, backward in inner), at_input, 1 / at_output]


@functools.partial(backend.jit_without_tuning, static_argnums=0, donate_argnums=2)
def _sweep(
    relaxation: Relaxation, constants: Sequence[Constants], state: _Ascent, momentum: float
) -> _Ascent:
    forward, backward = list(state.forward), list(state.backward)
    gain = state.backward[-1].lengths.reshape(())

    def respond(own: list[_Side], opposite: list[_Side], i: int, array: jax.Array) -> jax.Array:
        own[i] = _updated(
            relaxation.unknowns[i], own[i], array, gain / opposite[i].lengths, momentum
        )
        return opposite[i].directions * own[i].lengths

    # The passes start from unit vectors, so the lengths with which they end estimate the gain.
    whole = relaxation.unknowns[-1]
    going_forward = functools.partial(respond, forward, backward)
    dy = relaxation.forward(constants, backward[-1].directions, going_forward)
    forward[-1] = _updated(whole, forward[-1], dy, gain, momentum)
    going_backward = functools.partial(respond, backward, forward)
    dx = relaxation.backward(constants, forward[-1].directions, going_backward)
    backward[-1] = _updated(whole, backward[-1], dx, gain, momentum)
    return _Ascent(forward, backward)


def _start(relaxation: Relaxation) -> _Ascent:
    rng, unknowns = np.random.default_rng(0), relaxation.unknowns
    entries = sum(math.prod(slot.shape) for u in unknowns for slot in (u.z, u.w))
    columns = min(max(_MOST_ENTRIES // entries, 2), _MOST_COLUMNS)

    def side(unknown: Unknown, shape: tuple[int, ...]) -> _Side:
        joint, groups = shape[: unknown.joint_axes], shape[unknown.joint_axes :]
        directions = rng.standard_normal((columns, *shape), np.float32)
        lengths = np.ones((1,) * (1 + len(joint)) + groups, np.float32)
        directions /= math.sqrt(columns * math.prod(joint))
        return _Side(*jax.device_put((directions, lengths)))

    return _Ascent([side(u, u.z.shape) for u in unknowns], [side(u, u.w.shape) for u in unknowns])


def improving(relaxation: Relaxation, constants: Sequence[Constants]) -> Iterator[list[np.ndarray]]:
    """The scalings after each sweep, until they have settled or left float32's range.

    Each item has a D for every operation's unknown, then the input's, then the output's.
    """
    state, change, momenta = _start(relaxation), math.inf, itertools.cycle(_MOMENTA)
    latest = _scalings(state)
    while change > _SETTLED:
        state = _sweep(relaxation, constants, state, next(momenta))
        with np.errstate(all="ignore"):
            earlier, latest = latest, _scalings(state)
            pairs = zip(latest, earlier, strict=True)
            change = sum(np.abs(new / old - 1).sum() / max(new.size, 1) for new, old in pairs)
        yield latest
