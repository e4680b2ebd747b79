"""Computes the frozen backbone's features of a data set once, and keeps them."""

from pathlib import Path

import dinov2
import numpy as np
from tqdm import tqdm

from lipmargin import files
from lipmargin.training import data, default_config

_BATCH_SIZE = 16
_TEST_EXAMPLES = 2000


def of_cifar10(data_dir: str, workdir: Path) -> dict[str, np.ndarray]:
    """`x_train`, `y_train`, `x_test` and `y_test`, with each image replaced by its features."""
    path = workdir / "features.npz"
    if not path.exists():
        config = default_config()
        config.dataset, config.data_dir, config.preprocess = "cifar10", data_dir, "none"
        images, weights = data.load(config), dinov2.load()

        def features(x: np.ndarray) -> np.ndarray:
            batches = tqdm(np.split(x, len(x) // _BATCH_SIZE), "features", disable=None)
            return np.concatenate([np.asarray(dinov2.features(weights, x / 255)) for x in batches])

        arrays = {
            "x_train": features(images.x_train),
            "y_train": images.y_train,
            "x_test": features(images.x_test[:_TEST_EXAMPLES]),
            "y_test": images.y_test[:_TEST_EXAMPLES],
        }
        workdir.mkdir(parents=True, exist_ok=True)
        with files.writing(path) as temporary, temporary.open("wb") as file:
            np.savez(file, **arrays)
    return dict(np.load(path))
