"""The embedded digits with true and with random labels, both trained until they fit."""

from ml_collections import ConfigDict

from lipmargin.training import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.momentum = 0.9
    config.learning_rate = 0.03
    config.epochs = 80
    config.eval_every = 10
    return config


def get_grid() -> dict[str, list[float]]:
    return {"label_noise": [0.0, 1.0]}
