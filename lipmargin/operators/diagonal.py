"""A learned scale or slope for each unit, as an operator."""

import dataclasses

import jax
import jax.numpy as jnp

from lipmargin.numerics import scaling


@dataclasses.dataclass(frozen=True)
class Diagonal:
    """Multiplies each unit by a number of its own. Its kernel has shape `(1, units)`.

    Attributes:
        units: How many numbers it holds.
        repeats: How many times one example goes through it, as tokens or pixels do.
        one_sided: Whether it scales negative inputs only, as a leaky ReLU's slope does.
    """

    units: int
    repeats: int = 1
    one_sided: bool = False
    terms = 1
    batches_well = True

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return 1, self.units

    @property
    def shape(self) -> tuple[int, int]:
        return self.units, self.units

    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        return kernel[0] * x

    adjoint = apply

    def spectral_norm(self, kernel: jax.Array) -> jax.Array:
        return jnp.maximum(scaling.peak(kernel), 1.0 if self.one_sided else 0.0)

    def group_norm(self, kernel: jax.Array) -> jax.Array:
        return self.repeats * jnp.sum(scaling.sqrt(jnp.square(kernel)))

    def frobenius_norm(self, kernel: jax.Array) -> jax.Array:
        return scaling.sqrt(self.repeats * jnp.sum(jnp.square(kernel)))

    def max_row_sum(self, kernel: jax.Array) -> jax.Array:
        return scaling.peak(kernel)

    def atom_norm(self, kernel: jax.Array) -> jax.Array:
        return scaling.sqrt(jnp.sum(jnp.square(kernel)))
