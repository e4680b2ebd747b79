"""A real encoder and decoder for the codes in docs/rounding.md, by exact arithmetic coding.

Each code is written once, against a channel: `channel.choose(weights, symbol)` writes the symbol
or, when reading, ignores it and returns the one that it reads.
"""

import math
from fractions import Fraction


class Writer:
    def __init__(self):
        self.low, self.width = Fraction(0), Fraction(1)

    def choose(self, weights, symbol):
        unit = self.width / sum(weights)
        self.low, self.width = self.low + unit * sum(weights[:symbol]), unit * weights[symbol]
        return symbol

    @property
    def ideal_bits(self):
        return math.log2(self.width.denominator) - math.log2(self.width.numerator)

    def bits(self):
        """The shortest string all of whose continuations lie in the message's interval."""
        length = math.floor(self.ideal_bits)
        while True:
            start = math.ceil(self.low * 2**length)
            if Fraction(start + 1, 2**length) <= self.low + self.width:
                return f"{start:0{length}b}"
            length += 1


class Reader:
    def __init__(self, bits):
        self.point = Fraction(int(bits, 2), 2 ** len(bits))

    def choose(self, weights, _):
        self.point *= sum(weights)
        for symbol, weight in enumerate(weights):
            if self.point < weight:
                self.point /= weight
                return symbol
            self.point -= weight
        raise AssertionError


def plain(channel, width, value=0):
    digits = [channel.choose([1, 1], value >> place & 1) for place in range(width)]
    return sum(digit << place for place, digit in enumerate(digits))


def natural(channel, k=0):
    more = 0
    while plain(channel, 1, int((k + 1) >> (more + 1) > 0)):
        more += 1
    return 2**more + plain(channel, more, k + 1) - 1


def number(channel, x=0.0):
    sign = -1.0 if plain(channel, 1, int(math.copysign(1, x) < 0)) else 1.0
    fraction, exponent = math.frexp(abs(x))
    odd, exponent = fraction.as_integer_ratio()[0], exponent - 1
    digits = natural(channel, odd.bit_length())
    if digits == 0:
        return sign * 0.0
    size = natural(channel, abs(exponent))
    exponent = -size if size and plain(channel, 1, int(exponent < 0)) else size
    odd = 1 | plain(channel, max(digits - 2, 0), odd >> 1) << 1 | 1 << (digits - 1)
    return sign * math.ldexp(odd, exponent - digits + 1)


def symbols(channel, alphabet, values):
    weights, result = [1] * alphabet, []
    for value in values:
        result.append(channel.choose(weights, value))
        weights[result[-1]] += 2
    return result


def repeats(channel, spell, values):
    seen, counts, result = [], [], []
    for value in values:
        place = channel.choose([*counts, 1], seen.index(value) if value in seen else len(seen))
        if place == len(seen):
            seen.append(spell(channel, value))
            counts.append(0)
        counts[place] += 1
        result.append(seen[place])
    return result


def integers(channel, values):
    lengths = [abs(value).bit_length() for value in values]
    lengths = symbols(channel, natural(channel, max(lengths)) + 1, lengths)
    result = []
    for value, length in zip(values, lengths, strict=True):
        if length == 0:
            result.append(0)
            continue
        sign = -1 if plain(channel, 1, int(value < 0)) else 1
        result.append(sign * (2 ** (length - 1) + plain(channel, length - 1, abs(value))))
    return result
