import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from oracles import complexity, mlp, mlp_kernels, normal

import lipmargin

KERNELS, X, LABELS = mlp_kernels(6, 8, 3), normal(7, 101, 6), np.arange(101) % 3


def expected_margins(x, labels):
    logits = np.maximum(x.astype(float) @ KERNELS[0], 0) @ KERNELS[1]
    return logits[np.arange(len(x)), labels] - np.where(np.eye(3)[labels], -np.inf, logits).max(
        axis=1
    )


def analyze(*arguments, **settings):
    return lipmargin.analyze(mlp, KERNELS, *arguments, batch_size=16, **settings)


def test_arrays_and_ragged_batches_give_every_margin_in_order():
    batches = zip(np.split(X, [3, 3, 50]), np.split(LABELS, [3, 3, 50]), strict=True)
    for data in [
        (X, LABELS),
        (jnp.asarray(X), jnp.asarray(LABELS)),
        (X.astype(float), LABELS),
        (batches,),
    ]:
        report = analyze(*data, test=(X[:7], LABELS[:7]))
        expected = expected_margins(X, LABELS)
        np.testing.assert_allclose(report.margins, expected, atol=1e-5)
        np.testing.assert_allclose(report.test_margins, expected[:7], atol=1e-5)
        assert report.test_error == np.mean(expected[:7] <= 0)
        normalized = report.margins * 101 / (complexity(KERNELS) * np.linalg.norm(X))
        np.testing.assert_allclose(report.normalized_margins, normalized, rtol=1e-4)


def test_bytes_are_measured_as_numbers():
    pixels = np.full((9, 6), 200, np.uint8)
    report = lipmargin.analyze(lambda w, x: mlp(w, x / 255), KERNELS, pixels, LABELS[:9])
    assert report.data_norm == pytest.approx(200 * 54**0.5)
    np.testing.assert_allclose(
        report.margins, expected_margins(pixels / 255, LABELS[:9]), atol=1e-5
    )


def test_memory_grows_only_by_the_margins():
    def peak(count):
        batches = ((normal(0, 1000, 6), np.zeros(1000, int)) for _ in range(count))
        tracemalloc.start()
        lipmargin.analyze(mlp, KERNELS, batches, batch_size=1000)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)
    assert peak(200) - peak(100) < 100_000 * 32


def test_many_examples_give_the_worked_ramp_loss_and_radii():
    kernel, x = np.float32([3, 4]), normal(1, 10_000, 2)
    labels = (x[:, 0] > 0).astype(int)
    report = lipmargin.analyze(lambda w, x: x @ w, kernel, x, labels, rounding=False)
    margins = (2 * labels - 1) * (x.astype(float) @ kernel)
    ramp_loss = np.clip(1 - margins / report.bound.gamma, 0, 1).mean()
    assert report.bound.ramp_loss == pytest.approx(ramp_loss)
    assert report.data_norm == pytest.approx(np.linalg.norm(x.astype(float)))
    distances = np.maximum(margins, 0) / 5
    assert np.all(report.certified_radii <= distances)
    np.testing.assert_allclose(report.certified_radii, distances, rtol=1e-3, atol=1e-5)


def test_a_very_deep_network_prints_without_overflow():
    report = lipmargin.analyze(
        mlp, [np.diag(np.float32([1e20, 1, 1]))] * 20, np.float32([[0, 1, 0]] * 2), [1, 1]
    )
    assert report.bound.vacuous and report.bound.log_samples_needed > 1800
    assert "1e+400" in str(report) and "inf" not in report.details()


@pytest.mark.parametrize("factor", [0, np.nan])
def test_degenerate_weights_give_a_vacuous_report(factor):
    report = lipmargin.analyze(mlp, [KERNELS[0], factor * KERNELS[1]], X, LABELS, batch_size=16)
    assert report.train_error == 1 and report.bound.vacuous and report.paper_bound.vacuous
    assert lipmargin.certified_accuracy(report.certified_radii, 0) == 0
    assert "vacuous" in str(report)


@pytest.mark.parametrize(
    "data, message",
    [
        ((X, LABELS + 1), "Label 3 is outside"),
        ((X, LABELS - 1), "Label -1 is outside"),
        ((X, LABELS[:5]), "one label"),
        ((X, np.eye(3)[LABELS] / 2), "not one-hot"),
        ((X, LABELS / 2), "whole numbers"),
        ((X, np.array(["a", "b", "c"])[LABELS]), "class names"),
        ((X,), r"\(x, y\) batches"),
        ((X[:0], LABELS[:0]), "no examples"),
        ((X * 1j, LABELS), "Complex"),
        ((X * np.nan, LABELS), "NaN"),
        (([(X, LABELS), (X[:, :2], LABELS)],), "differ in shape"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        analyze(*data)
