from .analysis import analyze
from .classification import (
    certified_accuracy,
    certified_radii,
    margins,
    normalized_margins,
    ramp_loss,
)
from .declarations import declare_lipschitz
from .intervals import Interval
from .monitoring import Monitor, complexity_penalty, monitor
from .network.graph import UnsupportedOperation
from .network.measurement import Measurement, measure
from .operators import group_norm
from .report import Report
from .spectral import power_iteration, spectral_norm
from .tracking import MonitorState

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
