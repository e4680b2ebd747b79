"""Settings for every test, and for every process that a test starts."""

import os
from pathlib import Path

# Most of the tests' time goes into compiling. Workers, subprocesses and later runs share that work.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "jax")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ["KERAS_BACKEND"] = "jax"

import jax

jax.config.update("jax_num_cpu_devices", 4)  # So that sharded code is really sharded.
