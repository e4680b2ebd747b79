"""A sweep against the same runs as separate commands, start-up and compilation included.

python scripts/benchmarks/sweeps.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

_LIPMARGIN = [sys.executable, "-c", "import sys, lipmargin.cli; sys.exit(lipmargin.cli.main())"]


def run() -> list[tuple[str, str]]:
    """Rows of what was measured and the result."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        alexnet = [
            f"--config.dataset={_cifar_shaped(folder)}",
            "--config.model=alexnet",
            "--config.width=32",
            "--config.epochs=4",
        ]
        mlp_levels = ["0", "1e-5", "3e-5", "1e-4", "3e-4", "1e-3", "3e-3", "1e-2"]
        return [
            ("8 l2 levels of the default MLP", _compare([], mlp_levels, folder / "mlp")),
            (
                "3 l2 levels of AlexNet",
                _compare(alexnet, ["0", "1e-4", "1e-3"], folder / "alexnet"),
            ),
        ]


def _compare(flags: list[str], levels: list[str], folder: Path) -> str:
    """Half of the separate runs go before the sweep and half after, to even out any drift."""

    def separately(levels: list[str]) -> float:
        return sum(
            _seconds("train", *flags, f"--config.l2={l2}", f"--workdir={folder / l2}")
            for l2 in levels
        )

    apart = separately(levels[::2])
    swept = _seconds("sweep", *flags, f"--grid=l2={','.join(levels)}", f"--workdir={folder}/sweep")
    apart += separately(levels[1::2])
    return f"{swept:.0f} s as a sweep, {apart:.0f} s separately: {apart / swept:.1f} times sooner"


def _seconds(*arguments: str) -> float:
    started = time.perf_counter()
    result = subprocess.run([*_LIPMARGIN, *arguments], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return time.perf_counter() - started


def _cifar_shaped(folder: Path) -> Path:
    """Random images: a step's time does not depend on what they show."""
    random = np.random.default_rng(0)
    x, y = random.integers(256, size=(2500, 32, 32, 3), dtype=np.uint8), np.arange(2500) % 10
    np.savez(
        folder / "images.npz", x_train=x[500:], y_train=y[500:], x_test=x[:500], y_test=y[:500]
    )
    return folder / "images.npz"


if __name__ == "__main__":
    for what, measured in run():
        print(f"{what}: {measured}")
