"""A Flax module as the three plain functions that training needs."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

import lipmargin
from lipmargin.network.building import read_network
from lipmargin.numerics import backend
from lipmargin.training import models
from lipmargin.training.config import check_signature
from lipmargin.training.weights import Variables

Model = nn.Module | Callable[[ConfigDict, int], nn.Module]  # A function of config and classes.

# The arguments by which modules are told to train, and the value that says so.
_MODE_ARGUMENTS = {"train": True, "training": True, "is_training": True, "deterministic": False}


class Classifier:
    """A module on inputs of one shape.

    Attributes:
        example: a batch of one input, as a shape and a dtype.
        apply_fn: `(variables, x) -> logits`, in inference mode.
        init: `(key) -> variables`, which depend on no data.
        shapes: the variables' shapes and dtypes.
        obstacle: why no Lipschitz constant is known for it, or None if one is.
    """

    def __init__(self, module: nn.Module, input_shape: tuple[int, ...], num_classes: int) -> None:
        self.module = module
        self.example = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
        self.apply_fn: Callable[..., Any] = lambda variables, x: self.module.apply(
            variables, x, **self._mode(False)
        )
        self.init = backend.jit_without_tuning(self._init, optimize=False)
        self.shapes = jax.eval_shape(self.init, jax.eval_shape(jax.random.key, 0))
        self.obstacle: str | None = None
        jax.eval_shape(functools.partial(self._check, num_classes), self.shapes)

    def _init(self, key: jax.Array) -> Variables:
        x = jnp.zeros(self.example.shape, self.example.dtype)
        return nn.meta.unbox(dict(self.module.init(key, x, **self._mode(False))))

    def compile_norms(self) -> None:
        """Compiles ahead of time what takes longest in a first evaluation."""
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.shapes)
        lipmargin.measure(self.apply_fn, zeros, self.example)

    def train(
        self, variables: Variables, x: jax.Array, dropout_key: jax.Array, other_key: jax.Array
    ) -> tuple[jax.Array, Variables]:
        """Logits in training mode, and the batch statistics after this batch."""
        # Flax draws from "params" for every random stream that has no key of its own.
        rngs = {"dropout": dropout_key, "params": other_key}
        logits, changed = self.module.apply(
            variables, x, **self._mode(True), rngs=rngs, mutable=["batch_stats"]
        )
        return logits, dict(changed)

    def _check(self, num_classes: int, variables: Variables) -> None:
        """Under `eval_shape`, raises now what the first step or evaluation would raise."""
        key = jax.random.key(0)
        logits, _ = self.train(variables, jnp.zeros(self.example.shape), key, key)
        if len(getattr(logits, "shape", ())) != 2:
            raise ValueError("the model must return one array of logits, of shape (n, classes)")
        if (outputs := logits.shape[1]) < num_classes:
            raise ValueError(f"the data has {num_classes} classes, but the model {outputs} outputs")
        self.obstacle = read_network(self.apply_fn, variables, self.example)[0].obstacle

    def _mode(self, train: bool) -> dict[str, Any]:
        """The arguments that put the module into training or inference mode."""
        taken = inspect.signature(self.module.__call__).parameters
        return {name: value == train for name, value in _MODE_ARGUMENTS.items() if name in taken}


def classifier_for(
    config: ConfigDict, input_shape: tuple[int, ...], num_classes: int
) -> Classifier:
    """What `config.model` stands for. Equal modules get the same object, and its compilations."""
    module = _module(config, num_classes)
    try:
        hash(module)
    except TypeError:  # It has a list among its fields.
        return _classifier(_Keyed(id(module), module), input_shape, num_classes)
    return _classifier(_Keyed(module, module), input_shape, num_classes)


@dataclasses.dataclass(frozen=True)
class _Keyed:
    """A module that is compared by a key, so that one without a hash can be cached too."""

    key: Hashable
    module: nn.Module = dataclasses.field(compare=False)


@functools.lru_cache(64)
def _classifier(keyed: _Keyed, input_shape: tuple[int, ...], num_classes: int) -> Classifier:
    return Classifier(keyed.module, input_shape, num_classes)


def _module(config: ConfigDict, num_classes: int) -> nn.Module:
    model = config.model
    if isinstance(model, str):
        return models.build(config, num_classes)
    if callable(model) and not isinstance(model, nn.Module | type):
        check_signature(model, "model", "config", "num_classes")
        model = model(config, num_classes)
    if not isinstance(model, nn.Module):
        raise ValueError(
            "model must be a name, an instance of a flax.linen.Module, or a function"
            f" (config, num_classes) that returns one; it is of type {type(model).__name__}"
        )
    return model
