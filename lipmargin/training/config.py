"""A run's config: its fields, how they are changed, and which values make sense.

A config holds every field of `DEFAULTS`, and perhaps some of the user's own. One field may refer to
another, as in `config.data_seed = config.get_ref("seed")`, and every copy made here keeps the link.
"""

import copy
import difflib
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from absl import flags
from ml_collections import ConfigDict, FieldReference, config_flags

ConfigLike: TypeAlias = ConfigDict | Mapping[str, Any]

# A stored run that lacks a field resumes with its default. So a new field's default must do what
# the trainer did before the field existed.
DEFAULTS: dict[str, Any] = {
    "dataset": "digits",
    "data_dir": "~/.cache/lipmargin",
    "train_size": 0,
    "validation_size": 0,
    "preprocess": "standardize",
    "label_noise": 0.0,
    "random_inputs": False,
    "data_seed": 0,
    "model": "mlp",
    "width": 0,
    "depth": 0,
    "use_bias": False,
    "dropout": 0.0,
    "dtype": "float32",
    "optimizer": "sgd",
    "learning_rate": 0.01,
    "schedule": "constant",
    "warmup_epochs": 0.0,
    "momentum": 0.0,
    "weight_decay": 0.0,
    "l2": 0.0,
    "penalty": 0.0,
    "augment": "none",
    "parametrization": "none",
    "batch_size": 64,
    "epochs": 30,
    "seed": 0,
    "reference": "zero",
    "eval_every": 5,
    "keep_weights": "fit_and_last",
    "checkpoint_seconds": 60.0,
}
CODE_FIELDS = ("model", "optimizer", "augment", "parametrization")  # A name, or the user's code.

_CHOICES = {
    "dtype": ("float32", "bfloat16"),
    "optimizer": ("sgd", "adam", "adamw"),
    "schedule": ("constant", "cosine"),
    "augment": ("none", "crop", "flip", "crop_flip"),
    "parametrization": ("none",),
    "reference": ("zero", "init"),
    "keep_weights": ("fit_and_last", "all"),
}
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {  # Every other number is at least 0.
    "label_noise": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "learning_rate": ("above 0", lambda value: value > 0),
    **dict.fromkeys(("dropout", "momentum"), ("at least 0 and below 1", lambda v: 0 <= v < 1)),
    **dict.fromkeys(("batch_size", "epochs", "eval_every"), ("at least 1", lambda v: v >= 1)),
    **dict.fromkeys(("seed", "data_seed"), ("from 0 to 2**32 - 1", lambda v: 0 <= v < 2**32)),
}
_TYPO_SIMILARITY = 0.8  # Of two names, by `difflib`'s measure.


def default_config() -> ConfigDict:
    """The config of a small network on the embedded digits, to change and to add fields to.

    Returns:
        A new config with every field at its default. docs/training.md lists the fields.

    Example:
        >>> config = default_config()
        >>> config.data_seed = config.get_ref("seed")
        >>> config.seed = 3
        >>> config.data_seed
        3
    """
    return completed(ConfigDict())


def completed(config: ConfigDict) -> ConfigDict:
    """Adds the fields that `config` lacks, gives the others their types, and returns it."""
    stored = dict(config.items(preserve_field_references=True))
    with config.unlocked(), config.ignore_type():
        for name, default in DEFAULTS.items():
            value = _typed(name, config.get(name, default))
            if not isinstance(stored.get(name), FieldReference):
                # A field that is a reference itself can follow another without changing it.
                config[name] = FieldReference(value, object if name in CODE_FIELDS else None)
            elif type(value) is not type(config[name]):
                config[name] = value
    return config


def copied(config: ConfigLike) -> ConfigDict:
    """A complete copy of `config`, whose references follow its own fields."""
    if not isinstance(config, ConfigDict):
        config = ConfigDict(dict(config))
    # Models and optimizers are shared and not copied, so that their compilations are reused.
    shared = {id(value): value for value in flat(config).values()}
    return completed(copy.deepcopy(config, shared))


def flat(config: ConfigDict) -> dict[str, Any]:
    """Every field's value. A field of a nested config is named like `vit.heads`."""
    return {name: config[name] for name, _ in _stored_fields(config)}


def set_field(config: ConfigDict, name: str, value: Any) -> None:
    """Sets or adds a field, which may be named like `vit.heads`."""
    with config.unlocked(), config.ignore_type():
        *parents, last = name.split(".")
        for parent in parents:
            if parent not in config:
                config[parent] = ConfigDict()
            config = config[parent]
        config[last] = _typed(name, value) if name in DEFAULTS else value


