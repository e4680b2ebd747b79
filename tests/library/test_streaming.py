import jax
import numpy as np
import pytest
from oracles import normal

from lipmargin.classification import Examples, LogitShape, PerExample, Stream

X, LABELS = normal(0, 700, 2), np.arange(700) % 3
ECHO = PerExample(jax.jit(lambda leaves, labels: (leaves, labels)))


def stream_of(data, logits=(1, 3), batch_size=64):
    return Stream(Examples(data), LogitShape.of(logits), batch_size)


def batches(size):
    return [(X[i : i + size], LABELS[i : i + size]) for i in range(0, len(X), size)]


@pytest.mark.parametrize("data", [(X, LABELS), batches(350), batches(33), iter(batches(100))])
def test_every_source_gives_all_examples_and_one_sample(data):
    stream = stream_of(data)
    assert stream.spread(200).size == 200
    [([x], labels)] = stream.map(ECHO)
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(labels, LABELS)
    expected = np.sort(np.argsort(np.arange(700) * (1 + 5**0.5) / 2 % 1)[:128])
    np.testing.assert_array_equal(stream.sample_indices, expected)
    assert stream.n == 700 and np.diff(expected).max() <= 8
    np.testing.assert_array_equal(stream.over(stream.sample).map(ECHO)[0][0][0], X[expected])
    if stream.repeatable:
        np.testing.assert_array_equal(stream.map(ECHO)[0][1], LABELS)
    else:
        with pytest.raises(ValueError, match="only once"):
            stream.map(ECHO)


def test_a_loader_that_runs_dry_is_named():
    class Loader:
        source = iter(batches(100))

        def __len__(self):
            return 7

        def __iter__(self):
            return self.source

    stream = stream_of(Loader())
    stream.map(ECHO)
    with pytest.raises(ValueError, match=r"700 examples, and then 0.*iter\(data\)"):
        stream.map(ECHO)


def test_a_loader_may_refill_one_buffer():
    def loader():
        x, y = np.empty((50, 2), np.float32), np.empty(50, int)
        for x[:], y[:] in batches(50):
            yield x, y

    [([x], labels)] = stream_of(loader()).map(ECHO)
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(labels, LABELS)


def test_padding_is_marked_and_examples_without_labels_are_left_out():
    inputs = {"ids": np.arange(6).reshape(3, 2), "lengths": [2, 0, 1]}
    labels, mask = np.array([[2, 1], [0, 0], [1, 0]]), np.array([[1, 1], [0, 0], [1, 0]])
    for data in (
        (inputs, labels, mask),
        (inputs, np.where(mask, labels, -100)),
        (inputs, np.eye(3)[labels] * mask[..., None]),
    ):
        [([ids, lengths], read)] = stream_of(data, logits=(1, 2, 3)).map(ECHO)
        assert (ids.tolist(), lengths.tolist()) == ([[0, 1], [4, 5]], [2, 1])
        assert read.tolist() == [[2, 1], [1, -1]]


def test_two_classes_may_be_called_minus_one_and_one():
    assert stream_of((X[:2], [-1, 1]), logits=(2,)).map(ECHO)[0][1].tolist() == [0, 1]
    with pytest.raises(ValueError, match="unlabelled"):
        stream_of([(X[:2], [-1, 1]), (X[:2], [0, 1])], logits=(2,)).map(ECHO)


def test_values_never_wrap():
    small, large = np.uint8([[1], [2]]), np.uint16([[3], [300]])
    [([x], _)] = stream_of([(small, [0, 1]), (large[:1], [0])]).map(ECHO)
    assert x.ravel().tolist() == [1, 2, 3]
    for data in [(small, [0, 1]), (large, [0, 1])], (np.int64([[2**40]]), [0]):
        with pytest.raises(ValueError, match="values that change"):
            stream_of(data).map(ECHO)
