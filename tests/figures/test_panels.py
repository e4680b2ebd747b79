import dataclasses

import numpy as np
import pytest
from scipy import stats

from lipmargin import figures
from lipmargin.bounds.rounding import RoundingBound
from lipmargin.figures.correlations import correlation_interval, rank_correlation

NORMAL = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)  # A sample without noise.


def curve(ax, label):
    (line,) = (line for line in ax.lines if line.get_label() == label)
    return line.get_xydata().T


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("lipschitz", [1.0, 1e60])
def test_a_density_is_that_of_the_normalized_margins(lipschitz, ax, make_report):
    figures.plot_margins(ax, {"a": make_report(2 + 3 * NORMAL, lipschitz)})
    x, y = curve(ax, "a")
    scale = 10 * lipschitz
    np.testing.assert_allclose(y / scale, stats.norm.pdf(x * scale, 2, 3), atol=0.002)


def test_smoothing_invents_no_errors(ax, make_report):
    figures.plot_margins(ax, {"a": make_report(np.abs(NORMAL))}, normalized=False)
    x, y = curve(ax, "a")
    assert x.min() > 0
    np.testing.assert_allclose(y, stats.halfnorm.pdf(x), atol=0.01)


def test_far_apart_samples_get_a_log_axis_and_keep_their_mass(ax, make_report):
    reports = {"all": make_report(np.exp(NORMAL)), "half": make_report(NORMAL, lipschitz=1e9)}
    figures.plot_margins(ax, reports)
    assert ax.get_xscale() == "log"
    assert "positive" in ax.get_xlabel()
    for label, mass in ("all", 1), ("half", 0.5):
        x, y = curve(ax, label)
        assert np.trapezoid(y, np.log10(x)) == pytest.approx(mass, abs=0.01)


def test_the_cumulative_distribution_is_exact(ax, make_report):
    figures.plot_margins(ax, {"a": make_report([-1, 2, 2, 5])}, normalized=False, cumulative=True)
    assert dict(curve(ax, "a").T) == {-1: 0.25, 2: 0.75, 5: 1}


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("margins", [[3], [2, 2], [0, 0], [np.nan], [1, np.inf], [0] * 9 + [1]])
def test_degenerate_margins_are_drawn(margins, cumulative, ax, make_report):
    figures.plot_margins(ax, {"a": make_report(margins)}, cumulative=cumulative)
    ax.figure.draw_without_rendering()
    points = ax.lines[0].get_xydata()
    assert np.isfinite(points).all()
    assert bool(len(points)) == np.isfinite(margins).any()


def test_different_sizes_are_pointed_out(ax, make_report):
    figures.plot_margins(ax, {"a": make_report(NORMAL[:50]), "b": make_report(NORMAL[:2000])})
    assert legend(ax) == ["a (n = 50)", "b (n = 2,000)"]
    assert "n differs" in ax.get_title("right")


def test_labels_stay_text_and_seeds_share_one(ax, make_report):
    labels = ["_first", r"$\nonsense$"]
    figures.plot_margins(ax, {label: [make_report(NORMAL)] * 2 for label in labels})
    ax.figure.draw_without_rendering()
    assert legend(ax) == labels
    assert ax.lines[0].get_color() == ax.lines[1].get_color() != ax.lines[2].get_color()


def test_certified_accuracy_is_of_the_test_set_if_there_is_one(ax, make_report):
    report = make_report([1, 2, 3, 4], lipschitz=2.0, test_margins=np.array([-1.0, 1, 4, 4]))
    figures.plot_certified_accuracy(ax, {"a": report})
    radius, accuracy = curve(ax, "a")[:, :-1]
    np.testing.assert_array_equal(accuracy, np.where(radius < 1 / (2 * 2**0.5), 0.75, 0.5))
    assert "test" in ax.get_ylabel()
    figures.plot_certified_accuracy(ax, {"b": make_report([1, 2], test_margins=None)})
    assert curve(ax, "b")[1, 0] == 1
    assert "training" in ax.get_ylabel()


def test_earlier_bounds_against_depth(ax, make_report):
    def report(depth, **terms):
        logs = {work: np.log(term) for work, term in terms.items()}
        return make_report([1], layers=dict.fromkeys(range(depth)), earlier_bounds=logs)

    figures.plot_earlier_bounds(ax, [report(5, old=1e9, new=100), report(2, new=10)])
    np.testing.assert_allclose(curve(ax, "new"), [[2, 5], [1, 2]])
    np.testing.assert_allclose(curve(ax, "old"), [[5], [9]])