def checked(config: ConfigLike, **changes: Any) -> ConfigDict:
    """A complete copy of `config` with `changes`.

    Args:
        config: a config, or a dict of the fields that differ from the defaults.
        **changes: new values of its fields. Fields that refer to them follow.

    Raises:
        ValueError: a field is mistyped, or has a value that makes no sense. The message names it.
    """
    result = copied(config)
    for name, value in changes.items():
        check_name(name, flat(result))
        set_field(result, name, value)
    for name in DEFAULTS:
        _check_value(name, result[name])
    if isinstance(result.optimizer, str):
        if result.weight_decay and result.optimizer != "adamw":
            raise ValueError(f"weight_decay needs optimizer=adamw; with {result.optimizer}, use l2")
        if result.warmup_epochs > result.epochs:
            raise ValueError(
                f"warmup_epochs must be at most epochs, {result.epochs}; it is"
                f" {result.warmup_epochs:g}"
            )
    if all(isinstance(result[name], str) for name in CODE_FIELDS):
        # No function of the user's can read a field. In a dict, it has no other use either.
        refuse_typos(own_fields(result), every=not isinstance(config, ConfigDict))
    return result


def own_fields(config: ConfigDict) -> list[str]:
    """The fields that the user added, but for those that another field may refer to."""
    return [
        name
        for name, stored in _stored_fields(config)
        if name not in DEFAULTS and not isinstance(stored, FieldReference)
    ]


def refuse_typos(unread: Iterable[str], *, every: bool = False) -> None:
    """Raises `ValueError` for an unread field that looks like one of ours, or for `every` one."""
    for name in unread:
        if every or difflib.get_close_matches(name, DEFAULTS, cutoff=_TYPO_SIMILARITY):
            check_name(name, DEFAULTS)


def check_name(name: str, fields: Collection[str]) -> None:
    """Raises `ValueError`, with the nearest of `fields`, unless `name` is one of them."""
    if name not in fields:
        near = difflib.get_close_matches(name, fields, n=1)
        hint = f"did you mean {near[0]}?" if near else f"the fields are {', '.join(fields)}"
        raise ValueError(f"the config has no field {name!r}; {hint}")


def check_signature(function: Any, field: str, *parameters: str) -> None:
    """Raises `ValueError` unless the user's `function` for a field takes these `parameters`."""
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise ValueError(
            f"{field} must be a function of ({', '.join(parameters)}): {error}"
        ) from None


def with_flags(config: ConfigLike, arguments: Iterable[str]) -> ConfigDict:
    """A copy of `config` with flags such as `--config.l2=1e-4` applied."""
    result = copied(config)
    apply_flags(result, arguments)
    return result


def apply_flags(config: ConfigDict, arguments: Iterable[str]) -> None:
    """Changes a complete config in place. Raises `ValueError` for a flag that does not fit it."""
    argv, values, fields = ["lipmargin", *arguments], flags.FlagValues(), flat(config)
    for name in filter(None, map(flag_field, argv)):
        check_name(name, fields)
    try:
        config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
        _, *unused = values(argv)
    except flags.UnrecognizedFlagError as error:
        hint = f"; did you mean --config.{error.flagname}?" if error.flagname in fields else ""
        raise ValueError(f"unknown flag --{error.flagname}{hint}") from None
    except (flags.Error, TypeError) as error:  # A field's type may have no form as a flag.
        raise ValueError(str(error)) from None
    if unused:
        raise ValueError(f"unexpected argument {unused[0]!r}; write a flag as --name=value")


def flag_field(argument: str) -> str | None:
    """The field that a command line's argument sets, if it sets one."""
    match = re.match(r"--?(?:no)?config\.([^=]+)", argument)
    return match[1] if match else None


def _stored_fields(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each field's full name, and its value or the reference that holds it."""
    for name, stored in config.items(preserve_field_references=True):
        if isinstance(config[name], ConfigDict):
            yield from _stored_fields(config[name], f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", stored


def _typed(name: str, value: Any) -> Any:
    """`value` in the type of the built-in field `name`."""
    kind = type(DEFAULTS[name])
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    if name in CODE_FIELDS and (callable(value) or hasattr(value, "init")):
        return value
    if name in CODE_FIELDS:
        names = f" ({', '.join(_CHOICES[name])})" if name in _CHOICES else ""
        raise ValueError(f"{name} must be a name{names} or your own code; it is {value!r}")
    raise ValueError(f"{name} must be of type {kind.__name__}; it is {value!r}")


def _check_value(name: str, value: Any) -> None:
    if name in _CHOICES and isinstance(value, str) and value not in _CHOICES[name]:
        raise ValueError(f"{name} must be {' or '.join(_CHOICES[name])}, not {value!r}")
    if type(value) in (int, float):
        allowed, holds = _RANGES.get(name, ("at least 0", lambda value: value >= 0))
        if not (math.isfinite(value) and holds(value)):
            raise ValueError(f"{name} must be a finite number, {allowed}; it is {value}")
