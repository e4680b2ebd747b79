"""Certified radii from margins and a Lipschitz constant, and the accuracy that they certify."""

import jax
import numpy as np
from jax.typing import ArrayLike

from lipmargin.classification.margin import MARGIN_LIPSCHITZ
from lipmargin.numerics.log_space import namespace


def certified_radii(
    margins: ArrayLike, log_lipschitz: ArrayLike, *, single_logit: bool = False
) -> np.ndarray | jax.Array:
    """The l2 distance from each input within which its prediction stays right.

    It is `margin / (sqrt(2) * Lipschitz)` (Tsuzuku, Sato and Sugiyama 2018). `analyze` gives larger
    radii, from a constant for each pair of classes.

    Args:
        margins: Of any shape.
        log_lipschitz: ln of a Lipschitz constant from inputs to logits, as from `measure`.
        single_logit: Whether the model has one logit. Its radii need no `sqrt(2)`.

    Returns:
        One radius for each margin, and 0 for a wrong prediction. NumPy arguments give float64, and
        JAX arguments stay in JAX.

    >>> certified_radii(np.array([3.0, -1.0]), np.log(5), single_logit=True).round(3).tolist()
    [0.6, 0.0]
    """
    xp = namespace(margins, log_lipschitz)
    margins, log_lipschitz = (xp.asarray(x, dtype=float) for x in (margins, log_lipschitz))
    with np.errstate(all="ignore"):
        radii = margins * xp.exp(-log_lipschitz) / (1 if single_logit else MARGIN_LIPSCHITZ)
    return xp.where(margins <= 0, 0, radii)


def certified_accuracy(radii: ArrayLike, radius: ArrayLike) -> np.ndarray | jax.Array:
    """The share of examples that are certified beyond a radius.

    Args:
        radii: Certified radii, of any shape. NaN counts as not certified.
        radius: One radius or an array of them.

    Returns:
        A share for each `radius`. At radius 0 it is the accuracy, if the model has a constant.

    >>> certified_accuracy(np.array([0.0, 0.5, 2.0, 3.0]), np.array([0.0, 1.0])).tolist()
    [0.75, 0.5]
    """
    xp = namespace(radii, radius)
    ordered = xp.sort(xp.nan_to_num(xp.ravel(xp.asarray(radii)), nan=0, posinf=np.inf))
    return 1 - xp.searchsorted(ordered, xp.asarray(radius), side="right") / ordered.size
