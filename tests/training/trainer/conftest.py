import os
import shutil
import signal

import jax
import pytest
from training.trainer.support import SMALL

from lipmargin import figures
from lipmargin.training import train_and_evaluate


@pytest.fixture(autouse=True, scope="module")
def _settings():
    """Compiling is nearly all of these runs' time, and TF32 would blur their comparisons."""
    on_cpu = jax.default_backend() == "cpu"
    name, value = (
        ("disable_most_optimizations", True) if on_cpu else ("default_matmul_precision", "highest")
    )
    usual = jax.config.values[f"jax_{name}"]
    jax.config.update(f"jax_{name}", value)
    yield
    jax.config.update(f"jax_{name}", usual)


@pytest.fixture(autouse=True)
def _no_figures(request, monkeypatch):
    """Drawing takes longer than these runs. Tests that ask for `drawing` get the real figures."""
    if "drawing" not in request.fixturenames:
        monkeypatch.setattr(figures, "save_run_figure", lambda *_: None)
        monkeypatch.setattr(figures, "save_sweep_figures", lambda *_: None)


@pytest.fixture(autouse=True)
def _no_cache_at_home(monkeypatch):
    """Commands that run in this process leave its compilation cache as it is."""
    monkeypatch.setattr("lipmargin.cli._prepare_process", lambda: None)
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)


@pytest.fixture(autouse=True)
def _ctrl_c():
    """A shell starts a background job with Ctrl-C ignored."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of the small run, to change."""
    return shutil.copytree(unbroken.path, tmp_path / "run")


@pytest.fixture
def drawing():
    pass


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, _settings):
    """The small run, trained in one go. Tests must not change its folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figures, "save_run_figure", lambda *_: None)
        return train_and_evaluate(SMALL, tmp_path_factory.mktemp("unbroken"))
