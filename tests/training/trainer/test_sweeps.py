import csv
import os
import shutil
import signal

import jax
import numpy as np
import optax
import pytest
from training.trainer.support import SMALL, assert_close_runs, on_reaching

from lipmargin import runs
from lipmargin.training import batches, folder, jobs, sweep, sweeps
from lipmargin.training.config import checked
from lipmargin.training.step import TrainingStep


@pytest.fixture(autouse=True)
def _two_devices(monkeypatch):
    """Each device has its own compilation, and two show all that four would."""
    all_devices = jax.devices()
    monkeypatch.setattr(sweeps, "_devices", lambda: all_devices[:2])


@pytest.fixture
def started(monkeypatch):
    """The names of the runs that get trained, and their jobs."""
    seen, trainer = {}, sweeps.Trainer

    def watched(job, path, *rest):
        seen[path.name] = job
        return trainer(job, path, *rest)

    monkeypatch.setattr(sweeps, "Trainer", watched)
    return seen


def summary(path):
    with open(path / "summary.csv", newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


def test_a_sweeps_run_is_that_run_alone(tmp_path, unbroken, started):
    done = sweep(SMALL, tmp_path, {"seed": [1, 0], "l2": [0, 0.1]})
    assert [(run.config["seed"], run.config["l2"]) for run in done] == [
        (1, 0),
        (1, 0.1),
        (0, 0),
        (0, 0.1),
    ]
    assert_close_runs(done[2], unbroken)
    assert len({run.evaluation()["log_lipschitz"] for run in done}) == 4
    assert len({job.step.mesh for job in started.values()}) == min(2, jax.device_count())


def test_runs_that_differ_in_numbers_share_one_trace_and_one_copy(monkeypatch, tmp_path):
    traces, copies, update = [], [], TrainingStep._update
    monkeypatch.setattr(TrainingStep, "_update", lambda *a: traces.append(a) or update(*a))
    monkeypatch.setattr(
        jobs, "place_inputs", lambda *a: copies.append(a) or batches.place_inputs(*a)
    )
    monkeypatch.setattr(sweeps, "_devices", lambda: jax.devices()[:1])
    grid = {"l2": [0, 0.1], "label_noise": [0, 1], "momentum": [0.5, 0.9], "seed": [0, 1]}
    done = sweep(SMALL | {"epochs": 1, "batch_size": 31}, tmp_path, grid)
    assert (len(done), len(traces), len(copies)) == (16, 1, 1)


def test_runs_share_a_step_if_your_function_reads_the_same_values():
    builder, config = jobs.JobBuilder(), checked(SMALL)
    config.optimizer = lambda config, total_steps: optax.sgd(config.learning_rate)
    first, same, other = (
        builder.job(checked(config, **changes)).step
        for changes in ({}, {"seed": 1, "l2": 0.1}, {"learning_rate": 0.2})
    )
    assert first is same and first is not other


def test_only_what_is_missing_runs(tmp_path, started):
    def trained(grid, **fields):
        started.clear()
        sweep(SMALL | fields, tmp_path, grid)
        return sorted(started)

    assert trained({"l2": [0, 1e-3]}) == ["l2=0.0", "l2=0.001"]
    assert trained({"l2": [0, 1e-3]}) == []
    assert trained({"l2": [0, 1e-4, 1e-3, 1e-2]}) == ["l2=0.0001", "l2=0.01"]
    assert trained({"seed": [0, 1], "l2": [0, 1e-3]}) == ["l2=0.0,seed=1", "l2=0.001,seed=1"]
    assert trained({"l2": [0, 1e-3]}, epochs=4) == ["l2=0.0", "l2=0.001"]
    with pytest.raises(ValueError, match="batch_size was 30"):
        trained({"l2": [5, 0]}, epochs=4, batch_size=10)
    assert not started


def test_shards_split_the_grid(tmp_path, started):
    grid = {"seed": range(4)}
    sweep(SMALL, tmp_path, grid, shard=(1, 2))
    assert sorted(started) == ["seed=1", "seed=3"]
    assert [row["status"] for row in summary(tmp_path).values()] == ["unfinished", "finished"] * 2
    assert len(sweep(SMALL, tmp_path, grid, shard=(0, 2))) == 4


def test_the_summary_marks_fits_and_divergence(tmp_path, capsys, drawing):
    fields = SMALL | {"epochs": 25, "eval_every": 25}
    _, _, run = sweep(fields, tmp_path, {"learning_rate": [1e12, 1e-6, 0.1]})
    wild, slow, good = summary(tmp_path).values()
    assert (wild["status"], wild["test_error"]) == ("diverged", "")
    assert (slow["status"], slow["fitted"], slow["fit/test_error"]) == ("finished", "False", "")
    assert (good["fitted"], int(good["first_fit_epoch"])) == ("True", run.first_fit_epoch)
    at_fit, at_end = (row["normalized_margin"] for row in run.evaluations)
    assert float(good["fit/normalized_margin"]) == at_fit
    assert float(good["normalized_margin"]) == at_end
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("diverged at step", "never fitted", "fitted at epoch"))
    assert list(tmp_path.glob("*.png"))


