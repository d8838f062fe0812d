"""The random numbers of ws-host's Rust code, so that a seed means the same in both languages.

That lets a checkpoint from either go on with the same passages, and the two adapter trainers be compared step by step.
The generator is xoshiro256++, seeded by SplitMix64, and it is consumed as version 0.9 of the `rand` crate does.
"""

MASK = 2**64 - 1


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> (64 - bits)) & MASK


class Rng:
    """A stream of random numbers."""

    def __init__(self, seed: int) -> None:
        self.state = []
        for index in range(1, 5):
            word = (seed + index * 0x9E3779B97F4A7C15) & MASK
            for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
                word = (word ^ word >> shift) * factor & MASK
            self.state.append(word)

    def bits(self, count: int) -> int:
        """The high bits of the next 64-bit word."""
        a, b, c, d = self.state
        self.state = [a ^ b ^ d, a ^ b ^ c, a ^ c ^ (b << 17 & MASK), _rotated(b ^ d, 45)]
        return (_rotated((a + d) & MASK, 23) + a & MASK) >> (64 - count)

    def uniform(self, bits: int) -> float:
        """From 0 to below 1. An F32 takes 24 bits, and an F64 takes 53."""
        return self.bits(bits) / (1 << bits)

    def chance(self, probability: float) -> bool:
        """True with this probability."""
        return probability == 1 or self.bits(64) < int(probability * 2**64)

    def below(self, bound: int) -> int:
        """From 0 to below a 32-bit bound. A second word settles a product that is close to the next number."""
        whole, fraction = divmod(self.bits(32) * bound, 2**32)
        if fraction + bound > 2**32:
            whole += (fraction + (self.bits(32) * bound >> 32)) >> 32
        return whole

    def permutation(self, count: int) -> list[int]:
        """A Fisher-Yates shuffle. One draw serves as many swaps as fit in 32 bits, as the digits of a mixed radix."""
        order, first = list(range(count)), 1
        while first < count:
            end, bound = first + 1, first + 1
            while bound * (end + 1) < 2**32:
                end += 1
                bound *= end
            digits = self.below(bound)
            for index in range(first, min(end, count)):
                digits, other = divmod(digits, index + 1)
                order[index], order[other] = order[other], order[index]
            first = end
        return order
