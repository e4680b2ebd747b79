"""`analyze` on the models, dtypes, data and devices that users have."""

import os
import socket
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import mlp, mlp_kernels, normal

import lipmargin
from lipmargin.analysis import passes
from lipmargin.lipschitz.pairs import ClassPairs
from lipmargin.network.building import read_network

KERNELS, X, LABELS = mlp_kernels(6, 8, 3), normal(7, 64, 6), np.arange(64) % 3


def linear(kernel, x):
    return x @ kernel


def margins_of(logits, labels):
    is_own = np.arange(logits.shape[-1]) == labels[..., None]
    return np.sum(logits * is_own, axis=-1) - np.where(is_own, -np.inf, logits).max(axis=-1)


def exact_distances(kernel, x, labels, bias=0):
    """From each input to the nearest one that a linear classifier gets wrong, in float64."""
    kernel = np.asarray(kernel, float)
    logits = x.astype(float) @ kernel + bias
    leads = logits[np.arange(len(x)), labels][:, None] - logits
    lengths = np.linalg.norm(kernel.T[labels][:, None] - kernel.T, axis=-1)
    with np.errstate(invalid="ignore"):
        return np.maximum(np.nanmin(leads / lengths, axis=1), 0)


def test_a_half_precision_model_gets_the_real_functions_radii_and_its_departure(tmp_path):
    model, x = nn.Dense(2, dtype=jnp.bfloat16), normal(0, 2000, 16)
    params = model.init(jax.random.key(0), x)
    kernel = np.asarray(params["params"]["kernel"])
    labels = np.argmax(x.astype(float) @ kernel, axis=1)
    report = lipmargin.analyze(model.apply, params, x, labels, test=(x, 1 - labels))
    exact = exact_distances(kernel, x, labels)
    assert np.all(report.certified_radii <= exact)
    np.testing.assert_allclose(report.certified_radii, exact, rtol=1e-3, atol=1e-5)

    as_run = margins_of(np.asarray(model.apply(params, x), float), labels)
    assert report.train_error == 0 < report.as_run.train_error == np.mean(as_run <= 0)
    assert report.as_run.test_error == np.mean(as_run >= 0)
    change = np.abs(as_run - report.margins).max()
    assert report.as_run.largest_margin_change == pytest.approx(change, rel=1e-3)
    assert report.rounding_bound.margin_loss >= report.as_run.train_error
    report.save(tmp_path / "report")
    assert lipmargin.Report.load(tmp_path / "report").as_run == report.as_run
    assert "half precision" in str(report)


def test_a_model_that_reduces_its_precision_is_also_reported_as_it_runs():
    def coarse(kernel, x):  # Two bits of mantissa leave nothing between 96 and 112.
        return jax.lax.reduce_precision(x @ kernel + 96, exponent_bits=5, mantissa_bits=2)

    kernel = normal(0, 6, 3) / 10
    labels = np.argmax(X @ kernel, axis=1)
    assert np.all(coarse(kernel, X) == 96)
    report = lipmargin.analyze(coarse, kernel, X, labels)
    np.testing.assert_allclose(report.margins, margins_of(X @ kernel, labels), atol=1e-4)
    assert report.train_error == 0 and report.as_run.train_error == report.as_run.changed_share == 1
    assert report.as_run.largest_margin_change == report.margins.max()
    assert report.rounding_bound.value == 1
    assert "its training error is 100.00%" in " ".join(str(report).split())


def test_a_model_with_a_callback_gets_a_report_without_a_bound_from_its_training_set(tmp_path):
    def calling_out(kernel, x):
        logits = jax.ShapeDtypeStruct((len(x), 3), x.dtype)
        return jax.pure_callback(lambda h: np.maximum(h, 0) @ KERNELS[1], logits, x @ kernel)

    # With no errors on so many examples, paying for the visible kernel alone would give a bound.
    x = normal(1, 2000, 6)
    logits = np.asarray(mlp(KERNELS, x))
    labels = logits.argmax(axis=1)
    is_clear = margins_of(logits, labels) > 1e-3
    data = x[is_clear], labels[is_clear]
    report = lipmargin.analyze(calling_out, KERNELS[0], *data, test=data)
    report.save(tmp_path / "report")
    loaded = lipmargin.Report.load(tmp_path / "report")
    assert loaded.details() == report.details() and loaded.row() == report.row()
    for each in report, loaded:
        np.testing.assert_allclose(each.margins, margins_of(logits, labels)[is_clear], atol=1e-5)
        assert each.train_error == 0 and sum(each.loose_bits.values()) == np.inf
        assert each.bound is None and each.paper_bound is None and not each.earlier_bounds
        assert each.rounding_bound.value == 1 and each.rounding_bound.samples_needed == np.inf
        assert not each.certified_radii.any()
        assert "by test_bound" in str(each) and "by rounding_bound" not in str(each)
        assert "nan" not in each.details().split()


