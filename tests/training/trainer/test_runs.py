import json

import numpy as np
import pytest
from training.trainer.support import CLOSE, STORED, read_rows

import lipmargin
from lipmargin import runs
from lipmargin.training import data as datasets
from lipmargin.training import load_model
from lipmargin.training.config import checked

COLUMNS = ["loss", 'a "layer" at 100%s: nan']


@pytest.fixture
def writer(tmp_path):
    return runs.RunWriter.create(tmp_path, {"l2": 0.1}, COLUMNS, np.array([True, False]))


def test_any_float32_survives_both_logs(writer):
    bits = np.random.default_rng(0).integers(2**32, size=(3000, 2), dtype=np.uint32)
    rows = np.vstack([bits.view(np.float32), np.float32([[np.inf, -np.inf], [0, np.nan]])])
    writer.add_steps(0, rows[:7])
    writer.add_steps(7, rows[7:])
    run, lines = runs.load_run(writer.path), read_rows(writer.path / "metrics.jsonl")
    assert [line["step"] for line in lines] == run.metrics["step"].tolist() == list(range(3002))
    for name, values in zip(COLUMNS, rows.T, strict=True):
        np.testing.assert_array_equal(run.metrics[name], values)
        written = np.array([line[name] for line in lines], np.float32)
        np.testing.assert_array_equal(written, np.where(np.isfinite(values), values, np.nan))


def test_columns_may_come_and_go(writer):
    writer.add_steps(0, np.float32([[1, 2], [3, 4]]))
    lengths = writer.mark()
    for columns in ["loss", "dropped"], ["loss", "new", "newer"]:
        writer.rewind(lengths)
        writer.set_columns(2, columns)
        writer.add_steps(2, np.float32([[5, 6, 7]])[:, : len(columns)])
    nan = np.nan
    expected = {"step": [0, 1, 2], "loss": [1, 3, 5], COLUMNS[1]: [2, 4, nan]}
    expected |= {"new": [nan, nan, 6], "newer": [nan, nan, 7]}
    np.testing.assert_equal(runs.load_run(writer.path).metrics, expected)


def test_a_home_folder_is_expanded(writer, monkeypatch):
    monkeypatch.setenv("HOME", str(writer.path.parent))
    assert runs.load_run(f"~/{writer.path.name}").path == writer.path


def test_a_run_can_be_read_in_the_middle_of_a_write(writer):
    (writer.path / "metrics.f32").write_bytes(np.float32([1, 2, 3]).tobytes()[:-1])
    (writer.path / "eval.jsonl").write_text('{"epoch": 1, "train_error": 0, "bound": null}\n{"ep')
    run = runs.load_run(writer.path)
    assert run.metrics["loss"].tolist() == [1]
    assert (run.first_fit_epoch, run.n, run.corrupted.tolist()) == (1, 2, [True, False])
    assert np.isnan(run.evaluation()["bound"])
    with pytest.raises(ValueError, match="no evaluation after epoch 2"):
        run.report(2)


def test_other_folders_and_formats_are_refused(writer, tmp_path):
    with pytest.raises(FileNotFoundError, match="not a run's folder"):
        runs.load_run(tmp_path / "reports")
    (tmp_path / "run.json").write_text(json.dumps({"format": runs.FORMAT + 1}))
    with pytest.raises(ValueError, match="reads formats up to 2"):
        runs.load_run(tmp_path)
    (tmp_path / "run.json").write_text("{")
    with pytest.raises(ValueError, match=r"run\.json is damaged"):
        runs.load_run(tmp_path)


def test_the_stored_run_of_format_1_still_loads():
    run = runs.load_run(STORED)
    losses = [row["loss"] for row in read_rows(STORED / "metrics.jsonl")]
    np.testing.assert_array_equal(run.metrics["loss"], np.float32(losses))
    assert (run.status, run.n, len(losses)) == ("finished", 40, 4)
    data, (apply_fn, variables) = datasets.load(checked(run.config)), load_model(STORED)
    np.testing.assert_array_equal(run.corrupted, data.corrupted)
    margins = lipmargin.margins(apply_fn(variables, data.x_train), data.y_train)
    np.testing.assert_allclose(run.report().margins, margins, **CLOSE)
