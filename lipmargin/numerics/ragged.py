"""One vector for each layer, of any lengths, packed into one array.

Arithmetic on all of them then takes a few kernels in all, and not a few for each operator. Those
kernels are what takes time to compile, and on a GPU to launch.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lipmargin.numerics import scaling

_ROW_LENGTH = 256


class Packing:
    """Where each layer's vector lies in a packed array, and arithmetic on all the vectors at once.

    Each vector is padded with zeros to whole rows, so that every row belongs to one layer.

    Args:
        shapes: For each stack, its number of layers and the length of their vectors.

    Attributes:
        shape: The shape of a packed array.

    >>> packing = Packing([(1, 2), (2, 300)])
    >>> packed = packing.pack([jnp.array([[3.0, 4.0]]), jnp.ones((2, 300))])
    >>> packing.inner(packed, packed).tolist()
    [25.0, 300.0, 300.0]
    """

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        depths, lengths = np.array(shapes).T
        rows = -(-lengths // _ROW_LENGTH)
        self._shapes = shapes
        self._stack_starts = np.cumsum(rows * depths)[:-1]
        self._rows_of_layer = np.repeat(rows, depths)
        self._layer_of_row = np.repeat(np.arange(depths.sum()), self._rows_of_layer)
        self.shape = len(self._layer_of_row), _ROW_LENGTH

    def pack(self, stacks: Sequence[jax.Array]) -> jax.Array:
        """The packed array for stacks of vectors, each of shape `(layers, length)`."""
        padded = (jnp.pad(stack, ((0, 0), (0, -stack.shape[1] % _ROW_LENGTH))) for stack in stacks)
        return jnp.concatenate([stack.reshape(-1, _ROW_LENGTH) for stack in padded])

    def unpack(self, packed: jax.Array) -> list[jax.Array]:
        """Undoes `pack`."""
        parts = zip(jnp.split(packed, self._stack_starts), self._shapes, strict=True)
        return [rows.reshape(depth, -1)[:, :length] for rows, (depth, length) in parts]

    def spread(self, numbers: jax.Array) -> jax.Array:
        """From one number for each layer, `(..., layers)`, to factors for a packed array."""
        return numbers[..., self._layer_of_row, None]

    def inner(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """The inner product of each layer's two vectors, of shape `(layers,)`."""
        return self._by_layer(jnp.sum(x * y, axis=1)).sum(axis=1)

    def unit_scales(self, x: jax.Array) -> jax.Array:
        """`scaling.unit_scale` of each layer's vector, of shape `(layers,)`."""
        return jax.vmap(scaling.unit_scale)(self._by_layer(jnp.max(jnp.abs(x), axis=1)))

    def normalize(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`scaling.normalize` of each layer's vector: the packed directions, and the lengths."""
        lengths = jnp.sqrt(self.inner(x, x))
        return x * self.spread(1 / jnp.where(lengths == 0, 1, lengths)), lengths

    def _by_layer(self, numbers: jax.Array) -> jax.Array:
        """From one number for each row to a table with a line for each layer, padded with zeros.

        A scatter would need no table, but on a GPU its sums would differ from run to run.
        """
        counts = self._rows_of_layer
        first_rows, places = np.cumsum(counts) - counts, jnp.arange(counts.max())[None]
        table = numbers.at[first_rows[:, None] + places].get(mode="clip")
        return jnp.where(places < counts[:, None], table, 0)
