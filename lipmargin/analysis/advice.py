"""The one line of a report that says what to do next."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from lipmargin.tables import from_log

if TYPE_CHECKING:
    from lipmargin.analysis.report import Report

_POOR_FIT = 0.25  # A training error above this leaves little for a certificate to say.
_TINY_RADIUS = 1e-4  # As a share of an input's length. Rounding to 8 bits moves an image further.
_WIDE_GAP = 3.0  # Between the two ends of the Lipschitz constant.
_LARGE_SHARE = 0.4


def next_step(report: "Report") -> str | None:
    """The first piece of advice that the numbers call for, if there is any."""
    return next(filter(None, (rule(report) for rule in _RULES)), None)


def _not_finite(report: "Report") -> str | None:
    if np.isnan(report.margins).any() or math.isnan(report.log_lipschitz):
        return "Some weights or logits are NaN: look for diverged training, or ids out of range."
    return None


def _poor_fit(report: "Report") -> str | None:
    # A language model gets many tokens wrong however well it is trained.
    if report.token_counts is None and report.train_error > _POOR_FIT:
        return (
            f"The network gets {report.train_error:.0%} of its training set wrong: train it "
            "further, or check that the inputs are prepared as they were in training."
        )
    return None


def _tiny_radii(report: "Report") -> str | None:
    radii = report.certified_radii[report.margins > 0]
    if report.obstacle or not (radii.size and report.data_norm > 0):
        return None
    share = np.median(radii) / (report.input_scale * report.data_norm / math.sqrt(report.n))
    if not share < _TINY_RADIUS:
        return None
    advice = (
        f"The radii are too small to mean anything, at {share:.1g} of an input's length: train "
        "with complexity_penalty, or judge robustness by the local margins."
    )
    if report.layers:
        name = max(report.layers, key=lambda name: float(report.layers[name].spectral.upper))
        advice += (
            f" The largest spectral norm is {report.layers[name].spectral.upper:.3g}, of {name!r}."
        )
    return advice


def _wide_gap(report: "Report") -> str | None:
    if report.obstacle or report.tight or report.log_lipschitz_lower is None:
        return None
    log_gap = report.log_lipschitz - report.log_lipschitz_lower
    if math.log(_WIDE_GAP) < log_gap < math.inf:
        return (
            f"The ends of the Lipschitz constant are a factor of {from_log(log_gap)} apart: "
            "tight=True narrows them, and certifies larger radii."
        )
    return None


def _no_test_set(report: "Report") -> str | None:
    if report.test_margins is None and all(bound.vacuous for bound in report.bounds.values()):
        return "No bound says anything of the error: pass test=(x, y) for one from held-out data."
    return None


def _costly_layer(report: "Report") -> str | None:
    if len(report.layers) < 2:
        return None
    for name, bound in sorted(report.bounds.items(), key=lambda item: item[1].value):
        if shares := getattr(bound, "shares", None):
            part = max(shares, key=shares.__getitem__)
            # A name in parentheses is no array, so nothing can be done about it.
            if shares[part] > _LARGE_SHARE and not part.startswith("("):
                return (
                    f"{part!r} costs most, {shares[part]:.0%} of {name}: shrink or regularise it."
                )
            break
    return None


_RULES: tuple[Callable[["Report"], str | None], ...] = (
    _not_finite,
    _poor_fit,
    _tiny_radii,
    _wide_gap,
    _no_test_set,
    _costly_layer,
)
