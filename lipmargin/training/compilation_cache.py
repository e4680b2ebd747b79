"""Keeps compiled code between commands, since compiling takes most of a short run."""

import os
from pathlib import Path

import jax

MAX_BYTES = 2**29  # Beyond this, JAX removes the entries that were used longest ago.


def enable() -> None:
    """Turns JAX's compilation cache on, in a folder that only this user can write to.

    A cache holds code that gets run, so a folder that others can write to is never used. A user who
    has set the cache's folder, or turned it off, keeps every one of JAX's settings as it is.
    """
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None:
        return
    if not settings["jax_enable_compilation_cache"] or (folder := _private_folder()) is None:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    defaults = {
        "jax_compilation_cache_max_size": MAX_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.0,  # A run has many short compilations.
    }
    for name, value in defaults.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)


def _private_folder() -> Path | None:
    """None if there can be none, as in a read-only home. The commands then work without it."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = root / "lipmargin" / "compiled"
    if not root.is_absolute() or not hasattr(os, "getuid"):
        return None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
    return folder if is_private and os.access(folder, os.W_OK) else None
