"""How a network's values can differ between two inputs: linear maps, and unknowns between them.

Each nonlinear operation is replaced by a linear part and an unknown w, of which it is known only
that it is no longer than some linear function z of the operation's input. What is left is one
linear map G from (dx, w_1, ..., w_k) to (z_1, ..., z_k, dy). `docs/lipschitz.md` has the proof.

Both passes work on several columns at once: every array here has a leading axis for them.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lipmargin.network.gains import Gains
from lipmargin.tracing.replay import Evaluation

Constants = Sequence[jax.Array]
"""The arrays that one map needs, such as a kernel or an activation's slopes."""

Response = Callable[[int, jax.Array], jax.Array]
"""Given an unknown's index and what reaches it in a pass, the array that leaves it."""


class Given(NamedTuple):
    """What the constants are computed from.

    Attributes:
        values: Those of the model's program that do not depend on the batch.
        gains: The network's gains, which hold those that depend on sizes.
        readout: A `(classes, rank)` matrix to apply to the centred logits, or None.
    """

    values: Evaluation
    gains: Gains
    readout: jax.Array | None


class Slot(NamedTuple):
    """The place of one array in a pass, with its shape for one column."""

    name: Hashable
    shape: tuple[int, ...]


class LinearMap(NamedTuple):
    """A linear function `apply(constants, *inputs) -> outputs` of one column.

    Attributes:
        inputs: Where its arguments come from.
        outputs: Where its results go.
        apply: The function.
        constants: Computes its constants.
        adjoint: Its transpose in the same form, where JAX's own would be slow.
        terms: The most terms that it or its transpose sums for one entry.
    """

    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    apply: Callable[..., Sequence[jax.Array]]
    constants: Callable[[Given], Constants] = lambda given: ()
    adjoint: Callable[..., Sequence[jax.Array]] | None = None
    terms: int = 2

    def transposed(self, constants: Constants, *outputs: jax.Array) -> Sequence[jax.Array]:
        if self.adjoint is not None:
            return self.adjoint(constants, *outputs)
        zeros = [jnp.zeros(slot.shape, jnp.float32) for slot in self.inputs]
        _, pull_back = jax.vjp(lambda *inputs: tuple(self.apply(constants, *inputs)), *zeros)
        return pull_back(outputs)


class Unknown(NamedTuple):
    """An array w that is no longer than z, in each group of entries.

    Attributes:
        z: Where the limit comes from.
        w: Where the unknown goes.
        joint_axes: How many leading axes one group spans. The other axes, which are the same in z
            and w, index the groups.
    """

    z: Slot
    w: Slot
    joint_axes: int


@dataclasses.dataclass(frozen=True)
class Relaxation:
    """The map G. Relaxations with one `identity` are equal, and share their compiled code.

    Attributes:
        identity: All that the other fields follow from.
        input: The change of the model's input, as one vector.
        output: The change of its output, as one vector.
        parts: The maps and the unknowns, in forward order.
    """

    identity: Hashable
    input: Slot = dataclasses.field(compare=False)
    output: Slot = dataclasses.field(compare=False)
    parts: tuple[LinearMap | Unknown, ...] = dataclasses.field(compare=False)

    def constants(self, given: Given) -> list[Constants]:
        """What each part needs of the model's weights."""
        return [() if isinstance(part, Unknown) else part.constants(given) for part in self.parts]

    @property
    def terms(self) -> int:
        """How many terms are summed on the way to one entry, at most."""
        return sum(part.terms for part in self.parts if isinstance(part, LinearMap))

    @functools.cached_property
    def unknowns(self) -> list[Unknown]:
        """Those of the operations, then one that stands for the model: its z is dy, its w is dx."""
        own = [part for part in self.parts if isinstance(part, Unknown)]
        return [*own, Unknown(self.output, self.input, joint_axes=1)]

    @functools.cached_property
    def depth(self) -> int:
        """One more than the most unknowns on a path from the input to the output."""
        levels = {self.input: 1}
        for part in self.parts:
            if isinstance(part, Unknown):
                levels[part.w] = levels[part.z] + 1
            else:
                levels |= dict.fromkeys(part.outputs, max(levels[slot] for slot in part.inputs))
        return max(levels.values())

    def forward(
        self, constants: Sequence[Constants], dx: jax.Array, respond: Response
    ) -> jax.Array:
        """dy, when each unknown takes the value `w = respond(index, z)`."""
        arrays, indices = {self.input: dx}, iter(range(len(self.unknowns)))
        for part, own in zip(self.parts, constants, strict=True):
            if isinstance(part, Unknown):
                arrays[part.w] = respond(next(indices), arrays[part.z])
            else:
                apply = jax.vmap(functools.partial(part.apply, own))
                outputs = apply(*(arrays[slot] for slot in part.inputs))
                arrays.update(zip(part.outputs, outputs, strict=True))
        return arrays[self.output]

    def backward(
        self, constants: Sequence[Constants], dy: jax.Array, respond: Response
    ) -> jax.Array:
        """The transposed pass, in which `respond(index, cotangent of w)` gives that of z."""
        arrays, indices = {self.output: dy}, reversed(range(len(self.unknowns) - 1))

        def total(slot: Slot) -> jax.Array:
            return arrays.get(slot, jnp.zeros((len(dy), *slot.shape), jnp.float32))

        for part, own in zip(self.parts[::-1], constants[::-1], strict=True):
            if isinstance(part, Unknown):
                shares = [(part.z, respond(next(indices), total(part.w)))]
            else:
                transposed = jax.vmap(functools.partial(part.transposed, own))
                shares = list(zip(part.inputs, transposed(*map(total, part.outputs)), strict=True))
            for slot, share in shares:
                arrays[slot] = arrays[slot] + share if slot in arrays else share
        return total(self.input)
