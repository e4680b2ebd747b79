"""Theta: the most that rounding can move an example's margin. It is Lemma 1 of the docs.

Theta is a sum of terms, one for each layer and each bias that rounding may change. A term is the
gain from there to the margin, times the norm of the change, times the norm of the layer's input.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin import classification
from lipmargin.bounds.rounding import code
from lipmargin.classification import LogitShape
from lipmargin.network import measurement
from lipmargin.network.gains import gains
from lipmargin.network.graph import Network
from lipmargin.network.layers import TrainedLayer
from lipmargin.network.steps import FrozenLayer, Step
from lipmargin.network.weights import Weights
from lipmargin.numerics import backend, scaling
from lipmargin.operators.diagonal import Diagonal
from lipmargin.operators.protocol import OperatorWeights
from lipmargin.tracing.program import Value

_DIGITS = 4
_FOLDING_ERROR = 1e-6  # Of a kernel or a bias that was multiplied by its scales in float32.
_SMALLEST_COEFFICIENT = 2.0**-100
_TAKE_BIASES = ("add", "add_any", "sub", "concatenate")

UpperEnds = Callable[[list[OperatorWeights]], np.ndarray]
"""From the kernels of a network's stacks to an upper end of each layer's norm, in layer order."""


def roundable(network: Network) -> set[int]:
    """The places in `params` of the arrays for which Lemma 1 holds.

    The program must use such an array in nothing but layers and biases, and every gain from those
    to the logits must hold for all inputs. A product's gain does not: it depends on sizes, which
    rounding changes.
    """
    model = network.model
    if model.is_half_precision:
        return set()  # The rounding of its activations is a jump, which has no gain.
    blocked = network.upstream_of(lambda step: bool(step.obstacle or step.product))
    allowed: list[Value] = []
    barred: list[Value] = []
    for output, step in network.steps.items():
        is_allowed = output not in blocked and _moves_by_its_residual(network, step)
        (allowed if is_allowed else barred).extend(_constants(network, step))
    usable = set(model.arrays_behind(*allowed))
    usable.difference_update(model.arrays_behind(*barred), network.loose_arrays)
    return {i for i, value in enumerate(model.params) if value in usable and value.is_real}


def _moves_by_its_residual(network: Network, step: Step) -> bool:
    """Whether a change in the step's constants moves its output just as a term of theta says."""
    model, layer = network.model, step.layer
    if step.obstacle or step.product:
        return False
    if not isinstance(layer, TrainedLayer):
        return layer is None and step.op.name in _TAKE_BIASES and step.op.outputs[0].is_real
    is_slope = isinstance(layer.operator, Diagonal) and layer.operator.one_sided
    has_rows = layer.is_embedding or layer.input in model.places or not model.keeps_examples_apart
    return has_rows and not is_slope


def _constants(network: Network, step: Step) -> list[Value]:
    """All that a step reads and that does not move."""
    if isinstance(step.layer, TrainedLayer):
        return [step.layer.weight, *(part.constant for part in step.layer.tail)]
    own = [value for value in step.op.inputs if value not in network.model.moving]
    return [*step.layer.constants, *own] if isinstance(step.layer, FrozenLayer) else own


class ThetaTerms(NamedTuple):
    """The terms of theta that some arrays can make nonzero. It is a static argument of `jit`.

    Attributes:
        network: The network.
        layers: Places in `network.layers`. Their terms come first.
        biases: Places in `network.biases`.
        arrays: For each term, the places in `params` of those arrays that go into it.
    """

    network: Network
    layers: tuple[int, ...]
    biases: tuple[int, ...]
    arrays: tuple[frozenset[int], ...]

    @classmethod
    def of(cls, network: Network, places: Collection[int]) -> "ThetaTerms":
        """The terms for the arrays at these `roundable` places."""
        model = network.model
        place_of = {model.params[i]: i for i in places}

        def behind(constants: Sequence[Value]) -> frozenset[int]:
            return frozenset(place_of[x] for x in model.arrays_behind(*constants) if x in place_of)

        in_layers = [
            behind([layer.weight, *(part.constant for part in layer.tail if part.is_scale)])
            for layer in network.layers
        ]
        in_biases = [
            behind(
                [part.constant for part in step.layer.tail]
                if isinstance(step.layer, TrainedLayer)
                else _constants(network, step)
            )
            for step in network.steps.values()
            for bias in step.biases
            if bias.entries
        ]
        return cls(
            network,
            layers=tuple(i for i, arrays in enumerate(in_layers) if arrays),
            biases=tuple(i for i, arrays in enumerate(in_biases) if arrays),
            arrays=tuple(filter(None, in_layers + in_biases)),
        )


