import contextlib
import csv

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

from lipmargin import figures
from lipmargin.figures import canvas, lines


def pages(folder):
    """The figures' names. Each must be there in all three formats."""
    names = {path.stem for path in folder.glob("*.png")}
    for name in names:
        assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert numbers(folder / f"{name}.csv")
    return names


def numbers(path):
    points = {}
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            point = float(row["x"]), float(row["y"])
            points.setdefault((row["y_axis"], row["series"]), []).append(point)
    return points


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


@pytest.fixture
def drawn(monkeypatch):
    """The figures that were saved, by name, for a look at their parts."""
    saved, figure = {}, canvas.figure

    @contextlib.contextmanager
    def keeping(path, *size):
        with figure(path, *size) as axes:
            yield axes
        saved[path.name] = axes[0].figure

    monkeypatch.setattr(canvas, "figure", keeping)
    return saved


@pytest.fixture
def without_drawing(monkeypatch):
    """Skips the rendering, which takes most of the time, where only the numbers matter."""
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **options: path.write_text("picture"))


def assert_legends_cover_nothing(page):
    legends = [*page.legends, *filter(None, (ax.get_legend() for ax in page.axes))]
    assert legends
    page.draw_without_rendering()
    for box in (legend.get_window_extent() for legend in legends):
        assert page.bbox.padded(1).count_contains(box.corners()) == 4
        for ax in page.axes:
            assert not box.overlaps(ax.bbox)
            assert not box.overlaps(ax.xaxis.label.get_window_extent())
            assert min(ax.bbox.size) > 1.5 * page.dpi


def test_five_runs_and_two_reports_keep_their_colours_and_their_data_in_sight(
    make_run, make_report, tmp_path, drawn
):
    paths = [
        make_run(tmp_path / f"{i}", l2=i / 100, model="m" * 40 + str(i)).path for i in range(5)
    ]
    for name, n in ("theirs", 101), ("larger", 500):
        make_report(np.linspace(-1, 4, n)).save(tmp_path / f"{name}.npz")
        paths.append(tmp_path / f"{name}.npz")
    figures.plot(paths, tmp_path / "out")
    assert set(drawn) == {"margins", "training", "certified_accuracy"}
    pairs = {
        (label, line.get_color())
        for page in drawn.values()
        for ax in page.axes
        for label, line in lines.in_legend(ax).items()
        if line.get_color() != lines.KEY_COLOR
    }
    assert len(pairs) == len(dict(pairs)) == len({color for _, color in pairs}) == 7
    for page in drawn.values():
        assert_legends_cover_nothing(page)


def test_panels_that_use_colours_unalike_have_a_legend_beneath_each(make_run, tmp_path, drawn):
    figures.save_run_figure(make_run(tmp_path).path)
    assert not drawn["run"].legends
    assert_legends_cover_nothing(drawn["run"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["training.csv", "run.png", "margins.pdf"])
def test_a_file_of_the_users_is_refused_by_name_before_any_is_written(name, make_run, tmp_path):
    run = make_run(tmp_path)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"{name} is in the way"):
        figures.plot([run.path], tmp_path)
    with pytest.raises(FileExistsError, match=name), figures.figure(tmp_path / name[:-4]):
        pass
    assert contents(tmp_path) == before


def test_its_own_figures_are_replaced_until_the_user_edits_one(make_run, tmp_path, without_drawing):
    figures.plot([make_run(tmp_path / "a").path], tmp_path)
    figures.plot([make_run(tmp_path / "b", lipschitz=2).path], tmp_path)
    np.testing.assert_allclose(
        numbers(tmp_path / "training.csv")["Lipschitz bound", "b"][0], (1, 2)
    )
    with (tmp_path / "training.csv").open("a") as file:
        file.write("my remark\n")
    with pytest.raises(FileExistsError, match=r"training\.csv"):
        figures.plot([tmp_path / "a"], tmp_path)


