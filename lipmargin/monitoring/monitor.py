"""Estimates of the bound's statistics at every training step, for any optax-style loop."""

import warnings
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import jax
from jax.typing import ArrayLike

from lipmargin.classification import as_argument
from lipmargin.monitoring import tracking
from lipmargin.monitoring.margins import BatchOutputs
from lipmargin.monitoring.row import Row, RowScalars, RowSettings, observe
from lipmargin.monitoring.tracking import MonitorState
from lipmargin.network.building import read_network
from lipmargin.network.graph import Network, UnsupportedOperation
from lipmargin.network.reading import ApplyFn, batch_like
from lipmargin.network.weights import PyTree, Weights, read_reference, split


class _Init(Protocol):
    def __call__(self, params: PyTree, reference: PyTree = None) -> MonitorState: ...


class _Update(Protocol):
    def __call__(
        self,
        state: MonitorState,
        params: PyTree,
        logits: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> tuple[MonitorState, Row]: ...


class Monitor(NamedTuple):
    """The two pure functions that `monitor` returns. `help` on either describes it in full.

    Attributes:
        init: `init(params, reference=None)` returns the first `MonitorState`.
        update: `update(state, params, logits=None, labels=None, mask=None)` returns the next state
            and a row, a dict of float32 scalars.
    """

    init: _Init
    update: _Update


class _FreshReader:
    """Reads a model's network, and does so anew whenever the answer could have changed.

    What a function closes over can change between calls, and only tracing it shows that. So a
    network is reused only if all of its numbers are in `params`.
    """

    def __init__(self, apply_fn: ApplyFn, example: PyTree) -> None:
        self._apply_fn, self._example = apply_fn, batch_like(example)
        self._self_contained: dict[Hashable, Network] = {}

    def __call__(self, params: PyTree) -> tuple[Network, Weights]:
        arrays, skeleton = split(params)
        key = skeleton, *((array.shape, array.dtype) for array in arrays)
        if network := self._self_contained.get(key):
            return network, Weights(arrays, captured=[])
        network, weights = read_network(self._apply_fn, params, self._example)
        # A declared constant is a number too, though it is not one that the model computes with.
        if not (network.model.closes_over_numbers or network.model.traced.declared):
            self._self_contained[key] = network
        return network, weights


def _check_steps(steps: int) -> None:
    if steps < 1:
        raise ValueError(f"steps must be at least 1, but is {steps}.")


def monitor(
    apply_fn: ApplyFn,
    example: PyTree,
    *,
    n: ArrayLike | None = None,
    data_norm: ArrayLike | None = None,
    gamma: float | None = None,
    delta: float = 0.01,
    steps: int = 3,
    axis_name: Hashable | None = None,
) -> Monitor:
    """An `init` and `update` pair that follows a model's norms and margins through training.

    The spectral norms are estimates from below, by Lanczos steps from the last update's vectors. So
    nothing in a row is a bound: for one, use `measure` or `analyze`.

    Args:
        apply_fn: `apply_fn(params, batch)` returns logits, in inference mode, as for `measure`.
        example: An array with a leading batch axis, or a pytree of them. Only shapes and dtypes
            matter.
        n: The number of training examples.
        data_norm: The Frobenius norm of all of them. With `n`, it adds the normalised entries.
        gamma: The ramp loss's margin. By default, each batch's median margin.
        delta: The failure probability in `bound_estimate`.
        steps: Lanczos steps in each update. Take more if you update less often than you train.
        axis_name: Under `pmap` or `shard_map`, the axis that the batch is split over.

    Returns:
        A `Monitor`. Both of its functions work under `jit`, `vmap` and `grad`.

    Raises:
        ValueError: If only one of `n` and `data_norm` is given, a setting is out of range, or the
            example has no batch axis.

    References:
        Bartlett, Foster and Telgarsky, Spectrally-normalized margin bounds for neural networks,
        NeurIPS 2017.

    >>> import jax.numpy as jnp
    >>> init, update = monitor(lambda w, x: x @ w, jnp.ones((1, 2)))
    >>> kernel = jnp.diag(jnp.array([2.0, 1.0]))
    >>> state, row = update(init(kernel), kernel)
    >>> round(float(row["spectral_norm/params"]), 3)
    2.0
    """
    if (n is None) != (data_norm is None):
        raise ValueError("Give both n and data_norm, or neither.")
    if not 0 < delta < 1:
        raise ValueError(f"delta must be between 0 and 1, but is {delta}.")
    if gamma is not None and not gamma > 0:
        raise ValueError(f"gamma must be positive, but is {gamma}.")
    _check_steps(steps)
    read = _FreshReader(apply_fn, example)
    axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    settings = RowSettings(float(delta), steps, axis_name)
    # As an integer, n could overflow int32.
    scalars = RowScalars(None if n is None else n * 1.0, data_norm, gamma)

    def init(params: PyTree, reference: PyTree = None) -> MonitorState:
        """Finds each layer's top singular vector, for `update` to start from.

        It warns if no Lipschitz constant is known, since rows then lack the entries that need one.

        Args:
            params: The model's weights: any pytree, batch statistics included.
            reference: A pytree like `params` that the (2,1) norms are measured from, such as the
                initial weights. By default, zero.

        Returns:
            The first `MonitorState`.

        Raises:
            ValueError: If the model cannot be read, as in `measure`, or the reference does not fit.
        """
        network, weights = read(params)
        if network.obstacle:
            message = f"Monitoring layers and raw margins only. {network.obstacle}"
            warnings.warn(message, stacklevel=2)
        return tracking.initial_state(network, weights, read_reference(reference, weights))

    def update(
        state: MonitorState,
        params: PyTree,
        logits: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> tuple[MonitorState, Row]:
        """Estimates the statistics of these weights, and of one batch if it is given.

        Args:
            state: From `init`, or from the last update.
            params: The current weights.
            logits: What the model returned for the batch: `(n, classes)`, `(n, *tokens, classes)`,
                `(n, 1)` or `(n,)`. If `apply_fn` ends in a softmax or sigmoid, it is undone.
            labels: In any form that `margins` takes. A token with a negative label is padding.
            mask: True for what counts in a padded batch. Its shape is `(n,)` or `(n, *tokens)`.

        Returns:
            The next state, and a dict of float32 scalars. It always has `spectral_norm/<layer>` and
            `group_norm/<layer>`. A batch adds `error`, `margin/p10`, `margin/median`, `gamma` and
            `ramp_loss`. A model with a Lipschitz constant adds `log_lipschitz_estimate` and
            `log_complexity_estimate`; with a batch `lipschitz_over_margin`; with `n` and
            `data_norm` `log_normalizer`; and with both `normalized_margin` and, where the theorem
            covers the model, `bound_estimate`.

        Raises:
            ValueError: If the state is another model's, only one of `logits` and `labels` is given,
                or the batch's shapes do not fit together.
        """
        if (logits is None) != (labels is None):
            raise ValueError("Give both logits and labels, or neither.")
        batch = None
        if logits is not None and labels is not None:
            counts = None if mask is None else as_argument(mask)
            batch = BatchOutputs(as_argument(logits), as_argument(labels), counts)
        network, weights = read(params)
        return observe(network, settings, scalars, state, weights, batch)

    return Monitor(init, update)


def complexity_penalty(
    apply_fn: ApplyFn, params: PyTree, example: PyTree, state: MonitorState, *, steps: int = 3
) -> tuple[jax.Array, MonitorState]:
    """An estimate of ln R_A, the logarithm of the spectral complexity, to add to any loss.

    A loop that calls a monitor's `update` inside its loss already has the same number, as
    `row["log_complexity_estimate"]`.

    Args:
        apply_fn: `apply_fn(params, batch)` returns logits, in inference mode, as for `measure`.
        params: The weights that are being differentiated.
        example: An array with a leading batch axis, or a pytree of them. Only shapes and dtypes
            matter.
        state: From a monitor's `init(params)`, or from the last call.
        steps: Lanczos steps from the state's vectors.

    Returns:
        A float32 scalar, whose gradient holds the singular vectors fixed, and the next state.

    Raises:
        UnsupportedOperation: If no Lipschitz constant is known for the model.
        ValueError: If the state is another model's, or `steps` is below 1.

    References:
        Bartlett, Foster and Telgarsky, Spectrally-normalized margin bounds for neural networks,
        NeurIPS 2017.

    >>> import jax.numpy as jnp
    >>> model, kernel, x = lambda w, x: x @ w, jnp.diag(jnp.array([2.0, 1.0])), jnp.ones((1, 2))
    >>> state = monitor(model, x).init(kernel)
    >>> log_complexity, state = complexity_penalty(model, kernel, x, state)
    >>> round(float(jnp.exp(log_complexity)), 3)
    3.0
    """
    _check_steps(steps)
    network, weights = read_network(apply_fn, params, example)
    state, _, totals = tracking.estimate(network, weights, state, steps)
    if totals is None:
        raise UnsupportedOperation(network.obstacle)
    return totals.complexity, state
