"""Nothing of the user's is lost, and stored runs outlive the release that wrote them."""

import json
import os
import shutil

import jax
import numpy as np
import pytest
from training.trainer.support import CLOSE, SMALL, STORED, assert_close_runs, contents

import lipmargin
from lipmargin import files, runs
from lipmargin.cli import main
from lipmargin.training import checkpoints, load_model, load_run, orbax_files, sweep
from lipmargin.training import train_and_evaluate as train

LONGER = SMALL | {"epochs": 4}
FIGURE_TABLE = "panel,x_axis,y_axis,series,line,x,y\r\n"


def plant(path, text='{"mine": true}'):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write(path, text):
    with files.writing(path) as temporary:
        temporary.write_text(text)


def test_only_what_is_as_lipmargin_left_it_is_replaced(tmp_path):
    path = tmp_path / "summary.csv"
    write(path, "first")
    write(path, "second")
    path.write_text("second, with my notes")
    with pytest.raises(FileExistsError, match=r"summary\.csv is in the way"):
        write(path, "third")
    assert path.read_text() == "second, with my notes"


def test_figures_from_before_receipts_are_known_by_their_tables(tmp_path):
    picture = plant(tmp_path / "run.png", "Matplotlib")
    assert files.is_foreign(picture)
    assert not files.is_foreign(plant(tmp_path / "run.csv", FIGURE_TABLE))
    assert not files.is_foreign(picture)
    assert files.is_foreign(plant(tmp_path / "run.pdf", "my paper"))


def test_the_users_files_in_a_runs_folder_survive_a_resume(finished):
    names = ["checkpoints/best/weights", "checkpoints/3/weights", "checkpoints/notes.txt"]
    names += ["reports/my_epoch_plot.png", "weights/epoch_best/weights", ".config.json"]
    mine = [plant(finished / name) for name in names]
    shutil.copytree(finished / "checkpoints/12", finished / "checkpoints/copy")
    assert train(LONGER, finished).status == "finished"
    assert all(path.read_text() == '{"mine": true}' for path in mine)
    assert (finished / "checkpoints/copy/_METADATA").exists()


LATER_NAMES = ["run.csv", "checkpoints/16/x", "weights/epoch_00004/x", "reports/epoch_00004.npz"]
FIRST_NAMES = ["config.json", "run.json", "corrupted.npy", "eval.jsonl", "reports", ".lock"]


@pytest.mark.parametrize(
    ("name", "resumed"),
    [(name, False) for name in FIRST_NAMES + LATER_NAMES] + [(name, True) for name in LATER_NAMES],
)
def test_a_file_in_a_runs_way_is_refused_by_name_before_training(finished, name, resumed):
    path = finished if resumed else finished.with_name("new")
    mine = plant(path / name)
    before = contents(path)
    with pytest.raises(FileExistsError, match=f"{name.removesuffix('/x')} is in the way"):
        train(LONGER, path)
    assert contents(path) == before and mine.read_text() == '{"mine": true}'


@pytest.mark.parametrize("name", ["summary.csv", "sweep_l2.png", "margins.csv", "l2=0.1/run.json"])
def test_a_file_in_a_sweeps_way_is_refused_before_training(tmp_path, name):
    mine = plant(tmp_path / name)
    with pytest.raises(FileExistsError, match=f"{name} is in the way"):
        sweep(SMALL, tmp_path, {"l2": [0, 0.1]})
    assert list(contents(tmp_path)) == [mine]


def test_a_finished_run_without_its_checkpoints_is_kept(finished, unbroken):
    shutil.rmtree(finished / "checkpoints")
    before = contents(finished)
    assert train(SMALL, finished).status == "finished"
    with pytest.raises(ValueError, match="checkpoints/12 is missing"):
        train(LONGER, finished)
    assert contents(finished) == before
    np.testing.assert_equal(load_model(finished)[1], load_model(unbroken.path)[1])


