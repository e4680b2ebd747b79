"""`analyze`: from a model and its data to a `Report`."""

import dataclasses
import math
from collections.abc import Iterable

import jax
import numpy as np
from numpy.typing import ArrayLike

from lipmargin.analysis import certificates, passes, summaries
from lipmargin.analysis.certificates import Certificate
from lipmargin.analysis.passes import Predictions
from lipmargin.analysis.report import AsRun, Report
from lipmargin.bounds import catalog
from lipmargin.bounds.rounding import Plan, RoundingBound, Tolerances
from lipmargin.bounds.statistics import ErrorBound, Missing
from lipmargin.classification import Examples, Stream, to_numpy
from lipmargin.lipschitz import local
from lipmargin.network.reading import ApplyFn
from lipmargin.network.weights import PyTree, Weights, read_reference
from lipmargin.numerics import backend


def analyze(
    apply_fn: ApplyFn,
    params: PyTree,
    inputs: PyTree | Iterable,
    labels: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    test: Iterable | None = None,
    reference: PyTree = None,
    delta: float = 0.01,
    tight: bool = False,
    rounding: bool = True,
    fitted_bits: float = 0,
    input_scale: ArrayLike = 1.0,
    key: jax.Array | None = None,
    rtol: float = 1e-3,
    batch_size: int | None = None,
) -> Report:
    """Reports a trained model's norms, margins, certified radii and generalization bounds.

    Every model gets a report: what cannot be computed is left out, with its reason. All numbers are
    those of the real-valued function, computed in float32 at the highest precision. The data is
    streamed over this process's devices. This runs on the host, and does not work under `jit`.

    Args:
        apply_fn: `apply_fn(params, batch)` returns logits, in inference mode. Their shape is
            `(n, classes)`, `(n, ..., classes)` for tokens, or `(n, 1)` or `(n,)` for a single
            logit. A final softmax, log-softmax or sigmoid of one logit is left out.
        params: Any pytree, batch statistics included.
        inputs: The whole training set: an array of shape `(n, ...)` or a pytree of them, from
            NumPy, JAX, pandas or PyTorch. Without `labels`, an iterable of `(x, y)` or
            `(x, y, mask)` batches of any sizes, which need be readable only once.
        labels: Class indices of shape `(n,)`, `(n, 1)` or `(n, ...)` for tokens, as integers,
            booleans or whole floats, or one-hot rows. A token with a negative label is padding.
        mask: True for the examples or tokens that count, in the shape of the class indices.
        test: Held-out data: `(x, y)`, `(x, y, mask)`, or an iterable of them.
        reference: A pytree like `params`, chosen without looking at the data. The bounds pay only
            for the distance from it. By default, zero.
        delta: Each bound fails with at most this probability, its norms' intervals included.
        tight: Whether the Lipschitz constant's ends and the radii come from the longer search of
            `lipschitz_constant`, and a sample is attacked.
        rounding: Whether to compute `rounding_bound`, which costs further forward passes.
        fitted_bits: The bits of any preprocessing that was fitted to the training set and applied
            outside `apply_fn`. The bounds pay for them.
        input_scale: What that preprocessing divided the inputs by: a number or an array. Distances
            are then in the data's own units.
        key: Draws the intervals' start vectors. By default they are one fixed draw.
        rtol: Each interval's upper end is within this share of its lower end.
        batch_size: How many examples to compute at once, over all of this process's devices.

    Returns:
        A `Report`. Print it for a summary.

    Raises:
        ValueError: If the data is empty, malformed or not finite, if a label names no class, if a
            setting is out of range, or if the model mixes the examples of a batch.

    References:
        Bartlett, Foster and Telgarsky, Spectrally-normalized margin bounds for neural networks,
        NeurIPS 2017.

    >>> inputs, kernel = np.float32([[2, 0], [0, 1], [1, 2]]), np.eye(2, dtype=np.float32)
    >>> report = analyze(lambda w, x: x @ w, kernel, inputs, [0, 1, 0])
    >>> report.margins.tolist(), report.certified_radii.round(2).tolist()
    ([2.0, 1.0, -1.0], [1.41, 0.71, 0.0])
    """
    scales = np.abs(to_numpy(input_scale).astype(float))
    _check_settings(scales, fitted_bits, batch_size)
    # Each distance is converted so that it stays on its own side of the truth.
    least_scale, mean_scale, greatest_scale = scales.min(), scales.mean(), scales.max()
    train_examples = _training_examples(inputs, labels, mask)
    test_examples = None if test is None else Examples(test)
    network, weights = certificates.read(apply_fn, params, train_examples, batch_size)
    test_network, test_weights = network, weights
    if test_examples and test_examples.example != train_examples.example:
        test_network, test_weights = certificates.read(apply_fn, params, test_examples, batch_size)

    with backend.without_callers_mesh():
        stream = passes.stream_for(network, train_examples, batch_size)
        settings = certificates.Settings(delta, tight, key, rtol)
        reference = certificates.on_one_device(reference)
        certificate = certificates.certify(network, weights, reference, settings)
        weights, reference = certificate.weights, read_reference(reference, certificate.weights)
        loose_bits: dict[str, float] = {
            **network.loose_bits(weights, reference),
            **({"fitted preprocessing": float(fitted_bits)} if fitted_bits else {}),
        }
        rounded: ErrorBound | Missing = Missing("It was skipped, with rounding=False.")
        if rounding:
            trained, rounded = _with_rounding(certificate, reference, stream, settings, fitted_bits)
        else:
            trained, _ = passes.predict(network, weights, certificate.pairs, stream)
        nearby = local.explore(network, weights, *stream.sample, tight=tight, key=key)
        certificate = certificate.checked_against(nearby.log_lipschitz_lower)

        tested, test_radii = None, None
        if test_examples:
            own = certificate
            if test_network != network:
                own = certificates.certify(test_network, test_weights, None, settings)
                own = dataclasses.replace(own, refutation=certificate.refutation)
            tested = _tested(own, test_examples, batch_size)
            test_radii = own.radii(tested, least_scale)

        statistics = summaries.statistics(
            certificate, stream.logits, trained, tested, rounded, sum(loose_bits.values()), delta
        )
        earlier_bounds = summaries.leading_terms(certificate, statistics.data)

    bounds, missing = catalog.compute_all(statistics)
    attack_distances = nearby.attack_distances
    return Report(
        layers=jax.tree.map(float, jax.device_get(certificate.measurement.layers)),
        log_lipschitz=certificate.log_lipschitz,
        log_lipschitz_lower=nearby.log_lipschitz_lower,
        log_complexity=statistics.log_complexity,
        obstacle=certificate.obstacle,
        tight=bool(tight),
        data_norm=statistics.data.frobenius,
        classes=statistics.classes,
        margins=statistics.train.values,
        token_counts=statistics.train.token_counts,
        test_margins=statistics.test and statistics.test.values,
        test_token_counts=statistics.test and statistics.test.token_counts,
        as_run=_as_run(trained, tested),
        space=network.space,
        input_scale=float(least_scale),
        pair_radii=certificate.radii(trained, least_scale),
        test_pair_radii=test_radii,
        sample_indices=stream.sample_indices,
        local_margins=mean_scale * nearby.local_margins,
        attack_distances=None if attack_distances is None else greatest_scale * attack_distances,
        delta=float(delta),
        bounds=bounds,
        missing=missing,
        loose_bits=loose_bits,
        earlier_bounds=earlier_bounds,
    )


