"""Kills one run again and again with SIGKILL, then compares it with a run that was left alone.

    python scripts/kill_and_resume.py [KILLS]

The run saves a checkpoint at every chance, so that many kills land in the middle of a write.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from lipmargin import runs

_COMMAND = [
    sys.executable,
    str(Path(__file__).parents[1] / "train.py"),
    "--config.momentum=0.9",
    "--config.dropout=0.1",
    "--config.eval_every=1",
    "--config.checkpoint_seconds=0",
]


def main(kills: int = 20) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        epochs = 8 * kills
        _finish(unbroken, epochs)
        for kill in range(1, kills + 1):
            print(f"kill {kill}: {_kill(broken, epochs)}", flush=True)
        _finish(broken, epochs)
        _compare(runs.load_run(unbroken), runs.load_run(broken))


def _start(workdir: Path, epochs: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [*_COMMAND, f"--config.epochs={epochs}", f"--workdir={workdir}"],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _finish(workdir: Path, epochs: int) -> None:
    if _start(workdir, epochs).wait():
        sys.exit(f"the run in {workdir} failed")


def _kill(workdir: Path, epochs: int) -> str:
    """One kill in five comes during start-up; the others within 0.5 s of a new evaluation."""
    before, process = _evaluations(workdir), _start(workdir, epochs)
    if random.random() < 0.2:
        time.sleep(random.uniform(0, 6))
    else:
        while _evaluations(workdir) <= before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(random.uniform(0, 0.5))
    if process.poll() is not None:
        sys.exit(f"the run ended before its kill, with status {process.returncode}")
    process.kill()
    process.wait()
    left = sorted(path.name for path in workdir.glob("checkpoints/*"))
    return f"{_evaluations(workdir)} evaluations, checkpoints {left}"


def _evaluations(workdir: Path) -> int:
    return len(runs.load_run(workdir).evaluations) if runs.is_run(workdir) else 0


def _compare(unbroken: runs.Run, broken: runs.Run) -> None:
    for log in runs.LOGS:
        if (unbroken.path / log).read_bytes() != (broken.path / log).read_bytes():
            sys.exit(f"{log} differs")
    for epoch in (row["epoch"] for row in unbroken.evaluations):
        np.testing.assert_array_equal(unbroken.report(epoch).margins, broken.report(epoch).margins)
    steps, evaluations = len(broken.metrics["step"]), len(broken.evaluations)
    print(f"All {steps} steps and {evaluations} evaluations are the same, byte for byte.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
