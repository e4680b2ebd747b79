"""The built-in classifiers: ordinary Flax modules, called as `apply(variables, x, train=...)`."""

from ml_collections import ConfigDict

from lipmargin.training.models.base import BuiltInModel
from lipmargin.training.models.certified import Certified
from lipmargin.training.models.relu_networks import MLP, AlexNet, ResNet
from lipmargin.training.models.vit import ViT

__all__ = ["MLP", "MODELS", "AlexNet", "BuiltInModel", "ResNet", "ViT", "build"]

MODELS: dict[str, type[BuiltInModel]] = {
    "mlp": MLP,
    "alexnet": AlexNet,
    "resnet": ResNet,
    "vit": ViT,
    "certified": Certified,
}


def build(config: ConfigDict, num_classes: int) -> BuiltInModel:
    """Builds the model that a config names.

    Args:
        config: a checked config. Its fields `model`, `width`, `depth`, `use_bias`, `dropout` and
            `dtype` are read. A `width` or `depth` of 0 means the model's own.
        num_classes: the number of logits.

    Returns:
        A Flax module, without variables.

    Raises:
        ValueError: `config.model` is not in `MODELS`.

    Example:
        >>> from lipmargin.training import default_config
        >>> config = default_config()
        >>> config.model, config.depth = "vit", 4
        >>> model = build(config, num_classes=10)
        >>> model.width, model.depth
        (64, 4)
    """
    if config.model not in MODELS:
        raise ValueError(f"unknown model {config.model!r}: choose from {', '.join(MODELS)}")
    chosen = {name: config[name] for name in ("width", "depth", "dtype") if config.get(name)}
    return MODELS[config.model](num_classes, config.use_bias, config.dropout, **chosen)
