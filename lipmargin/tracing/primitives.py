"""One `Record` for each JAX primitive: its axes, its gain and its size.

To teach lipmargin a primitive, add an entry to `RECORDS`. A linear primitive needs no rule, since
it can be measured.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from lipmargin.numerics import scaling
from lipmargin.tracing import axes
from lipmargin.tracing.records import Linearity, Record, Rule, with_slopes

if TYPE_CHECKING:
    from lipmargin.tracing.program import Op

_LONGEST_EXACT_POOLING = 512
_ISOMETRY = Rule(is_uniform=True)
_JOIN = Rule(squares=True, is_uniform=True)


def _elementwise(
    function: Callable[..., Any] | None = None,
    rule: Rule | None = None,
    linearity: Linearity = Linearity.NONE,
    settings: range = range(0),
) -> Record:
    numpy = None if function is None else lambda op, *arrays: [function(*arrays)]
    return Record(axes.unchanged, rule, linearity, settings, is_elementwise=True, numpy=numpy)


def _moving(
    follow: Callable[[Op, int, int], int | None],
    function: Callable[..., Any],
    rule: Rule = _ISOMETRY,
) -> Record:
    """For an operation that only moves entries, where `function(op, *arrays)` does so in NumPy."""

    def numpy(op: Op, *arrays: np.ndarray) -> list[np.ndarray]:
        moved = function(op, *arrays)
        return moved if isinstance(moved, list) else [moved]

    return Record(follow, rule, Linearity.JOINT, only_moves=True, numpy=numpy)


_RESHAPE = _moving(axes.of_reshape, lambda op, x: x.reshape(op.outputs[0].shape))._replace(
    only_reshapes=True
)

_CAST = _RESHAPE._replace(axes=axes.unchanged, is_elementwise=True)
_REAL_PART = _elementwise(np.real, Rule(), Linearity.JOINT)


def _convert(op: Op) -> Record:
    """Changes of precision count as the identity. Rounding to whole numbers has no rule."""
    (before,), (after,) = op.inputs, op.outputs
    if before.is_complex and not after.is_complex:
        return _REAL_PART if after.is_real else _elementwise()
    if after.is_real or after.is_complex:
        return _CAST
    return _elementwise(lambda x: x.astype(after.dtype))


def _repeating(op: Op) -> Rule:
    copies = op.outputs[0].size / max(op.inputs[0].size, 1)
    return Rule(math.sqrt(copies), entry_gain=1.0, is_uniform=True)


def _broadcast(op: Op) -> Record:
    places = list(op["broadcast_dimensions"])

    def numpy(op: Op, x: np.ndarray) -> np.ndarray:
        shape = op.outputs[0].shape
        new_axes = [axis for axis in range(len(shape)) if axis not in places]
        return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(places)), new_axes), shape)

    record = _moving(lambda op, _, axis: places[axis], numpy, _repeating(op))
    keeps_order = op.inputs[0].size == op.outputs[0].size and places == sorted(places)
    return record._replace(only_reshapes=keeps_order)


def _slice(op: Op, x: np.ndarray) -> np.ndarray:
    steps = op["strides"] or [1] * x.ndim
    return x[tuple(map(slice, op["start_indices"], op["limit_indices"], steps))]


def _pad(op: Op, x: np.ndarray, padding: np.ndarray) -> np.ndarray:
    padded = np.full(op.outputs[0].shape, padding, x.dtype)
    sources, targets = [], []
    for size, total, config in zip(x.shape, padded.shape, op["padding_config"], strict=True):
        places = config[0] + (config[2] + 1) * np.arange(size)
        sources.append(np.flatnonzero((places >= 0) & (places < total)))
        targets.append(places[sources[-1]])
    padded[np.ix_(*targets)] = x[np.ix_(*sources)]
    return padded


def _padded_axes(op: Op) -> list[int]:
    return [axis for axis, config in enumerate(op["padding_config"]) if any(config)]


def _pad_record(op: Op) -> Record:
    record = _moving(axes.mixing(_padded_axes), _pad, _JOIN)
    # The padding is copied many times over, which the rule allows for only if it is a constant.
    return record if op.inputs[1].fill is not None else record._replace(rule=None)


def _divide(op: Op) -> Record:
    if divisor := op.inputs[1].fill:
        rule = Rule(1 / abs(divisor), is_uniform=True)
    else:
        rule = Rule(lambda divisors: scaling.peak(1 / divisors).real.astype(jnp.float32))
    is_exact = op.outputs[0].is_real or op.outputs[0].is_complex
    return _elementwise(np.divide if is_exact else None, rule, Linearity.JOINT, range(1, 2))


def _clamp(op: Op) -> Record:
    low, _, high = (value.fill for value in op.inputs)
    limit = math.inf if low is None or high is None else max(abs(low), abs(high))
    return _elementwise(rule=Rule(squares=True, slopes=(0, 1), max_entry=limit))


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.choose(which.astype(int), cases, mode="clip")


_REDUCING = axes.removing(lambda op: op["axes"])


def _sum(op: Op) -> Record:
    terms = op.inputs[0].size / max(op.outputs[0].size, 1)
    rule = Rule(math.sqrt(terms), entry_gain=terms, is_uniform=True)
    return Record(_REDUCING, rule, Linearity.JOINT, numpy=lambda op, x: [x.sum(op["axes"])])


@functools.lru_cache(1024)
def _windows_along(
    size: int, taps: int, stride: int, dilation: int, padding: tuple[int, int], spacing: int
) -> tuple[int, float]:
    """The most windows that hold one input, and the norm of summing each, along one axis."""
    length = sum(padding) + (size - 1) * spacing + 1
    starts = np.arange(0, length - (taps - 1) * dilation, stride)
    index, gap = np.divmod(starts[:, None] + dilation * np.arange(taps) - padding[0], spacing)
    is_input = (gap == 0) & (index >= 0) & (index < size)
    windows = np.bincount(index[is_input], minlength=size)
    if windows.max() > 1 and size <= _LONGEST_EXACT_POOLING:
        matrix = np.zeros((len(starts), size))
        matrix[np.nonzero(is_input)[0], index[is_input]] = 1
        return int(windows.max()), float(np.linalg.norm(matrix, 2)) * (1 + 1e-12)
    # The squared norm is at most the largest row sum of A A^T, and nearly that on a long axis.
    row_sums = np.where(is_input, windows[np.where(is_input, index, 0)], 0).sum(axis=1)
    return int(windows.max()), math.sqrt(row_sums.max(initial=0))


def _windows(op: Op) -> tuple[int, float]:
    """`_windows_along`, for all axes of a pooling."""
    names = "window_dimensions", "window_strides", "window_dilation", "padding", "base_dilation"
    counts, norms = zip(
        *map(_windows_along, op.inputs[0].shape, *(op[name] for name in names)), strict=True
    )
    return math.prod(counts), math.prod(norms)


def most_windows(op: Op) -> int:
    """The most windows of a pooling that hold one input."""
    return _windows(op)[0]


def _sum_pool(op: Op) -> Record:
    count, norm = _windows(op)
    is_tiling = count == 1 and not np.any(op["padding"])
    rule = Rule(norm, entry_gain=math.prod(op["window_dimensions"]), is_uniform=is_tiling)
    return Record(axes.of_windows, rule, Linearity.JOINT)


def _max_pool(op: Op) -> Record:
    """A move of one input can show in each window that holds it."""
    return Record(axes.of_windows, Rule(math.sqrt(most_windows(op)), entry_gain=1.0))


def _gather(op: Op) -> Record:
    """Indices out of range may be filled with a number. NaN is no offset: it stays NaN."""
    has_offset = op["fill_value"] is not None and abs(op["fill_value"]) > 0
    linearity = Linearity.NONE if has_offset else Linearity.JOINT
    return Record(axes.of_gather, None, linearity, settings=range(1, 2))


def _scatter(op: Op) -> Record:
    """Each update is written at most once. JAX transposes it only if no two share a place."""
    if op["update_jaxpr"] is not None:  # `x.at[...].apply(f)` hides any function here.
        return Record()
    linearity = Linearity.JOINT if op["unique_indices"] else Linearity.NONE
    return Record(axes.of_scatter, Rule(squares=True), linearity, settings=range(1, 2))


def _updated_in_part(op: Op) -> list[int]:
    whole, part = (value.shape for value in op.inputs[:2])
    return [axis for axis in range(len(whole)) if whole[axis] != part[axis]]


def _transformed(op: Op) -> range:
    rank = len(op.inputs[0].shape)
    return range(rank - len(op["fft_lengths"]), rank)


_SUM_RULE = Rule(slopes=(1, 1), is_uniform=True)
_EXTREME_RULE = Rule(squares=True, slopes=(0, 1))
_SIGNED_RULE = Rule(slopes=(-1, 1), is_uniform=True)
_ALONG_AXIS = axes.mixing(lambda op: [op["axis"]])
_WITHOUT_A_RULE = """acos acosh asin atan2 atanh bessel_i0e bessel_i1e cbrt ceil clz cosh digamma
    erf_inv exp2 expm1 floor igamma igammac is_finite lgamma log1p nextafter polygamma
    population_count rem round shift_left shift_right_arithmetic shift_right_logical sign sinh
    tan xor zeta"""

RECORDS: dict[str, Record | Callable[[Op], Record]] = {
    # Operations that only move entries.
    "reshape": _RESHAPE,
    "squeeze": _RESHAPE,
    "stop_gradient": _RESHAPE,
    "reduce_precision": _CAST,
    "convert_element_type": _convert,
    "broadcast_in_dim": _broadcast,
    "transpose": _moving(
        lambda op, _, axis: op["permutation"].index(axis),
        lambda op, x: x.transpose(op["permutation"]),
    ),
    "rev": _moving(
        axes.mixing(lambda op: op["dimensions"]), lambda op, x: np.flip(x, op["dimensions"])
    ),
    "tile": lambda op: _moving(
        axes.unchanged, lambda op, x: np.tile(x, op["reps"]), _repeating(op)
    ),
    "slice": _moving(axes.unchanged, _slice),
    "split": _moving(
        axes.unchanged, lambda op, x: np.split(x, np.cumsum(op["sizes"])[:-1], op["axis"])
    ),
    "unstack": _moving(
        axes.removing(lambda op: [op["axis"]]), lambda op, x: list(np.moveaxis(x, op["axis"], 0))
    ),
    "pad": _pad_record,
    "concatenate": _moving(
        axes.mixing(lambda op: [op["dimension"]]),
        lambda op, *parts: np.concatenate(parts, op["dimension"]),
        _JOIN,
    ),
    "stack": _moving(
        lambda op, _, axis: axis if axis < op["axis"] else axis + 1,
        lambda op, *parts: np.stack(parts, op["axis"]),
        _JOIN,
    ),
    # Other linear operations.
    "add": _elementwise(np.add, _SUM_RULE, Linearity.JOINT),
    "add_any": _elementwise(np.add, _SUM_RULE, Linearity.JOINT),
    "sub": _elementwise(np.subtract, _SIGNED_RULE, Linearity.JOINT),
    "neg": _elementwise(np.negative, _SIGNED_RULE, Linearity.JOINT),
    "div": _divide,
    "select_n": _elementwise(_select, Rule(squares=True), Linearity.JOINT, settings=range(1)),
    "real": _REAL_PART,
    "imag": _elementwise(np.imag, Rule(), Linearity.JOINT),
    "conj": _elementwise(np.conj, _ISOMETRY, Linearity.JOINT),
    "complex": _elementwise(None, Rule(squares=True, entry_gain=math.sqrt(2)), Linearity.JOINT),
    "reduce_sum": _sum,
    "reduce_window_sum": _sum_pool,
    "cumsum": Record(_ALONG_AXIS, linearity=Linearity.JOINT),
    "fft": Record(axes.mixing(_transformed), linearity=Linearity.JOINT),
    "gather": _gather,
    "scatter": _scatter,
    "scatter-add": Record(axes.of_scatter, linearity=Linearity.JOINT, settings=range(1, 2)),
    "dynamic_slice": lambda op: Record(
        axes.unchanged, _ISOMETRY, Linearity.JOINT, settings=range(1, len(op.inputs))
    ),
    "dynamic_update_slice": lambda op: Record(
        axes.mixing(_updated_in_part), Rule(squares=True), Linearity.JOINT, range(2, len(op.inputs))
    ),
    # Products. Their gains are the sizes of the other operand.
    "mul": _elementwise(np.multiply, linearity=Linearity.EACH),
    "dot_general": Record(axes.of_dot, linearity=Linearity.EACH),
    "conv_general_dilated": Record(axes.of_convolution, linearity=Linearity.EACH),
    "square": _elementwise(np.square),
    "integer_pow": lambda op: _elementwise(lambda x: x ** float(op["y"])),
    # Nonlinear operations with a constant.
    "max": _elementwise(np.maximum, _EXTREME_RULE),
    "min": _elementwise(np.minimum, _EXTREME_RULE),
    "clamp": _clamp,
    "abs": _elementwise(np.abs, with_slopes(-1, 1)),
    "tanh": _elementwise(np.tanh, with_slopes(0, 1, max_entry=1)),
    "logistic": _elementwise(None, with_slopes(0, 0.25, at_zero=0.5, max_entry=1)),
    "sin": _elementwise(np.sin, with_slopes(-1, 1, max_entry=1)),
    "cos": _elementwise(np.cos, with_slopes(-1, 1, at_zero=1, max_entry=1)),
    "atan": _elementwise(np.arctan, with_slopes(0, 1, max_entry=math.pi / 2)),
    "asinh": _elementwise(np.arcsinh, with_slopes(0, 1)),
    "erf": _elementwise(None, with_slopes(0, 2 / math.sqrt(math.pi), max_entry=1)),
    "erfc": _elementwise(None, with_slopes(-2 / math.sqrt(math.pi), 0, at_zero=1, max_entry=2)),
    "reduce_max": Record(_REDUCING, Rule()),
    "reduce_min": Record(_REDUCING, Rule()),
    "reduce_window_max": _max_pool,
    "reduce_window_min": _max_pool,
    "sort": lambda op: Record(
        axes.mixing(lambda op: [op["dimension"]]), Rule() if len(op.inputs) == 1 else None
    ),
    "top_k": Record(_ALONG_AXIS, Rule()),
    # Operations of which only the axes are known, and perhaps the value.
    "iota": Record(numpy=lambda op: [np.indices(op["shape"], sparse=True)[op["dimension"]]]),
    "exp": _elementwise(np.exp),
    "log": _elementwise(np.log),
    "pow": _elementwise(np.power),
    "sqrt": _elementwise(np.sqrt),
    "rsqrt": _elementwise(lambda x: 1 / np.sqrt(x)),
    "eq": _elementwise(np.equal),
    "ne": _elementwise(np.not_equal),
    "lt": _elementwise(np.less),
    "le": _elementwise(np.less_equal),
    "gt": _elementwise(np.greater),
    "ge": _elementwise(np.greater_equal),
    "and": _elementwise(np.bitwise_and),
    "or": _elementwise(np.bitwise_or),
    "not": _elementwise(np.bitwise_not),
    **dict.fromkeys(_WITHOUT_A_RULE.split(), _elementwise()),
    **dict.fromkeys(["argmax", "argmin", "reduce_prod"], Record(_REDUCING)),
    **dict.fromkeys(["reduce_and", "reduce_or"], Record(_REDUCING)),
    **dict.fromkeys(["cumprod", "cummax", "cummin", "cumlogsumexp"], Record(_ALONG_AXIS)),
}


def record_of(op: Op) -> Record:
    """The record of an operation's primitive, for its settings and shapes."""
    entry = RECORDS.get(op.name, Record())
    return entry if isinstance(entry, Record) else entry(op)
