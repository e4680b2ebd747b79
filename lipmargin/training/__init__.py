"""The trainer: a client of lipmargin's public functions. It needs the extra `train`."""

from lipmargin.runs import Run, load_run
from lipmargin.training.config import default_config, load_config
from lipmargin.training.loop import Diverged
from lipmargin.training.sweeps import sweep
from lipmargin.training.trainer import load_model, train_and_evaluate

__all__ = [
    "Diverged",
    "Run",
    "default_config",
    "load_config",
    "load_model",
    "load_run",
    "sweep",
    "train_and_evaluate",
]
