"""Lipschitz constants that users give for their own functions.

A claim travels as the name of a `jit` call, since that survives every transformation.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

_PREFIX = "lipmargin_declared"


class Claim(NamedTuple):
    """A declared constant.

    Attributes:
        constant: The Lipschitz constant.
        input_sizes: The number of entries in each argument, in the call as it was written.
        output_size: The same for its result.
    """

    constant: float
    input_sizes: list[int]
    output_size: int

    def gains(self, input_sizes: Sequence[int], output_size: int) -> tuple[float, ...]:
        """Each argument's gain, for the call as it is after any `vmap`.

        An argument that is not mapped enters many calls, and counts once for each.
        """
        calls = output_size / self.output_size
        pairs = zip(self.input_sizes, input_sizes, strict=True)
        return tuple(self.constant * math.sqrt(calls * was / max(now, 1)) for was, now in pairs)


def read(call_name: str) -> Claim | None:
    """The claim that the name of a `jit` call holds, if it holds one."""
    if not call_name.startswith(_PREFIX):
        return None
    return Claim(*json.loads(call_name.removeprefix(_PREFIX)))


def declare_lipschitz(function: Callable[..., jax.Array], constant: float) -> Callable:
    """Marks a function as having a Lipschitz constant that you vouch for.

    Use it for a function that lipmargin has no rule for, or whose constant you know better, such as
    a layer that is orthogonal by construction. The constant is taken on trust. It must hold for
    each example, in the l2 norm of all those arguments together that depend on the model's input.

    The function may use weights, as arguments or by closing over them. The constant must then hold
    at their present values. They are not read as layers, and the generalization bounds pay for each
    of their bits.

    Args:
        function: Returns one array, which has its input's axes up to the batch axis.
        constant: Its Lipschitz constant.

    Returns:
        A function that computes the same, for use in your model.

    Raises:
        ValueError: If the constant is negative or not finite.

    >>> import jax.numpy as jnp
    >>> import lipmargin
    >>> bump = declare_lipschitz(lambda h: jnp.exp(-(h**2)), 0.86)
    >>> measured = lipmargin.measure(lambda w, x: bump(x @ w), jnp.eye(3), jnp.ones((1, 3)))
    >>> round(float(jnp.exp(measured.log_lipschitz)), 2)
    0.86
    """
    if not 0 <= constant < math.inf:
        raise ValueError(f"A Lipschitz constant is finite and not negative, but got {constant}.")

    @functools.wraps(function)
    def declared(*args: Any, **kwargs: Any) -> jax.Array:
        leaves, structure = jax.tree.flatten((args, kwargs))
        traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}

        def call(traced: dict[int, jax.Array]) -> jax.Array:
            args, kwargs = jax.tree.unflatten(
                structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
            )
            return function(*args, **kwargs)

        if not traced:
            return call({})
        output = jax.eval_shape(lambda arrays: call(arrays), traced)
        if not isinstance(output, jax.ShapeDtypeStruct):
            raise ValueError("A function with a declared constant must return one array.")
        claim = Claim(float(constant), [x.size for x in traced.values()], output.size)
        call.__name__ = _PREFIX + json.dumps(claim)
        return jax.jit(call)(traced)

    return declared
