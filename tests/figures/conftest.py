"""Reports and run folders with chosen numbers, made without training."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from lipmargin import Report
from lipmargin.network.measurement import LayerNorms
from lipmargin.norms.intervals import Interval
from lipmargin.runs import RunWriter, load_run

CONFIG = {"l2": 0.0, "seed": 0, "label_noise": 0.0, "random_inputs": False, "model": "mlp"}


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="session")
def make_report():
    """A report of these margins, whose normalizer is ten times its Lipschitz bound."""

    def make(margins, lipschitz=1.0, test_error=0.25, **fields):
        defaults = {
            "layers": {"w": LayerNorms(Interval(1.0, 1.0), 2.0)},
            "margins": np.asarray(margins, np.float32),
            "test_margins": np.where(np.arange(100) < 100 * test_error, -1.0, 1.0),
            "log_lipschitz": float(np.log(lipschitz)),
            "log_complexity": float(np.log(10 * lipschitz)),
            "obstacle": "no rule for square" if lipschitz == np.inf else None,
            "data_norm": float(len(margins)),
            "delta": 0.01,
            "bounds": {},
            "earlier_bounds": {},
        }
        return Report(**defaults | fields)

    return make


@pytest.fixture(scope="session")
def make_run(make_report):
    """Four epochs. Margins are from 1 to 3 once it fits, and the Lipschitz bound grows linearly."""

    def make(
        path, fit=2, lipschitz=1.0, test_error=0.25, n=101, status="finished", fields=(), **config
    ):
        corrupted = np.arange(n) < n * config.get("label_noise", 0)
        writer = RunWriter.create(path, CONFIG | config, ["loss", "spectral_norm/w"], corrupted)
        writer.add_steps(0, np.stack([1 / np.arange(1, 1001), np.arange(1000)], 1))
        for epoch in range(1, 5) if status != "diverged" else ():
            margins = np.linspace(1, 3, n) - (0 if fit and epoch >= fit else 1.5)
            report = make_report(margins, lipschitz * epoch, test_error, **dict(fields))
            writer.add_evaluation(epoch, 250 * epoch, report)
        writer.set_saved(1000, writer.mark())
        writer.set_status(status)
        return load_run(path)

    return make
