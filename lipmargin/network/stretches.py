"""Gives a linear stretch of a model the norm of the whole, and not a product of its pieces.

A stretch is all the linear operations without trained weights that lead from one value to another.
Its norm comes from the first of these that applies:

1. If its pieces' gains multiply to its norm, each piece stays a step of its own.
2. If it only moves entries, its norm is the root of the most copies that it makes of one.
3. Otherwise it is a frozen layer, and is measured as trained layers are.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from lipmargin.network import steps
from lipmargin.network.model import Model
from lipmargin.network.steps import FrozenLayer, Step
from lipmargin.operators.function import LinearFunction
from lipmargin.tracing import host
from lipmargin.tracing.program import Op, Program, Value, excerpt, operands_of
from lipmargin.tracing.records import Linearity


class _Pieces(NamedTuple):
    """A stretch so far, while the product of its pieces' gains is still its norm."""

    has_grown: bool = False
    has_shrunk: bool = False
    is_uniform: bool = True

    def then(self, op: Op, before: Value, after: Value) -> "_Pieces | None":
        """Pieces that scale all that they keep alike may shrink a value, and then grow it.

        Any other piece must be the only one that does more than rearrange and rescale.
        """
        rule, grows, shrinks = op.record.rule, after.size > before.size, after.size < before.size
        if op.name == "mul":
            is_uniform = any(value.fill is not None for value in op.inputs)
        elif rule is None:
            return None
        else:
            is_uniform = rule.is_uniform
        if not is_uniform:
            broadcasts = grows and op.record.is_elementwise
            return _Pieces(grows, shrinks, False) if self == _Pieces() and not broadcasts else None
        if (shrinks and self.has_grown) or ((grows or shrinks) and not self.is_uniform):
            return None
        return _Pieces(self.has_grown or grows, self.has_shrunk or shrinks, self.is_uniform)


@functools.lru_cache(256)
def _most_copies(program: Program) -> int | None:
    """How often a program that only moves entries copies one of them, at most."""
    numbered = host.positions(program.ops, program.inputs)
    if numbered is None:
        return None
    entries = np.concatenate([numbered[output].ravel() for output in program.outputs])
    return int(np.bincount(entries)[1:].max(initial=0))


def is_linear(model: Model, op: Op) -> bool:
    """Whether an operation is linear in its moving operands, and has no trained weight."""
    fixed = {place: x for place, x in enumerate(op.inputs) if x not in model.moving}
    if op.record.linearity is Linearity.EACH:
        has_form = len(fixed) == 1
    else:
        settings = set(op.record.settings)
        adds_nothing = all(x.fill == 0 for place, x in fixed.items() if place not in settings)
        is_joint = op.record.linearity is Linearity.JOINT
        has_form = is_joint and adds_nothing and settings <= fixed.keys()
    numbers = [x for x in (*op.inputs, *op.outputs) if x in model.moving]
    weights = [x for x in fixed.values() if x in model.learned and (x.is_real or x.is_complex)]
    is_inexact = all(x.is_real or x.is_complex for x in numbers)
    return has_form and is_inexact and not weights and model.data.isdisjoint(fixed.values())


class Stretches:
    """The linear stretches of a model.

    Args:
        model: The model.
        layer_outputs: The values that trained layers give. A stretch does not reach back past one.
    """

    def __init__(self, model: Model, layer_outputs: Collection[Value]) -> None:
        self._model = model
        # The continuous inputs are one vector, so a stretch may start from several of them.
        inputs = model.continuous_inputs
        self._origin = dict.fromkeys(inputs, inputs[0]) if inputs else {}
        self._pieces: dict[Value, _Pieces | None] = {}
        for op in model.program.ops:
            inputs = [value for value in op.inputs if value in model.moving]
            if self._have_one_origin(inputs) and is_linear(model, op):
                so_far = self._pieces.get(inputs[0], _Pieces()) if len(inputs) == 1 else None
                for output in (x for x in op.outputs if x not in layer_outputs):
                    self._origin[output] = self._origin.get(inputs[0], inputs[0])
                    self._pieces[output] = so_far and so_far.then(op, inputs[0], output)

    def _have_one_origin(self, values: Sequence[Value]) -> bool:
        return len({self._origin.get(value, value) for value in values}) == 1

    def _whole(self, op: Op, ops: list[Op], starts: list[Value], ends: Sequence[Value]) -> Step:
        """The step of these linear operations, from all the starts together to all the ends."""
        model = self._model
        constants = [value for value in operands_of(ops) if value not in model.moving]
        program, captured = excerpt([*model.program.leading_to(constants), *ops], starts, ends)
        # One continuous input stands for all, since their joint move is what a bound starts from.
        joint = set(starts) <= set(model.continuous_inputs)
        inputs = tuple(starts[:1] if joint else starts)
        if (copies := _most_copies(program)) is not None:
            return Step(op, inputs, (math.sqrt(copies),) * len(inputs), (1.0,) * len(inputs), True)
        entry_gain = math.sqrt(sum(value.size for value in starts) / model.batch_size)
        return Step(
            op,
            inputs,
            gains=(1.0,) * len(inputs),
            entry_gains=(entry_gain,) * len(inputs),
            squares=True,
            layer=FrozenLayer(LinearFunction(program), tuple(captured)),
            settings=tuple(captured),
        )

    def _from_origin(self, op: Op, ends: Sequence[Value]) -> Step:
        ops = self._model.program.leading_to(ends, lambda value: value not in self._pieces)
        read = dict.fromkeys((*operands_of(ops), *ends))
        starts = [x for x in read if x in self._model.moving and x not in self._pieces]
        return self._whole(op, ops, starts, ends)

    def step(self, op: Op, output: Value) -> Step:
        """The step that ends in this output, which no trained layer gives."""
        step = steps.of_operation(self._model, op, output)
        if output in self._pieces and self._pieces[output] is None:
            # A last piece that only rearranges or rescales loses nothing as a step of its own.
            is_apart = (
                len(step.inputs) == 1 and _Pieces().then(op, *step.inputs, output) == _Pieces()
            )
            return step if is_apart else self._from_origin(op, [output])
        if step.obstacle and is_linear(self._model, op):
            return self._whole(op, [op], list(dict.fromkeys(step.inputs)), [output])
        is_joint = step.squares and len(step.inputs) > 1 and len(set(step.gains)) == 1
        is_real = all(value.is_real for value in step.inputs)
        if not (is_joint and is_real and self._have_one_origin(step.inputs)):
            return step
        # It acts on its inputs as on one vector, which a stretch gives from their common origin.
        stretch = self._from_origin(op, step.inputs)
        return dataclasses.replace(
            step,
            inputs=stretch.inputs,
            gains=(step.gains[0] * stretch.gains[0],),
            entry_gains=(step.entry_gains[0] * stretch.entry_gains[0],),
            layer=stretch.layer,
            settings=(*step.settings, *stretch.settings),
        )
