"""Real TensorFlow Datasets, on tiny builders that need no download."""

import socket
import subprocess
import sys

import numpy as np
import pytest

from lipmargin.training import data
from lipmargin.training.config import default_config
from lipmargin.training.data import npz, tensorflow_sets

pytestmark = pytest.mark.skipif(not tensorflow_sets.is_installed(), reason="needs the extra tfds")

IMAGES = np.random.default_rng(0).integers(256, size=(30, 5, 6, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def tfds():
    import tensorflow_datasets

    return tensorflow_datasets


@pytest.fixture
def config(tfds, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    config = default_config()
    config.update(data_dir=str(tmp_path / "cache"), preprocess="none")
    return config


def register(tfds, name, splits, shape=(5, 6, 3), label=None, url=None):
    """Defines a builder whose splits are lists of (image, label), and returns its name."""

    def info(self):
        features = {
            "picture": tfds.features.Image(shape=shape),
            "kind": label or tfds.features.ClassLabel(num_classes=3),
        }
        return self.dataset_info_from_configs(
            features=tfds.features.FeaturesDict(features), supervised_keys=("picture", "kind")
        )

    def generators(self, downloads):
        if url:
            downloads.download(url)
        return {split: self._generate_examples(pairs) for split, pairs in splits.items()}

    def examples(self, pairs):
        return enumerate({"picture": image, "kind": kind} for image, kind in pairs)

    members = {"_info": info, "_split_generators": generators, "_generate_examples": examples}
    members |= {"VERSION": tfds.core.Version("1.0.0"), "__module__": "lipmargin.training.data"}
    type(name, (tfds.core.GeneratorBasedBuilder,), members)
    return name


def pairs(places):
    return [(IMAGES[i], i % 3) for i in places]


def as_set(examples):
    return {(image.astype(np.uint8).tobytes(), int(label)) for image, label in examples}


def test_a_set_is_converted_once_and_then_read_without_tensorflow(tfds, config, tmp_path):
    splits = {"train": pairs(range(20)), "test": pairs(range(20, 30))}
    config.dataset = register(tfds, "tiny", splits) + ":1.0.0"
    loaded = data.load(config)
    assert as_set(zip(*loaded[:2], strict=True)) == as_set(splits["train"])
    assert as_set(zip(*loaded[2:4], strict=True)) == as_set(splits["test"])
    assert np.load(tmp_path / "cache" / "tiny%3A1.0.0.npz")[npz.FORMAT_KEY] == npz.FORMAT
    code = f"""
import sys
from lipmargin.training.data import sources
print(sources.read({config.dataset!r}, {config.data_dir!r})["y_train"].tolist())
assert not [name for name in sys.modules if name.split(".")[0] in ("tensorflow", "tensorflow_datasets")]
"""  # noqa: E501
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == str(loaded.y_train.tolist())


def test_an_interrupted_conversion_leaves_no_cache(tfds, config, tmp_path, monkeypatch):
    def interrupted(path, **arrays):
        path.write_bytes(b"PK half")
        raise KeyboardInterrupt

    config.dataset = register(tfds, "tiny_interrupted", {"train": pairs(range(30))})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(np, "savez", interrupted)
        data.load(config)
    assert not list((tmp_path / "cache").glob("*.npz"))
    assert len(data.load(config).x_train) == 24


def test_folders_may_have_any_name(tfds, config, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "наборы [1]"))
    config.data_dir = str(tmp_path / "кэш [2]")
    config.dataset = register(tfds, "tiny_anywhere", {"train": pairs(range(30))})
    assert len(data.load(config).x_train) == 24


def test_validation_stands_in_for_a_test_split_with_secret_labels(tfds, config):
    splits = {"train": pairs(range(9)), "test": [(IMAGES[0], -1)], "validation": pairs([10, 11])}
    config.dataset = register(tfds, "tiny_secret", splits)
    assert as_set(zip(*data.load(config)[2:4], strict=True)) == as_set(splits["validation"])


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_a_set_that_was_prepared_in_another_format(file_format, tfds, config):
    splits = {"train": pairs(range(20)), "test": pairs(range(20, 30))}
    config.dataset = register(tfds, f"tiny_{file_format}", splits)
    tfds.builder(config.dataset, data_dir=config.data_dir).download_and_prepare(
        file_format=file_format
    )
    loaded = data.load(config)
    assert as_set(zip(*loaded[:2], strict=True)) == as_set(splits["train"])
    assert as_set(zip(*loaded[2:4], strict=True)) == as_set(splits["test"])


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_images_of_many_sizes_are_cropped_to_their_centres(file_format, tfds, config):
    def framed(i):
        return np.pad(np.full((9, 9, 3), 10 + i, np.uint8), ((i, i), (0, 0), (0, 0)))

    examples = [(framed(i), i) for i in range(3)]
    splits = {"train": examples, "test": examples}
    config.dataset = register(tfds, f"ragged_{file_format}", splits, shape=(None, None, 3))
    tfds.builder(config.dataset, data_dir=config.data_dir).download_and_prepare(
        file_format=file_format
    )
    loaded = data.load(config)
    assert loaded.x_train.shape == (3, 64, 64, 3)
    assert (loaded.x_train == 10 + loaded.y_train[:, None, None, None]).all()


def test_a_failed_download_is_one_line(tfds, config, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # It does not listen, so connections are refused.
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/images.zip"
        config.dataset = register(tfds, "tiny_remote", {}, url=url)
        with pytest.raises(OSError, match=r"cannot download tiny_remote.*network") as caught:
            data.load(config)
    assert "\n" not in str(caught.value)


def test_wrong_names_and_wrong_kinds_of_set(tfds, config):
    register(tfds, "tiny_captions", {}, label=tfds.features.Text())
    for name, cause in {
        "tiny_captions": "no image classification set",
        "tiny_caption": "did you mean tiny_captions",
        "tiny_captions:9.0.0": "has no tiny_captions:9.0.0",
        "tiny_captions/large": "has no tiny_captions/large",
    }.items():
        config.dataset = name
        with pytest.raises(ValueError, match=cause):
            data.load(config)