@pytest.mark.parametrize("log", runs.LOGS)
@pytest.mark.parametrize("version", [1, 2])
def test_every_reader_names_a_log_that_was_cut(tmp_path, unbroken, capsys, version, log):
    path = shutil.copytree(STORED if version == 1 else unbroken.path, tmp_path / "run")
    config = load_run(path).config
    os.truncate(path / log, (path / log).stat().st_size // 2)
    for reader in load_run, lambda path: train(config, path):
        with pytest.raises(ValueError, match=f"{log} is damaged"):
            reader(path)
    assert main(["plot", str(path), f"--out={tmp_path / 'figures'}"]) == 1
    assert f"{log} is damaged" in capsys.readouterr().err


def test_the_stored_run_of_format_1_resumes(tmp_path):
    path, stored = shutil.copytree(STORED, tmp_path / "run"), load_run(STORED)
    config = stored.config | {"epochs": 4}
    resumed, whole = train(config, path), train(config, tmp_path / "whole")
    assert (resumed.info["format"], [row["epoch"] for row in resumed.evaluations]) == (2, [2, 4])
    for log in runs.LOGS:
        assert (path / log).read_bytes().startswith((STORED / log).read_bytes())
    for name, values in stored.metrics.items():
        np.testing.assert_array_equal(resumed.metrics[name][:4], values)
    for name in "loss", "margin/median", "log_lipschitz_estimate", "log_normalizer":
        np.testing.assert_allclose(resumed.metrics[name], whole.metrics[name], rtol=2e-3)
    np.testing.assert_allclose(resumed.report().margins, whole.report().margins, **CLOSE)
    assert [checkpoint.name for checkpoint in path.glob("checkpoints/*")] == ["8"]


def test_format_1_gives_back_its_optimizer_and_reference_whatever_its_monitor_was(tmp_path):
    fields = SMALL | {"reference": "init"}
    train(fields | {"epochs": 1}, tmp_path / "run")
    checkpoint = checkpoints.latest(tmp_path / "run")
    tree = orbax_files.read(checkpoint)
    rest = [*tree["step"], *tree["optimizer"], np.ones(3), np.ones(5), *tree["reference"]]
    shutil.rmtree(checkpoint)
    old = {"variables": tree["variables"], "log_lengths": tree["log_lengths"], "rest": rest}
    orbax_files.write(checkpoint, old)
    resumed, whole = train(fields, tmp_path / "run"), train(fields, tmp_path / "whole")
    for name in "loss", "group_norm/dense1":
        np.testing.assert_allclose(resumed.metrics[name], whole.metrics[name], **CLOSE)


@pytest.mark.parametrize("change", ["shapes", "release"])
def test_another_releases_fields_columns_and_monitor_are_no_obstacle(
    tmp_path, unbroken, monkeypatch, change
):
    first = train(SMALL | {"epochs": 1}, tmp_path)
    del first.config["dropout"]
    first.info["segments"][0]["columns"][-1] = "spectral_norm/old name"
    for name, fields in ("config.json", first.config), ("run.json", first.info):
        (tmp_path / name).write_text(json.dumps(fields))
    checkpoint = checkpoints.latest(tmp_path)
    tree = orbax_files.read(checkpoint)
    if change == "shapes":
        tree["monitor"] = [np.ones(7)]
    else:
        tree["monitor"] = [np.full_like(array, np.nan, float) for array in tree["monitor"]]
        monkeypatch.setattr(lipmargin, "__version__", "99")
    shutil.rmtree(checkpoint)
    orbax_files.write(checkpoint, tree)
    metrics = train(SMALL, tmp_path).metrics
    np.testing.assert_allclose(metrics["loss"], unbroken.metrics["loss"], **CLOSE)
    name = "log_lipschitz_estimate"
    np.testing.assert_allclose(metrics[name], unbroken.metrics[name], atol=0.02)
    assert np.isnan(metrics["spectral_norm/old name"]).tolist() == [False] * 4 + [True] * 8


@pytest.mark.parametrize("name", ["runs[1]/a", r"back\slash/*"])
def test_a_path_that_looks_like_a_pattern_works(tmp_path, unbroken, name):
    train(SMALL | {"epochs": 1}, tmp_path / name)
    assert_close_runs(train(SMALL, tmp_path / name), unbroken)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("command", ["train", "sweep --grid=l2=0,1"])
def test_a_url_is_refused_with_the_remedy(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    assert main([*command.split(), "--workdir=s3://bucket/run"]) == 1
    assert "mount the bucket" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_mesh_of_the_callers_changes_nothing(tmp_path, unbroken):
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        alone = train(SMALL, tmp_path / "run")
        (swept,) = sweep(SMALL, tmp_path / "sweep", {"seed": [0]})
        np.testing.assert_equal(load_model(alone.path)[1], load_model(swept.path)[1])
    assert_close_runs(alone, unbroken)
