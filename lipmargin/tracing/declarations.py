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
    """A constant, and the sizes of the arrays in the call as it was written."""

    constant: float
    input_sizes: list[int]
    output_size: int

    def gains(self, input_sizes: Sequence[int], output_size: int) -> tuple[float, ...]:
        """For the call after any `vmap`, where an input that is not mapped enters many calls."""
        calls = output_size / self.output_size
        pairs = zip(self.input_sizes, input_sizes, strict=True)
        return tuple(self.constant * math.sqrt(calls * was / max(now, 1)) for was, now in pairs)


def read(call_name: str) -> Claim | None:
    if not call_name.startswith(_PREFIX):
        return None
    return Claim(*json.loads(call_name.removeprefix(_PREFIX)))


def declare_lipschitz(function: Callable, constant: float) -> Callable:
    """Returns `function`, marked as having this Lipschitz constant in l2.

    The constant is taken on trust. It must hold for each example, in all array arguments together.
    The function must return one array, and use no learned weights.

    >>> group_sort = declare_lipschitz(lambda x: jax.numpy.sort(x, axis=-1), 1.0)
    """
    if not 0 <= constant < math.inf:
        raise ValueError(f"A Lipschitz constant is finite and not negative, but got {constant}.")

    @functools.wraps(function)
    def declared(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        if not traced:
            return function(*args, **kwargs)

        def call(traced: dict[int, jax.Array]) -> Any:
            args, kwargs = jax.tree.unflatten(
                structure, [traced.get(*item) for item in enumerate(leaves)]
            )
            return function(*args, **kwargs)

        output = jax.eval_shape(lambda arrays: call(arrays), traced)
        if not isinstance(output, jax.ShapeDtypeStruct):
            raise ValueError("A function with a declared constant must return one array.")
        claim = Claim(float(constant), [x.size for x in traced.values()], output.size)
        call.__name__ = _PREFIX + json.dumps(claim)
        return jax.jit(call)(traced)

    return declared
