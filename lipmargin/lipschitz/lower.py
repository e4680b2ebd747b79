"""The lower end: the steepest slope of a model that a search can find and confirm.

The search moves pairs of inputs so as to raise their difference quotient. That quotient is the
Jacobian averaged between the two, so it has a gradient even where the Jacobian is piecewise
constant, as with ReLUs. The pairs start far apart, which smooths the model, and then close in.
"""

from typing import NamedTuple

import numpy as np

from lipmargin.lipschitz.probe import Probe, lengths, unit
from lipmargin.lipschitz.progress import progress_bar

_POWER_STEPS = 3
_WIDEST = 0.5
_MOMENTUM = 0.5
_ROUNDING = 1e-5
_OUTPUT_ROUNDING = 2.4e-7
_NUDGE = 3e-6  # Enough to round everything anew, and too little to meet any curvature.


class _Candidate(NamedTuple):
    """A point at which autodiff gave a gradient of this length, for a unit vector of outputs."""

    slope: float
    row: int
    point: np.ndarray
    gradient: np.ndarray


def _largest(values: np.ndarray) -> float:
    return float(np.max(values, initial=0, where=np.isfinite(values)))


def _noise(probe: Probe, points: np.ndarray, outputs: np.ndarray) -> float:
    """The rounding errors of the outputs at these points, as second differences show them.

    Where a model's terms cancel, they are far above the outputs' own last digits.
    """
    nudges = points * np.float32(1 + _NUDGE) - points
    above, below = probe.outputs(points + nudges), probe.outputs(points - nudges)
    return _largest(lengths((above - outputs) - (outputs - below)))


def _quotients(ends: np.ndarray, points: np.ndarray, rounding: float, noise: float) -> np.ndarray:
    """Difference quotients, less what rounding may add. Both arrays have shape (2, pairs, size)."""
    doubt = np.maximum(rounding * (lengths(ends[0]) + lengths(ends[1])), noise)
    return (lengths(ends[0] - ends[1]) - doubt) / lengths(points[0] - points[1])


def _confirmed(probe: Probe, candidate: _Candidate, scale: float) -> float:
    """As much of a candidate's slope as difference quotients along its gradient bear out.

    Autodiff alone can be wrong, at a kink or under a custom derivative. A quotient alone can be
    wrong too, since a short step magnifies the rounding of the outputs.
    """
    probe = probe.of(np.full(probe.rows, candidate.row))
    steps = scale * np.geomspace(1, 1e-4, probe.rows) * (-1) ** np.arange(probe.rows)
    centres = np.tile(candidate.point, (probe.rows, 1))
    points = np.stack([centres, centres + steps.astype("f")[:, None] * unit(candidate.gradient)])
    ends = np.stack([probe.outputs(side) for side in points])
    quotients = _quotients(ends, points, _OUTPUT_ROUNDING, _noise(probe, points[1], ends[1]))
    return min(candidate.slope, _largest(quotients))


def _schedule(climbs: int) -> list[tuple[float, float]]:
    """For each step, half the distance within a pair and the length of its move, over the scale.

    The steps in which the pairs stay put are power steps on the Jacobian. The first is wide, for
    models whose slope only a difference quotient can show.
    """
    spans, moves = np.geomspace(_WIDEST, 0.01, climbs), np.geomspace(0.12, 0.01, climbs)
    climbing = zip(spans.tolist(), moves.tolist(), strict=True)
    return [(_WIDEST, 0.0), *[(1e-3, 0.0)] * 2, *climbing, *[(1e-3, 0.0)] * _POWER_STEPS]


@np.errstate(all="ignore")
def steepest_slope(starts: Probe, climbs: int, reach: float, rng: np.random.Generator) -> float:
    """A slope that the model attains, so that no Lipschitz constant is smaller.

    Args:
        starts: The search starts from the first half of its examples.
        climbs: How many times the pairs move.
        reach: How far the search may go from those examples. It may be infinite.
        rng: Draws the first directions.
    """
    pairs, scale = starts.rows // 2, min(starts.scale, reach / 3)
    probe = starts.of(np.arange(starts.rows) % pairs)
    directions = unit(rng.standard_normal(probe.points[:pairs].shape, np.float32))
    cotangents = unit(rng.standard_normal((pairs, probe.output_size), np.float32))
    # Data often lie exactly on a kink, as a black pixel does. A small random move leaves it.
    moves = 1e-4 * scale * directions
    velocities = np.zeros_like(moves)

    best, widest_quotient = None, 0.0
    schedule = _schedule(climbs)
    with progress_bar("Lipschitz constant, from below", len(schedule)) as bar:
        for span, move in schedule:
            centres, offsets = probe.points[:pairs] + moves, span * scale * directions
            points = np.concatenate([centres + offsets, centres - offsets])
            outputs, gradients = probe(points, np.tile(cotangents, (2, 1)))
            ends = outputs.reshape(2, pairs, -1)

            slopes = np.nan_to_num(lengths(gradients).ravel(), nan=0, posinf=0)
            row = int(slopes.argmax())
            if slopes[row] > (best.slope if best else 0):
                best = _Candidate(float(slopes[row]), row, points[row], gradients[row, None])
            if best is None and span == _WIDEST:
                noise = _noise(probe, points, outputs)
                quotients = _quotients(ends, points.reshape(2, pairs, -1), _ROUNDING, noise)
                widest_quotient = max(widest_quotient, _largest(quotients))

            ahead, behind = gradients[:pairs], gradients[pairs:]
            cotangents = unit(ends[0] - ends[1], otherwise=cotangents)
            directions = unit(ahead + behind, otherwise=directions)
            velocities = _MOMENTUM * velocities + unit(ahead - behind)
            moves += move * scale * velocities
            moves *= np.fmin(1, reach / 2 / lengths(moves)).astype(np.float32)
            bar.update()
    # Where autodiff gives nothing, as through a `while_loop`, long steps in random directions do.
    return (_confirmed(probe, best, scale) if best else widest_quotient) / (1 + _ROUNDING)
