import importlib
from pathlib import Path

import numpy as np
import pytest

import lipmargin.training


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("study")


def table(folder):
    lines = (folder / "claims.md").read_text().splitlines()
    return {cells[0]: cells[1:] for cells in (line[2:-2].split(" | ") for line in lines if line)}


@pytest.mark.parametrize("shards", [1, 5, 40])
def test_shards_share_every_run_evenly(shards, study, monkeypatch, tmp_path):
    from lipmargin.training.grids import combinations

    def record(config, folder, grid, shard):
        assert (config.epochs, config.train_size) == (7, 50_000)
        shares[-1] += [f"{folder}{run}" for run in combinations(grid)[shard[0] :: shard[1]]]

    monkeypatch.setattr(lipmargin.training, "sweep", record)
    shares = []
    for i in range(shards):
        shares.append([])
        flags = ["--preset=paper", f"--shard={i}/{shards}", "--config.epochs=7"]
        study.main([f"--workdir={tmp_path}", *flags])
    runs = [run for share in shares for run in share]
    assert len(runs) == len(set(runs)) == 12 * 3
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_figures_and_verdicts_come_from_evaluations_alone(study, make_run, tmp_path):
    for name, fields in {
        "cpu/cifar10/true": {"lipschitz": 4},
        "cpu/cifar10/random": {"lipschitz": 8, "label_noise": 1.0, "test_error": 0.9},
        "cpu/mnist/true": {"lipschitz": 1},
        "cpu/mnist/random": {"lipschitz": 8.8, "label_noise": 1.0},
        "cpu/cifar100/true": {"lipschitz": 8, "fit": None},
        "cpu/random_inputs/true": {"lipschitz": 4, "random_inputs": True},
        "cpu/l2/strong": {"l2": 0.02},
        "cpu/l2/stopped": {"l2": 1e-6, "status": "unfinished"},
        "full/cifar10/true": {"lipschitz": 4},
        "full/cifar10/random": {"lipschitz": 12, "label_noise": 1.0},
    }.items():
        make_run(tmp_path / name, **fields)

    def verdicts(preset):
        study.main([f"--workdir={tmp_path}", f"--preset={preset}", "--report"])
        return {claim: cells[2].split(", ") for claim, cells in table(tmp_path / preset).items()}

    assert verdicts("full")["The separation grows with n"] == ["1.5", "held"]
    expected = {
        "The network fits random labels": ["0", "held"],
        "Normalized margins tell true from random labels": ["2", "held"],
        "MNIST is easier than CIFAR-10": ["4", "held"],
        "Random MNIST is as hard as random CIFAR-10": ["0.909", "held"],
        "CIFAR-100 is as hard as random CIFAR-10": ["0.25", "undecided: a run never fitted"],
        "Random inputs are harder than random labels": ["0.5", "failed"],
        "The Lipschitz constant keeps growing": ["2", "held"],
        "Lipschitz over margin does not": ["2", "failed"],
        "The paper's l2 levels barely move them": ["not run"],
    }
    given = verdicts("cpu")
    assert {claim: given[claim] for claim in expected} == expected
    (tmp_path / "cpu" / "claims.md").write_text("with my notes")
    with pytest.raises(SystemExit, match=r"claims\.md is in the way"):
        study.main([f"--workdir={tmp_path}"])
    assert sorted(p.name[0] for p in tmp_path.glob("cpu/figures/*.png")) == list("12345678")


def test_other_yardsticks_take_the_place_of_the_product(study, make_run, make_report, tmp_path):
    # The products are 16 and 32 at the end, and every median margin is 2.
    for name, product, tight, local, unit in [("true", 4, 8, 3, 0.5), ("random", 8, 4, 2, 2.0)]:
        sample = {"sample_indices": np.array([50]), "local_margins": np.array([local * unit])}
        run = make_run(
            tmp_path / "cpu/cifar10" / name,
            lipschitz=product,
            label_noise=float(name == "random"),
            fields=sample | {"input_scale": unit},
        )
        (run.path / "analyses").mkdir()
        for epoch, constant in {2: 2, 4: tight}.items():
            report = make_report([2.0], constant, log_lipschitz_lower=0.0)
            report.save(run.path / "analyses" / f"epoch_{epoch:05d}_tight.npz")
    study.main([f"--workdir={tmp_path}", "--report"])
    given = {claim: cells[2:] for claim, cells in table(tmp_path / "cpu").items()}
    apart = ["2, held", "0.5, failed", "1.5, held"]
    assert given["Normalized margins tell true from random labels"] == apart
    assert given["The harder problem has the larger Lipschitz constant"] == apart
    assert given["The Lipschitz constant keeps growing"] == ["2, held", "4, held", "1, failed"]
    assert table(tmp_path / "cpu")["CIFAR-10"] == ["16", "8", "1", "0.667"]


def test_tight_analyses_are_made_once(study, make_run, monkeypatch, tmp_path):
    from lipmargin.training import checkpoints

    def analyze_run(path, epoch, tight):
        asked.append((path.parent.name, epoch))
        (path / "analyses").mkdir(exist_ok=True)
        (path / "analyses" / f"epoch_{epoch:05d}{'_tight' * tight}.npz").touch()

    asked = []
    monkeypatch.setattr(lipmargin.training, "analyze_run", analyze_run)
    monkeypatch.setattr(checkpoints, "saved", lambda *_: dict.fromkeys([0, 2, 3, 4]))
    make_run(tmp_path / "cifar10/true", fit=3)
    make_run(tmp_path / "mnist/true")
    for _ in range(2):
        study.analyze_tightly(study.load(tmp_path))
    assert asked == [("mnist", 4), ("cifar10", 2), ("cifar10", 3), ("cifar10", 4)]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--report", "no finished run"), ("--shard=3/3", "shard"), ("--config.l2=1", "sets l2")],
)
def test_mistakes_are_one_line(flag, cause, study, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        study.main([f"--workdir={tmp_path}", flag])
