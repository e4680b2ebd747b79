"""What an operator must offer for its spectral norm to be found.

An operator holds a linear map's structure, such as its sizes and strides, and no weights. So it is
hashable, serves as a static argument of `jax.jit`, and is shared by all layers of one shape.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax

OperatorWeights: TypeAlias = Any
"""The pytree of arrays that an operator takes: a layer's kernel, or what a function closes over."""

Product: TypeAlias = Callable[[jax.Array], jax.Array]
"""An operator or its adjoint, with the weights filled in."""


class Operator(Hashable, Protocol):
    """A linear map between flat float32 vectors, apart from its weights."""

    @property
    def shape(self) -> tuple[int, int]:
        """The sizes of its input and its output."""

    @property
    def terms(self) -> int:
        """The most terms that it or its adjoint sums for one output. Rounding grows with this."""

    @property
    def batches_well(self) -> bool:
        """Whether a CPU does a stack's products faster under `vmap` than one after another."""

    def apply(self, weights: OperatorWeights, x: jax.Array, /) -> jax.Array:
        """A x, from a vector of size `shape[0]` to one of size `shape[1]`."""

    def adjoint(self, weights: OperatorWeights, y: jax.Array, /) -> jax.Array:
        """A^T y, from a vector of size `shape[1]` to one of size `shape[0]`."""


@runtime_checkable
class HasClosedForm(Protocol):
    """An operator whose spectral norm is a formula of its weights, and needs no products."""

    def spectral_norm(self, weights: OperatorWeights, /) -> jax.Array:
        """The norm, as a scalar."""


def from_smaller_side(operator: Operator, weights: OperatorWeights) -> tuple[Product, Product]:
    """The operator and its adjoint, the one with the smaller input first.

    One after the other, they apply the smaller of the Gram operators A^T A and A A^T.
    """
    forward = functools.partial(operator.apply, weights)
    backward = functools.partial(operator.adjoint, weights)
    return (forward, backward) if operator.shape[0] <= operator.shape[1] else (backward, forward)
