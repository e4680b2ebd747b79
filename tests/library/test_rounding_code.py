"""The rounding bound's codes against a real coder, and its arithmetic against worked values."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rounding_codec as codec
import scipy.stats

from lipmargin.bounds.rounding import RoundingBound, arrays, code, code_length


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_a_message_is_read_back_whatever_follows_it_and_has_the_stated_length():
    rng = np.random.default_rng(0)
    for scale in (0.01, 0.4, 3, 1000):
        whole = np.rint(scale * rng.laplace(size=60))
        numbers = rng.choice([0.0, 1.0, -0.75, 0.1, 3e-30, scale], 12).tolist()
        flags = (rng.random(20) < scale).astype(int).tolist()
        message = whole.astype(int).tolist(), numbers, flags

        def send(channel, whole, numbers, flags):
            return (
                codec.integers(channel, whole),
                codec.repeats(channel, codec.number, numbers),
                codec.symbols(channel, 2, flags),
            )

        writer = codec.Writer()
        send(writer, *message)
        stated = (
            code.integers_bits(np.bincount(code.bit_lengths(whole)))
            + code.numbers_bits(numbers)
            + code.flags_bits(sum(flags), len(flags))
        )
        assert writer.ideal_bits == pytest.approx(stated, abs=1e-6)
        assert len(writer.bits()) <= stated + 2
        for tail in ("", "0" * 40, "1" * 40):
            assert (
                send(codec.Reader(writer.bits() + tail), [0] * 60, [0.0] * 12, [0] * 20) == message
            )


def test_the_codes_obey_krafts_inequality():
    def mass(lengths):
        return sum(2.0**-length for length in lengths)

    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    numbers = [*halves[~np.isnan(halves)].tolist(), math.nan]
    assert 0.6 < mass(map(code.number_bits, numbers)) <= 1
    triples = np.array(list(itertools.product(range(-7, 8), repeat=3)), float)
    assert 0.6 < mass(code.integers_bits(np.bincount(code.bit_lengths(t))) for t in triples) <= 1


def test_all_ways_to_write_an_array_together_obey_krafts_inequality():
    values = [0, 1, -1, 2, -2, 0.5, -0.5, 3, 0.3]
    reference = np.float32([[1, 0.3], [0, 2]])
    candidates = np.float32(list(itertools.product(values, repeat=2)))
    lengths = [arrays.exact_bits(x, reference[0]) for x in candidates]
    assert 0.05 < sum(2.0**-length for length in lengths) <= 1


def test_a_rounded_array_is_what_a_reader_computes_from_its_bits():
    weights, origin = gaussian(6, 5), gaussian(6, 5, seed=1)
    written = arrays.rounded(weights, origin, 0.375)
    writer = codec.Writer()
    codec.plain(writer, arrays.HEADER_BITS)
    codec.number(writer, 0.375)
    codec.integers(writer, [round(x / 0.375) for x in (weights - origin).ravel().tolist()])
    assert written.bits == pytest.approx(writer.ideal_bits)

    reader = codec.Reader(writer.bits())
    codec.plain(reader, arrays.HEADER_BITS)
    step, whole = codec.number(reader), codec.integers(reader, [0] * 30)
    read = origin + np.float32(step) * np.float32(whole).reshape(6, 5)
    np.testing.assert_array_equal(written.array, read)
    assert np.abs(read - weights).max() <= 0.375 / 2


def quantized(weights, levels, axis=None):
    step = np.abs(weights).max(axis=axis, keepdims=True) / np.float32(levels)
    return step * np.round(weights / step)


WEIGHTS, REFERENCE = gaussian(300, 200), gaussian(300, 200, seed=1)


@pytest.mark.parametrize(
    ("array", "low", "high"),
    [
        pytest.param(WEIGHTS, 32, 32.01, id="plain"),
        pytest.param(quantized(WEIGHTS, 7), 2.5, 3.2, id="4 bits"),
        pytest.param(quantized(WEIGHTS, 127, axis=0), 7, 8, id="8 bits by column"),
        pytest.param(quantized(WEIGHTS, 7, axis=1), 3, 4, id="4 bits by row"),
        pytest.param(np.where(WEIGHTS > 2.326, WEIGHTS, 0), 0.3, 0.45, id="1% kept"),
        pytest.param(np.float32([-1.3, 0.2, 0.9, 4.1])[np.arange(999) % 4], 2, 2.2, id="clusters"),
        pytest.param(WEIGHTS.astype(jnp.bfloat16), 10, 12, id="bfloat16"),
        pytest.param(WEIGHTS.astype(jnp.bfloat16).astype("f"), 10, 12.5, id="once bfloat16"),
        pytest.param(np.int8(4 * WEIGHTS), 3.8, 4, id="int8"),
        pytest.param(WEIGHTS > 0, 1, 1.01, id="mask"),
        pytest.param(WEIGHTS + 1j * REFERENCE, 64, 64.01, id="complex"),
        pytest.param(np.float32([np.nan, np.inf, 1.7]), 32, 36, id="not finite"),
    ],
)
def test_arrays_cost_what_they_hold(array, low, high):
    assert low <= arrays.exact_bits(array, None) / array.size <= high


def test_changes_from_the_reference_are_cheap_only_with_it():
    few_rows = np.where(np.arange(300)[:, None] < 3, WEIGHTS, REFERENCE)
    on_grid = REFERENCE + np.float32(0.09375) * np.round(WEIGHTS / 2)
    for array in few_rows, on_grid:
        assert arrays.exact_bits(array, REFERENCE) < 1.4 * array.size
        assert arrays.exact_bits(array, None) > 31 * array.size


def test_one_entry_off_the_grid_is_paid_for():
    array = np.round(WEIGHTS)
    array[299, 199] = np.nextafter(np.float32(1), 2)
    assert list(arrays._on_grids(array, arrays.zeros_like(array))) == []


def bound(margin_loss=0.1, n=1000, nats=50.0, classes=10):
    return RoundingBound(
        margin_loss, n, 0.01, classes, {"a": 0.8 * nats, "(b)": 0.2 * nats}, {"a": 8}
    )


def test_the_value_inverts_the_divergence():
    assert bound(0.0).value == pytest.approx(1 - math.exp(-(50 + math.log(100)) / 1000))
    q = bound().value
    assert scipy.stats.entropy([0.1, 0.9], [q, 1 - q]) == pytest.approx((50 + math.log(100)) / 1000)
    assert scipy.stats.binom.cdf(100, 1000, q) <= 0.01 * math.exp(-50)
    assert bound().shares == pytest.approx({"a": 0.8, "(b)": 0.2})
    assert bound().bits_per_weight == pytest.approx({"a": 5 / math.log(2)})


@pytest.mark.parametrize("classes", [2, 10])
def test_samples_needed_is_where_the_bound_beats_guessing(classes):
    needed = bound(nats=1e5, classes=classes).samples_needed
    assert bound(n=math.floor(needed), nats=1e5, classes=classes).vacuous
    assert not bound(n=math.ceil(needed), nats=1e5, classes=classes).vacuous
    assert bound(0.9, classes=classes).samples_needed == math.inf


def test_a_search_costs_the_logarithm_of_its_size():
    assert bound().after_search(10).after_search(100).nats == pytest.approx(50 + math.log(1000))
    with pytest.raises(ValueError, match="at least 1"):
        bound().after_search(0)


@pytest.mark.parametrize("spread", [0.2, 0.5, 2])
def test_the_stand_in_follows_the_real_length(spread):
    whole = np.round(spread * np.random.default_rng(0).laplace(size=5000)).astype(np.float32)
    reference = gaussian(5000)
    real = arrays.exact_bits(whole, None) * math.log(2)
    smooth = code_length({"w": reference + 0.25 * whole}, {"w": 0.25}, {"w": reference})
    assert float(smooth) == pytest.approx(real, rel=0.1)


def test_the_stand_in_pulls_weights_to_zero_and_steps_up():
    weights = jnp.array([0.0, 0.1, -0.4, 3.0])
    by_weights, by_step = jax.jit(jax.grad(code_length, (0, 1)))(weights, 0.5)
    assert jnp.sign(by_weights).tolist() == [0, 1, -1, 1]
    slope = (code_length(weights, 0.51) - code_length(weights, 0.49)) / 0.02
    assert float(by_step) == pytest.approx(float(slope), rel=0.01)
    assert by_step < 0
    assert not jax.grad(code_length)(jnp.zeros(3), 1.0).any()