class Theta:
    """Works out theta for rounded copies of one network.

    Args:
        terms: The terms that may be nonzero.
        weights: The true network's arrays.
        measured: The true network's norms.

    Attributes:
        terms: As given.
    """

    def __init__(
        self, terms: ThetaTerms, weights: Weights, measured: measurement.Measurement
    ) -> None:
        network, self.terms = terms.network, terms
        self._kernels = jax.device_get(measurement.compiled_kernels(network, weights))
        self._biases = jax.device_get(_bias_arrays(terms, weights))
        self._layer_norms = np.asarray(measured.upper_ends, float)[list(terms.layers)]
        self._gains = _gains_to_margin(terms, weights, measured)

    def estimate(self, rounded: Weights) -> np.ndarray:
        """About what multiplies each term's input norm, if the changes are like white noise."""
        network, norms = self.terms.network, np.zeros(self.terms.network.measured)
        stacks = zip(network.stacks.items(), self._residuals(rounded), strict=True)
        for (_, indices), residuals in stacks:
            if indices[0] < len(network.layers):
                for i, residual in zip(indices, residuals, strict=True):
                    norms[i] = _norm_of_noise(network.layers[i], residual)
        return self._gains * np.append(norms[list(self.terms.layers)], self._bias_norms(rounded))

    def coefficients(
        self, rounded: Weights, changed: Collection[int], upper_ends: UpperEnds
    ) -> np.ndarray:
        """Theta's coefficients, rounded up: one for each of `terms.layers`, and then a constant.

        Args:
            rounded: The rounded network's arrays.
            changed: The places in `params` where they may differ from the true ones.
            upper_ends: Measures the residual kernels.
        """
        layers = list(self.terms.layers)
        layer_norms = upper_ends(self._residuals(rounded))[layers] if layers else np.zeros(0)
        norms = np.append(
            layer_norms + _FOLDING_ERROR * self._layer_norms, self._bias_norms(rounded)
        )
        is_changed = [not arrays.isdisjoint(changed) for arrays in self.terms.arrays]
        sizes = np.where(is_changed, np.maximum(self._gains * norms, _SMALLEST_COEFFICIENT), 0)
        sizes = np.append(sizes[: len(layers)], sizes[len(layers) :].sum())
        return code.shortened(sizes, _DIGITS, up=True)

    def _residuals(self, rounded: Weights) -> list[OperatorWeights]:
        """The stacks of A - Â. In the stacks' own shapes, measuring them compiles nothing."""
        kernels = jax.device_get(measurement.compiled_kernels(self.terms.network, rounded))
        trained = len({layer.operator for layer in self.terms.network.layers})
        return [*map(np.subtract, self._kernels[:trained], kernels), *kernels[trained:]]

    def _bias_norms(self, rounded: Weights) -> np.ndarray:
        """For each bias, the norm of its change as one example sees it."""
        biases = (self.terms.network.biases[i] for i in self.terms.biases)
        arrays = zip(self._biases, jax.device_get(_bias_arrays(self.terms, rounded)), strict=True)
        return np.array(
            [
                bias.spread * (_norm(true - other) + _FOLDING_ERROR * _norm(true))
                for bias, (true, other) in zip(biases, arrays, strict=True)
            ]
        )


