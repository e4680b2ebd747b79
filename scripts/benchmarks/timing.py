"""What the benchmarks share: side-by-side timing, and the trainer's configs."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from absl import flags
from ml_collections import ConfigDict

from lipmargin.training.config import checked

_DATA_DIR = flags.DEFINE_string("data_dir", "~/.cache/lipmargin", "As the trainer's data_dir.")

Rows = Iterator[tuple[str, str]]


def once(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - started


def side_by_side(*functions: Callable[[], Any], rounds: int = 9, pause: float = 0) -> np.ndarray:
    """Each function's median seconds, in shuffled turns, after a round that is not counted.

    Another library's idle threads keep spinning for a while: a `pause` lets them fall asleep.
    """
    rng, seconds = np.random.default_rng(0), np.zeros((rounds + 1, len(functions)))
    for row in seconds:
        for i in rng.permutation(len(functions)):
            time.sleep(pause)
            row[i] = once(functions[i])
    return np.median(seconds[1:], axis=0)


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def alexnet(width: int, **fields: Any) -> ConfigDict:
    common = {"dataset": "cifar10", "data_dir": _DATA_DIR.value, "train_size": 10_000}
    return checked(common | {"batch_size": 64} | fields, model="alexnet", width=width)


def mlp(**fields: Any) -> ConfigDict:
    common = {"dataset": "mnist", "data_dir": _DATA_DIR.value}
    return checked(common, model="mlp", width=512, depth=2, batch_size=128, **fields)
