"""How far the products of an operator that a user wrote can be trusted."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lipmargin.norms import lanczos
from lipmargin.numerics import scaling
from lipmargin.operators.protocol import Operator, OperatorWeights

# Their ratios are no powers of two, so each product is rounded anew.
_FACTORS = np.array([1, 0.9, 0.7, 0.55], np.float32)
_ERRORS_ALLOWED = 4
_ADJOINT_RTOL = 1e-3


def error(operator: Operator, weights: OperatorWeights) -> jax.Array:
    """How far rounding may move the operator's norm, or NaN if its adjoint is wrong.

    Where terms cancel, as in `x @ a - x @ b`, a product's error is set by the size of the terms,
    and can be far above the usual share of the norm. So it is measured: the products with multiples
    of one vector differ from the multiples of one product by rounding alone.
    """
    parts = jnp.split(lanczos.noise(sum(operator.shape)), operator.shape[:1])
    x, y = (scaling.normalize(part)[0] for part in parts)

    def products(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
        forward, backward = (
            operator.apply(weights, factor * x),
            operator.adjoint(weights, factor * y),
        )
        return forward / factor, backward / factor

    images, preimages = lax.map(products, _FACTORS)
    rounding = _ERRORS_ALLOWED * jnp.maximum(_spread(images), _spread(preimages))

    # An adjoint has <A x, y> = <x, A^T y>. The terms of each side have random signs, so its size is
    # about their l2 norm.
    scale = scaling.unit_scale(images[0])
    forward, backward = scale * images[0] * y, scale * preimages[0] * x
    allowed = _ADJOINT_RTOL * (scaling.norm(forward) + scaling.norm(backward)) + scale * rounding
    return jnp.where(jnp.abs(forward.sum() - backward.sum()) > allowed, jnp.nan, rounding)


def _spread(vectors: jax.Array) -> jax.Array:
    return scaling.norm(vectors[1:] - vectors[:1])