def test_a_cross_marks_the_first_fit(ax, make_run, tmp_path):
    runs = {"a": make_run(tmp_path / "a", fit=3, lipschitz=2), "b": make_run(tmp_path / "b", None)}
    figures.plot_training(ax, runs, "lipschitz")
    np.testing.assert_allclose(curve(ax, "a"), [[1, 2, 3, 4], [2, 4, 6, 8]])
    np.testing.assert_allclose(curve(ax, "a: first fit"), [[3], [6]])
    assert "b: first fit" not in [line.get_label() for line in ax.lines]
    with pytest.raises(ValueError, match=r"no measure 'lipshitz'.*lipschitz"):
        figures.plot_training(ax, runs, "lipshitz")


def test_clean_and_corrupted_examples_are_told_apart(ax, make_run, tmp_path):
    figures.plot_corrupted_margins(ax, {"": make_run(tmp_path, label_noise=0.5)}, cumulative=True)
    assert curve(ax, "corrupted examples")[0, [0, -1]] == pytest.approx([1 / 40, 2 / 40])
    assert curve(ax, "clean examples")[0, [0, -1]] == pytest.approx([2.02 / 40, 3 / 40])


def test_a_sweep_shows_zero_the_spread_and_what_went_wrong(ax, make_run, tmp_path):
    runs = [
        make_run(tmp_path / f"{s}", seed=s, test_error=e) for s, e in enumerate([0.1, 0.2, 0.6])
    ]
    runs += [make_run(tmp_path / "unfitted", fit=None, l2=1e-5, test_error=0.5)]
    runs += [make_run(tmp_path / "diverged", status="diverged", l2=0.1)]
    figures.plot_sweep(ax, runs, "l2", "test_error")
    np.testing.assert_allclose(curve(ax, "all runs"), [[0, 1e-5], [0.2, 0.5]])
    np.testing.assert_allclose(curve(ax, "all runs: never fitted"), [[1e-5], [0.5]])
    band = ax.collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 0, 1]) == {0.1, 0.6}
    assert legend(ax) == ["never fitted", "diverged"]
    places = (ax.transData - ax.transAxes).transform([[x, 0] for x in (0, 1e-5, 0.1)])[:, 0]
    assert 0 < places[0] < places[1] - 0.1 < places[2] < 1


@pytest.mark.parametrize("seed", range(5))
def test_rank_correlation_is_spearmans(seed):
    a, b = np.random.default_rng(seed).integers(5, size=(2, 12)).astype(float)
    a[0] = np.nan
    assert rank_correlation(a, b) == pytest.approx(stats.spearmanr(a[1:], b[1:]).statistic)
    assert np.isnan(rank_correlation(a, 0 * b))


def test_correlations_are_with_the_gap(ax, make_run, tmp_path):
    runs = [make_run(tmp_path / f"{i}", lipschitz=i, test_error=i / 10) for i in (1, 2, 3)]
    figures.plot_rank_correlations(ax, runs)
    assert curve(ax, "Lipschitz bound")[0] == pytest.approx(1)
    assert curve(ax, "median normalized margin")[0] == pytest.approx(-1)
    assert np.isnan(curve(ax, "median margin")[0])


def test_correlations_have_intervals_and_baselines_and_skip_what_runs_lack(ax, make_run, tmp_path):
    runs = []
    for i in range(1, 7):
        run = make_run(tmp_path / f"{i}", lipschitz=np.inf if i == 6 else i, test_error=i / 10)
        last = run.evaluation() | {"weight_norm": -i, "distance_from_start": i % 2}
        runs.append(dataclasses.replace(run, evaluations=[last]))
    runs.append(make_run(tmp_path / "stopped", lipschitz=9, test_error=0, status="unfinished"))
    figures.plot_rank_correlations(ax, runs)
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names[0] == "Lipschitz bound (5 runs)"
    assert names[-2:] == ["weights' norm", "distance from the start"]
    assert "rounding bound" not in names
    assert curve(ax, "weights' norm")[0] == pytest.approx(-1)
    expected = stats.spearmanr(np.arange(1, 7) % 2, np.arange(6)).statistic
    assert curve(ax, "distance from the start")[0] == pytest.approx(expected)
    assert curve(ax, "Lipschitz bound: interval")[0] == pytest.approx(correlation_interval(1, 5))


@pytest.mark.parametrize("n", [3, 4, 6, 12, 40])
@pytest.mark.parametrize("pearson", [0, 0.6, -0.9])
def test_an_interval_holds_the_true_correlation_about_19_times_in_20(n, pearson):
    a, noise = np.random.default_rng(n).standard_normal((2, 600, n))
    b = pearson * a + np.sqrt(1 - pearson**2) * noise
    truth = 6 / np.pi * np.arcsin(pearson / 2)  # Spearman's, for jointly normal pairs.
    ends = np.array([correlation_interval(rho, n) for rho in map(rank_correlation, a, b)])
    covered = np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1]))
    assert 0.93 <= covered <= (0.98 if n == 40 else 1)


