import json
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
from training.trainer.support import ROOT, flags

from lipmargin.cli import main
from lipmargin.training import compilation_cache, default_config, load_config, load_run
from lipmargin.training.config import checked, with_flags
from lipmargin.training.settings import describe

OWN_MODEL = """
import flax.linen as nn
from lipmargin.training import default_config

class Net(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes, name="only")(x.reshape(len(x), -1))

def get_config():
    config = default_config()
    config.model = lambda config, num_classes: Net(num_classes)
    return config
"""


def test_help_loads_none_of_the_trainer():
    code = "import sys, lipmargin.cli as c; c._parser().format_help(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"lipmargin.training", "flax", "matplotlib", "absl"} & set(loaded)


def test_a_mistyped_field_is_refused_before_jax_loads():
    code = "import sys, lipmargin.cli as c; print(c.main(sys.argv[1:]), *sys.modules)"
    command = [sys.executable, "-c", code, "train", "--workdir=unused", "--config.l3=1"]
    status, *loaded = subprocess.check_output(command, text=True).split()
    assert status == "1" and "jax" not in loaded


def test_compiled_code_is_kept_in_a_private_folder_unless_the_user_has_chosen(
    tmp_path, monkeypatch
):
    def settings(**chosen):
        values = {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True} | chosen
        changes = {}
        config = SimpleNamespace(values=values, update=changes.__setitem__)
        monkeypatch.setattr(compilation_cache, "jax", SimpleNamespace(config=config))
        compilation_cache.enable()
        return changes

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_MAX_SIZE", raising=False)
    folder, changes = tmp_path / "lipmargin" / "compiled", settings()
    assert set(changes) <= set(jax.config.values)
    assert changes["jax_compilation_cache_dir"] == str(folder)
    assert changes["jax_compilation_cache_max_size"] > 0
    assert folder.stat().st_mode & 0o777 == 0o700
    assert not settings(jax_compilation_cache_dir="mine")
    assert not settings(jax_enable_compilation_cache=False)
    folder.chmod(0o777)
    assert not settings()


def test_train_then_plot(tmp_path, capsys, drawing):
    assert main(["train", f"--workdir={tmp_path / 'run'}", *flags()]) == 0
    printed = capsys.readouterr()
    assert "12/12 steps" in printed.err
    assert f"{load_run(tmp_path / 'run').evaluation()['test_error']:.4g}" in printed.out
    assert list(tmp_path.glob("run/**/*.png"))
    assert main(["plot", str(tmp_path / "run"), f"--out={tmp_path / 'out'}", "--cumulative"]) == 0
    assert {".png", ".pdf", ".csv"} <= {path.suffix for path in (tmp_path / "out").iterdir()}


def test_a_config_file_brings_its_own_model(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_MODEL)
    assert (
        main(["train", f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}/run", *flags()]) == 0
    )
    (layer,) = load_run(tmp_path / "run").report().layers
    assert "only" in layer


def test_the_demo_tells_true_from_random_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("lipmargin.training.sweeps._devices", lambda: jax.devices()[:1])
    assert main(["sweep", "--config=digits_demo", f"--workdir={tmp_path}"]) == 0
    true, random = (load_run(tmp_path / f"label_noise={noise}") for noise in (0.0, 1.0))
    assert true.evaluation()["train_error"] == random.evaluation()["train_error"] == 0
    assert true.evaluation()["test_error"] < 0.1 < 0.8 < random.evaluation()["test_error"]
    assert true.evaluation()["normalized_margin"] > 3 * random.evaluation()["normalized_margin"]


def test_flags_add_to_a_presets_grid_or_fix_its_fields(monkeypatch):
    grids = []
    monkeypatch.setattr("lipmargin.training.sweep", lambda *a, shard: grids.append((a[2], shard)))
    demo = ["sweep", "--config=digits_demo", "--workdir=unused"]
    main([*demo, "--grid=l2=0, 1e-4", "--grid=l2=1", "--grid=use_bias=true,false", "--shard=1/3"])
    main([*demo, "--config.label_noise=0.5", "--grid=model=mlp,alexnet"])
    assert grids == [
        ({"label_noise": [0, 1], "l2": [0, 1e-4, 1], "use_bias": [True, False]}, (1, 3)),
        ({"model": ["mlp", "alexnet"]}, (0, 1)),
    ]


def test_flags_in_all_of_absls_spellings():
    arguments = ["--config.l2", "1e-4", "--config.use_bias", "--noconfig.random_inputs"]
    config = with_flags(checked({"random_inputs": True}), [*arguments, "--config.optimizer=adam"])
    assert (config.l2, config.use_bias, config.random_inputs) == (1e-4, True, False)
    assert config.optimizer == "adam"


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/[!_]*.py")), ids=lambda path: path.stem)
def test_a_preset_is_its_file_in_configs(path):
    assert describe(checked(load_config(path.stem))) == describe(load_config(path))


def test_the_docs_list_every_field_with_its_default():
    page = (ROOT / "docs" / "training.md").read_text()
    for name, value in default_config().items():
        assert f"| `{name}` | `{json.dumps(value).strip(chr(34))}` |" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --config.lerning_rate=1", "did you mean learning_rate"),
        ("train --config.l2=-1", "l2 must be a finite number, at least 0"),
        ("train --config.l2=nan", "l2 must be a finite number"),
        ("train --config.l2=much", "config.l2=much"),
        ("train --config.epochs=0", "epochs must be"),
        ("train --config.epochs=1000000000", "epochs is too large"),
        ("train --config.width=10000000", "lower width or depth"),
        ("train --config.epochs=1.5", "config.epochs=1.5"),
        ("train --config.label_noise=1.5", "from 0 to 1"),
        ("train --config.optimizer=lion", "sgd or adam or adamw"),
        ("train --config.weight_decay=0.1", "needs optimizer=adamw"),
        ("train --config.warmup_epochs=31", "at most epochs"),
        ("train --config.dtype=float16", "float32 or bfloat16"),
        ("train --config.augment=rotate", "crop_flip"),
        ("train --config.keep_weights=best", "fit_and_last or all"),
        ("train --config=digits:large", "takes 0 positional arguments"),
        ("train --config.model=3", "model must be"),
        ("train --config=cifar", "cifar10, digits"),
        ("train --epochs=3", "--config.epochs"),
        ("train l2=3", "unexpected argument"),
        ("train --process_id=0", "together"),
        ("sweep --grid=l2=0,1e-4x", "1e-4x"),
        ("sweep --grid=sed=0,1", "did you mean seed"),
        ("sweep --grid=l2=0,1 --config.l2=2", "both swept"),
        ("sweep --grid=l2=0,1 --shard=2/2", "from 0 to N - 1"),
    ],
)
def test_a_mistake_gets_one_line_and_no_folder(tmp_path, capsys, arguments, message):
    assert main([*arguments.split(), f"--workdir={tmp_path / 'run'}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("config.model = 'mlp'; config.lerning_rate = 1", "learning_rate"),
        ("config.epochs = 1.5", "epochs"),
        ("import not_installed", "imports failed: No module named 'not_installed'"),
    ],
)
def test_a_mistake_in_a_config_file_names_the_file(tmp_path, body, message):
    text = OWN_MODEL.replace("    return config", f"    {body}\n    return config")
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(ValueError, match=rf"mine\.py: .*{message}"):
        load_config(tmp_path / "mine.py")
