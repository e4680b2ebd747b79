"""A run's config: its fields, where it is read from, and which values make sense."""

import contextlib
import dataclasses
import difflib
import math
import os
import re
import runpy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from ml_collections import ConfigDict, FieldReference, config_flags

PRESETS = Path(__file__).parent / "presets"

_DEFAULTS: dict[str, Any] = {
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
    "optimizer": "sgd",
    "learning_rate": 0.01,
    "schedule": "constant",
    "momentum": 0.0,
    "l2": 0.0,
    "penalty": 0.0,
    "batch_size": 64,
    "epochs": 30,
    "seed": 0,
    "reference": "zero",
    "eval_every": 5,
    "checkpoint_seconds": 60.0,
}
_TAKE_OBJECTS = ("model", "optimizer")
_CHOICES = {
    "optimizer": ("sgd", "adam"),
    "schedule": ("constant", "cosine"),
    "reference": ("zero", "init"),
}
_RANGES = {  # Every other number is at least 0.
    "label_noise": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "learning_rate": ("above 0", lambda value: value > 0),
    **dict.fromkeys(("dropout", "momentum"), ("at least 0 and below 1", lambda v: 0 <= v < 1)),
    **dict.fromkeys(("batch_size", "epochs", "eval_every"), ("at least 1", lambda v: v >= 1)),
    **dict.fromkeys(("seed", "data_seed"), ("from 0 to 2**32 - 1", lambda v: 0 <= v < 2**32)),
}


def default_config() -> ConfigDict:
    """A small network on the embedded digits. Fields can be changed, but not added."""
    config = ConfigDict()
    for name, value in _DEFAULTS.items():
        config[name] = FieldReference(value, object) if name in _TAKE_OBJECTS else value
    return config.lock()


def load_config(source: str | os.PathLike[str]) -> ConfigDict:
    """The config of a preset, by name, or of a Python file that defines `get_config()`."""
    return read_config_file(source)[0]


def read_config_file(source: str | os.PathLike[str]) -> tuple[ConfigDict, dict[str, list[Any]]]:
    """A preset's or a file's `get_config()`, and its `get_grid()` if it has one."""
    presets = {path.stem: path for path in PRESETS.glob("[!_]*.py")}
    path = presets.get(str(source), Path(source).expanduser())
    if not path.is_file():
        raise FileNotFoundError(
            f"config {str(source)!r} is neither a file nor a preset ({', '.join(sorted(presets))})"
        )
    with _blaming(path):
        namespace = runpy.run_path(str(path), run_name=path.stem)
        if "get_config" not in namespace:
            raise ValueError("it defines no get_config()")
        config, grid = namespace["get_config"](), namespace.get("get_grid", dict)()
        return _on_defaults(config), dict(grid)


def with_flags(config: ConfigDict, arguments: Iterable[str]) -> ConfigDict:
    """A copy of `config` with flags such as `--config.l2=1e-4` applied."""
    config, argv, values = _on_defaults(config), ["lipmargin", *arguments], flags.FlagValues()
    for name in filter(None, map(flag_field, argv)):
        _check_field(name)
    try:
        config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=argv)
        _, *unused = values(argv)
    except flags.UnrecognizedFlagError as error:
        hint = f"; did you mean --config.{error.flagname}?" if error.flagname in _DEFAULTS else ""
        raise ValueError(f"unknown flag --{error.flagname}{hint}") from None
    except flags.Error as error:
        raise ValueError(str(error)) from None
    if unused:
        raise ValueError(f"unexpected argument {unused[0]!r}; write a flag as --name=value")
    return config


def flag_field(argument: str) -> str | None:
    """The field that a command line's argument sets, if it sets one."""
    match = re.match(r"--?(?:no)?config\.([^=]+)", argument)
    return match[1] if match else None


def checked(config: Mapping[str, Any] | ConfigDict, **changes: Any) -> ConfigDict:
    """A full copy of `config` with `changes`, or a `ValueError` that names a bad field."""
    config = _on_defaults({**dict(config.items()), **changes})
    for name, value in config.items():
        if name in _CHOICES and isinstance(value, str) and value not in _CHOICES[name]:
            raise ValueError(f"{name} must be {' or '.join(_CHOICES[name])}, not {value!r}")
        if type(value) in (int, float):
            allowed, holds = _RANGES.get(name, ("at least 0", lambda value: value >= 0))
            if not (math.isfinite(value) and holds(value)):
                raise ValueError(f"{name} must be a finite number, {allowed}; it is {value}")
    return config


def describe(config: ConfigDict) -> dict[str, Any]:
    """The fields as JSON values, with a user's own model or optimizer described in words."""
    return {name: _describe(config[name]) for name in _DEFAULTS}


def _describe(value: Any) -> Any:
    """Leaves out what differs between two processes, such as addresses in a `repr`."""
    if isinstance(value, str | int | float | None):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [f.name for f in dataclasses.fields(value) if f.name not in ("parent", "name")]
        parts = [f"{name}={_describe(getattr(value, name))}" for name in names]
        return f"{type(value).__name__}({', '.join(parts)})"
    if type(value) in (list, tuple):
        return f"[{', '.join(str(_describe(item)) for item in value)}]"
    return getattr(value, "__name__", type(value).__name__)


def _on_defaults(fields: Mapping[str, Any] | ConfigDict) -> ConfigDict:
    config = default_config()
    for name, value in fields.items():
        _check_field(name)
        config[name] = _typed(name, value)
    return config


def _check_field(name: str) -> None:
    if name not in _DEFAULTS:
        near = difflib.get_close_matches(name, _DEFAULTS, n=1)
        hint = f"did you mean {near[0]}?" if near else f"the fields are {', '.join(_DEFAULTS)}"
        raise ValueError(f"the config has no field {name!r}; {hint}")


def _typed(name: str, value: Any) -> Any:
    kind = type(_DEFAULTS[name])
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    if (name == "model" and callable(value)) or (name == "optimizer" and hasattr(value, "init")):
        return value
    raise ValueError(f"{name} must be of type {kind.__name__}; it is {value!r}")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Turns a mistyped field or value in a config file into one line that names the file."""
    try:
        yield
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from error