def test_ctrl_c_saves_every_run_and_a_rerun_finishes(tmp_path, unbroken, monkeypatch):
    def interrupted(job, path, bar, stop, callback):
        stop.signal = signal.SIGINT
        return trainer(job, path, bar, stop)

    trainer, grid = sweeps.Trainer, {"seed": range(4)}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sweeps, "Trainer", interrupted)
        sweep(SMALL, tmp_path, grid)
    begun = list(filter(runs.is_run, tmp_path.iterdir()))
    assert 1 <= len(begun) <= 2
    assert all((path / "checkpoints" / "1").exists() for path in begun)
    assert_close_runs(sweep(SMALL, tmp_path, grid)[0], unbroken)


def test_the_same_sweep_started_twice_leaves_the_first_alone(tmp_path, monkeypatch):
    def start_another():
        with pytest.raises(OSError, match="another process"):
            sweep(SMALL, tmp_path, grid)

    grid = {"seed": [0, 1]}
    on_reaching(0, start_another, monkeypatch)
    assert [run.status for run in sweep(SMALL, tmp_path, grid)] == ["finished"] * 2


def test_a_run_that_another_grid_is_training_is_skipped(tmp_path, caplog):
    with folder.locked(tmp_path / "seed=0" / ".lock"):
        (done,) = sweep(SMALL, tmp_path, {"seed": [0, 1]})
    assert done.config["seed"] == 1 and "another process" in caplog.text


@pytest.mark.parametrize("log", runs.LOGS)
def test_a_damaged_run_is_named_and_never_summarised(tmp_path, unbroken, log):
    path = shutil.copytree(unbroken.path, tmp_path / "seed=0") / log
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ValueError, match=f"seed=0/{log} is damaged"):
        sweep(SMALL, tmp_path, {"seed": [0]})
    assert not (tmp_path / "summary.csv").exists()


def test_your_own_fields_are_swept_through_your_functions(tmp_path):
    rows, config = [], checked(SMALL, epochs=1)
    config.own = {"rate": 1.0}
    config.data_seed = config.get_ref("seed")
    config.optimizer = lambda config, total_steps: optax.sgd(lambda step: config.own.rate)
    grid = {"own.rate": [0.0, 0.1], "seed": [3]}
    still, moved = sweep(config, tmp_path, grid, callback=lambda kind, row: rows.append(row))
    assert (
        np.ptp(still.metrics["group_norm/logits"]) == 0 < np.ptp(moved.metrics["group_norm/logits"])
    )
    assert (moved.config["own.rate"], moved.config["data_seed"]) == (0.1, 3)
    assert {row["run"] for row in rows} == {"own.rate=0.0,seed=3", "own.rate=0.1,seed=3"}
    config.unread = 1
    with pytest.raises(ValueError, match="sweeping unread would change nothing"):
        sweep(config, tmp_path, {"unread": [1, 2]})


def test_a_value_with_a_path_stays_inside_the_folder(tmp_path):
    done = sweep(SMALL, tmp_path / "sweep", {"data_dir": ["../up", "/", "я" * 57]})
    assert [run.path.parent for run in done] == [tmp_path / "sweep"] * 3


def test_a_field_that_your_optimizer_replaces_cannot_be_swept(tmp_path):
    with pytest.raises(ValueError, match="learning_rate would change nothing"):
        sweep(SMALL, tmp_path, {"learning_rate": [0.1, 1]}, optimizer=optax.sgd(1))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"l22": [0]}, "did you mean l2"),
        ({"l2": [0, -1]}, "l2 must be"),
        ({"seed": [0, 0.5]}, "seed must be of type int"),
        ({"l2": [0, 0.0]}, "twice"),
        ({"l2": []}, "list of values"),
        ({"model": "mlp"}, "list of values"),
        ({"model": ["mlp", "mpl"]}, "mpl"),
        ({"preprocess": ["scale", "scael"]}, "scael"),
        ({"seed": range(1000), "data_seed": range(1000)}, "more than 10000"),
        ({}, "needs a grid"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(tmp_path, grid, message):
    with pytest.raises(ValueError, match=message):
        sweep(SMALL, tmp_path / "sweep", grid)
    assert not (tmp_path / "sweep").exists()
