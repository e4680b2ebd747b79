import csv

import matplotlib
import numpy as np
import pytest

from lipmargin import figures


def pages(folder):
    """The figures' names. Each must be there in all three formats."""
    names = {path.stem for path in folder.glob("*.png")}
    for name in names:
        assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert numbers(folder / f"{name}.csv")
    return names


def numbers(path):
    found = {}
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            point = float(row["x"]), float(row["y"])
            found.setdefault((row["y_axis"], row["series"]), []).append(point)
    return found


def test_a_runs_figure_and_its_numbers(make_run, tmp_path):
    style = dict(matplotlib.rcParams.items())
    figures.save_run_figure(make_run(tmp_path).path)
    assert pages(tmp_path) == {"run"}
    table = numbers(tmp_path / "run.csv")
    assert table["error", "training error"] == [(1, 26 / 101), (2, 0), (3, 0), (4, 0)]
    steps, norms = np.transpose(table["spectral norm (estimate)", "w"])
    assert len(steps) < 500
    np.testing.assert_allclose(norms, steps)  # Block means of a ramp.
    assert style == dict(matplotlib.rcParams.items())


def test_a_sweeps_figures(make_run, tmp_path):
    runs = [make_run(tmp_path / f"{p}", label_noise=p, lipschitz=1 + p) for p in (0.0, 0.5, 1.0)]
    runs.append(make_run(tmp_path / "lost", label_noise=0.7, status="diverged"))
    figures.save_sweep_figures(tmp_path, runs, ["label_noise"])
    expected = {"margins", "sweep_label_noise", "correlations", "certified_accuracy"}
    assert pages(tmp_path) == expected | {"corrupted_margins"}
    labels = [label for axis, label in numbers(tmp_path / "margins.csv") if axis == "density"]
    assert labels == ["true labels", "label_noise = 0.5", "random labels"]
    line = numbers(tmp_path / "sweep_label_noise.csv")["median normalized margin", "all runs"]
    np.testing.assert_allclose(line, [(0, 2 / 40), (0.5, 2 / 60), (1, 2 / 80)])


def test_plot_takes_sweeps_and_reports_together(make_run, make_report, tmp_path):
    for i, model in enumerate([r"$\oops$", "../_mine"]):
        make_run(tmp_path / "sweep" / f"{i}", model=model)
        (tmp_path / f"_{i}").mkdir()
        make_report(np.arange(101)).save(tmp_path / f"_{i}" / "report.npz")
    paths = [tmp_path / name for name in ("sweep", "sweep/0", "_0/report.npz", "_1/report.npz")]
    figures.plot(paths, tmp_path / "out", cumulative=True)
    assert pages(tmp_path / "out") == {"margins", "training", "sweep_model", "certified_accuracy"}
    table = numbers(tmp_path / "out" / "margins.csv")
    labels = {label for axis, label in table if axis == "share of examples"}
    assert labels == {r"model = $\oops$", "model = ../_mine", "_0/report", "_1/report"}


def test_runs_with_one_config_are_named_by_folder_and_size(make_run, tmp_path):
    paths = [make_run(tmp_path / name / "run", n=n).path for name, n in (("a", 50), ("b", 90))]
    figures.plot(paths, tmp_path)
    labels = [label for axis, label in numbers(tmp_path / "margins.csv") if axis == "density"]
    assert labels == ["a/run (n = 50)", "b/run (n = 90)"]


def test_plot_names_what_it_cannot_use(make_run, tmp_path):
    (tmp_path / "empty").mkdir()
    np.savez(tmp_path / "data.npz", x=[1])
    make_run(tmp_path / "lost", status="diverged")
    for name, cause in {
        "missing": "does not exist",
        "empty": "holds no run",
        "data.npz": "report",
        "lost": "nothing to plot",
    }.items():
        with pytest.raises((ValueError, OSError), match=cause):
            figures.plot([tmp_path / name], tmp_path / "out")
    assert not (tmp_path / "out").exists()
