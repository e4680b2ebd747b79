from .config import default_config
from .config_files import load_config
from .loop import Diverged
from .stored import analyze_run, load_model
from .sweeps import sweep
from .trainer import Run, load_run, train_and_evaluate

__all__ = [
    "Diverged",
    "Run",
    "analyze_run",
    "default_config",
    "load_config",
    "load_model",
    "load_run",
    "sweep",
    "train_and_evaluate",
]
