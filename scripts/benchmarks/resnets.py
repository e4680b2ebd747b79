"""ResNet-18 and ResNet-50 in Flax, with the names of their PyTorch checkpoints."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util


class ResNet(nn.Module):
    blocks: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def layer(x: jax.Array, names: tuple, width: int, size: int, stride: int = 1) -> jax.Array:
            settings = {"padding": size // 2, "use_bias": False, "dtype": self.dtype}
            x = nn.Conv(width, (size, size), stride, name=names[0], **settings)(x)
            return nn.BatchNorm(not train, momentum=0.9, dtype=self.dtype, name=names[1])(x)

        x = nn.relu(layer(x, ("conv1", "bn1"), 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                width, stride = 64 * 2**stage, 2 if stage and not block else 1
                plan = [(width, 3, stride), (width, 3, 1)]
                if self.bottleneck:
                    plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                y, prefix = x, f"layer{stage + 1}.{block}"
                for i, shape in enumerate(plan, 1):
                    y = layer(
                        nn.relu(y) if i > 1 else y, (f"{prefix}.conv{i}", f"{prefix}.bn{i}"), *shape
                    )
                if x.shape != y.shape:
                    names = f"{prefix}.downsample.0", f"{prefix}.downsample.1"
                    x = layer(x, names, y.shape[-1], 1, stride)
                x = nn.relu(x + y)
        return nn.Dense(1000, dtype=self.dtype, name="fc")(x.mean((1, 2))).astype(jnp.float32)


def pretrained_resnet18(path: str | None) -> dict:
    """The variables of `timm/resnet18.a1_in1k`, from its safetensors file or from the hub."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    flat = {}
    stored = load_file(path or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for key, array in stored.items():
        module, name = key.rsplit(".", 1)
        if name.startswith("running_"):
            flat["batch_stats", module, name.removeprefix("running_")] = array
        elif array.ndim > 1:
            flat["params", module, "kernel"] = array.transpose(*range(2, array.ndim), 1, 0)
        elif array.ndim == 1:
            flat["params", module, "scale" if name == "weight" else name] = array
    return jax.device_put(traverse_util.unflatten_dict(flat))
