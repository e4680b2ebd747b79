"""AlexNet on 5,000 CIFAR-10 images with the spectral complexity as a penalty, over three seeds."""

from ml_collections import ConfigDict

from lipmargin.training import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar10")
    config.train_size = 5000
    config.width = 32
    config.batch_size = 32
    config.momentum = 0.9
    config.schedule = "cosine"
    config.eval_every = 100
    config.penalty = 0.3
    return config


def get_grid() -> dict[str, list[int]]:
    return {"seed": [0, 1, 2]}
