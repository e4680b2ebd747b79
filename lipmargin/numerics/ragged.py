"""One vector for each layer, of any lengths, in one array.

Arithmetic on all of them then takes a few kernels in all, and not a few for each operator. Those
kernels are what takes time to compile, and on a GPU to launch.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.numerics import scaling

_ROW = 256


class Layout:
    """For stacks of vectors with these shapes. Each vector is padded with zeros to whole rows."""

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self._shapes = shapes
        depths, sizes = np.array(shapes).T
        rows = -(-sizes // _ROW)
        self._rows, self._stack_starts = np.repeat(rows, depths), np.cumsum(rows * depths)[:-1]
        self._owners = np.repeat(np.arange(len(self._rows)), self._rows)
        self.shape = len(self._owners), _ROW

    def pack(self, stacks: Sequence[jax.Array]) -> jax.Array:
        padded = (jnp.pad(stack, ((0, 0), (0, -stack.shape[1] % _ROW))) for stack in stacks)
        return jnp.concatenate([stack.reshape(-1, _ROW) for stack in padded])

    def unpack(self, packed: jax.Array) -> list[jax.Array]:
        parts = zip(jnp.split(packed, self._stack_starts), self._shapes, strict=True)
        return [rows.reshape(depth, -1)[:, :size] for rows, (depth, size) in parts]

    def spread(self, numbers: jax.Array) -> jax.Array:
        """Each layer's number, ready to multiply its vector."""
        return numbers[..., self._owners, None]

    def _by_layer(self, numbers: jax.Array) -> jax.Array:
        """One number a row, as a padded table with a line for each layer. A scatter would need no
        table, but its sums would differ from run to run on a GPU."""
        firsts, places = np.cumsum(self._rows) - self._rows, jnp.arange(self._rows.max())[None]
        table = numbers.at[firsts[:, None] + places].get(mode="clip")
        return jnp.where(places < self._rows[:, None], table, 0)

    def inner(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return self._by_layer(jnp.sum(x * y, axis=1)).sum(axis=1)

    def unit_scales(self, x: jax.Array) -> jax.Array:
        return jax.vmap(scaling.unit_scale)(self._by_layer(jnp.max(jnp.abs(x), axis=1)))

    def normalize(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As `scaling.normalize`, for each vector."""
        lengths = jnp.sqrt(self.inner(x, x))
        return x * self.spread(1 / jnp.where(lengths == 0, 1, lengths)), lengths
