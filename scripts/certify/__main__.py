"""Trains one of the networks in docs/rounding.md, and prints its rounding bound.

python scripts/certify mnist --workdir=runs/certify
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import flax.linen as nn
import jax
from absl import app, flags, logging
from ml_collections import ConfigDict

from lipmargin.training import load_config, train_and_evaluate
from lipmargin.training.config import checked
from lipmargin.training.models.certified import Certified

_WORKDIR = flags.DEFINE_string("workdir", "runs/certify", "Each run gets a folder in this one.")
_DATA_DIR = flags.DEFINE_string("data_dir", "~/.cache/lipmargin", "As the trainer's data_dir.")


class SmallCNN(nn.Module):
    """Two convolutions with pooling, and a dense layer: 562 weights on MNIST."""

    search_bits = Certified.search_bits  # It was developed in the same runs.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = _pool(nn.relu(nn.Conv(4, (5, 5), 2, "VALID", use_bias=False, name="conv1")(x)))
        x = _pool(nn.relu(nn.Conv(6, (3, 3), 1, "VALID", name="conv2")(x)))
        return nn.Dense(10, use_bias=False, name="logits")(x.reshape(len(x), -1))


class Dense(nn.Dense):
    """A dense layer on features that were chosen in the same runs."""

    search_bits = Certified.search_bits


def _pool(x: jax.Array) -> jax.Array:
    n, height, width, channels = x.shape
    return x.reshape(n, height // 2, 2, width // 2, 2, channels).sum(axis=(2, 4))


def _certified(**changes: object) -> ConfigDict:
    return checked(load_config("certified"), **changes)


def _ordinary(**fields: object) -> ConfigDict:
    return checked({"dataset": "mnist", "eval_every": 1000} | fields)


CONFIGS: dict[str, Callable[[], ConfigDict]] = {
    "mnist": _certified,
    "cifar10": lambda: _certified(dataset="cifar10", epochs=15),
    "unchanged": lambda: _ordinary(
        model=SmallCNN(),
        preprocess="scale",
        optimizer="adam",
        learning_rate=0.02,
        schedule="cosine",
        l2=5e-4,
        batch_size=100,
        epochs=40,
    ),
    "head": lambda: _certified(
        model=Dense(10), preprocess="none", grid_step=0.125, code_penalty=5.0, epochs=30
    ),
    "mlp": lambda: _ordinary(model="mlp", width=512, depth=2, batch_size=128, epochs=5),
    "alexnet": lambda: _ordinary(
        dataset="cifar10", train_size=10_000, model="alexnet", width=32, epochs=10
    ),
}


def main(arguments: Sequence[str]) -> None:
    if len(arguments) != 2 or arguments[1] not in CONFIGS:
        raise app.UsageError(f"name one of {', '.join(CONFIGS)}")
    logging.set_verbosity(logging.WARNING)
    name, workdir = arguments[1], Path(_WORKDIR.value).expanduser()
    config, data = checked(CONFIGS[name](), data_dir=_DATA_DIR.value), None
    if name == "head":
        import features  # It needs huggingface_hub and safetensors.

        data = features.of_cifar10(_DATA_DIR.value, workdir)
    run = train_and_evaluate(config, workdir / name, data=data)
    assert run is not None
    report = run.report()
    bound = report.rounding_bound
    print(
        f"{name}: n {bound.n:,}, training error {report.train_error:.2%}, test error "
        f"{report.test_error:.2%}, margin loss {bound.margin_loss:.2%}, {bound.nats:,.0f} nats, "
        f"rounding_bound {bound.value:.5f}, samples_needed {bound.samples_needed:.2g}"
    )


if __name__ == "__main__":
    app.run(main)
