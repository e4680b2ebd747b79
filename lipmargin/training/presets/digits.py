"""The default: a small MLP on the embedded digits, in seconds and without a network."""

from ml_collections import ConfigDict

from lipmargin.training import default_config


def get_config() -> ConfigDict:
    return default_config()
