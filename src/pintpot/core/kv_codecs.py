"""The ways that a head's keys or values can be stored: their names, sizes and constants.

Every back end rounds to these definitions, each in a layout of its own. An integer codec keeps a
small integer for each value, and a scale for each group of values. A rotated one first multiplies
the head by `SIGNS` and then by a Hadamard matrix, which spreads its outliers over all its values.
"""

from dataclasses import dataclass

LARGEST_ROTATION = 256

SIGNS = 0x9AC05627929A1F42DDDC6325950A4F92_097735683BF146FC5EACA5ED46A6A57D
"""Bit i is set if a rotation starts by negating value i."""

TURBO_UNIT = 1 / 128
"""A turbo codec's scale is stored in this unit, so that small ones keep their precision."""


@dataclass(frozen=True)
class Codec:
    name: str
    bits: int  # of a value, without its share of a scale
    family: str  # "float", "q" or "turbo"
    error: float  # squared, relative, on Gaussian values
    rotated: bool = False
    # The positive half of a Lloyd-Max table, and its last level in standard deviations.
    levels: tuple[int, ...] = ()
    reach: float = 0.0

    @property
    def head_multiple(self) -> int:
        return 64 if self.family == "turbo" else 32

    def fits(self, head_size: int) -> bool:
        return head_size % self.head_multiple == 0

    def group(self, head_size: int) -> int:
        """How many values share a scale."""
        if self.family != "turbo":
            return 32
        return 64 if head_size % 128 else 128

    def scale_bytes(self, head_size: int) -> int:
        """A scale is a float16. For 64 values it is only the exponent and the next three bits."""
        if self.family == "float":
            return 0
        return 1 if self.group(head_size) == 64 else 2

    def head_bytes(self, head_size: int) -> int:
        """Of one head of one token, scales included."""
        scales = head_size // self.group(head_size) * self.scale_bytes(head_size)
        return head_size * self.bits // 8 + scales

    @property
    def bits_per_value(self) -> float:
        """Scales included. It is the same for every head that fits."""
        return self.head_bytes(128) / 16


CODECS = {
    codec.name: codec
    for codec in (
        Codec("f16", 16, "float", 4.3e-8),
        Codec("bf16", 16, "float", 2.8e-6),
        Codec("fp8", 8, "float", 7.05e-4),
        Codec("q8_0", 8, "q", 2.87e-5),
        Codec("q5_0", 5, "q", 1.82e-3),
        Codec("q4_0", 4, "q", 7.40e-3),
        Codec("had_q8_0", 8, "q", 2.85e-5, rotated=True),
        Codec("had_q5_0", 5, "q", 1.82e-3, rotated=True),
        Codec("had_q4_0", 4, "q", 7.36e-3, rotated=True),
        Codec("turbo8", 8, "turbo", 4.14e-5, rotated=True),
        Codec("turbo4", 4, "turbo", 9.15e-3, True, (6, 18, 31, 44, 58, 75, 96, 127), 2.733),
        Codec("turbo3", 3, "turbo", 3.38e-2, True, (14, 44, 78, 127), 2.157),
        Codec("turbo2", 2, "turbo", 1.19e-1, True, (38, 127), 1.510),
    )
}


def rotation_size(head_size: int) -> int:
    """A head is rotated in parts of this many values: whole, if it is 64, 128 or 256 wide."""
    return min(head_size & -head_size, LARGEST_ROTATION)


def codec_for(name: str, head_size: int) -> Codec:
    """Raises ValueError if there is no such codec, or it cannot hold such heads."""
    if name not in CODECS:
        raise ValueError(f"there is no KV codec {name}: choose from {', '.join(CODECS)}")
    codec = CODECS[name]
    if codec.family == "turbo" and not codec.fits(head_size):
        raise ValueError(
            f"the KV codec {name} needs attention heads that are a multiple of "
            f"{codec.head_multiple} wide, and these are {head_size}: use q8_0, q5_0 or q4_0"
        )
    return codec
