"""A small network that is trained for a low `rounding_bound`, on MNIST or any other image set."""

from ml_collections import ConfigDict

from lipmargin.training import default_config
from lipmargin.training.certified import OnGrid


def get_config() -> ConfigDict:
    config = default_config()
    config.dataset = "mnist"
    config.preprocess = "scale"
    config.model = "certified"
    config.use_bias = True
    config.reference = "init"
    config.grid_step = 0.75
    config.code_penalty = 5.0
    config.parametrization = lambda config: OnGrid(config.grid_step, config.code_penalty)
    config.optimizer = "adam"
    config.learning_rate = 0.08  # In steps of the grid.
    config.schedule = "cosine"
    config.warmup_epochs = 0.5
    config.batch_size = 250
    config.epochs = 40
    config.eval_every = 1000  # The weights settle on the grid only at the end.
    return config
