"""What each value of a model's program depends on.

- A *constant* does not depend on the batch. It may be *learned*, *captured*, both or neither.
- A *moving* value depends on the *sources*: the inputs in which distances are measured.
- A *held* value depends on the batch, but only on inputs that are held fixed, such as token ids,
  lengths and masks.
"""

import dataclasses
import functools

import jax.numpy as jnp

from lipmargin.tracing import axes
from lipmargin.tracing.program import Op, Program, Value
from lipmargin.tracing.records import Linearity


@dataclasses.dataclass(frozen=True, eq=False)
class Roles:
    """The roles of a program's values.

    Attributes:
        program: A program from the arrays in `params`, and then those of a batch, to the logits.
        paths: The names of the arrays in `params`.
    """

    program: Program = dataclasses.field(compare=False)
    paths: tuple[str, ...]

    @property
    def params(self) -> tuple[Value, ...]:
        """The arrays in `params`."""
        return self.program.inputs[: len(self.paths)]

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The arrays of a batch."""
        return self.program.inputs[len(self.paths) :]

    @property
    def output(self) -> Value:
        """The logits."""
        return self.program.outputs[0]

    @property
    def batch_size(self) -> int:
        """The number of examples in the batch that was traced."""
        return self.inputs[0].shape[0]

    @functools.cached_property
    def data(self) -> set[Value]:
        """The values that depend on the batch: the moving ones and the held ones."""
        return self.program.downstream(self.inputs)

    @functools.cached_property
    def learned(self) -> set[Value]:
        """The constants that depend on `params`."""
        return self.program.downstream(self.params) - self.data

    @functools.cached_property
    def captured(self) -> set[Value]:
        """The constants that depend on closed-over arrays."""
        return self.program.downstream(self.program.captured) - self.data

    def is_weight(self, value: Value) -> bool:
        """Whether this is a constant that may have been trained."""
        return value in self.learned or value in self.captured

    @functools.cached_property
    def early_activations(self) -> set[Value]:
        """The constants that a layer computed, such as an RNN's state before its first input."""
        products = (op for op in self.program.ops if op.record.linearity is Linearity.EACH)
        results = (op.outputs[0] for op in products if not op.record.is_elementwise)
        return self.program.downstream(results) - self.data

    def table_of(self, op: Op) -> Value | None:
        """If the operation looks up rows of weights by the batch's token ids, their table."""
        if op.name == "gather":
            (table, ids), layout = op.inputs, op["dimension_numbers"]
            takes_rows = (
                layout.start_index_map == layout.collapsed_slice_dims == (0,)
                and tuple(op["slice_sizes"][1:]) == table.shape[1:]
                and op.record.linearity is Linearity.JOINT
            )
        elif op.name == "dot_general":
            ids, table = op.inputs
            takes_rows = self._is_one_hot(ids) and op["dimension_numbers"] == (
                ((len(ids.shape) - 1,), (0,)),
                ((), ()),
            )
        else:
            return None
        is_table = table.is_real and table.size and self.is_weight(table)
        return table if takes_rows and is_table and ids in self.data else None

    def _is_one_hot(self, value: Value) -> bool:
        """Whether it is `ids[..., None] == arange(classes)`, in any type."""
        while (op := self.program.producer.get(value)) and op.name == "convert_element_type":
            value = op.inputs[0]
        if not (op and op.name == "eq" and op.inputs[0].shape[-1:] == (1,)):
            return False
        counter = self.program.producer.get(op.inputs[1])
        return bool(
            counter and counter.name == "iota" and counter["dimension"] == len(value.shape) - 1
        )

    def _becomes_real(self, value: Value) -> bool:
        """Whether an array of whole numbers is converted as it is, like 8-bit pixels."""
        moved = (op for op in self.program.consumers[value] if op.record.only_moves)
        return value.is_real or any(self._becomes_real(x) for op in moved for x in op.outputs)

    @functools.cached_property
    def continuous_inputs(self) -> list[Value]:
        """The arrays of a batch in which distances are measured.

        They are those of a floating type, and the integers that the model reads as real numbers.
        Beside other inputs, masks and single integers such as lengths are held fixed.
        """
        used = [value for value in self.inputs if self._becomes_real(value)]
        if len(self.inputs) == 1:
            return used
        return [x for x in used if x.is_real or (x.dtype != jnp.bool and len(x.shape) > 1)]

    @functools.cached_property
    def embeddings(self) -> list[Op]:
        """The lookups of rows of weights by held ids."""
        moving, lookups = set(self.continuous_inputs), []
        for op in self.program.ops:
            if not moving.isdisjoint(op.inputs):
                moving.update(op.outputs)
            elif self.table_of(op) is not None:
                moving.update(op.outputs)
                lookups.append(op)
        return lookups

    @property
    def sources(self) -> list[Value]:
        """The values in which distances are measured: continuous inputs, then embedded tokens."""
        return [*self.continuous_inputs, *(op.outputs[0] for op in self.embeddings)]

    @functools.cached_property
    def moving(self) -> set[Value]:
        """The values that depend on the sources."""
        return self.program.downstream(self.sources)

    def is_held(self, value: Value) -> bool:
        """Whether a value depends on the batch, but not on the sources."""
        return value in self.data and value not in self.moving

    @functools.cached_property
    def _varying(self) -> dict[Value, set[int]]:
        varying: dict[Value, set[int]] = {}
        known = functools.partial(_varying_axes, varying)
        for op in self.program.ops:
            if op.outputs[0] not in self.data:
                varying |= {x: axes.varying_after(op, x, known) for x in op.outputs}
        return varying

    def varying_axes(self, constant: Value) -> set[int]:
        """The axes along which a constant is not merely repeated, whatever the weights."""
        return _varying_axes(self._varying, constant)

    def arrays_behind(self, *values: Value) -> list[Value]:
        """The arrays, in `params` or closed over, that constants or held values come from."""
        read = (x for op in self.program.leading_to(values) for x in op.inputs)
        return [x for x in dict.fromkeys((*values, *read)) if x in self.array_names]

    @functools.cached_property
    def array_names(self) -> dict[Value, str]:
        """The path of each array in `params`, and a description of each closed-over one."""
        closed_over = enumerate(self.program.captured, 1)
        return dict(zip(self.params, self.paths, strict=True)) | {
            value: f"closed-over array {i} {list(value.shape)}" for i, value in closed_over
        }

    def name_of(self, constant: Value, default: str) -> str:
        """The paths of all the arrays in `params` that a constant comes from, as in `cell/a+b`."""
        own = (x for x in self.arrays_behind(constant) if x in self.learned)
        paths = list(dict.fromkeys(self.array_names[x] for x in own))
        if not paths:
            return default
        shared = paths[0]
        while shared and not all(path.startswith(shared + "/") for path in paths):
            shared = shared.rpartition("/")[0]
        prefix = shared and shared + "/"
        return prefix + "+".join(path.removeprefix(prefix) for path in paths)


def _varying_axes(varying: dict[Value, set[int]], value: Value) -> set[int]:
    return set() if value.fill is not None else varying.get(value, axes.long_axes(value))
