import asyncio
import errno
import random
import resource
import shutil
import signal
import socket
import time
from types import SimpleNamespace

import filelock
import jax
import numpy as np
import optax
import pytest
from training.trainer.support import (
    SMALL,
    assert_close_runs,
    assert_same_logs,
    contents,
    flags,
    on_cpu,
    on_reaching,
    start,
    wait_until,
)

from lipmargin import files, runs
from lipmargin.training import checkpoints, devices, load_run, signals, train_and_evaluate
from lipmargin.training import data as datasets
from lipmargin.training.config import checked


@on_cpu
def test_more_epochs_extend_a_finished_run(tmp_path, unbroken):
    train_and_evaluate(SMALL | {"epochs": 1}, tmp_path)
    assert train_and_evaluate(SMALL, tmp_path).config["epochs"] == 3
    assert_same_logs(tmp_path, unbroken.path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["12"]


@on_cpu
def test_your_own_optimizer_resumes_with_its_random_key(tmp_path):
    noisy = optax.chain(optax.add_noise(0.01, 0.5, key=jax.random.key(0)), optax.adam(0.01))
    train_and_evaluate(SMALL, tmp_path / "whole", optimizer=noisy)
    for epochs in (1, 3):
        train_and_evaluate(SMALL | {"epochs": epochs}, tmp_path / "parts", optimizer=noisy)
    assert_same_logs(tmp_path / "parts", tmp_path / "whole")
    with pytest.raises(ValueError, match=r"optimizer: .* another state"):
        train_and_evaluate(SMALL, tmp_path / "parts", optimizer=optax.chain(optax.adam(0.01)))


def test_a_finished_run_is_left_as_it_is(finished):
    before = contents(finished)
    assert train_and_evaluate(SMALL | {"data_dir": "moved"}, finished).status == "finished"
    assert contents(finished) == before


@on_cpu
def test_ctrl_c_saves_first_even_inside_an_epoch(tmp_path, unbroken, monkeypatch):
    on_reaching(0, lambda: signal.raise_signal(signal.SIGINT), monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train_and_evaluate(SMALL, tmp_path)
    stopped = load_run(tmp_path)
    assert stopped.status == "unfinished"
    assert int(checkpoints.latest(tmp_path).name) == len(stopped.metrics["step"]) < 4
    train_and_evaluate(SMALL, tmp_path)
    assert_same_logs(tmp_path, unbroken.path)


@on_cpu
def test_what_a_kill_leaves_half_written_is_written_again(tmp_path, unbroken):
    train_and_evaluate(SMALL | {"epochs": 1}, tmp_path)
    for log in runs.LOGS:
        (tmp_path / log).write_bytes((unbroken.path / log).read_bytes()[:-7])
    (tmp_path / "reports" / f"{files.PARTIAL_PREFIX}0.npz").write_bytes(b"PK")
    (tmp_path / "checkpoints" / "12.orbax-checkpoint-tmp").mkdir()
    train_and_evaluate(SMALL, tmp_path)
    assert_same_logs(tmp_path, unbroken.path)
    assert len(list(tmp_path.glob("reports/*"))) == 3
    assert len(list(tmp_path.glob("checkpoints/*"))) == 1


@on_cpu
def test_a_full_disk_in_a_log_leaves_the_checkpoint_usable(tmp_path, unbroken, monkeypatch):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    train_and_evaluate(SMALL | {"epochs": 1}, tmp_path)
    on_reaching(9, fill, monkeypatch)
    with pytest.raises(OSError, match=r"No space left.*last checkpoint"):
        train_and_evaluate(SMALL, tmp_path)
    train_and_evaluate(SMALL, tmp_path)
    assert_same_logs(tmp_path, unbroken.path)


@on_cpu
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("foreseen", [True, False])
def test_a_failed_checkpoint_leaves_the_one_before(tmp_path, unbroken, monkeypatch, foreseen):
    save, usual = checkpoints.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_without_room(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, usual[1]))
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    train_and_evaluate(SMALL | {"epochs": 1}, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="last checkpoint"):
        if foreseen:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        else:
            patch.setattr(checkpoints, "save", save_without_room)
        train_and_evaluate(SMALL, tmp_path)
    assert checkpoints.latest(tmp_path).name == "4"
    train_and_evaluate(SMALL, tmp_path)
    assert_same_logs(tmp_path, unbroken.path)


@pytest.mark.parametrize(("field", "value"), [("l2", 0.1), ("epochs", 2), ("label_noise", 0.5)])
def test_another_config_is_refused_by_field(finished, field, value):
    before = contents(finished)
    with pytest.raises(ValueError, match=f"{field} was .* and is now {value}"):
        train_and_evaluate(SMALL | {field: value}, finished)
    assert contents(finished) == before


def test_data_is_known_by_its_contents_and_not_by_its_path(tmp_path, monkeypatch):
    digits = datasets.load(checked(SMALL))
    arrays = {name: np.array(getattr(digits, name)) for name in digits._fields[:4]}
    fields = SMALL | {"dataset": tmp_path / "own.npz", "preprocess": "none"}
    np.savez(fields["dataset"], **arrays)
    train_and_evaluate(fields, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    for epochs, spelling in enumerate(["own.npz", "./own.npz"], 4):
        run = train_and_evaluate(fields | {"dataset": spelling, "epochs": epochs}, "run")
        assert run.evaluation()["epoch"] == epochs
    fields["epochs"] = epochs
    arrays["x_train"][7, 3, 3] += 1
    np.savez(fields["dataset"], **arrays)
    with pytest.raises(ValueError, match="the data has changed in x_train"):
        train_and_evaluate(fields, tmp_path / "run")


def test_a_start_that_was_cut_short_is_no_obstacle(tmp_path, unbroken):
    shutil.copy(unbroken.path / "config.json", tmp_path)
    (tmp_path / "metrics.jsonl").touch()
    assert train_and_evaluate(SMALL, tmp_path).status == "finished"


def test_a_run_that_never_made_a_step_can_be_replaced(tmp_path):
    runs.RunWriter.create(tmp_path, {"batch_size": 10**9}, ["loss"], np.zeros(3, bool))
    assert train_and_evaluate(SMALL, tmp_path).config["batch_size"] == 30


def test_a_locked_folder_is_refused(finished):
    with filelock.FileLock(finished / ".lock"), pytest.raises(OSError, match="another process"):
        train_and_evaluate(SMALL, finished)


def test_a_damaged_checkpoint_is_named_once_all_its_reads_have_ended(finished, monkeypatch):
    """A read that outlived its event loop would print "Event loop is closed"."""
    from orbax.checkpoint.type_handlers import NumpyHandler

    deserialize, under_way = NumpyHandler.deserialize, []

    async def at_different_speeds(self, infos, args=None):
        under_way.append(infos[0].name)
        try:
            await asyncio.sleep(0.02 * len(under_way))
            return await deserialize(self, infos, args)
        finally:
            under_way.remove(infos[0].name)

    monkeypatch.setattr(NumpyHandler, "deserialize", at_different_speeds)
    shutil.rmtree(checkpoints.latest(finished) / "ocdbt.process_0")
    with pytest.raises(ValueError, match=r"checkpoint .* is damaged"):
        train_and_evaluate(SMALL | {"epochs": 4}, finished)
    assert not under_way


def test_an_ignored_ctrl_c_stays_ignored(tmp_path, monkeypatch):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    on_reaching(0, lambda: signal.raise_signal(signal.SIGINT), monkeypatch)
    assert train_and_evaluate(SMALL, tmp_path).status == "finished"


def test_a_stopped_run_that_survives_its_signal_does_not_exit_with_0(monkeypatch):
    monkeypatch.setattr(signal, "raise_signal", lambda _: None)  # As in a container's process 1.
    with pytest.raises(SystemExit, match="143"), signals.deferred() as stop:
        stop.signal = signal.SIGTERM


def test_the_processes_connect_before_any_loads_its_data(tmp_path, monkeypatch):
    """Connecting has a time limit, and later waits have none."""
    events, gather, load = [], devices.gather, datasets.load
    monkeypatch.setattr(devices, "gather", lambda value: events.append("gather") or gather(value))
    monkeypatch.setattr(datasets, "load", lambda *given: events.append("load") or load(*given))
    train_and_evaluate(SMALL | {"epochs": 1}, tmp_path)
    assert events[:2] == ["gather", "load"]


@on_cpu
def test_a_real_process_survives_sigkill_and_sigterm(tmp_path):
    """scripts/kill_and_resume.py is the long version."""
    path, saved = tmp_path / "run", 0
    for number in (signal.SIGKILL, signal.SIGTERM):
        seconds = 0 if number == signal.SIGKILL else 1000
        process = start(f"--workdir={path}", *flags(epochs=10**6, checkpoint_seconds=seconds))
        wait_until(lambda: len(list(path.glob("reports/epoch*"))) > saved // 4 + 2, process)  # noqa: B023
        with pytest.raises(OSError, match="another process"):
            train_and_evaluate(SMALL, path)
        time.sleep(random.Random(number).uniform(0, 0.2))
        process.send_signal(number)
        process.communicate()
        assert process.returncode == -number
        saved = int(checkpoints.latest(path).name)
    stopped = load_run(path)
    assert saved == len(stopped.metrics["step"])
    whole = train_and_evaluate(SMALL | {"epochs": saved // 4 + 1}, tmp_path / "whole")
    for log in runs.LOGS:
        assert (whole.path / log).read_bytes().startswith((path / log).read_bytes())


def test_two_processes_agree_with_one_and_resume_on_other_devices(tmp_path, unbroken):
    """One epoch on this process's devices, one on two processes of one device, and one here."""
    train_and_evaluate(SMALL | {"epochs": 1}, tmp_path / "0")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    job = f"--coordinator={address}", "--num_processes=2", *flags(epochs=2)
    processes = [
        start(
            *job,
            f"--process_id={index}",
            f"--workdir={tmp_path / str(index)}",
            devices=1,
            JAX_COORDINATOR_BIND_ADDRESS=address,
        )
        for index in range(2)
    ]
    for process in processes:
        output, _ = process.communicate()
        assert process.returncode == 0, output
    assert not (tmp_path / "1").exists()
    assert len(load_run(tmp_path / "0").metrics["step"]) == 8
    assert_close_runs(train_and_evaluate(SMALL, tmp_path / "0"), unbroken)
