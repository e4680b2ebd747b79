import io
import pickle
import zipfile

import numpy as np
import pytest

from lipmargin.training import data
from lipmargin.training.config import checked
from lipmargin.training.data import tensorflow_sets

RNG = np.random.default_rng(0)
CLEAN = {
    "x_train": RNG.integers(256, size=(60, 6, 5, 1), dtype=np.uint8),
    "y_train": np.arange(60) % 3,
    "x_test": RNG.integers(256, size=(21, 6, 5, 1), dtype=np.uint8),
    "y_test": np.arange(21) % 3,
}
X, Y = CLEAN["x_train"], CLEAN["y_train"]


def load(arrays=None, **fields):
    return data.load(checked(fields), arrays)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my $data.npz"


def each(letter, change):
    return {key: change(a) if key[0] == letter else a for key, a in CLEAN.items()}


def renamed(*names):
    return dict(zip(names, CLEAN.values(), strict=True))


def assert_same(a, b):
    """The arrays have the same bits. The fitted numbers that follow them may round apart."""
    for one, other in zip(a[:6], b[:6], strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
    for one, other in zip(a[6:], b[6:], strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-12)


FORMS = {
    "float64": each("x", lambda x: x.astype(float)),
    "divided by 255": each("x", lambda x: x / 255),
    "float16": each("x", lambda x: x.astype(np.float16)),
    "big endian": each("x", lambda x: x.astype(">i4")),
    "fortran order": each("x", np.asfortranarray),
    "no channel axis": each("x", lambda x: x[..., 0]),
    "channels first, declared": each("x", lambda x: x.transpose(0, 3, 1, 2))
    | {"channels": "first"},
    "names of channels": CLEAN | {"channels": np.array(["grey"], object)},
    "column of labels": each("y", lambda y: y[:, None].astype(np.uint8)),
    "float labels": each("y", lambda y: y.astype(float)),
    "one-hot": each("y", lambda y: np.eye(3)[y]),
    "boolean one-hot": each("y", lambda y: np.eye(3, dtype=bool)[y]),
    "labels from 1": each("y", lambda y: y + 1),
    "labels far apart": each("y", lambda y: y * 10**12),
    "class names": each("y", lambda y: np.array(["ant", "bee", "élan"])[y]),
    "capitals": renamed("X_train", "Y_train", "X_test", "y_test"),
    "words": renamed("train_images", "train_labels", "test_images", "test_labels"),
    "camel case": renamed("trainX", "trainY", "testX", "testY"),
    "an unused pickle": CLEAN | {"notes": np.array({"a": 1})},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("preprocess", ["standardize", "scale"])
def test_each_form_gives_the_same_bits_as_the_clean_one(form, preprocess, file):
    np.savez_compressed(file, **FORMS[form])
    fields = {"preprocess": preprocess, "label_noise": 0.5, "train_size": 50}
    expected = load(CLEAN, **fields)
    assert_same(load(dataset=str(file), **fields), expected)
    assert_same(load(FORMS[form], **fields), expected)


@pytest.mark.parametrize("labels", [[-1, 1], [False, True], np.array(["no", "yes"], object)])
def test_two_classes(labels):
    loaded = load(each("y", lambda y: np.asarray(labels)[y % 2]))
    assert loaded.num_classes == 2
    np.testing.assert_array_equal(loaded.y_train, Y % 2)


def with_value(array, index, value):
    array = array.astype(float)
    array[index] = value
    return array


MISTAKES = {
    r'channels first.*channels="first"': each("x", lambda x: x.transpose(0, 3, 1, 2)),
    "x_train has NaN .* 1 of .* index 7": CLEAN | {"x_train": with_value(X, (7, 0), np.nan)},
    "x_test has NaN or infinity": CLEAN | {"x_test": with_value(X[:21], 3, -np.inf)},
    "y_train has NaN": CLEAN | {"y_train": with_value(Y, 3, np.nan)},
    "one class alone, 2": CLEAN | {"y_train": np.full(60, 2)},
    r"lengths differ.*\(60, 6, 5, 1\).*\(59,\)": CLEAN | {"y_train": Y[1:]},
    "holds 0.5": CLEAN | {"y_train": Y / 2},
    "holds -1, which may mean unlabelled": CLEAN | {"y_train": Y - 1},
    "not one-hot": CLEAN | {"y_train": np.full((60, 4), 0.25)},
    "y_test has the label 3": CLEAN | {"y_test": CLEAN["y_test"] + 1},
    "y_test has the label 0": CLEAN | {"y_test": CLEAN["y_test"].astype(str)},
    r"x_test have shape \(30,\)": CLEAN | {"x_test": X[:21].reshape(21, -1)},
    "one scale": CLEAN | {"x_train": X / 255},
    "real numbers, not complex": each("x", lambda x: x * 1j),
    "x_test holds no examples": CLEAN | {"x_test": X[:0], "y_test": Y[:0]},
    "no y_test": {"x_train": X, "y_train": Y, "x_test": X},
    "no x_test": {"x_train": X, "y_train": Y, "test_pictures": X, "test_classes": Y},
    "no x_train, only .*arr_0": {"arr_0": X, "arr_1": Y},
    "both x_train and X_train": CLEAN | {"X_train": X},
    "y_train .* pickled": CLEAN | {"y_train": Y.astype(object)},
    "arr_0 .* pickled": {"arr_0": np.array(CLEAN)},
    "data format 2": CLEAN | {"lipmargin_format": 2},
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_wrong_arrays_get_one_line_with_the_cause(cause, file):
    np.savez(file, **MISTAKES[cause])
    with pytest.raises(ValueError, match=cause) as caught:
        load(dataset=str(file))
    assert "\n" not in str(caught.value)


def images(*shape):
    x = np.random.default_rng(0).integers(256, size=(6, *shape), dtype=np.uint8)
    return {"x_train": x[:4], "y_train": np.arange(4) % 2, "x_test": x[4:], "y_test": [0, 1]}


@pytest.mark.parametrize("shape", [(13, 16, 16), (13, 24, 32), (512, 7, 7), (3, 4, 4), (1, 8, 9)])
def test_images_that_may_be_channels_first_are_read_only_as_declared(shape, file):
    arrays = images(*shape)
    with pytest.raises(ValueError, match="ambiguous"):
        load(arrays)
    for channels, order in ("first", (0, 2, 3, 1)), ("last", (0, 1, 2, 3)):
        np.savez(file, channels=channels, **arrays)
        loaded = load(dataset=str(file), preprocess="none")
        np.testing.assert_array_equal(loaded.x_train, arrays["x_train"].transpose(order))


@pytest.mark.parametrize("shape", [(16, 16, 13), (24, 32, 13), (7, 7, 512), (1, 9, 3), (9, 1, 1)])
def test_channels_last_need_no_declaration(shape):
    assert load(images(*shape)).x_train.shape == (4, *shape)


SCALES = {
    "to 254/255": lambda x: np.minimum(x, 254) / 255,
    "dark, to 1": lambda x: (x // 2 + 3) / 255,
    "16 bits": lambda x: x.astype(np.uint16) * 257,
    "from -1 to 1": lambda x: x / 127.5 - 1,
    "standardized": lambda x: (x - x.mean()) / x.std(),
    "centred": lambda x: x - 128.0,
}


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("key", ["x_train", "x_test"])
def test_splits_on_different_scales_are_refused(scale, key):
    with pytest.raises(ValueError, match=r"x_train from .* but x_test from .* one scale"):
        load(CLEAN | {key: SCALES[scale](CLEAN[key])})
    assert load(each("x", SCALES[scale])).x_train.std() == pytest.approx(1)


@pytest.mark.parametrize("features", [1, 3, 50])
def test_heavy_tails_and_small_test_sets_are_not_taken_for_another_scale(features):
    rng, y = np.random.default_rng(features), np.arange(205) % 2
    for _ in range(100):
        x = rng.standard_cauchy((205, features)) ** rng.integers(1, 3)
        arrays = {"x_train": x[5:], "y_train": y[5:], "x_test": x[:5], "y_test": y[:5]}
        assert len(load(arrays).x_test) == 5


@pytest.mark.parametrize(("preprocess", "bits"), [("standardize", 384), ("scale", 64), ("none", 0)])
@pytest.mark.parametrize("stored", [lambda x: x, np.float32, lambda x: x / 255])
def test_the_fitted_map_is_given_for_pixels_from_0_to_1(preprocess, bits, stored):
    arrays = images(5, 5, 3)
    pixels = arrays["x_test"] / 255
    arrays |= {key: stored(arrays[key]) for key in ("x_train", "x_test")}
    loaded = load(arrays, preprocess=preprocess)
    expected = (pixels - loaded.input_shift) / loaded.input_scale
    np.testing.assert_allclose(loaded.x_test, expected, rtol=1e-6, atol=1e-6)
    assert loaded.fitted_bits == bits


def test_digits_run_from_0_to_1_and_other_data_keeps_its_units():
    assert load(preprocess="none").input_scale == 1 / 16
    for change in (lambda x: x.reshape(len(x), -1)), (lambda x: x - 9.0), (lambda x: x * 0.1):
        assert load(each("x", change), preprocess="none").input_scale == 1


def test_nothing_is_unpickled(file, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (tmp_path / "sprung", "w")

    np.savez(file, **CLEAN | {"x_train": np.array([Trap()])})
    with pytest.raises(ValueError, match="pickled"):
        load(dataset=str(file))
    file.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="is a pickle"):
        load(dataset=str(file))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_refused_or_read_rightly(save, file):
    save(file, **CLEAN)
    whole, expected = file.read_bytes(), load(CLEAN)
    for place in range(2, len(whole), 13):
        file.write_bytes(whole[:place])
        with pytest.raises(ValueError, match="truncated"):
            load(dataset=str(file))
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            loaded = load(dataset=str(file))
        except (ValueError, OSError):
            continue
        assert_same(loaded, expected)


def test_other_kinds_of_file_are_named(tmp_path):
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "x.csv").write_text("1,2\n")
    for name, cause in ("x.npy", "single array"), ("x.csv", "not an .npz"), ("x.npz", "not a file"):
        with pytest.raises((ValueError, OSError), match=cause):
            load(dataset=str(tmp_path / name))


def test_size_is_judged_from_the_header(file):
    with zipfile.ZipFile(file, "w") as archive:
        for name, shape in ("x_train", (2**30, 2**20)), ("y_train", (2**30,)):
            header = io.BytesIO()
            fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(header, fields)
            archive.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"needs 5,242,885.0 GiB of memory"):
        load(dataset=str(file))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dataset": "CIFAR-10"}, "unknown data set 'CIFAR-10': did you mean cifar10"),
        ({"dataset": "flower"}, "did you mean flowers"),
        ({"dataset": "mnist"}, r"no mnist.npz.*\[tfds\]"),
        ({"preprocess": "whiten"}, "preprocess must be one of standardize"),
        ({"label_noise": 1.5}, "label_noise"),
        ({"train_size": 1438}, "1437 training examples"),
        ({"train_size": 1437, "validation_size": 100}, "1337 training examples once 100"),
        ({"validation_size": 1437}, "leaves none"),
    ],
)
def test_wrong_fields(fields, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorflow_sets, "is_installed", lambda: False)
    (tmp_path / "flowers.npz").touch()
    with pytest.raises(ValueError, match=cause):
        load(data_dir=str(tmp_path), **fields)


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("mine", "mine"),
        ("my set (2)", "my set (2)"),
        ("ж" * 100, "ж" * 100),
        ("emnist/letters:3.*.*", "emnist%2Fletters%3A3.%2A.%2A"),
    ],
)
def test_a_name_is_looked_up_in_data_dir(name, stem, tmp_path):
    np.savez(tmp_path / f"{stem}.npz", **CLEAN)
    assert_same(load(dataset=name, data_dir=str(tmp_path)), load(CLEAN))


