"""How training examples reach the devices: all at once if they fit, or batch by batch."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from lipmargin.training import devices

RESIDENT_SHARE = 0.25  # Of a device's memory; larger training sets are streamed.
_PREFETCHED = 2


class Resident(NamedTuple):
    """The whole training set and one epoch's order. The step picks its own batch."""

    x: jax.Array
    y: jax.Array
    order: jax.Array

    def batch(self, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The examples at these places in the epoch's order."""
        chosen = self.order[indices]
        return self.x[chosen], self.y[chosen]


class Streamed(NamedTuple):
    """One batch, padded so that it divides among the devices."""

    x: jax.Array
    y: jax.Array

    def batch(self, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The examples at these places in the epoch's order, which are the ones it holds."""
        return self.x[: len(indices)], self.y[: len(indices)]


Source = Resident | Streamed


class Batching(NamedTuple):
    """How `n` examples are cut into batches. The last is filled up from the first, and masked."""

    n: int
    batch_size: int

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches, the short last one included."""
        return -(-self.n // self.batch_size)

    def places(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A step's places in its epoch's order, and which of them count."""
        places = step % self.steps_per_epoch * self.batch_size + jnp.arange(self.batch_size)
        return places % self.n, places < self.n


def epoch_order(n: int, seed: int, epoch: int) -> np.ndarray:
    """The order of `n` examples in an epoch. `RandomState` gives the same in every NumPy."""
    return np.random.RandomState([seed, epoch]).permutation(n).astype(np.int32)


def place_inputs(x: np.ndarray, mesh: Mesh) -> jax.Array | None:
    """The inputs on every device, or None if they are too large for that."""
    fits = x.nbytes <= RESIDENT_SHARE * devices.memory_per_device(mesh)
    return devices.replicate(x, mesh) if all(devices.gather(fits)) else None


class Feed:
    """One run's batches. `placed` is what `place_inputs` gave for `x`."""

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        placed: jax.Array | None,
        batching: Batching,
        seed: int,
        mesh: Mesh,
    ) -> None:
        self._x, self._y, self._batching, self._seed, self._mesh = x, y, batching, seed, mesh
        self._placed = None if placed is None else (placed, devices.replicate(y, mesh))
        self._epoch = -1

    def sources(self, step: int, count: int) -> Iterator[tuple[Source, int]]:
        """Sources for `count` steps of one epoch, each with the number of steps that it serves."""
        epoch, first = divmod(step, self._batching.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, epoch_order(self._batching.n, self._seed, epoch)
            if self._placed:
                self._resident = Resident(*self._placed, devices.replicate(self._order, self._mesh))
        if self._placed:
            yield self._resident, count
            return
        with ThreadPoolExecutor(1) as pool:
            ahead: deque[Future[Streamed]] = deque()
            for index in range(first, first + count):
                ahead.append(pool.submit(self._send, index))
                if len(ahead) > _PREFETCHED:
                    yield ahead.popleft().result(), 1
            yield from ((batch.result(), 1) for batch in ahead)

    def _send(self, index: int) -> Streamed:
        """Each process reads and sends only its own devices' share."""
        n, batch_size = self._batching
        padded = batch_size + -batch_size % self._mesh.size
        chosen = self._order[(index * batch_size + np.arange(padded)) % n]

        def send(array: np.ndarray) -> jax.Array:
            shape, sharding = (padded, *array.shape[1:]), devices.by_example(self._mesh)
            return jax.make_array_from_callback(
                shape, sharding, lambda at: array[chosen[cast(tuple, at)[0]]]
            )

        return Streamed(send(self._x), send(self._y))
