"""Runs the benchmarks on the default device, and prints the tables of `docs/benchmarks.md`.

    python scripts/benchmarks [--data_dir=DIR] [--only=norms,monitor]

Needs the `benchmark` extra. Run nothing else on the machine meanwhile. A benchmark is any file in
this folder with a function `run` that yields the rows of its table.
"""

import importlib
from pathlib import Path

import jax
import timing  # noqa: F401  (It defines --data_dir.)
from absl import app, flags, logging

BENCHMARKS = [
    path.stem
    for path in sorted(Path(__file__).parent.glob("*.py"))
    # Importing each file to ask would load every peer, whichever benchmarks are chosen.
    if "\ndef run(" in path.read_text(encoding="utf-8")
]
_ONLY = flags.DEFINE_list("only", BENCHMARKS, "Which benchmarks to run.")
flags.DEFINE_string("resnet18", None, "The safetensors file of timm/resnet18.a1_in1k, if offline.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    for name in _ONLY.value:
        print(f"\n| {name} | Measured |\n|---|---|")
        for what, measured in importlib.import_module(name).run():
            print(f"| {what} | {measured} |", flush=True)


app.run(main)
