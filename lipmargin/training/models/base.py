"""What the built-in classifiers share: their options, their last layers and their input check."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


class BuiltInModel(nn.Module):
    """A classifier that maps a batch of inputs to float32 logits of shape (n, num_classes).

    Attributes:
        num_classes: the number of logits.
        use_bias: whether dense layers and convolutions add a bias. The paper's networks do not.
        dropout: the share of units that training drops.
        dtype: what training computes in. The weights are always float32, and so is inference:
            margins, radii and bounds then describe the very model that is run afterwards.
    """

    num_classes: int
    use_bias: bool = False
    dropout: float = 0.0
    dtype: DTypeLike = "float32"

    @nn.nowrap
    def cast(self, x: Array, train: bool) -> Array:
        """`x` in the dtype of this pass. Each layer then computes in the dtype of its input."""
        return jnp.asarray(x, self.dtype if train else jnp.float32)

    @nn.nowrap
    def head(self, x: Array, hidden: tuple[int, ...], train: bool) -> Array:
        """Flattens `x`, applies a ReLU layer for each size in `hidden`, and gives the logits."""
        x = x.reshape(len(x), -1)
        for i, features in enumerate(hidden, 1):
            x = nn.relu(nn.Dense(features, self.use_bias, x.dtype, name=f"dense{i}")(x))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        logits = nn.Dense(self.num_classes, self.use_bias, x.dtype, name="logits")(x)
        return logits.astype(jnp.float32)


def require_images(x: Array, model: str, side: int = 1) -> None:
    """Checks that `x` is (n, height, width, channels), with at least `side` pixels each way.

    Raises:
        ValueError: it is not. The message starts with `model`, and names the remedy.
    """
    if x.ndim != 4:
        raise ValueError(
            f"{model} needs images, but each example has shape {x.shape[1:]}: "
            "use model=mlp, or save the inputs as (n, height, width, channels)"
        )
    if min(x.shape[1:3]) < side:
        raise ValueError(
            f"{model} needs images of at least {side}x{side}, not {x.shape[1]}x{x.shape[2]}: "
            "lower depth, or use model=mlp"
        )
