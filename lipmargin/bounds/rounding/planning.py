"""From a measured network to its rounding bound, with one pass over the data in between."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from lipmargin.bounds.rounding import arrays, search, theta
from lipmargin.bounds.rounding.message import Message
from lipmargin.bounds.rounding.result import RoundingBound
from lipmargin.classification import PADDING, PerExample, Stream
from lipmargin.network import measurement
from lipmargin.network.graph import Network
from lipmargin.network.weights import Weights
from lipmargin.norms import intervals
from lipmargin.operators.protocol import OperatorWeights

_MOST_COPIES = 2
_FEWEST_PILOT_EXAMPLES, _MOST_PILOT_EXAMPLES = 256, 2048
_SHORT_ENOUGH = 3  # Bits a weight. An array that is exact at this length gains nothing by rounding.
_LEAST_SHARE = 0.02  # Of the code. Rounding less than this is not worth a pass.
_OWN_STREAM = 15  # The steps depend on the start vectors that measured the true network.


class Tolerances(NamedTuple):
    """How the true network was measured. With the same, the residuals share its compiled code.

    Attributes:
        rtol: The relative width of each interval.
        delta: The chance that one interval fails.
        key: Draws the start vectors.
    """

    rtol: float
    delta: float
    key: jax.Array | None


class _Copy(NamedTuple):
    """A rounded network: the nats of its message, and the job that gives its losses."""

    parts: dict[str, float]
    job: PerExample


class Plan:
    """The rounded copies of a network that are worth a pass over its training set.

    Make one, run its `jobs` in the pass that gives the true margins, and call `bound`.

    Args:
        network: The network.
        weights: Its arrays.
        reference: Those that were fixed before the sample was drawn, if any.
        measured: Its norms.
        stream: The training set. A few of its examples are read, but no pass is used up.
        tolerances: Those of `measured`.
        delta: The chance that the bound may fail, less that of `measured`.
        fitted_bits: The bits of what was fitted to the sample outside the model.

    Attributes:
        jobs: For `stream.map`. There are none if writing all arrays exactly is best.
    """

    def __init__(
        self,
        network: Network,
        weights: Weights,
        reference: Weights | None,
        measured: measurement.Measurement,
        stream: Stream,
        *,
        tolerances: Tolerances,
        delta: float,
        fitted_bits: float = 0,
    ) -> None:
        self._network, self._weights, self._tolerances = network, weights, tolerances
        self._message = Message(network.model, weights, reference, fitted_bits)
        self._exact_parts = self._message.parts({}, np.zeros(0))
        self._classes, self._delta, self._copies = stream.logits.classes, delta, []

        # The intervals' share is set aside whether or not they are used, so that the sample's share
        # does not depend on the sample. Where it would be too much, nothing is rounded.
        for_intervals = _MOST_COPIES * len(network.layers) * tolerances.delta
        if for_intervals <= delta / 2:
            self._delta -= for_intervals
            with np.errstate(all="ignore"):
                self._copies = self._search(measured, stream)
        self.jobs = [copy.job for copy in self._copies]

    def bound(self, results: Sequence[np.ndarray], error: float, n: int) -> RoundingBound:
        """The best of the bounds for the rounded copies and for the exact network.

        Args:
            results: Those of `jobs`.
            error: The true network's training error, as it runs. With logits for each token, that
                is the mean over the examples of each one's share of wrong tokens.
            n: The number of training examples.
        """
        bounds = [self._bound(self._exact_parts, error, n)]
        for copy, losses in zip(self._copies, results, strict=True):
            # By Lemma 1 the loss is at least the error. This keeps it so in float32 too.
            bounds.append(self._bound(copy.parts, max(losses.mean(dtype=float), error), n))
        return min(bounds, key=search.merit)

    def _bound(self, parts: dict[str, float], loss: float, n: int) -> RoundingBound:
        return RoundingBound(float(loss), n, self._delta, self._classes, parts, self._message.sizes)

    def _search(self, measured: measurement.Measurement, stream: Stream) -> list[_Copy]:
        places = self._worth_rounding()
        if not places:
            return []
        options = {place: search.Options(self._message.trained[place]) for place in places}
        terms = theta.ThetaTerms.of(self._network, places)
        carrier = theta.Theta(terms, self._weights, measured)
        pilot = self._pilot(carrier, options, stream)
        chosen = search.best_steps(options, pilot, self._bound(self._exact_parts, 0, 1), stream.n)
        copies = (self._copy(carrier, options, steps) for steps in chosen[:_MOST_COPIES])
        return [copy for copy in copies if copy is not None]

    def _worth_rounding(self) -> list[int]:
        model, trained = self._network.model, self._message.trained
        # A small change in a variance can be a large one in its layer, which the search cannot see.
        roots = (op for op in model.program.ops if op.name in ("sqrt", "rsqrt"))
        radicands = [op.inputs[0] for op in roots if op.inputs[0] in model.learned]
        variances = {x for x in model.arrays_behind(*radicands) if len(x.shape) <= 1}
        places = [
            place
            for place in sorted(theta.roundable(self._network) & trained.keys())
            if model.params[place] not in variances
            and trained[place].exact_bits > _SHORT_ENOUGH * trained[place].values.size
            and np.isfinite(trained[place].values).all()
        ]
        nats = np.log(2) * sum(trained[place].exact_bits for place in places)
        return places if nats >= _LEAST_SHARE * sum(self._exact_parts.values()) else []

    def _pilot(
        self, carrier: theta.Theta, options: dict[int, search.Options], stream: Stream
    ) -> search.Pilot:
        terms = carrier.terms
        wanted = _MOST_PILOT_EXAMPLES if stream.n is None else stream.n // 8
        batch = stream.spread(min(max(wanted, _FEWEST_PILOT_EXAMPLES), _MOST_PILOT_EXAMPLES))
        job = PerExample(functools.partial(theta.margins_and_norms, terms), self._weights)
        ((margins, norms),) = stream.over(batch).map(job)
        is_labelled = (batch.labels != PADDING).reshape(batch.size, -1)

        # All arrays change at once, and each is blamed for all of the terms that it goes into.
        trial = self._with({place: option.trial() for place, option in options.items()})
        columns = np.minimum(np.arange(len(terms.arrays)), len(terms.layers))
        sizes = norms[:, columns] * carrier.estimate(trial)
        blamed = ([place in arrays for arrays in terms.arrays] for place in options)
        return search.Pilot(
            margins=margins.reshape(batch.size, -1).astype(float),
            weights=is_labelled / is_labelled.sum(axis=1, keepdims=True) / batch.size,
            thetas=np.stack([sizes[:, is_blamed].sum(axis=1) for is_blamed in blamed], axis=1),
        )

    def _copy(
        self, carrier: theta.Theta, options: dict[int, search.Options], steps: search.Steps
    ) -> _Copy | None:
        """The network with these steps, unless its theta is not finite."""
        trained = self._message.trained
        written = {
            place: arrays.rounded(trained[place].values, options[place].origin, step)
            for place, step in steps.items()
        }
        written = {i: new for i, new in written.items() if new.bits < trained[i].exact_bits}
        rounded = self._with({place: new.array for place, new in written.items()})
        coefficients = carrier.coefficients(rounded, written.keys(), self._upper_ends)
        if not (written and np.isfinite(np.float32(coefficients)).all()):
            return None
        # The reader does not know which layers have terms, so every layer needs its flag.
        without_terms = len(self._network.layers) - len(carrier.terms.layers)
        parts = self._message.parts(written, np.pad(coefficients, (0, without_terms)))
        losses = functools.partial(theta.margin_losses, carrier.terms)
        return _Copy(parts, PerExample(losses, rounded, coefficients.astype(np.float32)))

    def _with(self, changes: dict[int, np.ndarray]) -> Weights:
        """The weights with some arrays replaced."""
        params = list(self._weights.params)
        for place, array in changes.items():
            params[place] = jax.device_put(array)
        return self._weights._replace(params=params)

    def _upper_ends(self, kernels: list[OperatorWeights]) -> np.ndarray:
        operators, (rtol, delta, key) = tuple(self._network.stacks), self._tolerances
        randomness = jax.device_put(intervals.gaussians(key, operators, stream=_OWN_STREAM))
        stacks = measurement.compiled_intervals(
            operators, jax.device_put(kernels), randomness, rtol, delta
        )
        upper_ends = np.concatenate([np.asarray(stack.upper, float) for stack in stacks])
        return self._network.in_layer_order(upper_ends)
