"""A user's model as the real-valued function that its program denotes."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from lipmargin.network.batch import Place
from lipmargin.network.roles import Roles
from lipmargin.network.weights import Weights
from lipmargin.tracing import contents, replay
from lipmargin.tracing.program import Program, Value
from lipmargin.tracing.replay import Evaluation


@dataclasses.dataclass(frozen=True)
class Model(Roles):
    """A model, with its composites as single operations and without a final softmax.

    Models compare by their traced programs, so what is compiled for one serves an equal one.

    Attributes:
        traced: The program as it was traced.
        scopes: The module paths of its operations on closed-over arrays, which name such layers.
        setting_bits: The bits of the Python numbers in `params`.
        traced_logits: The logits in `traced`, perhaps in another shape.
        final: The name of the softmax, log-softmax or sigmoid that was cut off, if one was.
        places: Where the examples lie in each value that is sure to keep them apart.
    """

    traced: Program
    scopes: tuple[str, ...]
    setting_bits: int
    traced_logits: Value = dataclasses.field(compare=False)
    final: str | None = dataclasses.field(compare=False)
    places: Mapping[Value, Place] = dataclasses.field(compare=False)

    @property
    def keeps_examples_apart(self) -> bool:
        """Whether each example's logits are sure to depend on that example alone."""
        return self.output in self.places or self.output not in self.data

    @functools.cached_property
    def is_half_precision(self) -> bool:
        """Whether the model rounds anything to fewer bits than float32 has."""
        return any(
            op.name == "reduce_precision" or any(replay.is_narrow(x.dtype) for x in op.outputs)
            for op in self.traced.ops
        )

    @functools.cached_property
    def numbers(self) -> tuple[Value, ...]:
        """The numbers in the model's code. Any of them might have been fitted."""
        return tuple(contents.numbers(self.program, self.traced))

    @functools.cached_property
    def hidden_bits(self) -> float:
        """The bits of the arrays inside its loops and branches. Infinite if it calls other code."""
        return contents.hidden_bits(self.traced)

    @property
    def number_bits(self) -> int:
        """What it takes to write down the `numbers`: each distinct one, and an index for each."""
        distinct = {repr(x.fill): max(32, 8 * x.dtype.itemsize) for x in self.numbers}
        if not distinct:
            return 0
        count, index = (math.ceil(math.log2(len(x))) for x in (self.numbers, distinct))
        return count + sum(distinct.values()) + index * len(self.numbers)

    @property
    def closes_over_numbers(self) -> bool:
        """Whether anything outside `params` could change the model's weights."""
        return bool(self.program.captured or self.numbers or self.hidden_bits)

    def to_logits(self, outputs: jax.Array) -> jax.Array:
        """Logits with the model's margins, from what its `apply_fn` returned."""
        if self.final in (None, "log_softmax"):
            return outputs
        outputs = jnp.asarray(outputs, jnp.float32)
        if self.final == "softmax":
            return jnp.log(jnp.maximum(outputs, jnp.finfo(jnp.float32).tiny))
        limits = jnp.finfo(jnp.float32)
        return jax.scipy.special.logit(jnp.clip(outputs, limits.tiny, 1 - limits.epsneg))

    def _given(self, weights: Weights, leaves: Sequence[jax.Array]) -> dict[Value, jax.Array]:
        arrays = (*weights.captured, *weights.params, *leaves)
        return dict(zip((*self.traced.captured, *self.traced.inputs), arrays, strict=False))

    def evaluation(
        self, weights: Weights, leaves: Sequence[jax.Array] = (), shifts: Sequence[jax.Array] = ()
    ) -> Evaluation:
        """The program's values, in float32 or wider and at the highest precision.

        Args:
            weights: The model's arrays.
            leaves: The arrays of one batch of `batch_size`, or of many along a further leading
                axis. Constants do not need them.
            shifts: If given, an array for each of the `sources`, of its shape, to add to it.
        """
        given, binder = self._given(weights, leaves), replay.for_many_batches(replay.bind_precisely)
        unmoved = Evaluation(self.program, given, binder)
        for source, shift in zip(self.sources, shifts, strict=False):
            given[source] = unmoved[source].astype(shift.dtype) + shift
        return Evaluation(self.program, given, binder)

    def compact(self, values: Evaluation, constant: Value) -> jax.Array:
        """A constant in float32, with size 1 along the axes where it is only repeated."""
        varying = self.varying_axes(constant)
        index = tuple(slice(None if axis in varying else 1) for axis in range(len(constant.shape)))
        array = values[constant][index]
        return (jnp.abs(array) if constant.is_complex else array).astype(jnp.float32)

    def values(
        self,
        weights: Weights,
        leaves: Sequence[jax.Array],
        wanted: Sequence[Value],
        shifts: Sequence[jax.Array] = (),
        *,
        as_run: bool = False,
    ) -> list[jax.Array]:
        """Values of the model, for any multiple of `batch_size` examples.

        A model that may mix its examples gets a batch of copies of each, so that its logits are a
        function of one example all the same.

        Args:
            weights: The model's arrays.
            leaves: The arrays of the batch, each with n examples.
            wanted: Values that depend on the batch.
            shifts: If given, an `(n, entries)` array for each of the `sources`, to add to it.
            as_run: Whether to compute with the model's own dtypes and precision. The wanted values
                are then those of `traced`.

        Returns:
            An `(n, entries)` array for each wanted value. Where it is not known which entries are
            an example's, a row has those of all its copies.
        """
        size, copies = self.batch_size, not self.keeps_examples_apart

        def grouped(array: jax.Array) -> jax.Array:
            if copies:
                return jnp.broadcast_to(array[:, None], (len(array), size, *array.shape[1:]))
            return jnp.reshape(array, (-1, size, *array.shape[1:]))

        def rows(value: Value, array: jax.Array) -> jax.Array:
            if value in self.places or value in (self.output, self.traced_logits):
                return self.places.get(value, Place()).rows(array, size)[: 1 if copies else size]
            return array.reshape(1, -1)

        def shaped(source: Value, shift: jax.Array) -> jax.Array:
            place = self.places.get(source, Place())
            return jax.vmap(lambda rows: place.from_rows(rows, source.shape))(grouped(shift))

        def computed(batches: tuple[list[jax.Array], list[jax.Array]]) -> list[jax.Array]:
            """The wanted values for one batch, or for many along a leading axis."""
            if as_run:
                binder = replay.for_many_batches(replay.bind)
                values = Evaluation(self.traced, self._given(weights, batches[0]), binder)
            else:
                values = self.evaluation(weights, *batches)
            return [values[value] for value in wanted]

        def of_each_batch(value: Value, array: jax.Array) -> jax.Array:
            if array.ndim == len(value.shape):  # It does not depend on the batch.
                array = jnp.broadcast_to(array, (len(batches[0][0]), *value.shape))
            return jax.vmap(functools.partial(rows, value))(array)

        batches = list(map(grouped, leaves)), list(map(shaped, self.sources, shifts))
        # Code outside JAX may not take `vmap`.
        arrays = (
            jax.lax.map(computed, batches) if self.hidden_bits == math.inf else computed(batches)
        )
        results = map(of_each_batch, wanted, arrays)
        return [result.reshape(len(leaves[0]), -1) for result in results]

    def logits(
        self,
        weights: Weights,
        leaves: Sequence[jax.Array],
        shifts: Sequence[jax.Array] = (),
        *,
        as_run: bool = False,
    ) -> jax.Array:
        """The logits of a batch, in float32 or wider. The arguments are those of `values`."""
        wanted = self.traced_logits if as_run else self.output
        (rows,) = self.values(weights, leaves, [wanted], shifts, as_run=as_run)
        return rows.reshape(-1, *self.output.shape[1:]).astype(replay.widened(rows.dtype))
