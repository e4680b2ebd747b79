"""How far inputs are from a wrong prediction: to first order, and by a search for one.

The search follows DeepFool (Moosavi-Dezfooli, Fawzi and Frossard 2016) to the boundary with a rival
class, and then slides along that boundary towards the example.
"""

import numpy as np

from lipmargin.lipschitz.probe import Probe, lengths

_RIVALS = 3
_STEPS = 24
_SLIDE = 0.15
"""The share of its way along the boundary that a step takes back."""
_FIRST_OVERSHOOT, _LEAST_OVERSHOOT = 0.02, 2e-4


class _Contest:
    """The gaps between the labels' logits and all others, for the examples of one probe."""

    def __init__(self, probe: Probe, labels: np.ndarray) -> None:
        self._outputs = probe.logits_per_position
        self._labels = labels.reshape(len(labels), -1, 1)

    def gaps(self, outputs: np.ndarray) -> np.ndarray:
        """One for each position and class: infinite for the label itself, and for padding."""
        logits = outputs.reshape(len(outputs), -1, self._outputs)
        if self._outputs == 1:  # A single logit is the score of class 1, against 0 for class 0.
            logits = np.concatenate([np.zeros_like(logits), logits], axis=-1)
        gaps = np.take_along_axis(logits, np.maximum(self._labels, 0), axis=-1) - logits
        no_rival = (self._labels < 0) | (self._labels == np.arange(logits.shape[-1]))
        return np.where(no_rival, np.inf, gaps).reshape(len(outputs), -1)

    def cotangents(self, chosen: np.ndarray) -> np.ndarray:
        """The derivative, in the outputs, of one of each example's gaps."""
        rows, classes = np.arange(len(chosen)), max(self._outputs, 2)
        position, rival = np.divmod(chosen, classes)
        derivative = np.zeros((*self._labels.shape[:2], classes), np.float32)
        derivative[rows, position, self._labels[rows, position, 0]] = 1
        derivative[rows, position, rival] -= 1
        return derivative[..., -self._outputs :].reshape(len(chosen), -1)


@np.errstate(all="ignore")
def margins_and_slopes(probe: Probe, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Each example's least margin, and the length of that margin's gradient in the input.

    Without labels, the model's own predictions stand in for them.
    """
    outputs = probe.outputs(probe.points)
    if labels is None:
        labels = outputs.reshape(probe.rows, -1, probe.logits_per_position).argmax(axis=-1)
    contest = _Contest(probe, labels)
    gaps = contest.gaps(outputs)
    _, gradients = probe(probe.points, contest.cotangents(gaps.argmin(axis=1)))
    return gaps.min(axis=1).astype(float), lengths(gradients).ravel()


@np.errstate(all="ignore")
def attack_distances(probe: Probe, labels: np.ndarray) -> np.ndarray:
    """The distance to the nearest wrongly classified input found: infinite if there was none."""
    contest = _Contest(probe, labels)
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
