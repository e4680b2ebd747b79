import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import normal

import lipmargin
from lipmargin.classification import read_labels


def test_margins_match_a_loop():
    logits, labels = normal(0, 50, 7), np.arange(50) % 7
    expected = [row[y] - np.delete(row, y).max() for row, y in zip(logits, labels, strict=True)]
    np.testing.assert_allclose(lipmargin.margins(logits, labels), expected)


def test_a_tie_and_a_negative_margin_are_errors():
    found = lipmargin.margins(jnp.array([[1.0, 1, 0], [0, 2, -5]]), jnp.array([0, 0]))
    assert found.tolist() == [0, -2]
    assert lipmargin.ramp_loss(found, 1.0).tolist() == [1, 1]


def test_a_label_out_of_range_is_nan():
    found = jax.jit(lipmargin.margins)(normal(0, 3, 3), jnp.array([3, -1, 2]))
    assert np.isnan(found).tolist() == [True, True, False]
    assert np.isnan(lipmargin.ramp_loss(found, 1.0)).tolist() == [True, True, False]


def test_a_nan_logit_is_nan():
    logits = normal(0, 5000, 10)
    logits[0, 3] = np.nan
    assert np.flatnonzero(np.isnan(lipmargin.margins(logits, np.zeros(5000, int)))).tolist() == [0]


def test_narrow_labels_and_logits_lose_nothing():
    logits = np.zeros((1, 300), np.float16)
    logits[0, 3], logits[0, 259] = 60000, -60000
    assert lipmargin.margins(logits, np.uint8([3])).tolist() == [60000]
    assert lipmargin.margins(logits, np.int16([259])).tolist() == [-120000]


LABEL_FORMS = {
    "column": lambda y: y[..., None].astype(np.uint8),
    "whole floats": lambda y: y.astype(float),
    "booleans": lambda y: y == 1,
    "one-hot": lambda y: np.eye(2)[y],
    "boolean one-hot": lambda y: np.eye(2, dtype=bool)[y],
    "list": lambda y: y.tolist(),
}


@pytest.mark.parametrize("form", LABEL_FORMS)
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_every_form_of_labels_gives_the_same_margins(form, shape):
    logits, labels = normal(0, *shape, 2), np.array([0, 1, 1, 0, 1, 1]).reshape(shape)
    expected = (logits[..., 1] - logits[..., 0]) * (2 * labels - 1)
    given = LABEL_FORMS[form](labels)
    np.testing.assert_array_equal(read_labels(given, token_axes=len(shape) - 1), labels)
    np.testing.assert_allclose(lipmargin.margins(logits, given), expected)
    single = logits[..., 1:] - logits[..., :1]
    np.testing.assert_allclose(lipmargin.margins(single, given), expected)


def test_a_single_logit_needs_no_root_two():
    margins = lipmargin.margins(np.float32([[1, 0], [0, -1]]) @ np.float32([3, 4]), [1, 0])
    radii = lipmargin.certified_radii(margins, np.log(5), single_logit=True)
    np.testing.assert_allclose(radii, [0.6, 0.8], rtol=1e-6)
    assert lipmargin.margins(np.float32([3, -4]), [1, -1]).tolist() == [3, 4]


def test_labels_that_name_no_class_are_nan():
    logits = normal(0, 3, 2)
    for labels in [0.5, np.nan, 1], [[0.5, 0.5], [1, 1], [0, 1]]:
        assert np.isnan(lipmargin.margins(logits, labels)).tolist() == [True, True, False]
    assert np.isnan(lipmargin.margins(logits[:, 0], [2, -2, 1])).tolist() == [True, True, False]


def test_masked_classes_and_vmap():
    logits = np.float32([[1, -np.inf, 3], [2, -np.inf, 0]])
    assert jax.vmap(lipmargin.margins)(logits, np.array([2, 2])).tolist() == [2, -2]


@pytest.mark.parametrize("logits, labels", [((4, 3), (3,)), ((4, 3), (4, 2)), ((4, 5, 3), (4,))])
def test_margins_refuse_other_shapes(logits, labels):
    with pytest.raises(ValueError, match="need labels of shape"):
        lipmargin.margins(np.zeros(logits), np.zeros(labels, int))


@pytest.mark.parametrize("spec", [("rows",), ("rows", "classes")])
def test_explicitly_sharded_logits_take_numpy_labels(spec):
    logits, labels = normal(0, 8, 4), np.arange(8) % 4
    expected = lipmargin.margins(logits, labels)
    mesh = jax.make_mesh((2, 2), ("rows", "classes"), (jax.sharding.AxisType.Explicit,) * 2)
    sharded = jax.device_put(logits, jax.NamedSharding(mesh, jax.P(*spec)))
    np.testing.assert_array_equal(lipmargin.margins(sharded, labels), expected)
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(lipmargin.margins(sharded, labels), expected)
        np.testing.assert_array_equal(lipmargin.margins(sharded, np.eye(4)[labels]), expected)


def test_worked_values():
    margins = np.array([-1, 0, 1, 4.0])
    assert lipmargin.ramp_loss(margins, 4.0).tolist() == [1, 1, 0.75, 0]
    assert lipmargin.ramp_loss(margins, 0.0).tolist() == [1, 1, 0, 0]
    normalized = lipmargin.normalized_margins(margins, np.log(5), 100, 40)
    np.testing.assert_allclose(normalized, margins / 2, rtol=1e-5)
    for wrap in (lambda f: f, jax.jit):
        radii = wrap(lipmargin.certified_radii)(margins, np.log(2**0.5))
        np.testing.assert_allclose(radii, [0, 0, 0.5, 2], rtol=1e-6)
        accuracy = wrap(lipmargin.certified_accuracy)(radii, np.array([0, 1, 3.0]))
        assert accuracy.tolist() == [0.5, 0.25, 0]


def test_import_loads_no_trainer_and_changes_no_setting():
    code = """
import sys, jax
before = dict(jax.config.values)
from lipmargin import *
assert dict(jax.config.values) == before
print(*{name.split(".")[0] for name in sys.modules})
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"flax", "optax", "matplotlib", "orbax", "tensorflow_datasets"} & set(loaded)