def _check_settings(scales: np.ndarray, fitted_bits: float, batch_size: int | None) -> None:
    if not (scales.size and np.all((scales > 0) & np.isfinite(scales))):
        raise ValueError(f"input_scale must be finite and not zero, but is {scales}.")
    if not 0 <= fitted_bits < math.inf:
        raise ValueError(f"fitted_bits must be finite and 0 or more, but is {fitted_bits}.")
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be positive, but is {batch_size}.")


def _training_examples(
    inputs: PyTree | Iterable, labels: ArrayLike | None, mask: ArrayLike | None
) -> Examples:
    if labels is None:
        if mask is not None:
            raise ValueError("mask goes with labels. For an iterable, give (x, y, mask) batches.")
        return Examples(inputs)
    targets = [labels] if mask is None else [labels, mask]
    return Examples((inputs, *map(to_numpy, targets)))


def _with_rounding(
    certificate: Certificate,
    reference: Weights | None,
    stream: Stream,
    settings: certificates.Settings,
    fitted_bits: float,
) -> tuple[Predictions, RoundingBound]:
    """The predictions on the training set and the rounding bound, from one pass."""
    network, weights = certificate.network, certificate.weights
    plan = Plan(
        network,
        weights,
        reference,
        certificate.measurement,
        stream,
        tolerances=Tolerances(settings.rtol, certificate.layer_delta, settings.key),
        delta=certificate.sample_delta(settings.delta),
        fitted_bits=fitted_bits,
    )
    predictions, results = passes.predict(network, weights, certificate.pairs, stream, plan.jobs)
    # With the larger of the two errors, the bound holds for the model as it runs too.
    margins, as_run = predictions.margins, predictions.as_run()
    error = max(margins.example_error_rate, as_run.example_error_rate)
    return predictions, plan.bound(results, error, margins.n)


def _tested(certificate: Certificate, examples: Examples, batch_size: int | None) -> Predictions:
    """The predictions on a test set."""
    network = certificate.network
    stream = passes.stream_for(network, examples, batch_size)
    predictions, _ = passes.predict(network, certificate.weights, certificate.pairs, stream)
    return predictions


@np.errstate(invalid="ignore")
def _as_run(trained: Predictions, tested: Predictions | None) -> AsRun | None:
    """How the model as run departs from the real-valued function, if it may."""
    sets = [trained] if tested is None else [trained, tested]
    if all(predictions.margins_as_run is None for predictions in sets):
        return None
    exact = np.concatenate([predictions.margins.values for predictions in sets])
    as_run = [predictions.as_run() for predictions in sets]
    rounded = np.concatenate([margins.values for margins in as_run])
    return AsRun(
        train_error=as_run[0].error_rate,
        test_error=None if tested is None else as_run[1].error_rate,
        largest_margin_change=float(np.max(np.abs(rounded - exact))),
        changed_share=float(np.mean((rounded > 0) != (exact > 0))),
    )
