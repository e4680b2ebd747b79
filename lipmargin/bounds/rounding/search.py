"""Chooses the steps, from predictions of the code's length and of theta.

Nothing here bears on the bound's validity. The code holds the steps, so any choice is allowed, and
the network that they give is measured afterwards.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.special

from lipmargin.bounds.rounding import arrays, code
from lipmargin.bounds.rounding.message import TrainedArray
from lipmargin.bounds.rounding.result import RoundingBound

_PROBE_SIZE = 1024
_LADDER = 2.0 ** (1 - np.arange(60) / 3)  # Steps, over the largest offset. The first zeroes all.
_STEP_DIGITS = 3
_PRICES = 2.0 ** np.arange(-6, 12, 0.25)  # What a typical margin's worth of theta costs a weight.
_TRIAL_SIZE = 2.0**-8
_SOFTNESS = 4

Steps = dict[int, float]
"""The steps of the arrays that are to be rounded, by their places in `params`."""


class Options:
    """The ways to write one array: exactly, or with any step of a ladder.

    Attributes:
        origin: Zero or the reference, whichever is nearer.
        trial_size: A change of this size in every entry is small.
        steps: The options' steps. The first is 0, which stands for writing exactly.
        nats: The predicted length with each.
        residuals: The predicted root mean square of the change with each, over `trial_size`.
    """

    def __init__(self, array: TrainedArray) -> None:
        self._values, self.origin = array.values, arrays.zeros_like(array.values)
        offsets = arrays.probe(array.values, _PROBE_SIZE).astype(float)
        if array.reference is not None:
            from_reference = offsets - arrays.probe(array.reference, _PROBE_SIZE).astype(float)
            if _root_mean_square(from_reference) < _root_mean_square(offsets):
                self.origin, offsets = array.reference, from_reference
        self.trial_size = float(_TRIAL_SIZE * _root_mean_square(offsets)) or 1.0

        steps = code.shortened((np.abs(offsets).max() or 1.0) * _LADDER, _STEP_DIGITS)
        integers = np.rint(offsets / steps[:, None])
        weight = array.values.size / offsets.size
        bits = [
            arrays.HEADER_BITS
            + code.number_bits(step)
            + code.integers_bits(weight * np.bincount(lengths))
            for step, lengths in zip(steps.tolist(), code.bit_lengths(integers), strict=True)
        ]
        self.steps = np.append(0, steps)
        self.nats = math.log(2) * np.append(array.exact_bits, bits)
        changes = _root_mean_square(offsets - steps[:, None] * integers)
        self.residuals = np.append(0, changes / self.trial_size)

    def trial(self) -> np.ndarray:
        """The array with every entry moved by `trial_size`, up or down."""
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), 1009)
        moved = self._values + np.resize(np.float32(self.trial_size) * signs, self._values.shape)
        return np.asarray(moved, self._values.dtype)


class Pilot(NamedTuple):
    """What a few examples tell about rounding.

    Attributes:
        margins: `(examples, tokens)`, of the true network.
        weights: `(examples, tokens)`, each margin's share of the mean loss. It is 0 for padding.
        thetas: `(examples, arrays)`, about what each array's `trial` adds to theta.
    """

    margins: np.ndarray
    weights: np.ndarray
    thetas: np.ndarray


def best_steps(
    options: Mapping[int, Options], pilot: Pilot, exact: RoundingBound, n: int | None
) -> list[Steps]:
    """The most promising steps: none if writing exactly is best, one set, or two if n is unknown.

    Args:
        options: For each array that may be rounded, by its place in `params`.
        pilot: Its `thetas` are in the order of `options`.
        exact: A bound with the nats of writing all arrays exactly. Its loss and n are not read.
        n: The number of training examples, if it is known.
    """
    candidates = _along_prices(options, pilot, exact)

    def best_at(count: int) -> tuple[Steps, RoundingBound]:
        return min(candidates, key=lambda pair: merit(dataclasses.replace(pair[1], n=count)))

    if n is not None:
        chosen = [best_at(n)[0]]
    else:
        for_few, predicted = best_at(1)
        for_many = best_at(round(min(30 * predicted.samples_needed, 1e18)))[0]
        chosen = [for_few] if for_many == for_few else [for_few, for_many]
    return list(filter(None, chosen))


def merit(bound: RoundingBound) -> tuple[float, float, float]:
    """Lower is better: the value if it says something, and else how far it is from doing so."""
    return 1.0 if bound.vacuous else bound.value, bound.samples_needed, bound.margin_loss


def _along_prices(
    options: Mapping[int, Options], pilot: Pilot, exact: RoundingBound
) -> list[tuple[Steps, RoundingBound]]:
    """For each price of theta, the steps that are cheapest at it, and their predicted bound."""
    is_right = (pilot.weights > 0) & (pilot.margins > 0)
    if not is_right.any():
        return [({}, dataclasses.replace(exact, margin_loss=1.0))]
    thetas = pilot.thetas / np.median(pilot.margins[is_right])
    margins = pilot.margins / np.median(pilot.margins[is_right])

    # At its best step an array pays about a nat for each weight for its part of theta. So prices
    # are in nats for each weight that can be rounded.
    nats = np.stack([option.nats for option in options.values()])
    residuals = np.stack([option.residuals for option in options.values()])
    sizes = np.sum(nats[:, 0]) / (32 * math.log(2))
    typical = np.nan_to_num(thetas.mean(axis=0), nan=np.inf)[:, None]
    theta_costs = np.where(np.arange(nats.shape[1]) == 0, 0, typical * residuals)
    theta_costs = np.nan_to_num(theta_costs, nan=np.inf)
    picks = [np.argmin(nats + sizes * price * theta_costs, axis=1) for price in _PRICES]

    rows, candidates = np.arange(len(options)), []
    for pick in np.unique([np.zeros(len(options), int), *picks], axis=0):
        is_rounded = pick > 0
        theta = thetas[:, is_rounded] @ residuals[rows, pick][is_rounded]
        # A soft count keeps the choice from fitting the gaps between a few examples' margins.
        is_lost = scipy.special.expit(_SOFTNESS * np.log(theta[:, None] / margins))
        loss = np.sum(pilot.weights * np.where(is_right, is_lost, 1))
        saved = np.sum(nats[:, 0] - nats[rows, pick])
        steps = {
            place: float(option.steps[i])
            for (place, option), i in zip(options.items(), pick, strict=True)
            if i > 0
        }
        parts = {"": exact.nats - float(saved)}
        loss = float(np.clip(np.nan_to_num(loss, nan=1.0), 0, 1))
        candidates.append((steps, dataclasses.replace(exact, margin_loss=loss, parts=parts)))
    return candidates


def _root_mean_square(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(np.square(x), axis=-1))
