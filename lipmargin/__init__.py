"""Spectral norms, Lipschitz constants, margins and generalization bounds for JAX models."""

from lipmargin.analysis import analyze
from lipmargin.classification import (
    certified_accuracy,
    certified_radii,
    margins,
    normalized_margins,
    ramp_loss,
)
from lipmargin.declarations import declare_lipschitz
from lipmargin.intervals import Interval
from lipmargin.monitoring import Monitor, MonitorState, complexity_penalty, monitor
from lipmargin.network.graph import UnsupportedOperation
from lipmargin.network.measurement import Measurement, measure
from lipmargin.operators import group_norm
from lipmargin.report import Report
from lipmargin.spectral import power_iteration, spectral_norm

__all__ = [
    "Interval",
    "Measurement",
    "Monitor",
    "MonitorState",
    "Report",
    "UnsupportedOperation",
    "analyze",
    "certified_accuracy",
    "certified_radii",
    "complexity_penalty",
    "declare_lipschitz",
    "group_norm",
    "margins",
    "measure",
    "monitor",
    "normalized_margins",
    "power_iteration",
    "ramp_loss",
    "spectral_norm",
]
