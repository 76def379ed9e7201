"""Each quant type, from `weight_layout.py`'s tiles to int8 codes and float scales.

A thread takes a quad: four neighbouring groups of one row. Every value here is [quads, 4], so that
all share one layout and nothing passes between threads. A quad's `spot` in its tile is
8 * half + row.
"""

from itertools import accumulate

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu import weight_layout
from pintpot.backends.gpu.cuda.kernels.ptx import gather_pair, gather_word, permute
from pintpot.formats import turboquant
from pintpot.formats.quants import QUANT_TYPES

Words = tuple[tensor, ...]
Halves = tuple[tensor, tensor]
"""One value for a group's first 16 weights, and one for its last."""

EACH_BYTE = constexpr(0x01010101)
TOPS = constexpr(0x80808080 - 2**32)

# Triton lets a constexpr function read tables, but call only its own kind.
_FACTS = {
    name: {part: bits.shape[-1] for part, bits in vars(weight_layout.layout(name)).items()}
    | {"tile bytes": weight_layout.tile_bytes(name)}
    for name in QUANT_TYPES
    if name not in weight_layout.FLOAT_TYPES
}
_LEVELS = weight_layout.LEVELS
_SCALED_BY_HALVES = "Q2_K", "Q3_K", "Q6_K", "IQ2_S", "IQ2_XS", "IQ1_M", "NVFP4", *turboquant.LEVELS
_CODEBOOKS = dict(
    zip(
        weight_layout.CODEBOOK_BYTES,
        accumulate([0, *weight_layout.CODEBOOK_BYTES.values()]),
        strict=False,
    )
)


@triton.constexpr_function
def is_float(type_name: str) -> bool:
    return type_name in weight_layout.FLOAT_TYPES


@triton.constexpr_function
def float_type(type_name: str) -> tl.dtype:
    return {"F32": tl.float32, "F16": tl.float16, "BF16": tl.bfloat16}[type_name]


@triton.constexpr_function
def tile_bytes(type_name: str) -> int:
    return _FACTS[type_name]["tile bytes"]


@triton.constexpr_function
def has_offset(type_name: str) -> bool:
    return type_name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")


@triton.constexpr_function
def is_rotated(type_name: str) -> bool:
    return type_name in turboquant.LEVELS


@triton.constexpr_function
def scales_halves(type_name: str) -> bool:
    return type_name in _SCALED_BY_HALVES


@triton.constexpr_function
def _has_levels(type_name: str) -> bool:
    return type_name in _LEVELS


@triton.constexpr_function
def _level_unit(type_name: str) -> float:
    return turboquant.LEVEL_UNITS[type_name]


@triton.constexpr_function
def _size(type_name: str, part: str) -> int:
    return int(_FACTS[type_name][part])


@triton.constexpr_function
def _codebook(type_name: str) -> int:
    return _CODEBOOKS[type_name.replace("IQ1_M", "IQ1_S")] // 4


@triton.constexpr_function
def _plain_bits(type_name: str) -> int:
    """The width of a code that is simply a number, or 0."""
    return int(type_name[1]) if type_name.startswith("Q") else 0


@triton.constexpr_function
def _is_centred(type_name: str) -> bool:
    """Whether its codes are plain numbers, whose zero is half of their range."""
    return _plain_bits(type_name) > 0 and not has_offset(type_name) and type_name != "Q2_0"


@triton.constexpr_function
def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


@triton.constexpr_function
def _levels(type_name: str, word: int) -> int:
    levels = _LEVELS[type_name]
    return sum((level % 256) << 8 * at for at, level in enumerate(levels[4 * word :][:4]))


@triton.jit
def _bits_at(start: tensor, bit: tensor, ARCH: constexpr) -> tensor:
    """[quads, 1]: the word that holds this bit, shifted down to it."""
    word = gather_word((start.to(tl.pointer_type(tl.int32)) + (bit >> 5))[:, None], ARCH)
    return word >> (bit & 31)[:, None]


