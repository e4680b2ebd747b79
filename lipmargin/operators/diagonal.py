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

    >>> float(Diagonal(2).spectral_norm(jnp.array([[0.5, -3.0]])))
    3.0
    """

    units: int
    repeats: int = 1
    one_sided: bool = False
    terms = 1
    batches_well = True

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        """The shape of its weights."""
        return 1, self.units

    @property
    def shape(self) -> tuple[int, int]:
        """The sizes of its input and its output."""
        return self.units, self.units

    def apply(self, kernel: jax.Array, x: jax.Array) -> jax.Array:
        """A x, which is also A^T x."""
        return kernel[0] * x

    adjoint = apply

    def spectral_norm(self, kernel: jax.Array) -> jax.Array:
        """The largest factor in absolute value. A slope also passes positive inputs on whole."""
        return jnp.maximum(scaling.peak(kernel), 1.0 if self.one_sided else 0.0)

    def group_norm(self, kernel: jax.Array) -> jax.Array:
        """As `Linear.group_norm`."""
        return self.repeats * jnp.sum(scaling.sqrt(jnp.square(kernel)))

    def frobenius_norm(self, kernel: jax.Array) -> jax.Array:
        """As `Linear.frobenius_norm`."""
        return scaling.sqrt(self.repeats * jnp.sum(jnp.square(kernel)))

    def max_row_sum(self, kernel: jax.Array) -> jax.Array:
        """As `Linear.max_row_sum`."""
        return scaling.peak(kernel)

    def atom_norm(self, kernel: jax.Array) -> jax.Array:
        """As `Linear.atom_norm`."""
        return scaling.sqrt(jnp.sum(jnp.square(kernel)))
