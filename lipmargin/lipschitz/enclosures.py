"""For each kind of nonlinear operation, a linear part and unknowns that enclose all its changes.

Each method here is one row of the table in `docs/lipschitz.md`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.lipschitz.relaxation import Constants, Given, LinearMap, Slot, Unknown
from lipmargin.operators.axis import Axis

_LONGEST_TOURNAMENT = 4


class Builder:
    """Collects the parts of a relaxation.

    A method takes the slots that hold the changes of an operation's inputs, and returns the slot
    that holds the change of its output.

    Attributes:
        parts: Those made so far, in forward order.
    """

    def __init__(self, batch_size: int) -> None:
        self.parts: list[LinearMap | Unknown] = []
        self._batch_size = batch_size
        self._names = itertools.count()

    def slot(self, shape: Sequence[int]) -> Slot:
        return Slot(next(self._names), tuple(shape))

    def linear(
        self,
        inputs: Sequence[Slot],
        shape: Sequence[int],
        function: Callable[..., jax.Array],
        constants: Callable[[Given], Constants] = lambda given: (),
        terms: int = 2,
    ) -> Slot:
        """The result of the linear `function(*constants, *inputs)`."""

        def apply(own: Constants, *arrays: jax.Array) -> list[jax.Array]:
            return [function(*own, *arrays)]

        output = self.slot(shape)
        self.parts.append(LinearMap((*inputs,), (output,), apply, constants, terms=terms))
        return output

    def _no_longer_than(self, z: Slot, shape: tuple[int, ...], joint_axes: int) -> Slot:
        w = self.slot(shape)
        self.parts.append(Unknown(z, w, joint_axes))
        return w

    def _entrywise(self, z: Slot) -> Slot:
        """An unknown with `|w| <= |z|` in each entry."""
        # All examples of a batch want the same scalings. Joining them only weakens what is known,
        # so it does no harm if the leading axis is not the batch's after all.
        joint_axes = 1 if z.shape[:1] == (self._batch_size,) else 0
        return self._no_longer_than(z, z.shape, joint_axes)

    def sloped(self, dz: Slot, slopes: Callable[[Given], Constants]) -> Slot:
        """A function of each entry, whose slopes lie between two numbers or arrays."""

        def change(one: jax.Array, other: jax.Array, dz: jax.Array, w: jax.Array) -> jax.Array:
            middle, radius = (one + other) / 2, (other - one) / 2
            return jnp.broadcast_to(middle, dz.shape) * dz + jnp.broadcast_to(radius, dz.shape) * w

        return self.linear([dz, self._entrywise(dz)], dz.shape, change, slopes)

    def either(self, du: Slot, dv: Slot) -> Slot:
        """The larger or the smaller of two values, which is `(u + v ± |u - v|) / 2`."""
        w = self._entrywise(self.linear([du, dv], du.shape, jnp.subtract))
        return self.linear([du, dv, w], du.shape, lambda du, dv, w: (du + dv + w) / 2)

    def both(self, du: Slot, dv: Slot) -> Slot:
        """The larger and the smaller of two values, stacked in either order."""

        def change(du: jax.Array, dv: jax.Array, w: jax.Array) -> jax.Array:
            return jnp.stack([du + dv + w, du + dv - w]) / 2

        w = self._entrywise(self.linear([du, dv], du.shape, jnp.subtract))
        return self.linear([du, dv, w], (2, *du.shape), change)

    def extreme(self, stacked: Slot) -> Slot:
        """The largest or the smallest value along the leading axis."""
        count, shape = stacked.shape[0], stacked.shape[1:]
        if count <= _LONGEST_TOURNAMENT:
            picks = [functools.partial(_entry, index) for index in range(count)]
            rivals = [self.linear([stacked], shape, pick) for pick in picks]
            return functools.reduce(self.either, rivals)

        # A tournament is tighter, but adds an unknown for each entry. This has one for all.
        def change(dz: jax.Array, w: jax.Array) -> jax.Array:
            return dz.mean(axis=0) + math.sqrt(1 - 1 / count) * w[0]

        z = self.linear([stacked], stacked.shape, _centred, terms=count)
        joint_axes = 2 if shape[:1] == (self._batch_size,) else 1
        w = self._no_longer_than(z, (1, *shape), joint_axes)
        return self.linear([stacked, w], shape, change, terms=count)

    def pooled(self, dz: Slot, axes: Sequence[Axis]) -> Slot:
        """The largest or the smallest value in each window, taken one axis after another."""
        for position, axis in enumerate(axes):
            if axis != Axis(axis.size, taps=1):
                shape = (axis.taps, *dz.shape[:position], axis.outputs, *dz.shape[position + 1 :])
                windows = functools.partial(_windows, axis, position)
                dz = self.extreme(self.linear([dz], shape, windows, terms=axis.taps))
        return dz

    def bounded(
        self,
        inputs: Sequence[Slot],
        shape: tuple[int, ...],
        gains: Callable[[Given], jax.Array],
        *,
        squares: bool,
    ) -> Slot:
        """Any operation that moves by at most the sum of `gains` times its inputs' moves, or with
        `squares` by at most the root of the sum of their squares."""

        def limit(indices: list[int], gains: jax.Array, *changes: jax.Array) -> jax.Array:
            pairs = zip(indices, changes, strict=True)
            return jnp.concatenate([gains[index] * change.ravel() for index, change in pairs])

        everything = list(range(len(inputs)))
        unknowns = []
        for indices in [everything] if squares else [[index] for index in everything]:
            own = [inputs[index] for index in indices]
            size = sum(math.prod(slot.shape) for slot in own)
            z = self.linear(own, [size], functools.partial(limit, indices), lambda v: [gains(v)])
            unknowns.append(self._no_longer_than(z, (math.prod(shape),), joint_axes=1))
        return self.linear(
            unknowns, shape, lambda *ws: functools.reduce(jnp.add, ws).reshape(shape)
        )


def _entry(index: int, stacked: jax.Array) -> jax.Array:
    return stacked[index]


def _centred(stacked: jax.Array) -> jax.Array:
    return stacked - stacked.mean(axis=0, keepdims=True)


def _windows(axis: Axis, position: int, array: jax.Array) -> jax.Array:
    """What each tap reads along one axis, stacked, with zeros for padding."""
    if axis.taps <= _LONGEST_TOURNAMENT:  # A few slices are faster than a gather.
        return jnp.stack(axis.by_tap(array, position))
    reads = axis.reads().T
    taps = jnp.take(array, np.where(reads < 0, axis.size, reads), position, fill_value=0)
    return jnp.moveaxis(taps, position, 0)
