"""A run's settings: the fields of its config that it uses, as `config.json` records them.

A user's own model or optimizer takes the place of some fields, and a user's function may read any.
So each function gets a `WatchedConfig`, which notes what it reads.
"""

import dataclasses
import logging
import math
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from lipmargin.training.config import DEFAULTS, flat, own_fields, refuse_typos

Settings = dict[str, Any]  # JSON values, by the field's name.

OPTIMIZER_FIELDS = ("learning_rate", "schedule", "warmup_epochs", "momentum", "weight_decay")
_MODEL_FIELDS = ("width", "depth", "use_bias", "dropout", "dtype")
_USED_IF_READ = OPTIMIZER_FIELDS + _MODEL_FIELDS
# These change no result. The data itself is compared, wherever it lies.
_FREE_FIELDS = ("data_dir", "checkpoint_seconds", "keep_weights")


class WatchedConfig(ConfigDict):
    """A config that adds the name of each field that is read to the set `read`."""

    def __init__(self, config: ConfigDict | None = None, **options: Any) -> None:
        object.__setattr__(self, "read", set())  # An attribute, and not a field.
        super().__init__(**options)
        for name, value in config.items() if config else ():
            self[name] = value

    def __getitem__(self, name: str) -> Any:
        self.read.add(name.partition(".")[0])
        return super().__getitem__(name)


def describe(config: ConfigDict) -> Settings:
    """Every field as a JSON value, with a user's own code described in words."""
    fields = flat(config)
    return {name: _as_json(fields[name]) for name in dict.fromkeys([*DEFAULTS, *fields])}


def values_of(config: ConfigDict, read: Collection[str]) -> Settings:
    """The fields that were `read`, with all that is nested in them."""
    return {k: v for k, v in describe(config).items() if k.partition(".")[0] in read}


def recorded(config: ConfigDict, read: Collection[str]) -> Settings:
    """The settings of a run whose model, optimizer and other parts have `read` these fields."""
    described = describe(config)
    return {k: v for k, v in described.items() if k in read or k not in _USED_IF_READ}


def effective(config: ConfigDict, read: Collection[str]) -> Settings:
    """What is `recorded`, without the user's own fields that no function has read."""
    built_in = {name: value for name, value in recorded(config, read).items() if name in DEFAULTS}
    return built_in | values_of(config, read)


def check_unread(config: ConfigDict, read: Collection[str]) -> None:
    """Raises `ValueError` for an unread field that seems mistyped, and warns of the others."""
    unread = [name for name in own_fields(config) if name.partition(".")[0] not in read]
    refuse_typos(unread)
    unread += [k for k in _USED_IF_READ if k not in read and config[k] != DEFAULTS[k]]
    if unread:
        logging.getLogger(__name__).warning(
            "Neither the trainer nor a function of the config reads %s.", ", ".join(unread)
        )


def differences(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    """In which fields `settings` would not go on with a `stored` run, and how, in words."""
    before, now = comparable(stored, settings), comparable(settings, settings)
    changed = [name for name in now | before if before.get(name) != now.get(name)]
    shown = DEFAULTS | dict(stored)
    return {k: f"{k} was {shown.get(k)!r} and is now {settings.get(k)!r}" for k in changed}


def comparable(settings: Mapping[str, Any], used: Collection[str]) -> Settings:
    """Settings in a form that is equal for the same run, in whichever release it was stored.

    Fields that a later release added get their defaults. Built-in fields that are not `used` are
    left out: format 1 also recorded those that a user's own model or optimizer replaced.
    """
    ignored = {*_FREE_FIELDS, *(name for name in _USED_IF_READ if name not in used)}
    fields = DEFAULTS | dict(settings)
    fields["dataset"] = os.path.abspath(os.path.expanduser(fields["dataset"]))
    return {name: value for name, value in fields.items() if name not in ignored}


def _as_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if type(value) in (list, tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, os.PathLike) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return _in_words(value)


def _in_words(value: Any) -> Any:
    """Leaves out what differs between two processes, such as addresses in a `repr`."""
    if isinstance(value, str | int | float | None):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [f.name for f in dataclasses.fields(value) if f.name not in ("parent", "name")]
        parts = [f"{name}={_in_words(getattr(value, name))}" for name in names]
        return f"{type(value).__name__}({', '.join(parts)})"
    if type(value) in (list, tuple):
        return f"[{', '.join(str(_in_words(item)) for item in value)}]"
    return getattr(value, "__name__", type(value).__name__)