@pytest.mark.parametrize("name", ["ж" * 57, "数" * 80, "/".join(["folder" * 9] * 9), "a[1] 50%"])
def test_any_path_that_the_system_takes_is_read(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / f"{name}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **CLEAN)
    for spelling in str(path), f"{name}.npz", f"~/{name}.npz":
        assert_same(load(dataset=spelling, data_dir=str(tmp_path)), load(CLEAN))
    path.unlink()
    with pytest.raises(FileNotFoundError, match="is not a file"):
        load(dataset=str(path), data_dir=str(tmp_path))


@pytest.mark.parametrize("setting", ["dataset", "data_dir", "TFDS_DATA_DIR"])
def test_a_url_is_refused_and_becomes_no_folder(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tensorflow_sets, "is_installed", lambda: True)
    monkeypatch.setattr(tensorflow_sets, "_tfds", lambda: pytest.fail("TFDS was reached"))
    fields = {"dataset": "mnist", "data_dir": "cache"}
    if setting in fields:
        fields[setting] = "s3://bucket/sets"
    else:
        monkeypatch.setenv(setting, "s3://bucket/sets")
    with pytest.raises(ValueError, match=f"^{setting} must be a local path.*mount"):
        load(**fields)
    assert list(tmp_path.iterdir()) == []


def test_a_conversion_replaces_nothing_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorflow_sets, "is_installed", lambda: True)
    monkeypatch.setattr(tensorflow_sets, "exists", lambda *_: True)
    monkeypatch.setattr(tensorflow_sets, "decode", lambda *_: dict(CLEAN))
    neighbours = [tmp_path / name for name in (".mnist.npz", ".mnist.lock")]
    for path in neighbours:
        path.write_text("mine")
    (tmp_path / "mnist.npz").symlink_to(tmp_path / "unmounted" / "mnist.npz")
    with pytest.raises(FileExistsError, match=r"mnist\.npz is in the way"):
        load(dataset="mnist", data_dir=str(tmp_path))
    (tmp_path / "mnist.npz").unlink()
    assert_same(load(dataset="mnist", data_dir=str(tmp_path)), load(CLEAN))
    assert [path.read_text() for path in neighbours] == ["mine", "mine"]