def test_an_unfinished_run_is_no_result_of_a_sweep(ax, make_run, tmp_path):
    stopped = make_run(tmp_path / "b", seed=1, test_error=0.9, status="unfinished")
    figures.plot_sweep(ax, [make_run(tmp_path / "a"), stopped], "l2", "test_error")
    np.testing.assert_allclose(curve(ax, "all runs"), [[0], [0.25]])
    assert "1 unfinished" in ax.get_title("right")


@pytest.mark.parametrize("panel", [figures.plot_margins, figures.plot_certified_accuracy])
def test_a_report_without_a_constant_is_named_and_keeps_its_colour(panel, ax, make_report):
    panel(ax, {"free": make_report([1, 2], np.inf), "bounded": make_report([1, 2])})
    assert legend(ax) == ["bounded"]
    assert ax.lines[0].get_color() == figures.series.COLORS[1]
    assert "no Lipschitz constant for free" in ax.get_title("right")


@pytest.mark.parametrize("labels", [2, 7, 8, 14, 15, 60])
@pytest.mark.parametrize("ordered", [False, True])
def test_no_colour_is_used_twice(labels, ordered):
    colored = figures.series.colored(dict.fromkeys(map(str, range(labels))), ordered)
    assert len({color for _, color, _ in colored}) == labels


@pytest.mark.parametrize(
    ("radii", "scale"), [([0, 1, 2, 3], "linear"), ([0, 1e-9, 2e-9, 1e-8], "log")]
)
def test_attack_distances_stand_beside_the_samples_radii(radii, scale, ax, make_report):
    attacked = np.array([0, 2, 5, np.inf])
    report = make_report(
        np.ones(5),
        pair_radii=np.array([*radii, 99]),
        sample_indices=np.arange(4),
        attack_distances=attacked,
    )
    figures.plot_attack_distances(ax, {"a": report, "not attacked": make_report(np.ones(5))})
    assert ax.get_xscale() == scale
    for label, distances in ("a", radii), ("a: attacked", attacked):
        x, y = curve(ax, label)
        assert y.tolist() == [sum(d > radius for d in distances) / 4 for radius in x]
        assert (y[0], x[-1]) == (0.75, 5)
    with pytest.raises(ValueError, match="tight=True"):
        figures.plot_attack_distances(ax, {"a": make_report([1])})


def test_values_that_are_decades_apart_get_a_log_axis(ax, make_run, make_report, tmp_path):
    runs = [make_run(tmp_path / f"{i}", lipschitz=1e5**i, l2=i) for i in (1, 2)]
    figures.plot_sweep(ax, runs, "l2", "normalized_margin")
    assert ax.get_yscale() == "log"
    ax.clear()
    figures.plot_certified_accuracy(ax, {run.path.name: run.report() for run in runs})
    assert ax.get_xscale() == "log"
    assert curve(ax, "1")[:, 0].tolist() == curve(ax, "2")[:, 0].tolist()
    assert curve(ax, "2")[1, 0] == 0.75


def rounding(n, **parts):
    """A report's fields for a rounding bound with these nats, and no margin loss."""
    bound = RoundingBound(0.0, n, 0.01, 10, parts, dict.fromkeys(parts, 100))
    return {"bounds": {"rounding_bound": bound}, "classes": 10}


def test_errors_stand_beside_their_bounds(ax, make_report):
    report = make_report(np.ones(1000), **rounding(1000, w=100.0))
    figures.plot_bounds(ax, {"a": report, "b": make_report(np.ones(1000), classes=10)})
    assert curve(ax, "a: rounding bound")[0] == pytest.approx(
        1 - np.exp(-(100 + np.log(100)) / 1e3)
    )
    assert curve(ax, "a: test error")[0] == 0.25
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names == ["training error", "test error", "rounding bound"]
    assert ax.lines[-1].get_xdata() == [0.9, 0.9]


def test_the_costliest_parts_of_a_code_are_shown_and_all_add_up(ax, make_report):
    parts = {f"$w{i}$": 10.0 * i for i in range(1, 12)}
    reports = {
        "a": make_report(np.ones(10), **rounding(10, **parts)),
        "b": make_report(np.ones(10)),
    }
    figures.plot_code_lengths(ax, reports)
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names == [*(f"$w{i}$" for i in range(11, 3, -1)), "all others"]
    assert [curve(ax, f"a: {name}")[0, 0] for name in names] == [*range(11, 3, -1), 1 + 2 + 3]
    assert legend(ax) == ["a"]


def test_only_a_rounding_bound_that_beats_guessing_is_among_the_errors(ax, make_run, tmp_path):
    runs = {
        name: make_run(tmp_path / name, fields=rounding(101, w=nats))
        for name, nats in {"short": 10.0, "long": 1e4}.items()
    }
    figures.plot_errors(ax, runs)
    expected = 1 - np.exp(-(10 + np.log(100)) / 101)
    np.testing.assert_allclose(curve(ax, "short: rounding bound")[1], expected, rtol=1e-4)
    assert "long: rounding bound" not in [line.get_label() for line in ax.lines]
