"""An MLP on all of MNIST."""

from ml_collections import ConfigDict

from lipmargin.training import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.dataset = "mnist"
    config.momentum = 0.9
    config.batch_size = 128
    config.epochs = 20
    return config
