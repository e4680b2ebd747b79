"""Whole commands, start-up and compilation included: short, long and wide runs, and sweeps."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from timing import Rows, duration

_LIPMARGIN = [sys.executable, "-c", "import sys, lipmargin.cli; sys.exit(lipmargin.cli.main())"]


def _seconds(*arguments: object, status: int = 0) -> float:
    started = time.perf_counter()
    result = subprocess.run([*_LIPMARGIN, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode != status:
        raise RuntimeError(result.stderr)
    return time.perf_counter() - started


def _saved(path: Path, x: np.ndarray, y: np.ndarray, test_size: int) -> str:
    test, train = slice(test_size), slice(test_size, None)
    np.savez(path, x_train=x[train], y_train=y[train], x_test=x[test], y_test=y[test])
    return f"--config.dataset={path}"


def _short(folder: Path) -> Rows:
    load = "import lipmargin; [getattr(lipmargin, name) for name in lipmargin.__all__]"
    code = f"import jax, timeit; print(timeit.timeit({load!r}, number=1))"
    imports = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    yield "Importing and loading the library, after jax", duration(np.median(imports))
    yield "`lipmargin --help`", duration(np.median([_seconds("--help") for _ in range(5)]))
    train = "train", f"--workdir={folder / 'digits'}"
    yield (
        "`train`, refusing a mistyped field",
        duration(_seconds(*train, "--config.l3=1", status=1)),
    )
    yield "`train`, the default run, with nothing compiled yet", duration(_seconds(*train))
    second = _seconds("train", f"--workdir={folder / 'second'}")
    yield "`train`, the default run, from the second time on", duration(second)
    yield "`train` again, with nothing left to do", duration(_seconds(*train))
    yield "`plot` of that run", duration(_seconds("plot", folder / "digits", "--out", folder))


def _long(folder: Path) -> Rows:
    fields = {"width": 16, "batch_size": 16, "epochs": 11_112}
    fields |= {"eval_every": 10, "checkpoint_seconds": 2}
    train = (
        "train",
        f"--workdir={folder / 'long'}",
        *(f"--config.{k}={v}" for k, v in fields.items()),
    )
    started, memory = time.perf_counter(), []
    with psutil.Popen(
        [*_LIPMARGIN, *train], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            memory.append(run.memory_info().rss / 1e6)
            time.sleep(0.2)
    if run.returncode:
        raise RuntimeError(f"The long run ended with status {run.returncode}.")
    early, late = (memory[len(memory) * tenths // 10] for tenths in (2, 9))
    yield (
        "`train`, a million steps of a small MLP, 1,100 evaluations, a checkpoint every 2 s",
        f"{duration(time.perf_counter() - started)}; {early:.0f} MB after a fifth of that, and "
        f"{late:.0f} MB after nine tenths",
    )
    yield "`train`, one epoch more", duration(_seconds(*train, "--config.epochs=11113"))
    yield "`plot` of that run", duration(_seconds("plot", folder / "long", "--out", folder))


def _wide(folder: Path) -> Rows:
    x = np.random.default_rng(0).standard_normal((1_050_000, 64), np.float32)
    data = _saved(folder / "wide.npz", x, np.arange(len(x)) % 1000, 50_000)
    fields = "--config.epochs=1", "--config.batch_size=1024", "--config.width=128"
    seconds = _seconds("train", f"--workdir={folder / 'wide'}", data, *fields)
    yield "`train`, an epoch of a million examples in 1,000 classes", duration(seconds)


def _sweep_against_runs(flags: list[str], levels: list[str], folder: Path) -> str:
    """Half of the separate runs go before the sweep and half after, to even out any drift."""

    def separately(levels: list[str]) -> float:
        return sum(
            _seconds("train", *flags, f"--config.l2={l2}", f"--workdir={folder / l2}")
            for l2 in levels
        )

    apart = separately(levels[::2])
    swept = _seconds("sweep", *flags, f"--grid=l2={','.join(levels)}", f"--workdir={folder}/sweep")
    apart += separately(levels[1::2])
    return (
        f"{swept:.0f} s, against {apart:.0f} s as separate runs: {apart / swept:.1f} times sooner"
    )


def _sweeps(folder: Path) -> Rows:
    levels = ["0", "1e-5", "3e-5", "1e-4", "3e-4", "1e-3", "3e-3", "1e-2"]
    yield "`sweep`, 8 l2 levels of the default run", _sweep_against_runs([], levels, folder / "mlp")
    # A step's time does not depend on what the images show.
    x = np.random.default_rng(0).integers(256, size=(2500, 32, 32, 3), dtype=np.uint8)
    data = _saved(folder / "images.npz", x, np.arange(len(x)) % 10, 500)
    flags = [data, "--config.model=alexnet", "--config.width=32", "--config.epochs=4"]
    yield (
        "`sweep`, 3 l2 levels of AlexNet, 4 short epochs",
        _sweep_against_runs(flags, ["0", "1e-4", "1e-3"], folder / "alexnet"),
    )


def run() -> Rows:
    """Each row starts from the compilation cache that the rows before it have left."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ):
        os.environ["XDG_CACHE_HOME"] = scratch
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        for rows in _short, _long, _wide, _sweeps:
            yield from rows(Path(scratch))