@triton.jit
def _field(start: tensor, spot: tensor, BITS: constexpr, ARCH: constexpr) -> tensor:
    group = tl.arange(0, 4)[None, :]
    if BITS == 32:
        out = tl.load(start.to(tl.pointer_type(tl.int32))[:, None] + (4 * spot[:, None] + group))
    elif BITS == 16:
        halves = start.to(tl.pointer_type(tl.uint16))[:, None] + (4 * spot[:, None] + group)
        out = tl.load(halves).to(tl.int32)
    else:
        out = (_bits_at(start, spot * (4 * BITS), ARCH) >> (BITS * group)) & ((1 << BITS) - 1)
    return out


@triton.jit
def fetch(
    tile: tensor, spot: tensor, TYPE: constexpr, ARCH: constexpr
) -> tuple["Words", tensor, tensor]:
    """The quants, meta bits and head bits of each quad. `tile` and `spot` are [quads]."""
    WORDS: constexpr = _size(TYPE, "quants") // 32
    META: constexpr = _size(TYPE, "meta")
    words = ()
    for index in tl.static_range(WORDS):
        words += (_field(tile + 256 * index, spot, 32, ARCH),)
    meta = tl.zeros(words[0].shape, tl.int32)
    for power in tl.static_range(5):
        if META & (32 >> power):
            start = tile + (256 * WORDS + 8 * (META & -(64 >> power)))
            meta |= _field(start, spot, 32 >> power, ARCH) << (META & -(64 >> power))
    head = meta
    if _size(TYPE, "head"):
        head = _bits_at(tile + (256 * WORDS + 8 * META), (spot & 7) * _size(TYPE, "head"), ARCH)
        head = tl.broadcast_to(head, meta.shape)
    if TYPE == "Q2_0":  # the meta bytes of two groups make their scale
        head = _bits_at(tile + 256 * WORDS, spot * 32, ARCH) >> (tl.arange(0, 4)[None, :] // 2 * 16)
    return words, meta, head


@triton.jit
def _lane(
    words: "Words", FIRST: constexpr, WIDTH: constexpr, WORD: constexpr, TO: constexpr
) -> tensor:
    """WIDTH bits of the codes of weights 4 * WORD and on, at bit TO of each byte."""
    packed = words[FIRST + WORD * WIDTH // 8]
    FROM: constexpr = WORD * WIDTH % 8
    moved = packed >> (FROM - TO) if FROM > TO else packed << (TO - FROM)
    return moved & _int32(EACH_BYTE * ((1 << WIDTH) - 1) << TO)


@triton.jit
def _plain_codes(words: "Words", TYPE: constexpr) -> "Words":
    """A code centred on zero goes to the top of its byte, where one flip makes it signed."""
    BITS: constexpr = _plain_bits(TYPE)
    LOW: constexpr = 4 if BITS >= 4 else 2
    TO: constexpr = 8 - BITS if _is_centred(TYPE) else 0
    codes = ()
    for word in tl.static_range(8):
        code = _lane(words, 0, LOW, word, TO)
        if BITS > LOW:
            code |= _lane(words, LOW, BITS - LOW, word, TO + LOW)
        if TYPE == "Q2_0":  # less 1, with no borrow between the bytes
            code = ((code ^ TOPS) - EACH_BYTE) ^ TOPS
        codes += (code ^ TOPS if _is_centred(TYPE) else code,)
    return codes


@triton.jit
def _level_codes(words: "Words", TYPE: constexpr, ARCH: constexpr) -> "Words":
    """Each nibble picks one of up to 16 levels, which live in four registers."""
    levels = ()
    for word in tl.static_range(4):
        levels += (tl.full(words[0].shape, _int32(_levels(TYPE, word)), tl.int32),)
    if TYPE == "TQ3_1S":  # its last eight indices lie in the top bits of the other nibbles
        last = ((words[0] >> 3) & 0x11111111) | ((words[1] >> 2) & 0x22222222)
        words += (last | ((words[2] >> 1) & 0x44444444),)
    codes = ()
    for index in tl.static_range(4):
        low = words[index] & 0x77777777
        upper = ((words[index] >> 1) & 0x44444444) | 0x32103210
        for _ in tl.static_range(2):
            code = permute(levels[0], levels[1], low, ARCH)
            if TYPE != "TQ3_1S":
                code = permute(code, permute(levels[2], levels[3], low, ARCH), upper, ARCH)
            codes += (code,)
            low, upper = low >> 16, upper >> 16
    return codes


@triton.jit
def _with_parity(word: tensor) -> tuple[tensor, tensor]:
    """A sign word's 32 signs, and its four spare bits."""
    signs = word & 0x55FFFFFF
    parity = signs ^ (signs >> 16)
    parity ^= parity >> 8
    parity ^= parity << 1
    spare = (word >> 25) & 0x55
    spare = (spare | (spare >> 1)) & 0x33
    return signs | ((parity & 0xAA) << 24), (spare | (spare >> 2)) & 15


@triton.jit
def _signed(entry: tensor, signs: tensor, WORD: constexpr) -> tensor:
    negative = (signs >> WORD) & EACH_BYTE
    return (entry ^ (negative * 255)) + negative  # no entry is 0, so nothing carries


@triton.jit
def _codebook_codes(
    words: "Words", meta: tensor, codebooks: tensor, TYPE: constexpr, ARCH: constexpr
) -> tuple["Words", tensor]:
    """The codes, and the small scales, which some types keep among their signs."""
    codebook = codebooks + _codebook(TYPE)
    signs, small = words[len(words) - 1], meta
    if TYPE == "IQ3_XXS" or TYPE == "IQ2_XXS":
        signs, small = _with_parity(signs)
    elif TYPE == "IQ2_XS":
        signs, meta = _with_parity(signs)
    codes = ()
    if TYPE == "IQ3_S" or TYPE == "IQ3_XXS":
        for word in tl.static_range(8):
            index = (words[word // 4] >> (8 * (word % 4))) & 255
            if TYPE == "IQ3_S":
                index |= (meta << (8 - word)) & 256
            codes += (_signed(gather_word(codebook + index, ARCH), signs, word),)
    else:
        for pair in tl.static_range(4):
            index = (words[0] >> (8 * pair)) & 255
            if TYPE == "IQ2_S":
                index |= (meta >> (2 * pair)) & 0x300
            elif TYPE == "IQ2_XS":
                index |= (meta << (8 - pair)) & 0x100
            elif TYPE != "IQ2_XXS":
                index |= ((meta >> ((3 if TYPE == "IQ1_S" else 4) * pair)) & 7) << 8
            a, b = gather_pair(codebook + 2 * index, ARCH)
            if TYPE == "IQ1_S" or TYPE == "IQ1_M":
                # Nudged down instead: 2 less in each byte, with no borrow between the bytes.
                down = ((meta >> (15 if TYPE == "IQ1_S" else 4 * pair + 3)) & 1) * 0x02020202
                codes += (((a ^ TOPS) - down) ^ TOPS, ((b ^ TOPS) - down) ^ TOPS)
            else:
                codes += (_signed(a, signs, 2 * pair), _signed(b, signs, 2 * pair + 1))
    return codes, small


@triton.jit
def _half(bits: tensor) -> tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _number(bits: tensor, FIRST: constexpr, WIDTH: constexpr) -> tensor:
    """As a float, without the slow conversion: 2^23 has a unit in its last place."""
    spliced = ((bits >> FIRST) & ((1 << WIDTH) - 1)) | 0x4B000000
    return spliced.to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _e4m3_halved(bits: tensor) -> tensor:
    """Unsigned, and NaN counts as 0."""
    return tl.where((bits & 127) == 127, 0.0, _half((bits & 127) << 7) * 128)


@triton.jit
def _scales(small: tensor, head: tensor, TYPE: constexpr) -> "Halves":
    unit = _half(head)
    if _is_centred(TYPE):
        unit *= 1.0 / (256 >> _plain_bits(TYPE))
    first, last = unit, unit
    if TYPE == "MXFP4":
        first = (tl.maximum(small - 1, 0) << 23).to(tl.float32, bitcast=True)
    elif TYPE == "NVFP4":
        first, last = _e4m3_halved(small), _e4m3_halved(small >> 8)
    elif is_rotated(TYPE):
        first, last = unit * _level_unit(TYPE), _half(head >> 16) * _level_unit(TYPE)
    elif TYPE == "Q2_K":
        first, last = unit * _number(small, 0, 4), unit * _number(small, 8, 4)
    elif TYPE == "Q3_K":
        first, last = unit * (_number(small, 0, 6) - 32), unit * (_number(small, 6, 6) - 32)
    elif TYPE == "Q4_K" or TYPE == "Q5_K":
        first = unit * _number(small, 0, 6)
    elif TYPE == "Q6_K":
        small ^= 0x8080
        first, last = unit * (_number(small, 0, 8) - 128), unit * (_number(small, 8, 8) - 128)
    elif TYPE == "IQ4_XS":
        first = unit * (_number(small, 0, 6) - 32)
    elif TYPE == "IQ3_S":
        first = unit * (_number(small, 8, 4) * 2 + 1)
    elif TYPE == "IQ3_XXS":
        first = unit * (_number(small, 0, 4) * 0.5 + 0.25)
    elif TYPE == "IQ2_S" or TYPE == "IQ2_XS" or TYPE == "IQ2_XXS":
        first = unit * (_number(small, 0, 4) * 0.25 + 0.125)
        last = unit * (_number(small, 4, 4) * 0.25 + 0.125)
    elif TYPE == "IQ1_S":
        first = unit * (_number(small, 12, 3) * 0.25 + 0.125)
    elif TYPE == "IQ1_M":
        first = unit * (_number(small, 16, 3) * 0.25 + 0.125)
        last = unit * (_number(small, 19, 3) * 0.25 + 0.125)
    return first, last if scales_halves(TYPE) else first


@triton.jit
def _offsets(small: tensor, head: tensor, TYPE: constexpr) -> "Halves":
    if TYPE == "Q2_K":
        unit = -_half(head >> 16)
        first, last = unit * _number(small, 4, 4), unit * _number(small, 12, 4)
    else:
        first = _half(head >> 16)
        if TYPE == "Q4_K" or TYPE == "Q5_K":
            first *= -_number(small, 6, 6)
        last = first
    return first, last


@triton.jit
def unpack(
    words: "Words", meta: tensor, head: tensor, codebooks: tensor, TYPE: constexpr, ARCH: constexpr
) -> tuple["Words", "Halves", "Halves"]:
    """Eight words of four codes. A weight is code * scale, plus the offset if the type has one."""
    if TYPE == "Q8_0":
        codes = words
    elif _plain_bits(TYPE):
        codes = _plain_codes(words, TYPE)
    elif _has_levels(TYPE):
        codes = _level_codes(words, TYPE, ARCH)
    else:
        codes, meta = _codebook_codes(words, meta, codebooks, TYPE, ARCH)
    scales = _scales(meta, head, TYPE)
    return codes, scales, _offsets(meta, head, TYPE) if has_offset(TYPE) else scales


@triton.jit
def _f16(bits: tensor) -> tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def widen_fp8(words: tensor) -> tensor:
    """Each byte's number over 256, in float16, on two new axes of length two.

    That only moves an E4M3 number's bits, so no GPU needs FP8 instructions.
    """
    SIGNS: constexpr = 0x80008000 - 2**32
    even = ((words << 7) & 0x3F803F80) | ((words << 8) & SIGNS)
    odd = ((words >> 1) & 0x3F803F80) | (words & SIGNS)
    return tl.join(tl.join(_f16(even), _f16(even >> 16)), tl.join(_f16(odd), _f16(odd >> 16)))
