"""How far inputs are from a wrong prediction: to first order, and by a search for one.

The search follows DeepFool (Moosavi-Dezfooli, Fawzi and Frossard 2016) to the boundary with a rival
class, and then slides along that boundary towards the example.
"""

import numpy as np

from lipmargin.lipschitz.contest import Contest
from lipmargin.lipschitz.probe import Probe, lengths

_RIVALS = 3
_STEPS = 24
_SLIDE = 0.15
"""The share of its way along the boundary that a step takes back."""
_FIRST_OVERSHOOT, _LEAST_OVERSHOOT = 0.02, 2e-4


@np.errstate(all="ignore")
def margins_and_slopes(probe: Probe, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each example's least margin, and the length of that margin's gradient in the input.

    Without labels, the model's own predictions stand in for them.
    """
    if labels is None:
        outputs = probe.outputs(probe.points)
        labels = outputs.reshape(probe.rows, -1, probe.logits_per_position).argmax(axis=-1)
    outputs, gradients = probe.of_least_gaps(labels)
    gaps = Contest(probe.logits_per_position, labels).gaps(outputs)
    return gaps.min(axis=1).astype(float), lengths(gradients).ravel()


@np.errstate(all="ignore")
def attack_distances(probe: Probe, labels: np.ndarray) -> np.ndarray:
    """The distance to the nearest wrongly classified input found: infinite if there was none."""
    contest = Contest(probe.logits_per_position, labels)
    gaps = contest.gaps(probe.outputs(probe.points))
    nearest = np.where(gaps.min(axis=1) <= 0, 0, np.inf)
    for rival in np.argsort(gaps, axis=1).T[: min(_RIVALS, gaps.shape[1] - 1)]:
        cotangents, moves = contest.cotangents(rival), np.zeros_like(probe.points)
        overshoots = np.full((probe.rows, 1), _FIRST_OVERSHOOT)
        for _ in range(_STEPS):
            points = probe.points + moves
            outputs, gradients = probe(points, cotangents)
            gaps, distances = contest.gaps(outputs), lengths(points - probe.points).ravel()
            is_wrong = gaps.min(axis=1) <= 0
            nearest = np.where(is_wrong, np.minimum(nearest, distances), nearest)
            gap = np.take_along_axis(gaps, rival[:, None], axis=1)
            moves = _next_moves(moves, gap, gradients, overshoots, probe.scale)
            # Aim nearer to the boundary after a success, and further across it after a miss.
            overshoots = np.clip(overshoots * np.where(gap <= 0, 0.3, 1.7), _LEAST_OVERSHOOT, 1)
    return nearest


def _next_moves(
    moves: np.ndarray, gaps: np.ndarray, gradients: np.ndarray, overshoots: np.ndarray, scale: float
) -> np.ndarray:
    """Just across the plane where the linearised gap is zero, and nearer to the example."""
    slopes = lengths(gradients)
    normals = gradients / slopes
    across = np.sum(moves * normals, axis=1, keepdims=True)
    along = moves - across * normals
    # A nearly flat model would send the step far past where its gradient means anything.
    reach = scale + lengths(moves)
    target = across - np.clip(gaps / slopes, -reach, reach)
    ahead = (target - overshoots * np.abs(target)) * normals + (1 - _SLIDE) * along
    return np.where(np.isfinite(ahead).all(axis=1, keepdims=True), ahead, moves / 2).astype("f")
