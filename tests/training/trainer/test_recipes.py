"""The user's own fields, augmentation, fine-tuning, callbacks and kept weights."""

import threading

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from training.trainer.support import CLOSE, SMALL, assert_same_logs, flags, on_cpu, read_rows

import lipmargin
from lipmargin.cli import main
from lipmargin.training import augmentation, load_config, load_model, load_run
from lipmargin.training import data as datasets
from lipmargin.training import train_and_evaluate as train
from lipmargin.training.config import checked, with_flags

OWN_FIELDS = """
import flax.linen as nn
import optax
from lipmargin.training import default_config

class Net(nn.Module):
    widths: tuple

    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.Dense(width)(x)
        return x

def get_config(variant="plain"):
    config = default_config()
    config.variant = variant
    config.widths = (4,)
    config.data_seed = config.get_ref("seed") + 1
    config.model = lambda config, num_classes: Net((*config.widths, num_classes))
    config.optimizer = lambda config, steps: optax.sgd(config.learning_rate)
    return config
"""


def test_a_config_file_has_variants_references_and_fields_of_its_own(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(OWN_FIELDS)
    assert load_config(tmp_path / "mine.py").variant == "plain"
    source, path = f"--config={tmp_path}/mine.py:a:b", tmp_path / "run"
    command = ["train", source, f"--workdir={path}", *flags(seed=3, epochs=1)]
    assert main([*command, "--config.widths=(6,)"]) == 0
    config = load_run(path).config
    assert (config["variant"], config["widths"], config["data_seed"]) == ("a:b", [6], 4)
    assert "learning_rate" in config and not {"momentum", "schedule", "width"} & set(config)
    assert main(command) == 1
    assert "widths was [6] and is now [4]" in capsys.readouterr().err
    assert main(["analyze", str(path)]) == 1
    assert "--config" in capsys.readouterr().err
    assert main(["analyze", str(path), source]) == 0


def test_a_reference_is_followed_one_way():
    config = checked({})
    config.data_seed = config.get_ref("seed")
    assert with_flags(config, ["--config.seed=3"]).data_seed == 3
    assert (checked(config, data_seed=5).seed, config.data_seed) == (0, 0)


def test_a_mistyped_field_is_no_field_of_your_own(tmp_path):
    config = checked(SMALL, optimizer=lambda config, steps: optax.sgd(0.1))
    config.lerning_rate = 0.1
    with pytest.raises(ValueError, match="did you mean learning_rate"):
        train(config, tmp_path)
    with pytest.raises(ValueError, match="no field 'lr'"):
        train({"lr": 0.1}, tmp_path)


def test_crop_and_flip_give_every_shift_and_mirror_image_and_nothing_else():
    image = np.arange(1, 16 * 8 * 2 + 1, dtype=np.float32).reshape(16, 8, 2)
    padded = np.pad(image, ((2, 2), (1, 1), (0, 0)))
    windows = [padded[i : i + 16, j : j + 8] for i in range(5) for j in range(3)]
    expected = {view.tobytes() for window in windows for view in (window, window[:, ::-1])}
    drawn = jax.jit(augmentation.crop_flip)(jax.random.key(0), np.stack([image] * 500))
    assert {view.tobytes() for view in np.asarray(drawn)} == expected


@on_cpu
def test_a_modern_recipe_resumes_exactly_and_evaluates_the_stored_examples(tmp_path):
    fields = SMALL | {"optimizer": "adamw", "weight_decay": 0.1, "warmup_epochs": 1, "noise": 0.5}
    fields |= {"dtype": "bfloat16", "learning_rate": 0.01}
    fields["augment"] = lambda key, x, config: x + config.noise * jax.random.normal(key, x.shape)
    whole = train(fields, tmp_path / "whole")
    for epochs in (1, 3):
        train(fields | {"epochs": epochs}, tmp_path / "parts")
    assert_same_logs(tmp_path / "parts", whole.path)
    data, (apply_fn, variables) = datasets.load(checked(SMALL)), load_model(whole.path)
    margins = lipmargin.margins(apply_fn(variables, data.x_train), data.y_train)
    np.testing.assert_allclose(whole.report().margins, margins, **CLOSE)


@pytest.mark.parametrize(
    ("augment", "message"),
    [("flip", "needs images"), (lambda key, x: x[:1], "shape"), (lambda x: x, "key, inputs")],
)
def test_an_augmentation_that_cannot_work_is_refused(tmp_path, augment, message):
    data = {"x_train": np.eye(10), "y_train": np.arange(10) % 2}
    with pytest.raises(ValueError, match=message):
        train(SMALL | {"augment": augment, "train_size": 0}, tmp_path, data=data)


class Backboned(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(8, name="backbone")(x.reshape(len(x), -1))
        x = nn.BatchNorm(not train, name="backbone_norm")(x)
        return nn.Dense(10, name="head")(nn.relu(x))


def test_fine_tuning_moves_nothing_that_is_frozen(tmp_path):
    given = jax.device_get(Backboned().init(jax.random.key(7), np.ones((1, 8, 8, 1)), False))
    fields = SMALL | {"optimizer": "adamw", "weight_decay": 1.0, "reference": "init", "epochs": 1}
    parts = {"model": Backboned(), "params": given, "frozen": lambda path: "head" not in path}
    run = train(fields, tmp_path, **parts)
    _, tuned = load_model(tmp_path, Backboned())
    moved = tuned["params"].pop("head")["kernel"] - given["params"]["head"]["kernel"]
    np.testing.assert_equal(tuned["batch_stats"], given["batch_stats"])
    np.testing.assert_equal(tuned["params"]["backbone"], given["params"]["backbone"])
    row = run.evaluation()
    assert row["group_norm/backbone"] == 0
    assert row["group_norm/head"] == pytest.approx(np.linalg.norm(moved, axis=0).sum(), rel=1e-3)
    for name in "params", "frozen":
        with pytest.raises(ValueError, match=f"{name} has changed"):
            train(fields, tmp_path, **parts | {name: None})


def test_a_callback_gets_every_row_in_order_and_holds_nothing_up(tmp_path):
    rows, trained = [], threading.Event()

    def callback(kind, row):
        while load_run(tmp_path).status != "finished":  # Training must get there without us.
            trained.wait(0.01)
        rows.append((kind, row))

    run = train(SMALL, tmp_path, callback=callback)
    assert [kind for kind, _ in rows] == (["step"] * 4 + ["evaluation"]) * 3
    steps = [row for kind, row in rows if kind == "step"]
    np.testing.assert_equal({name: [row[name] for row in steps] for name in steps[0]}, run.metrics)
    assert rows[-1][1]["test_error"] == read_rows(tmp_path / "eval.jsonl")[-1]["test_error"]


def test_a_failing_callback_stops_the_run_with_its_state_saved(tmp_path):
    def callback(kind, row):
        raise ConnectionError("no logger")

    with pytest.raises(ConnectionError, match="no logger"):
        train(SMALL | {"epochs": 1000}, tmp_path, callback=callback)
    run = load_run(tmp_path)
    assert 0 < run.info["saved"]["step"] == len(run.metrics["loss"]) < 4000


@pytest.mark.parametrize("keep", ["fit_and_last", "all"])
def test_kept_weights_are_those_that_were_evaluated(tmp_path, capsys, keep):
    fields = {"epochs": 25, "eval_every": 12, "keep_weights": keep, "reference": "init"}
    run, data = train(SMALL | fields, tmp_path), datasets.load(checked(SMALL))
    fit = run.first_fit_epoch
    for epoch in [fit, 25] if keep == "fit_and_last" else [fit, 12, 24, 25]:
        apply_fn, variables = load_model(tmp_path, epoch=epoch)
        margins = lipmargin.margins(apply_fn(variables, data.x_train), data.y_train)
        np.testing.assert_allclose(run.report(epoch).margins, margins, **CLOSE)
    if keep == "fit_and_last":
        with pytest.raises(FileNotFoundError, match=f"kept epochs are: 0, {fit}, 25"):
            load_model(tmp_path, epoch=24)
    capsys.readouterr()
    assert main(["analyze", str(tmp_path), f"--epoch={fit}"]) == 0
    report = lipmargin.Report.load(tmp_path / "analyses" / f"epoch_{fit:05d}.npz")
    assert str(report) in capsys.readouterr().out
    start, end = (jax.tree.leaves(load_model(tmp_path, epoch=epoch)[1]) for epoch in (0, 25))
    start, end = (np.concatenate([leaf.ravel() for leaf in leaves]) for leaves in (start, end))
    assert run.evaluation()["weight_norm"] == pytest.approx(np.linalg.norm(end))
    assert run.evaluation()["distance_from_start"] == pytest.approx(np.linalg.norm(end - start))
    assert report.row() == pytest.approx(run.report(fit).row(), nan_ok=True)