def test_the_forward_pass_is_lowered_at_the_highest_precision():
    network, weights = read_network(mlp, KERNELS, X)
    text = passes.of_batch.lower(network, weights, ClassPairs(()), [X], LABELS).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) == 2 and all("HIGHEST" in line for line in products)


def test_radii_are_exact_for_many_classes_and_a_final_softmax_changes_nothing():
    kernel, x = normal(0, 20, 100), normal(1, 64, 20)
    labels = np.argmax(x @ kernel, axis=1)
    report = lipmargin.analyze(linear, kernel, x, labels)
    exact = exact_distances(kernel, x, labels)
    np.testing.assert_allclose(report.certified_radii, exact, rtol=2e-3, atol=1e-5)
    seen_through = lipmargin.analyze(lambda w, x: jax.nn.log_softmax(x @ w), kernel, x, labels)
    np.testing.assert_allclose(seen_through.certified_radii, report.certified_radii, rtol=1e-5)
    np.testing.assert_allclose(seen_through.normalized_margins, report.normalized_margins, 1e-5)


@pytest.mark.parametrize("kernel", [np.float32([3, 4]), np.float32([[3], [4]])])
def test_a_single_logit(kernel):
    report = lipmargin.analyze(linear, kernel, np.float32([[1, 0], [0, -1]]), [True, False])
    np.testing.assert_allclose(report.certified_radii, [0.6, 0.8], rtol=1e-4)
    np.testing.assert_allclose(report.local_margins, [0.6, 0.8], rtol=1e-4)
    assert np.exp(report.log_lipschitz_lower) == pytest.approx(5, rel=1e-3)


def test_test_data_of_another_dtype_gets_its_own_margins_and_constant():
    def model(kernel, x):
        return (x / np.iinfo(x.dtype).max) @ kernel

    kernel, rng = KERNELS[0][:, :3], np.random.default_rng(0)
    train, test = (rng.integers(2**n, size=(64, 6)).astype(f"uint{n}") for n in (16, 8))
    for first, second in (train, test), (test, train):
        report = lipmargin.analyze(model, kernel, first, LABELS, test=(second, LABELS))
        top = np.iinfo(second.dtype).max
        expected = margins_of(second / top @ kernel, LABELS)
        np.testing.assert_allclose(report.test_margins, expected, atol=1e-5)
        exact = exact_distances(kernel / top, second, LABELS)
        np.testing.assert_allclose(report.test_certified_radii, exact, rtol=1e-2)


def test_arrays_of_many_lengths_share_their_compilations(caplog):
    x, labels = normal(0, 1000, 6), np.arange(1000) % 3
    for length in 100, 1000:
        lipmargin.analyze(mlp, KERNELS, x[:length], labels[:length])
    with jax.log_compiles():
        for length in range(70, 1000, 39):
            lipmargin.analyze(mlp, KERNELS, x[:length], labels[:length])
    assert sum("Compiling" in message for message in caplog.messages) <= 4


def test_several_inputs_and_pandas():
    pandas = pytest.importorskip("pandas")

    def model(kernels, batch):
        return mlp(kernels, jnp.concatenate([batch["a"], batch["b"]], axis=1))

    inputs = {"a": pandas.DataFrame(X[:, :2]).astype("Float32"), "b": X[:, 2:].tolist()}
    labels = pandas.get_dummies(pandas.Series(LABELS))
    report = lipmargin.analyze(model, KERNELS, inputs, labels)
    np.testing.assert_allclose(report.margins, margins_of(mlp(KERNELS, X), LABELS), atol=1e-5)
    assert report.data_norm == pytest.approx(np.linalg.norm(X), rel=1e-5)


def test_bounds_on_token_logits_count_examples():
    x = normal(0, 40, 5, 4)
    labels = np.argmax(x, axis=-1)
    labels[::4, 0] = (labels[::4, 0] + 1) % 4
    mask = np.arange(5) < 1 + np.arange(40)[:, None] % 5
    kernel = 2 * np.eye(4, dtype=np.float32)
    report = lipmargin.analyze(linear, kernel, x, labels, mask=mask, test=(x, labels, mask))
    margins = margins_of(2 * x, labels)
    np.testing.assert_allclose(report.margins, margins[mask], atol=1e-5)
    assert (report.n, report.test_bound.n, report.train_error) == (40, 40, 10 / 120)
    assert np.exp(report.log_lipschitz) == pytest.approx(2, rel=1e-3)

    def mean_over_examples(losses):
        return np.mean(np.mean(losses, axis=1, where=mask))

    ramp = mean_over_examples(np.clip(1 - margins / report.bound.gamma, 0, 1))
    assert report.bound.ramp_loss == pytest.approx(ramp, rel=1e-5)
    assert report.bound.confidence_term > 3 * np.sqrt(93 * np.log(2) / 80)
    p, q = mean_over_examples(margins <= 0), report.test_bound.value
    kl = p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))
    assert q > p and kl == pytest.approx(np.log(100) / 40)
    assert report.paper_bound is None and "wrong tokens" in str(report)
    least = np.min(np.maximum(margins, 0), axis=1, where=mask, initial=np.inf) / 2 / 2**0.5
    np.testing.assert_allclose(report.sample_radii, least, rtol=1e-3, atol=1e-5)


