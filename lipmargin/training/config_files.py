"""Reading a config from a preset or from a user's Python file."""

import contextlib
import inspect
import os
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from lipmargin import files
from lipmargin.training.config import CODE_FIELDS, completed, own_fields, refuse_typos

PRESETS = Path(__file__).parent / "presets"


def load_config(source: str | os.PathLike[str]) -> ConfigDict:
    """The config of a preset, or of a Python file that defines `get_config()`.

    Args:
        source: a preset's name or a file's path. With `file.py:variant`, the text after the colon
            is passed to `get_config`.

    Returns:
        A config with every field, which can be changed further.

    Raises:
        FileNotFoundError: there is no such preset or file.
        ValueError: the file fails, or sets a field wrongly. The message names the file.

    Example:
        >>> load_config("cifar10").model
        'alexnet'
    """
    return read_config_file(source)[0]


def read_config_file(source: str | os.PathLike[str]) -> tuple[ConfigDict, dict[str, list[Any]]]:
    """What `load_config` returns, and the file's `get_grid()`, or no grid if it has none."""
    path, variant = _locate(os.fspath(source))
    with _blaming(path):
        namespace = runpy.run_path(str(path), run_name=path.stem)
        if "get_config" not in namespace:
            raise ValueError("it defines no get_config()")
        config = namespace["get_config"](*variant)
        if not isinstance(config, ConfigDict | dict):
            raise ValueError(f"its get_config() must return a config, not {config!r}")
        config = completed(ConfigDict(config) if isinstance(config, dict) else config)
        if all(isinstance(config[name], str) for name in CODE_FIELDS):
            refuse_typos(own_fields(config))
        get_grid = namespace.get("get_grid", lambda: {})
        takes_variant = bool(inspect.signature(get_grid).parameters)
        return config, dict(get_grid(*variant) if takes_variant else get_grid())


def _locate(source: str) -> tuple[Path, list[str]]:
    """The file, and the arguments of its `get_config`."""
    presets = {path.stem: path for path in PRESETS.glob("[!_]*.py")}
    # A path may hold colons itself, and so may a variant.
    for end in [len(source), *(i for i, letter in enumerate(source) if letter == ":")]:
        path = presets.get(source[:end]) or files.local_path(source[:end], "config")
        if path.is_file():
            return path, [source[end + 1 :]] if end < len(source) else []
    raise FileNotFoundError(
        f"config {source!r} is neither a file nor a preset ({', '.join(sorted(presets))})"
    )


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Turns a mistake in a config file into one line that names the file."""
    try:
        yield
    except ImportError as error:
        raise ValueError(f"{path}: one of its imports failed: {error}") from error
    except (AttributeError, LookupError, NameError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from error
