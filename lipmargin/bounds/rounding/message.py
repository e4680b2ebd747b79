"""The message that the rounding bound pays for: every number that the model computes with."""

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from lipmargin.bounds.rounding import arrays, code
from lipmargin.network.model import Model
from lipmargin.network.weights import Weights
from lipmargin.tracing.program import Op, Value

_SEE_SIGNED_ZEROS = ("bitcast_convert_type", "atan2", "pow", "rsqrt", "sort", "top_k")


class TrainedArray(NamedTuple):
    """An array of `params` that the logits depend on, and that is not equal to its reference.

    Attributes:
        name: Its path.
        values: The array, on the host.
        reference: Its reference, if there is one.
        exact_bits: What it takes to write it without loss.
    """

    name: str
    values: np.ndarray
    reference: np.ndarray | None
    exact_bits: float


class Message:
    """The lengths of a model's parts when they are written exactly.

    Args:
        model: The model.
        weights: Its arrays.
        reference: The arrays that the reader already has, if any.
        fitted_bits: The bits of what was fitted to the sample outside the model.

    Attributes:
        trained: By their places in `weights.params`, the arrays that have to be written.
    """

    def __init__(
        self, model: Model, weights: Weights, reference: Weights | None, fitted_bits: float
    ) -> None:
        self._model = model
        self._signed = set(
            model.arrays_behind(*(x for op in model.program.ops for x in _signed_operands(op)))
        )
        is_read = set(model.arrays_behind(model.output))
        places = [i for i, value in enumerate(model.params) if value in is_read]
        self.trained: dict[int, TrainedArray] = {}
        for i in places:
            values = _on_host(weights.params[i])
            origin = None if reference is None else _on_host(reference.params[i])
            if values.size and (origin is None or not arrays.is_same(values, origin)):
                bits = self._exact_bits(model.params[i], values, origin)
                self.trained[i] = TrainedArray(model.paths[i], values, origin, bits)

        captured = zip(model.program.captured, map(_on_host, weights.captured), strict=True)
        captured_bits = sum(self._exact_bits(x, array, None) for x, array in captured if x.size)
        numbers = (value.fill for value in model.numbers if value.fill is not None)
        self._other_bits = {
            "(flags)": 0 if reference is None else code.flags_bits(len(self.trained), len(places)),
            "(closed over)": captured_bits + model.hidden_bits,
            "(numbers)": code.numbers_bits(numbers) + model.setting_bits,
            "(fitted)": fitted_bits,
        }

    def parts(self, rounded: Mapping[int, arrays.Written], theta: np.ndarray) -> dict[str, float]:
        """The nats of each part, by name.

        Args:
            rounded: The arrays that are rounded, by their places.
            theta: Theta's coefficients, one for every layer of the network and a constant.
        """
        bits: dict[str, float] = collections.defaultdict(float)
        for place, array in self.trained.items():
            if place in rounded:
                new, value = rounded[place], self._model.params[place]
                bits[array.name] += new.bits + self._sign_bits(value, new.array)
            else:
                bits[array.name] += array.exact_bits
        bits |= self._other_bits | {"(theta)": _theta_bits(theta)}
        return {name: float(length) * math.log(2) for name, length in bits.items() if length}

    @property
    def sizes(self) -> dict[str, int]:
        """The number of weights in each trained array, by name."""
        sizes: collections.Counter[str] = collections.Counter()
        for array in self.trained.values():
            sizes[array.name] += array.values.size
        return dict(sizes)

    def _exact_bits(self, value: Value, array: np.ndarray, reference: np.ndarray | None) -> float:
        return arrays.exact_bits(array, reference) + self._sign_bits(value, array)

    def _sign_bits(self, value: Value, array: np.ndarray) -> float:
        """The codes take -0.0 for 0.0, so an array needs flags if the program can tell."""
        if value not in self._signed or not arrays.is_real(array):
            return 0
        is_negative = np.signbit(array[array == 0])
        return code.flags_bits(int(is_negative.sum()), is_negative.size)


def _signed_operands(op: Op) -> tuple[Value, ...]:
    """The operands in which the sign of a zero can change more than that of a zero result."""
    if op.name == "div":
        return op.inputs[1:]
    is_reciprocal = op.name == "integer_pow" and op["y"] < 0
    is_unknown = op.record.axes is None
    return op.inputs if op.name in _SEE_SIGNED_ZEROS or is_reciprocal or is_unknown else ()


def _on_host(array: jax.Array) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def _theta_bits(coefficients: np.ndarray) -> float:
    nonzero = coefficients[coefficients != 0].tolist()
    if not nonzero:
        return 1
    flags = code.flags_bits(len(nonzero), coefficients.size)
    return 1 + flags + sum(map(code.number_bits, nonzero))