def test_the_digits_are_real():
    digits = load(preprocess="none")
    assert (digits.x_train.shape, digits.x_test.shape) == ((1437, 8, 8, 1), (360, 8, 8, 1))
    counts = np.bincount(np.concatenate([digits.y_train, digits.y_test]))
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    distances = ((digits.x_test[:, None] - digits.x_train) ** 2).sum((2, 3, 4))
    assert np.mean(digits.y_train[distances.argmin(1)] == digits.y_test) > 0.97


@pytest.mark.parametrize("shape", [(3,), (5, 6, 3)])
def test_each_channel_is_standardized_by_the_training_set(shape):
    x = np.random.default_rng(1).normal([1e9, -3, 0.1], [1, 50, 0], (3000, *shape))
    y, axes = np.arange(3000) % 2, tuple(range(len(shape)))
    loaded = load({"x_train": x, "y_train": y, "x_test": x[:9] + 1, "y_test": y[:9]})
    centre = (x - [1e9, -3, 0.1]).mean(axes) + np.array([1e9, -3, 0.1])
    deviation = np.array([*(x - centre).std(axes)[:2], 1])
    np.testing.assert_allclose(loaded.x_train, (x - centre) / deviation, atol=1e-5)
    np.testing.assert_allclose(loaded.x_test, (x[:9] + 1 - centre) / deviation, atol=1e-5)