@pytest.mark.parametrize(
    "name", ["eval.jsonl", "metrics.f32", "reports/epoch_00004.npz", "config.json", "run.json"]
)
@pytest.mark.parametrize("damage", ["halved", "lost"])
def test_a_damaged_run_is_named_and_not_drawn(name, damage, make_run, tmp_path):
    make_run(tmp_path / "sweep" / "whole")
    file = make_run(tmp_path / "sweep" / "hurt", l2=0.1).path / name
    if damage == "lost":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises((ValueError, OSError), match=f"hurt.*{name}"):
        figures.plot([tmp_path / "sweep"], tmp_path / "out")
    with pytest.raises((ValueError, OSError), match=f"hurt.*{name}"):
        figures.save_run_figure(tmp_path / "sweep" / "hurt")
    assert not list(tmp_path.rglob("*.png"))


def test_a_url_is_no_folder(make_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = make_run(tmp_path / "run")
    for paths, out in ([run.path], "s3://bucket/figures"), (["s3://bucket/run"], "out"):
        with pytest.raises(ValueError, match="not the URL"):
            figures.plot(paths, out)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_runs_without_a_constant_show_what_they_have(make_run, tmp_path, without_drawing):
    fields = {"log_lipschitz_lower": np.log(3)}
    runs = [
        make_run(tmp_path / f"{p}", lipschitz=np.inf, fields=fields, label_noise=p, test_error=p)
        for p in (0.0, 0.2, 0.4)
    ]
    figures.save_run_figure(runs[0].path)
    axes = {axis for axis, _ in numbers(runs[0].path / "run.csv")}
    assert {"largest Jacobian norm found", "median margin", "density"} < axes
    figures.save_sweep_figures(tmp_path, runs, ["label_noise"])
    tables = {path.stem: numbers(path) for path in tmp_path.glob("*.csv")}
    assert set(tables) == {"margins", "sweep_label_noise", "correlations", "corrupted_margins"}
    assert set(tables) < set(figures.sweep_figure_names(["label_noise"]))
    line = tables["sweep_label_noise"]["largest Jacobian norm found", "all runs"]
    np.testing.assert_allclose(line, [(0, 3), (0.2, 3), (0.4, 3)])
    assert not any("ormalized" in path.read_text() for path in tmp_path.rglob("*.csv"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("log_lipschitz", [450.0, 2000.0])
def test_a_vast_constant_is_drawn(log_lipschitz, make_run, tmp_path):
    fields = {"log_lipschitz": log_lipschitz, "log_complexity": log_lipschitz}
    figures.save_run_figure(make_run(tmp_path, fields=fields).path)
    (ends,) = (
        y
        for (axis, label), y in numbers(tmp_path / "run.csv").items()
        if label.endswith("lipschitz")
    )
    assert ends[-1][1] == pytest.approx(np.exp(450) if log_lipschitz == 450 else 2000)


def test_a_users_own_fields_name_the_runs(make_run, tmp_path, without_drawing):
    make_run(tmp_path / "0", optimizer="sgd", momentum=0.9, **{"a/b": [1, 2]})
    make_run(tmp_path / "1", optimizer="adam", **{"a/b": [1, 2]})
    make_run(tmp_path / "2", optimizer="adam", **{"a/b": [3]})
    make_run(tmp_path / "3", optimizer="adam", extra="v1.0", **{"a/b": [3]})
    figures.plot([tmp_path], tmp_path / "out")
    table = numbers(tmp_path / "out" / "margins.csv")
    assert {label for axis, label in table if axis == "density"} == {
        "optimizer = sgd, a/b = [1, 2]",
        "optimizer = adam, a/b = [1, 2]",
        "optimizer = adam, a/b = [3]",
        "optimizer = adam, a/b = [3], extra = v1.0",
    }
    assert figures.sweep_figure_names(["../a/b"])[0] == "sweep_.._a_b"
