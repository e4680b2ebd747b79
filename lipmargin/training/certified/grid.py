"""Training that ends with every weight on a grid, and with few of them away from zero."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import optax

from lipmargin.bounds.rounding import code_length

_FULL_PENALTY_FROM = 0.25  # Of the run. A weight should first get the chance to prove useful.
_HARDENING_FROM = 0.6
_NARROWEST_RISER = 0.02


@dataclasses.dataclass(frozen=True)
class OnGrid:
    """A `config.parametrization` that trains any model for a low `rounding_bound`.

    The optimizer works on the weights counted in steps, so its learning rate is in steps too. The
    loss gains `penalty * code_length / n`. Late in the run, the weights that the model sees bend
    from a straight line into a staircase, while gradients pass as if they had not. The weights that
    are evaluated and saved are always whole multiples of the step.

    Attributes:
        step: The grid's spacing. One with few binary digits, such as 0.75, is cheapest to write.
        penalty: What a nat for each example costs, in units of the loss. From 3 to 6 suits most.

    Raises:
        ValueError: If `step` is not positive, or `penalty` is negative.

    Example:
        >>> grid = OnGrid(step=0.5, penalty=4.0)
        >>> grid.final(grid.init({"kernel": jnp.array([0.2, 0.9])}))["kernel"].tolist()
        [0.0, 1.0]
    """

    step: float
    penalty: float

    def __post_init__(self) -> None:
        if not (0 < self.step < math.inf and 0 <= self.penalty < math.inf):
            raise ValueError(
                "the grid needs a step above 0 and a penalty of at least 0; they are "
                f"{self.step} and {self.penalty}"
            )

    def init(self, params: optax.Params) -> optax.Params:
        """The weights, counted in steps."""
        return jax.tree.map(lambda weights: weights / self.step, params)

    def training(
        self, trainable: optax.Params, key: jax.Array, progress: jax.Array, n: int
    ) -> tuple[optax.Params, jax.Array]:
        """The weights for one step's loss, and the penalty to add to it."""
        riser = jnp.clip((1 - progress) / (1 - _HARDENING_FROM), _NARROWEST_RISER, 1)
        params = jax.tree.map(lambda units: self.step * _staircase(units, riser), trainable)
        penalty = self.penalty * jnp.minimum(progress / _FULL_PENALTY_FROM, 1)
        return params, penalty * code_length(trainable, 1.0) / n

    def final(self, trainable: optax.Params) -> optax.Params:
        """The nearest weights on the grid."""
        return jax.tree.map(lambda units: self.step * jnp.round(units), trainable)


def _staircase(x: jax.Array, riser: jax.Array) -> jax.Array:
    """`x` for risers of width 1, and `round(x)` as they narrow to 0. Its derivative is always 1."""
    below = jnp.floor(x)
    stairs = below + jnp.clip((x - below - 0.5) / riser + 0.5, 0, 1)
    return x + jax.lax.stop_gradient(stairs - x)
