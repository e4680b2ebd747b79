"""What a report shows, logs and stores."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from oracles import complexity, mlp, mlp_kernels, normal

import lipmargin
from lipmargin.bounds import catalog
from lipmargin.bounds.statistics import Missing

KERNELS, X = mlp_kernels(6, 8, 3), normal(7, 500, 6)
LOGITS = np.maximum(X.astype(float) @ KERNELS[0], 0) @ KERNELS[1]
LABELS = np.argmax(LOGITS, axis=1)


def analyze(**settings):
    return lipmargin.analyze(mlp, KERNELS, X, LABELS, test=(X[:300], LABELS[:300]), **settings)


@pytest.fixture(scope="module")
def report():
    return analyze()


def test_the_first_screen_answers_three_questions_in_order(report):
    text = str(report)
    places = [text.index(words) for words in ("How good", "How far", "What next")]
    lines = text.splitlines()
    assert places == sorted(places) and len(lines) <= 28 and max(map(len, lines)) <= 100
    assert lines[1].split() == ["training", "test"]
    for line in filter(lambda line: "certified accuracy" in line, lines):
        *_, radius, train, test = line.split()
        assert train == f"{np.mean(report.certified_radii > float(radius)):.2%}"
        assert test == f"{np.mean(report.test_certified_radii > float(radius)):.2%}"
    assert text.count("certified accuracy") == 3 and "delta = 0.01" in text
    assert f"between {np.exp(report.log_lipschitz_lower):.4g} and" in text
    for phrase in ("Lipschitz / gamma", "data term", "correction", "samples needed", "Golowich"):
        assert phrase in report.details() and phrase not in text


def test_a_row_says_which_set_its_radii_describe(report):
    row = report.row()
    assert row["certified_accuracy/0.1"] == pytest.approx(np.mean(report.certified_radii > 0.1))
    assert row["test_certified_radius/median"] == np.median(report.test_certified_radii)
    assert row["test_bound"] == report.test_bound.value
    assert row["margin/p10"] == pytest.approx(np.quantile(report.margins, 0.1))


def test_the_test_bound_is_the_binomial_limit(report):
    errors = round(report.test_error * 300)
    assert scipy.stats.binom.cdf(errors, 300, report.test_bound.value) == pytest.approx(0.01)
    wrong = lipmargin.analyze(mlp, KERNELS, X, LABELS, test=(X[:300], np.argmin(LOGITS[:300], 1)))
    assert wrong.test_bound.value == 1 and wrong.test_bound.vacuous


def test_tight_narrows_both_ends_and_attacks_the_sample(report):
    tight = analyze(tight=True)
    assert report.log_lipschitz_lower - 1e-4 <= tight.log_lipschitz_lower <= tight.log_lipschitz
    assert tight.log_lipschitz < report.log_lipschitz - 0.05
    assert np.all(tight.test_certified_radii >= report.test_certified_radii * (1 - 1e-4))
    assert np.all(tight.sample_radii <= tight.attack_distances)
    assert np.isfinite(tight.attack_distances).mean() > 0.9 and report.attack_distances is None
    assert tight.bound == report.bound and "found by an attack" in str(tight)


def test_distances_come_in_the_datas_own_units(report):
    scaled = analyze(input_scale=np.array([2, 2, 2, 8, 8, 8]))
    np.testing.assert_allclose(scaled.test_certified_radii, 2 * report.test_certified_radii)
    np.testing.assert_allclose(scaled.local_margins, 5 * report.local_margins)
    assert scaled.log_lipschitz == report.log_lipschitz and "data's own units" in str(scaled)
    for settings in {"input_scale": 0}, {"fitted_bits": -1}, {"delta": 1}:
        with pytest.raises(ValueError, match=next(iter(settings))):
            analyze(**settings)


@pytest.mark.parametrize(
    "change, advice",
    [
        (lambda r: {"margins": r.margins * np.nan}, "NaN"),
        (lambda r: {"margins": -r.margins}, "train it further"),
        (lambda r: {"pair_radii": r.pair_radii * 1e-9}, "too small to mean anything"),
        (lambda r: {"log_lipschitz_lower": r.log_lipschitz - 3}, "tight=True"),
        (lambda r: {"test_margins": None, "bounds": {"bound": r.bound}}, "pass test="),
        (lambda r: {"bounds": {"bound": r.bound}, "tight": True}, "'0' costs most"),
    ],
)
def test_the_advice_follows_the_numbers(report, change, advice):
    assert advice in str(dataclasses.replace(report, **change(report))).split("What next?")[1]


def test_a_new_bound_is_one_entry_and_the_lowest_leads(monkeypatch, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Toy:
        value: float
        vacuous: bool = False

        def row(self):
            return {"double": 2 * self.value}

        def details(self):
            return {"a toy's line": "1"}

    toy = catalog.BoundKind(Toy, lambda statistics: Toy(1 / statistics.train.n), "a toy")
    monkeypatch.setitem(catalog.BOUNDS, "toy", toy)
    monkeypatch.setitem(catalog.BOUNDS, "none", toy._replace(compute=lambda _: Missing("Never.")))
    analyze().save(tmp_path / "report")
    loaded = lipmargin.Report.load(tmp_path / "report")
    assert loaded.bounds["toy"] == Toy(0.002) and loaded.row()["toy/double"] == 0.004
    assert str(loaded).index("0.20% by toy") < str(loaded).index("by test_bound")
    assert "a toy's line" in loaded.details() and "none: Never." in loaded.details()


def test_a_report_survives_saving(report, tmp_path):
    path = tmp_path / "report"
    for _ in range(2):
        report.save(path)
    loaded = lipmargin.Report.load(path)
    for field in dataclasses.fields(report):
        np.testing.assert_equal(getattr(loaded, field.name), getattr(report, field.name))
    assert (loaded.row(), loaded.details()) == (report.row(), report.details())

    whole = path.read_bytes()
    for damaged in whole[:-40], whole[:2000] + bytes(100) + whole[2100:], b"":
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="not a whole lipmargin report"):
            lipmargin.Report.load(path)
    np.savez(tmp_path / "later.npz", report_version=99, fields="{}")
    with pytest.raises(ValueError, match="upgrade lipmargin"):
        lipmargin.Report.load(tmp_path / "later.npz")


def test_saving_leaves_other_files_alone(report, tmp_path):
    np.savez(tmp_path / "weights.npz", kernel=X)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "notes.txt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in *before, tmp_path:
        with pytest.raises(FileExistsError, match="not a lipmargin report"):
            report.save(path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_report_of_format_1_opens_whole(tmp_path):
    path = Path(__file__).with_name("report_v1.npz")
    stored = lipmargin.Report.load(path)
    with np.load(path) as file:
        fields = json.loads(str(file["fields"]))
        np.testing.assert_array_equal(stored.margins, file["margins"])
    for name in "bound", "paper_bound":
        assert fields.pop(name).items() <= dataclasses.asdict(getattr(stored, name)).items()
    assert json.loads(json.dumps({name: getattr(stored, name) for name in fields})) == fields
    assert stored.log_complexity == pytest.approx(np.log(complexity(KERNELS)), abs=1e-4)
    radii = np.maximum(stored.margins, 0) / np.exp(stored.log_lipschitz) / 2**0.5
    np.testing.assert_allclose(stored.certified_radii, radii, rtol=1e-6)
    stored.save(tmp_path / "again")
    assert lipmargin.Report.load(tmp_path / "again").details() == stored.details()
