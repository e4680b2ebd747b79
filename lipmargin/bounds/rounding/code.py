"""The lengths, in bits, of the codes that a rounded network is written in.

A length is minus log2 of the probability that a fixed distribution gives to what is written, so it
need not be whole. The lengths of each code therefore obey Kraft's inequality, which is all that the
union bound needs. An arithmetic coder turns them into a prefix code with two bits more in all.
`docs/rounding.md` specifies each code.
"""

import collections
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln

_LN2 = math.log(2)

# Infinity and NaN are written as the powers of two that come just after the largest float64.
_INFINITY, _NAN = 2**1024, 2**1025


def natural_bits(k: int) -> int:
    """The length of `k >= 0` in Elias's gamma code for `k + 1`.

    >>> [natural_bits(k) for k in range(4)]
    [1, 3, 3, 5]
    """
    return 2 * (k + 1).bit_length() - 1


def number_bits(x: complex) -> int:
    """The length of one number, written exactly. Those with few binary digits are short.

    It is the sign, the count of significant digits, the exponent, and the digits between the first
    and the last, which are both ones.

    >>> [number_bits(x) for x in (0.0, 1.0, 0.75, 0.1)]
    [2, 5, 8, 68]
    """
    if isinstance(x, complex):
        return number_bits(x.real) + number_bits(x.imag)
    if isinstance(x, float) and not math.isfinite(x):
        x = _NAN if math.isnan(x) else _INFINITY
    numerator, denominator = abs(x).as_integer_ratio()
    if numerator == 0:
        return 1 + natural_bits(0)
    digits = len(f"{numerator:b}".rstrip("0"))
    exponent = numerator.bit_length() - denominator.bit_length()
    exponent_bits = natural_bits(abs(exponent)) + (1 if exponent else 0)
    return 1 + natural_bits(digits) + exponent_bits + max(digits - 2, 0)


def symbols_bits(counts: ArrayLike) -> np.ndarray:
    """The length of a sequence in the adaptive code of Krichevsky and Trofimov (1981).

    Args:
        counts: `(..., symbols)`: how often each symbol of a known alphabet occurs. The length of
            the sequence is known too.
    """
    counts = np.asarray(counts, float)
    prior = counts.shape[-1] / 2
    nats = gammaln(counts.sum(axis=-1) + prior) - gammaln(prior)
    return (nats - np.sum(gammaln(counts + 0.5) - gammaln(0.5), axis=-1)) / _LN2


def flags_bits(true: int, total: int) -> float:
    """The length of `total` flags of which `true` are set. It is short if nearly all are alike."""
    return float(symbols_bits([true, total - true]))


def repeats_bits(counts: ArrayLike) -> float:
    """The length of the pattern in which values repeat, without the values themselves.

    After i entries, the next is new with probability `1 / (i + 1)`, and is a value that has been
    seen c times with probability `c / (i + 1)`.

    Args:
        counts: `(distinct values,)`: how often each occurs.
    """
    counts = np.asarray(counts, float)
    return float(gammaln(counts.sum() + 1) - gammaln(counts).sum()) / _LN2


def numbers_bits(numbers: Iterable[complex]) -> float:
    """The length of a list of numbers of known length. Each distinct one is spelled out once."""
    # The text tells 0.0 from -0.0, and makes NaN equal to itself.
    spelled = [(repr(number), number_bits(number)) for number in numbers]
    counts = collections.Counter(spelled)
    return repeats_bits(list(counts.values())) + sum(bits for _, bits in counts)


def bit_lengths(integers: np.ndarray) -> np.ndarray:
    """The count of binary digits of each of these whole floats: 0 for 0, 1 for 1, 2 for 3."""
    return np.frexp(integers)[1]


def integers_bits(counts: ArrayLike) -> float:
    """The length of an array of integers of known shape.

    It is the largest bit length, each entry's bit length in the adaptive code, then each entry's
    other digits and its sign, plainly. The sign takes the place of the leading one.

    Args:
        counts: How many entries have each of the `bit_lengths` 0, 1, 2 and so on.

    >>> round(integers_bits([990, 10]))  # Ten entries of 1 or -1 among a thousand.
    99
    """
    counts = np.trim_zeros(np.asarray(counts, float), "b")
    plain = counts @ np.arange(len(counts))
    return float(natural_bits(len(counts) - 1) + symbols_bits(counts) + plain)


def shortened(x: ArrayLike, digits: int, *, up: bool = False) -> np.ndarray:
    """The nearest numbers with so many significant binary digits, or with `up` the next ones.

    >>> float(shortened(0.8, 3)), float(shortened(0.8, 3, up=True))
    (0.75, 0.875)
    """
    fraction, exponent = np.frexp(x)
    to_whole = np.ceil if up else np.rint
    return np.ldexp(to_whole(np.ldexp(fraction, digits)), exponent - digits)
