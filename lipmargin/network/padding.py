"""Reads circular, reflect and edge padding, which reach a jaxpr as slices and concatenations."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from lipmargin.network.axes import after_reshape, only_reshapes
from lipmargin.network.model import Model
from lipmargin.tracing.program import Op, Value


class View(NamedTuple):
    """A value as the entries of `source` at `picks[i]` along `axes[i]`, with -1 for a zero."""

    source: Value
    axes: tuple[int, ...]
    picks: tuple[np.ndarray, ...]
    route: tuple = ()
    """The transposes and reshapes on the way, which decide the order of the other axes."""


def _rearranged(op: Op, axis: int, picks: np.ndarray) -> np.ndarray:
    if op.name == "slice":
        step = op["strides"][axis] if op["strides"] else 1
        return picks[op["start_indices"][axis] : op["limit_indices"][axis] : step]
    if op.name == "rev":
        return picks[::-1] if axis in op["dimensions"] else picks
    if op.name == "tile":
        return np.tile(picks, op["reps"][axis])
    if op.name == "pad":
        return np.pad(picks, op["padding_config"][axis][:2], constant_values=-1)
    return np.repeat(picks, op.outputs[0].shape[axis] // len(picks))


def _repeated(model: Model, op: Op) -> Value | None:
    """The operand of a `jnp.repeat`, which is a broadcast and then a reshape."""
    spread = model.program.producer.get(op.inputs[0])
    if op.name != "reshape" or spread is None or spread.name != "broadcast_in_dim":
        return None
    source, kept, shape = spread.inputs[0], spread["broadcast_dimensions"], op.inputs[0].shape
    if (
        list(kept) != sorted(kept)
        or kept[:1] != (0,)
        or source.shape != tuple(shape[a] for a in kept)
    ):
        return None
    merged = tuple(np.multiply.reduceat(shape, kept))
    return source if only_reshapes(op) and op.outputs[0].shape == merged else None


def _touched(op: Op, operand: Value) -> set[int] | None:
    """The axes that the operation rearranges, or None if it does more than pick entries."""
    if op.name == "rev":
        return set(op["dimensions"])
    if op.name == "pad":
        config = np.array(op["padding_config"])
        plain = op.inputs[1].fill == 0 and config.min() >= 0 and not config[:, 2].any()
        return set(np.flatnonzero(config.any(axis=1))) if plain else None
    shape = op.outputs[0].shape
    if len(shape) != len(operand.shape):
        return None
    return {axis for axis, size in enumerate(shape) if size != operand.shape[axis]}


def _joined(model: Model, op: Op, axes: tuple[int, ...]) -> View | None:
    if op["dimension"] not in axes or not model.data.issuperset(op.inputs):
        return None
    along = axes.index(op["dimension"])
    first, *others = parts = [view(model, value, axes) for value in op.inputs]
    for part in others:
        across = (i for i in range(len(axes)) if i != along)
        alike = (part.source, part.axes, part.route) == (first.source, first.axes, first.route)
        if not (alike and all(np.array_equal(part.picks[i], first.picks[i]) for i in across)):
            return None
    joined = np.concatenate([part.picks[along] for part in parts])
    return first._replace(picks=(*first.picks[:along], joined, *first.picks[along + 1 :]))


def _through(model: Model, op: Op, axes: tuple[int, ...]) -> View | None:
    operand = _repeated(model, op)
    if op.name == "concatenate":
        return _joined(model, op, axes)
    if operand is not None or op.name in ("slice", "rev", "tile", "pad"):
        operand = operand or op.inputs[0]
        touched = _touched(op, operand)
        if touched is None or not touched <= set(axes) or operand not in model.data:
            return None
        inner = view(model, operand, axes)
        picks = (_rearranged(op, *pair) for pair in zip(axes, inner.picks, strict=True))
        return inner._replace(picks=tuple(picks))
    moved: tuple[int, ...] | None
    if op.name == "transpose":
        moved = tuple(op["permutation"][axis] for axis in axes)
    elif op.name == "convert_element_type":
        moved = axes if jnp.issubdtype(op.outputs[0].dtype, jnp.floating) else None
    else:
        moved = after_reshape(op.outputs[0], op.inputs[0], axes) if only_reshapes(op) else None
    if moved is None:
        return None
    inner = view(model, op.inputs[0], moved)
    return inner._replace(route=(*inner.route, op.settings))


def view(model: Model, value: Value, axes: tuple[int, ...]) -> View:
    """Follows a value back through all that only picks entries along these spatial axes."""
    op = model.program.producer.get(value)
    found = None if op is None else _through(model, op, axes)
    return found or View(value, axes, tuple(np.arange(value.shape[axis]) for axis in axes))
