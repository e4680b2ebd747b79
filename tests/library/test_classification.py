import doctest
import importlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import normal

import lipmargin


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


@pytest.mark.parametrize(
    "logits, labels",
    [((4, 1), np.zeros(4, int)), ((4, 3), np.zeros((4, 1), int)), ((4, 3), np.zeros(4))],
)
def test_margins_refuse_other_shapes_and_types(logits, labels):
    with pytest.raises(ValueError, match=r"[Ll]abels"):
        lipmargin.margins(np.zeros(logits), labels)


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


@pytest.mark.parametrize(
    "name",
    [
        "classification",
        "spectral",
        "operators",
        "declarations",
        "monitoring",
        "network.measurement",
    ],
)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(f"lipmargin.{name}"))
    assert result.attempted and not result.failed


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
