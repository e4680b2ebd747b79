"""The paper's setting: its kind of AlexNet on CIFAR-10, with plain SGD at 0.01."""

from ml_collections import ConfigDict

from lipmargin.training import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.dataset = "cifar10"
    config.model = "alexnet"
    config.epochs = 100
    config.eval_every = 10
    return config