def test_integer_tokens_get_margins_and_radii_between_their_embeddings():
    params = {"table": normal(0, 10, 4), "head": normal(1, 4, 3)}
    ids, lengths = np.arange(64 * 5).reshape(64, 5) % 10, 1 + np.arange(64) % 5

    def model(params, batch):
        ids, lengths = batch
        is_real = jnp.arange(5) < lengths[:, None]
        return (params["table"][ids] * is_real[..., None]).sum(axis=1) @ params["head"]

    report = lipmargin.analyze(model, params, (ids, lengths), LABELS, test=((ids, lengths), LABELS))
    expected = margins_of(np.asarray(model(params, (ids, lengths))), LABELS)
    np.testing.assert_allclose(report.test_margins, expected, atol=1e-5)
    assert list(report.layers) == ["table", "head"] and "embedd" in str(report)
    assert np.all(report.sample_radii <= np.maximum(report.local_margins, 0) * 1.001)
    assert report.bound is None and "token ids" in report.missing["bound"]


def test_a_model_without_a_constant_gets_the_rest_and_the_reason(tmp_path):
    def model(kernels, x):
        return jnp.exp(x @ kernels[0]) @ kernels[1]

    lipmargin.analyze(model, KERNELS, X, LABELS, test=(X, LABELS)).save(tmp_path / "report")
    report = lipmargin.Report.load(tmp_path / "report")
    np.testing.assert_allclose(report.margins, margins_of(model(KERNELS, X), LABELS), atol=1e-4)
    assert report.log_lipschitz == np.inf and report.bound is None and "exp" in report.obstacle
    assert list(report.layers) == ["0", "1"] and not report.certified_radii.any()
    assert np.isfinite([report.log_lipschitz_lower, *report.row().values()]).all()
    assert "log_lipschitz" not in report.row() and report.test_bound.value > report.test_error
    assert (
        "no certified radii" in str(report) and "no Lipschitz constant is known" in report.details()
    )


def test_a_declared_constant_that_the_model_refutes_is_withdrawn():
    too_low = lipmargin.declare_lipschitz(lambda h: 10 * h, 1.0)
    kernel = KERNELS[0][:, :3]
    report = lipmargin.analyze(lambda w, x: too_low(x @ w), kernel, X, LABELS, test=(X, LABELS))
    assert report.log_lipschitz == np.inf and "declare_lipschitz" in report.obstacle
    assert list(report.bounds) == ["test_bound"] and not report.test_certified_radii.any()


def test_a_model_without_layers_gets_a_report():
    report = lipmargin.analyze(
        lambda bias, x: 2 * x + bias, np.float32([1, 1, 1]), X[:, :3], np.argmax(X[:, :3], axis=1)
    )
    assert report.train_error == 0 and not report.layers and "samples needed" in report.details()
    assert np.exp(report.log_lipschitz) == pytest.approx(2, rel=1e-3)


def test_an_explicit_mesh_changes_no_number():
    expected = lipmargin.analyze(mlp, KERNELS, X, LABELS).row()
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)

    def model(kernels, x):
        hidden = jax.nn.relu(x @ kernels[0])
        return jnp.dot(hidden, kernels[1], out_sharding=jax.P("data"))

    with jax.set_mesh(mesh):
        kernels = jax.device_put(KERNELS, [jax.P(None, "model"), jax.P("model")])
        x = jax.device_put(X, jax.P("data"))
        inside = lipmargin.analyze(model, kernels, x, LABELS).row()
    outside = lipmargin.analyze(mlp, kernels, x, LABELS).row()
    assert inside == pytest.approx(expected, rel=1e-4) and outside == pytest.approx(inside)


TWO_PROCESSES = """
import sys, jax, numpy as np, lipmargin
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
kernel, x = np.float32([[3, 0], [4, 0]]), np.float32([[1, 0], [0, -1]])
split = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
kernel, x = (jax.make_array_from_callback((2, 2), split, a.__getitem__) for a in (kernel, x))
report = lipmargin.analyze(lambda w, x: x @ w, kernel, x, [0, 1], reference=kernel)
print(report.certified_radii.round(3).tolist(), report.layers["params"].group)
"""


def test_weights_may_span_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-c", TWO_PROCESSES, address]
    processes = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True, env=environment)
        for rank in "01"
    ]
    try:
        for process in processes:
            assert process.communicate(timeout=300)[0].endswith("[0.6, 0.8] 0.0\n")
    finally:
        for process in processes:
            process.kill()
