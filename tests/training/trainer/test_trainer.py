import csv
import json
import struct

import flax.linen as nn
import jax
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event
from training.trainer.support import CLOSE, SMALL, read_rows

from lipmargin.training import Diverged, load_model, load_run, sweep, train_and_evaluate
from lipmargin.training import data as datasets
from lipmargin.training.config import checked


class Wide(nn.Module):
    widths: list[int]

    @nn.compact
    def __call__(self, x):
        for width in self.widths:
            x = nn.Dense(width, use_bias=False)(nn.tanh(x))
        return x


class Plane(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, use_bias=False)(x)


class Squares(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(10)(x.reshape(len(x), -1))
        return x * x


def blobs():
    y = np.arange(60) % 3
    x = np.random.default_rng(0).normal(size=(60, 5)) + 3 * np.eye(3, 5)[y]
    return {"x_train": x[:45], "y_train": y[:45], "x_test": x[45:], "y_test": y[45:]}


def margins_by_hand(variables, x, y):
    first, *others = jax.tree.leaves(variables)
    logits = x.reshape(len(x), -1).astype(np.float64) @ first
    for kernel in others:
        logits = np.maximum(logits, 0) @ kernel
    right = np.eye(10, dtype=bool)[y]
    return logits[right] - np.where(right, -np.inf, logits).max(axis=1)


def test_every_step_has_a_full_row(unbroken):
    rows = read_rows(unbroken.path / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(12))
    expected = {"loss", "error", "log_lipschitz_estimate", "normalized_margin", "bound_estimate"}
    assert all(set(row) == set(unbroken.metrics) > expected for row in rows)
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert json.loads((unbroken.path / "config.json").read_text())["width"] == 16


def test_an_evaluation_covers_every_example(unbroken):
    data, (_, variables) = datasets.load(checked(SMALL)), load_model(unbroken.path)
    train = margins_by_hand(variables, data.x_train, data.y_train)
    test = margins_by_hand(variables, data.x_test, data.y_test)
    np.testing.assert_allclose(unbroken.report().margins, train, **CLOSE)
    np.testing.assert_allclose(unbroken.report().test_margins, test, **CLOSE)
    assert [(row["epoch"], row["step"]) for row in unbroken.evaluations] == [
        (1, 4),
        (2, 8),
        (3, 12),
    ]
    row = unbroken.evaluation()
    assert row["test_error"] == pytest.approx(np.mean(test <= 0), abs=CLOSE["atol"])
    truth = sum(np.log(np.linalg.norm(kernel, 2)) for kernel in jax.tree.leaves(variables))
    assert truth <= row["log_lipschitz"] <= truth + 0.01


def test_a_steps_row_is_for_the_weights_that_the_evaluation_before_it_saw(unbroken):
    row = unbroken.evaluation(2)
    for estimate, exact in [("log_lipschitz_estimate", "log_lipschitz"), ("log_normalizer",) * 2]:
        assert unbroken.metrics[estimate][row["step"]] == pytest.approx(row[exact], abs=0.02)


def test_radii_are_in_the_datas_own_units_and_the_fitted_numbers_are_paid_for(tmp_path):
    data = {name: 100 * array if name[0] == "x" else array for name, array in blobs().items()}
    run = train_and_evaluate(
        {"epochs": 5, "learning_rate": 1.0}, tmp_path, model=Plane(), data=data
    )
    report, (kernel,) = run.report(), jax.tree.leaves(load_model(tmp_path, Plane())[1])
    normals = kernel.T / data["x_train"].std(axis=0)  # Of the logits, in the data's own units.
    logits = (data["x_train"] - data["x_train"].mean(axis=0)) @ normals.T
    distances = [
        min((row[y] - row[k]) / np.linalg.norm(normals[y] - normals[k]) for k in {0, 1, 2} - {y})
        for row, y in zip(logits, data["y_train"], strict=True)
    ]
    shares = report.certified_radii[report.margins > 0] / np.array(distances)[report.margins > 0]
    assert 0.3 < shares.min() <= shares.max() <= 1.001
    assert run.evaluation()["certified_radius/median"] == np.median(report.certified_radii) > 10
    assert sum(report.loose_bits.values()) >= 2 * 5 * 64


def test_a_model_without_a_lipschitz_constant_trains_and_sweeps(tmp_path, drawing):
    fields = SMALL | {"epochs": 1, "learning_rate": 0.01}
    with pytest.raises(ValueError, match="penalty needs a Lipschitz constant"):
        train_and_evaluate(fields | {"penalty": 0.1}, tmp_path, model=Squares())
    (run,) = sweep(fields, tmp_path, {"seed": [0]}, model=Squares())
    assert train_and_evaluate(fields, run.path, model=Squares()).status == "finished"
    assert "margin/median" in run.metrics and "log_lipschitz_estimate" not in run.metrics
    with open(tmp_path / "summary.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (float(row["test_error"]), row["bound"]) == (run.evaluation()["test_error"], "")


def test_the_first_fit_is_found_between_evaluations(tmp_path, monkeypatch):
    monkeypatch.setattr("lipmargin.training.trainer.ROUNDED_EVALUATIONS", 2)
    longer = SMALL | {"epochs": 25}
    each = train_and_evaluate(longer, tmp_path / "each")
    fit = each.first_fit_epoch
    assert 2 < fit < 25
    assert [row["epoch"] for row in each.evaluations if "rounding_bound" in row] == [1, 2, fit, 25]
    rare = train_and_evaluate(longer | {"eval_every": 1000}, tmp_path / "rare")
    assert [row["epoch"] for row in rare.evaluations] == [fit, 25]


def test_a_run_fits_although_identical_inputs_have_different_labels(tmp_path):
    x = np.float32([[1, 0], [0, 1], [-1, 0]]).repeat([7, 7, 6], axis=0)
    y = np.repeat([0, 1, 2], [7, 7, 6])
    y[[0, 1, 7]] = 1, 2, 0
    data = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    # The short last batch is filled up with examples that must not be counted twice.
    fields = {"epochs": 30, "eval_every": 1000, "width": 16, "batch_size": 19, "learning_rate": 0.1}
    run = train_and_evaluate(fields, tmp_path, data=data)
    assert [row["epoch"] for row in run.evaluations] == [run.first_fit_epoch, 30]
    assert run.evaluation(run.first_fit_epoch)["train_error"] == pytest.approx(3 / 20)
    assert run.is_fit(3 / 20) and not run.is_fit(4 / 20)


def test_the_reference_can_be_the_initial_weights(tmp_path, unbroken):
    still = train_and_evaluate(SMALL | {"learning_rate": 1e-30, "epochs": 1}, tmp_path / "still")
    run = train_and_evaluate(SMALL | {"reference": "init"}, tmp_path / "run")
    names = [name for name in run.metrics if name.startswith("group_norm/")]
    initial, final = (jax.tree.leaves(load_model(each.path)[1]) for each in (still, run))
    for name, before, after in zip(names, initial, final, strict=True):
        assert run.metrics[name][0] == 0 < unbroken.metrics[name][0]
        distance = np.linalg.norm(after - before, axis=0).sum()
        assert run.evaluation()[name] == pytest.approx(distance, rel=1e-3)


def test_own_model_and_data(tmp_path):
    fields = {"epochs": 5, "learning_rate": 1.0, "preprocess": "none"}
    run = train_and_evaluate(fields, tmp_path, model=Wide([8, 3]), data=blobs())
    assert run.config["model"] == "Wide(widths=[8, 3])"
    assert run.evaluation()["test_error"] < 0.3
    with pytest.raises(ValueError, match="pass it as model="):
        load_model(tmp_path)
    apply_fn, variables = load_model(tmp_path, Wide([8, 3]))
    wrong = apply_fn(variables, blobs()["x_test"]).argmax(axis=1) != blobs()["y_test"]
    assert wrong.mean() == pytest.approx(run.evaluation()["test_error"])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"model": Wide([2]), "data": blobs()}, "3 classes"),
        ({"model": lambda config: None}, r"function of \(config, num_classes\)"),
        ({"optimizer": lambda config, steps: 0.1}, "gives a float"),
        ({"frozen": lambda path: "head" in path}, "no weight.*dense1/kernel"),
        ({"frozen": lambda path: True}, "every weight"),
        ({"params": {"dense1": {"kernel": np.ones((2, 2))}}}, r"dense1/kernel has shape \(2, 2"),
        ({"callback": lambda row: None}, r"function of \(kind, row\)"),
        ({"model": Wide}, "instance of a flax.linen.Module"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_the_folder_is_made(tmp_path, parts, message):
    with pytest.raises(ValueError, match=message):
        train_and_evaluate({}, tmp_path / "run", **parts)
    assert not (tmp_path / "run").exists()


def test_a_run_compiles_its_step_once(tmp_path, caplog):
    """It is compiled ahead, on another thread, and that must be the one that gets used."""
    jax.config.update("jax_log_compiles", True)
    try:
        train_and_evaluate(SMALL | {"epochs": 1, "batch_size": 29}, tmp_path)
    finally:
        jax.config.update("jax_log_compiles", False)
    assert caplog.text.count("Compiling jit(_advance_by)") == 1


def test_divergence_stops_the_run_and_keeps_its_rows(tmp_path):
    wild = SMALL | {"learning_rate": 1e12, "epochs": 50}
    with pytest.raises(Diverged, match=r"step \d+.*lower learning_rate") as first:
        train_and_evaluate(wild, tmp_path)
    losses = [row["loss"] for row in read_rows(tmp_path / "metrics.jsonl")]
    assert len(losses) in (first.value.step, first.value.step + 1)
    assert None not in losses[: first.value.step]
    assert load_run(tmp_path).status == "diverged"
    with pytest.raises(Diverged) as again:
        train_and_evaluate(wild, tmp_path)
    assert again.value.step == first.value.step
    assert len(read_rows(tmp_path / "metrics.jsonl")) == len(losses)


def test_tensorboard_gets_steps_and_evaluations(unbroken):
    (file,) = (unbroken.path / "tensorboard").iterdir()
    records, points = file.read_bytes(), {}
    while records:
        (length,) = struct.unpack_from("<Q", records)
        event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
        points |= {(v.tag, event.step): v.simple_value for v in event.summary.value}
    assert points["train/loss", 0] == unbroken.metrics["loss"][0]
    assert points["eval/test_error", 12] == pytest.approx(unbroken.evaluation()["test_error"])