@functools.partial(jax.jit, static_argnums=0)
def margins_and_norms(
    terms: ThetaTerms, weights: Weights, leaves: list[jax.Array], labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One forward pass.

    Returns:
        The margins, shaped like `labels`. And `(examples, layers + 1)`: the norms of the inputs of
        `terms.layers`, then a one for theta's constant.
    """
    model, count = terms.network.model, len(labels)
    layers = [terms.network.layers[i] for i in terms.layers]
    wanted = [layer.input for layer in layers if not layer.is_embedding]
    logits, *inputs = model.values(weights, leaves, [model.output, *wanted])
    norms = {
        value: jax.vmap(scaling.norm)(rows.astype(jnp.float32))
        for value, rows in zip(wanted, inputs, strict=True)
    }
    ones = jnp.ones(count, jnp.float32)
    # An embedding acts on a one-hot vector for each token.
    columns = [
        ones * math.sqrt(layer.operator.repeats) if layer.is_embedding else norms[layer.input]
        for layer in layers
    ]
    margins = classification.margins(logits.reshape(count, *model.output.shape[1:]), labels)
    return margins.astype(jnp.float32), jnp.stack([*columns, ones], axis=1)


def margin_losses(
    terms: ThetaTerms,
    rounded: Weights,
    coefficients: jax.Array,
    leaves: list[jax.Array],
    labels: jax.Array,
) -> jax.Array:
    """For each example, the share of its labels at which the rounded margin is not above theta."""
    return _losses(coefficients, *margins_and_norms(terms, rounded, leaves, labels), labels)


@jax.jit
def _losses(
    coefficients: jax.Array, margins: jax.Array, norms: jax.Array, labels: jax.Array
) -> jax.Array:
    theta = jnp.sum(coefficients[None, :] * norms, axis=1, keepdims=True)
    margins, labels = margins.reshape(len(theta), -1), labels.reshape(len(theta), -1)
    is_lost = jnp.where(margins > theta, 0.0, 1.0)  # NaN on either side counts as a loss.
    return is_lost.mean(axis=1, where=labels != classification.PADDING)


@functools.partial(backend.jit_without_tuning, static_argnums=0)
def _bias_arrays(terms: ThetaTerms, weights: Weights) -> list[jax.Array]:
    values = terms.network.model.evaluation(weights)
    return [terms.network.biases[i].array(values) for i in terms.biases]


_gains = backend.jit_without_tuning(gains, static_argnums=0)


def _gains_to_margin(
    terms: ThetaTerms, weights: Weights, measured: measurement.Measurement
) -> np.ndarray:
    """For each term, all that multiplies the norms of the change and of the input."""
    network, model = terms.network, terms.network.model
    if network.obstacle:
        carried = _gains(network, weights, measured.upper_ends)
    else:
        carried = measured.totals.gains
    after = np.exp(np.asarray(carried.after, float))
    after_biases = np.exp(np.asarray(carried.after_biases, float))

    def of_layer(i: int) -> float:
        layer = network.layers[i]
        broadcast = math.prod(network.steps[layer.output].gains)
        summing = scaling.rounding_allowance(layer.input.size // model.batch_size)
        return after[i] * broadcast * (1 + summing)

    factor = LogitShape.of(model.output.shape).margin_lipschitz * (
        1 + scaling.rounding_allowance(0)
    )
    if not model.keeps_examples_apart:
        # Such a model is run on copies of each example, and every copy's change may reach it.
        factor *= math.sqrt(model.batch_size)
    return factor * np.append(list(map(of_layer, terms.layers)), after_biases[list(terms.biases)])


def _norm(array: np.ndarray) -> float:
    return math.sqrt(np.sum(np.square(array, dtype=float)))


def _norm_of_noise(layer: TrainedLayer, kernel: np.ndarray) -> float:
    """The typical spectral norm of a layer with independent weights of this kernel's size."""
    operator, deviation = layer.operator, _norm(kernel) / math.sqrt(kernel.size)
    if isinstance(operator, Diagonal):
        return math.sqrt(3) * deviation
    sides = math.sqrt(operator.inputs) + math.sqrt(operator.units / operator.groups)
    return deviation * math.sqrt(math.prod(kernel.shape[:-2])) * sides
