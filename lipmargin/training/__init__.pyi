from .config import default_config, load_config
from .loop import Diverged
from .sweeps import sweep
from .trainer import Run, load_model, load_run, train_and_evaluate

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
