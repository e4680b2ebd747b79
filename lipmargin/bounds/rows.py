"""The names and formulas of a row of metrics, for the monitor and the report alike.

Each function computes in JAX if it is given JAX arrays, and otherwise in NumPy's float64.
"""

from collections.abc import Mapping

import jax
import numpy as np
from jax.typing import ArrayLike

from lipmargin import classification
from lipmargin.numerics.log_space import namespace

Row = dict[str, ArrayLike]

MEDIAN_MARGIN = "margin/median"
MARGIN_QUANTILES = {"margin/p10": 0.1, MEDIAN_MARGIN: 0.5}


def layer_entries(spectral: Mapping[str, ArrayLike], group: Mapping[str, ArrayLike]) -> Row:
    """`spectral_norm/<layer>` and `group_norm/<layer>`, from the two norms by layer."""
    return {
        **{f"spectral_norm/{name}": norm for name, norm in spectral.items()},
        **{f"group_norm/{name}": norm for name, norm in group.items()},
    }


@np.errstate(invalid="ignore")
def margin_entries(
    margins: np.ndarray | jax.Array, counts: np.ndarray | jax.Array | None = None
) -> Row:
    """`margin/p10` and `margin/median`, interpolated as by `numpy.quantile`.

    Args:
        margins: Shape `(n,)`. If one that counts is NaN, so are the entries.
        counts: Booleans of the same shape, false for padding. By default all margins count.
    """
    xp = namespace(margins, counts)
    counts = xp.ones(margins.shape, bool) if counts is None else counts
    last = xp.sum(counts) - 1
    ordered = xp.sort(xp.where(counts, margins, np.inf))
    has_nan = xp.any(counts & xp.isnan(margins))

    def quantile(level: float) -> ArrayLike:
        below, fraction = xp.divmod(level * last.astype(margins.dtype), 1)
        low = ordered[below.astype(last.dtype)]
        high = ordered[xp.minimum(below.astype(last.dtype) + 1, last)]
        return xp.where(has_nan, np.nan, low + fraction * (high - low))

    return {name: quantile(level) for name, level in MARGIN_QUANTILES.items()}


@np.errstate(all="ignore")
def joint_entries(
    log_lipschitz: ArrayLike,
    log_complexity: ArrayLike,
    *,
    median: ArrayLike | None = None,
    gamma: ArrayLike | None = None,
    n: ArrayLike | None = None,
    data_norm: ArrayLike | None = None,
) -> Row:
    """The entries that join the weights' norms with the margins or with the data's size.

    Args:
        log_lipschitz: ln of the Lipschitz constant.
        log_complexity: ln R_A.
        median: The median margin.
        gamma: The margin that the Lipschitz constant is divided by. By default the median.
        n: The number of training examples.
        data_norm: The Frobenius norm of all of them.

    Returns:
        Those of `lipschitz_over_margin`, `log_normalizer` and `normalized_margin` whose arguments
        are given.
    """
    xp = namespace(log_lipschitz, log_complexity, median)
    gamma = median if gamma is None else gamma
    row: Row = {}
    if gamma is not None:
        row["lipschitz_over_margin"] = xp.exp(log_lipschitz - xp.log(xp.maximum(gamma, 0)))
    if n is not None and data_norm is not None:
        log_normalizer = classification.log_normalizer(log_complexity, n, data_norm)
        row["log_normalizer"] = log_normalizer
        if median is not None:
            row["normalized_margin"] = median * xp.exp(-log_normalizer)
    return row
