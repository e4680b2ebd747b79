"""What the trainer's tests share. They keep to one small network, so that it compiles once."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from lipmargin import runs

ROOT = Path(__file__).parents[3]
STORED = Path(__file__).parent / "stored_run"  # In format 1. Never regenerate it.

# Four steps an epoch. The last batch has 10 examples, and 30 does not divide among four devices.
SMALL = {"train_size": 100, "batch_size": 30, "width": 16, "epochs": 3, "learning_rate": 0.1}
SMALL |= {"momentum": 0.9, "depth": 1, "eval_every": 1}

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="exact on a CPU only")
# What two runs may differ by when their sums are taken in another order.
CLOSE = {"rtol": 2e-4 if jax.default_backend() == "cpu" else 2e-3, "atol": 2e-5}


def read_rows(path):
    """Strict JSON: NaN and Infinity are refused."""
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def assert_same_logs(one, other):
    for name in ("metrics.jsonl", "metrics.f32", "eval.jsonl"):
        assert (one / name).read_bytes() == (other / name).read_bytes(), name


def assert_close_runs(one, other):
    assert list(one.metrics) == list(other.metrics)
    for name, values in one.metrics.items():
        np.testing.assert_allclose(values, other.metrics[name], err_msg=name, **CLOSE)
    np.testing.assert_allclose(one.report().margins, other.report().margins, **CLOSE)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def on_reaching(step, action, monkeypatch):
    """Does `action` once, right after the row of `step` is written."""
    add_steps = runs.RunWriter.add_steps

    def watched(self, first, rows):
        add_steps(self, first, rows)
        if first <= step < first + len(rows):
            monkeypatch.setattr(runs.RunWriter, "add_steps", add_steps)
            action()

    monkeypatch.setattr(runs.RunWriter, "add_steps", watched)


def flags(**fields):
    return [f"--config.{name}={value}" for name, value in (SMALL | fields).items()]


def start(*arguments, devices=4, **environment):
    """`train.py` in a process of its own, on CPU devices."""
    environment = os.environ | environment
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    return subprocess.Popen(
        [sys.executable, ROOT / "train.py", *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.002)