def test_scale_and_none():
    np.testing.assert_allclose(load(CLEAN, preprocess="scale").x_train, X / 255, rtol=1e-7)
    np.testing.assert_array_equal(load(CLEAN, preprocess="none").x_train, X)
    with pytest.raises(ValueError, match="too large for float32"):
        load(each("x", lambda x: x * 1e40), preprocess="none")


def numbered(**fields):
    """A file sorted by class, without a test split, whose one feature is the example's place."""
    places = np.arange(2000)
    loaded = load({"X": places, "y": places // 400}, preprocess="none", **fields)
    return loaded, *(set(x[:, 0]) for x in (loaded.x_train, loaded.x_test))


def test_a_sorted_file_without_a_test_split(caplog):
    whole, train, test = numbered()
    assert (len(train), len(test), len(train | test)) == (1600, 400, 2000)
    assert "400 of its 2000 examples are held out" in caplog.text
    small, few, same_test = numbered(train_size=200)
    assert few < numbered(train_size=500)[1] < train
    assert same_test == test
    assert numbered(data_seed=1)[2] != test
    for x, y in small[:2], whole[2:4]:
        np.testing.assert_array_equal(y, x[:, 0] // 400)
        assert np.bincount(y, minlength=5).min() > 0.12 * len(y)


def test_validation_examples_are_clean_and_belong_to_neither_split():
    loaded, train, held_out = numbered(validation_size=300, label_noise=1.0)
    assert len(held_out) == 300
    assert not train & held_out
    assert train | held_out == numbered()[1]
    assert held_out == numbered(validation_size=300, train_size=10)[2]
    np.testing.assert_array_equal(loaded.y_test, loaded.x_test[:, 0] // 400)


def test_label_noise_is_nested_uniform_and_spares_the_test_set():
    clean, some, more, every = (load(label_noise=p) for p in (0.0, 0.2, 0.6, 1.0))
    assert not clean.corrupted.any()
    assert every.corrupted.all()
    assert more.corrupted[some.corrupted].all()
    for noisy, p in (some, 0.2), (more, 0.6):
        assert noisy.corrupted.mean() == pytest.approx(p, abs=0.04)
        expected = np.where(noisy.corrupted, every.y_train, clean.y_train)
        np.testing.assert_array_equal(noisy.y_train, expected)
    assert np.mean(every.y_train == clean.y_train) == pytest.approx(0.1, abs=0.03)
    assert np.bincount(every.y_train).min() > 100
    assert_same((every.x_train, every.y_test), (clean.x_train, clean.y_test))
    assert_same(every, load(label_noise=1.0, seed=5))
    assert np.mean(every.y_train == load(label_noise=1.0, data_seed=1).y_train) < 0.2


@pytest.mark.parametrize("n", [4, 400])
def test_random_inputs_are_gaussian_with_the_datas_moments(n):
    x = np.random.default_rng(2).integers(2, size=(n, 4)) @ RNG.normal(size=(4, 6)) + 3
    x[:, 0] = 7  # The covariance is singular twice over.
    arrays = {"x_train": x, "y_train": np.arange(n) % 2}
    arrays |= {"x_test": np.zeros((40_000, 6)), "y_test": np.zeros(40_000)}
    loaded = load(arrays, preprocess="none", random_inputs=True)
    drawn, covariance = loaded.x_test, np.cov(x.T, bias=True)
    np.testing.assert_allclose(drawn.mean(0), x.mean(0), atol=0.03)
    np.testing.assert_allclose(np.cov(drawn.T), covariance, atol=0.03 * covariance.max())
    z = (drawn[:, 1] - drawn[:, 1].mean()) / drawn[:, 1].std()
    assert np.mean(z**4) == pytest.approx(3, abs=0.15)
    assert not np.allclose(loaded.x_train, x)
    assert not np.allclose(loaded.x_train, drawn[:n])
    assert_same(loaded, load(arrays, preprocess="none", random_inputs=True))


def test_the_users_arrays_are_left_as_they_were():
    arrays = each("x", lambda x: x.astype(np.float32))
    load(arrays, preprocess="none", random_inputs=True, label_noise=1.0)
    np.testing.assert_array_equal(arrays["x_train"], X)
    np.testing.assert_array_equal(arrays["y_train"], np.arange(60) % 3)
