"""From a measured network to the plain statistics that the bounds are functions of."""

import functools
import math
from typing import cast

import jax
import numpy as np

from lipmargin.analysis.certificates import Certificate
from lipmargin.analysis.passes import Predictions
from lipmargin.bounds import earlier, theorem
from lipmargin.bounds.statistics import DataNorms, ErrorBound, Missing, Statistics
from lipmargin.classification import LogitShape
from lipmargin.network.graph import Network
from lipmargin.network.measurement import Measurement
from lipmargin.network.weights import Weights
from lipmargin.numerics import backend, log_space, scaling, stacks
from lipmargin.operators.linear import Linear


@np.errstate(all="ignore")
def statistics(
    certificate: Certificate,
    logits: LogitShape,
    trained: Predictions,
    tested: Predictions | None,
    rounded: ErrorBound | Missing,
    loose_bits: float,
    delta: float,
) -> Statistics:
    """All that the bounds need.

    Args:
        certificate: The measured network.
        logits: What it predicts for one example.
        trained: Its predictions on the training set.
        tested: Those on the test set, if there is one.
        rounded: The outcome of the search for a rounded network.
        loose_bits: The bits of all that might have been learned outside the layers and biases.
        delta: The chance that a bound may fail.
    """
    network, measurement = certificate.network, _in_float64(certificate.measurement)
    data, outside = trained.data_norms(), _outside_theorem(certificate)
    if outside is None and loose_bits == math.inf:
        outside = Missing("The model calls out to code whose numbers lipmargin cannot count.")
    return Statistics(
        train=trained.margins,
        test=None if tested is None else tested.margins,
        classes=logits.classes,
        data=data,
        log_lipschitz=math.inf if certificate.obstacle else float(measurement.log_lipschitz),
        log_complexity=math.inf if certificate.obstacle else float(measurement.log_complexity),
        names=[*network.names, *(bias.name for bias in network.biases)],
        cover=outside
        or theorem.cover_of(
            network, measurement.totals, _log_rms(data), loose_bits, logits.margin_lipschitz
        ),
        chain=outside or _chain(network, measurement, data, loose_bits),
        rounding=Missing(certificate.refutation) if certificate.refutation else rounded,
        delta=delta,
        sample_delta=certificate.sample_delta(delta),
    )


def _chain(
    network: Network, measurement: Measurement, data: DataNorms, loose_bits: float
) -> theorem.Chain | Missing:
    """What the paper's lemma needs, or why it does not cover the network."""
    gains, layers = measurement.totals.gains, measurement.layers.values()
    if not (network.is_chain and log_space.is_zero(gains.largest_constant)):
        return Missing(
            "The paper's lemma covers only chains of layers without biases, whose activations are "
            "0 at 0."
        )
    return theorem.Chain(
        spectral=np.array([layer.spectral.upper for layer in layers]),
        group=np.array([layer.group for layer in layers]),
        log_rho=float(gains.fixed - gains.before[0]),
        width=max(network.width, 2),  # A single logit stands for two.
        log_rms=float(_log_rms(data) + gains.before[0]),
        loose_bits=loose_bits,
    )


@np.errstate(all="ignore")
def leading_terms(certificate: Certificate, data: DataNorms) -> dict[str, float]:
    """`Report.earlier_bounds`: ln of the leading term of each work that covers the network."""
    network, measurement = certificate.network, _in_float64(certificate.measurement)
    if _outside_theorem(certificate) or not network.layers:
        return {}
    terms: dict[str, float] = {}
    if network.is_relu_chain:
        spectral = np.array([layer.spectral.upper for layer in measurement.layers.values()])
        frobenius, row_sums = np.asarray(_entrywise_norms(network, certificate.weights), float)
        norms = earlier.ReluChain(spectral, frobenius, row_sums, network.width)
        terms |= earlier.relu_chain_terms(norms, data)
    if network.is_chain:
        terms |= earlier.paper_term(float(measurement.log_complexity), data)
    layers, biases = theorem.log_part_radii(measurement.totals, _log_rms(data))
    biases = biases + np.log([bias.entries for bias in network.biases]) / 2
    return terms | earlier.our_term(np.concatenate([layers, biases]), data)


def _outside_theorem(certificate: Certificate) -> Missing | None:
    if certificate.refutation:
        return Missing(certificate.refutation)
    reason = certificate.network.outside_theorem
    return Missing(f"The proof does not cover this model: {reason}.") if reason else None


def _in_float64(measurement: Measurement) -> Measurement:
    """On the host, where the formulas then compute in NumPy."""
    return jax.tree.map(lambda x: x.astype(float), jax.device_get(measurement))


def _log_rms(data: DataNorms) -> float:
    return float(np.log(data.frobenius / math.sqrt(data.n)))


@functools.partial(backend.jit_without_tuning, optimize=False, static_argnums=0)
def _entrywise_norms(network: Network, weights: Weights) -> tuple[jax.Array, jax.Array]:
    """Each layer's Frobenius norm, and its largest l1 norm of a row."""

    def norms(operator: Linear, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
        rescaled, scale = scaling.rescaled(kernel)
        return operator.frobenius_norm(rescaled) / scale, operator.max_row_sum(kernel)

    # A ReLU chain has no frozen layers.
    operators = cast(list[Linear], list(network.stacks))
    pairs = zip(operators, network.kernels(weights), strict=True)
    by_stack = [stacks.over(functools.partial(norms, operator), stack) for operator, stack in pairs]
    return network.in_layer_order(stacks.join(by_stack))
