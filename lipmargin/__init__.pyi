from . import bounds as bounds
from . import runs as runs
from .analysis.analyze import analyze
from .analysis.report import Report
from .bounds.rounding.surrogate import code_length
from .classification import (
    certified_accuracy,
    certified_radii,
    margins,
    normalized_margins,
    ramp_loss,
)
from .lipschitz.constant import lipschitz_constant
from .monitoring.monitor import Monitor, complexity_penalty, monitor
from .monitoring.tracking import MonitorState
from .network.graph import UnsupportedOperation
from .network.measurement import Measurement, measure
from .norms.intervals import Interval
from .norms.spectral import power_iteration, spectral_norm
from .operators.linear import group_norm
from .tracing.declarations import declare_lipschitz

__version__: str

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
    "code_length",
    "complexity_penalty",
    "declare_lipschitz",
    "group_norm",
    "lipschitz_constant",
    "margins",
    "measure",
    "monitor",
    "normalized_margins",
    "power_iteration",
    "ramp_loss",
    "spectral_norm",
]
